"""The NVIDIA platform. Detection imports no kernel package and starts no CUDA."""

import os

from accel_cuda.device.visibility import VISIBLE_DEVICES

PLATFORM_CLASS = "accel_cuda.platform.CudaPlatform"
BACKEND_NAMES = (
    *("HOPPER_ATTN", "AMPERE_ATTN", "TRITON_ATTN", "CUDNN_ATTN", "FLASHINFER_ATTN", "TRTLLM_ATTN"),
    *("FLASH_ATTN", "FLASH_ATTN_HUB", "FLASH_ATTN_3_HUB", "SAGE_ATTN", "SAGE_ATTN_3"),
)


def detect() -> str | None:
    import torch

    from accel_cuda.device import cards, nvml

    if not torch.version.cuda:
        return None
    # A GPU that nobody hid counts even if its driver is broken, so that the user hears the cause.
    is_here = cards.count() or (nvml.has_gpu() and not _is_hidden())
    return PLATFORM_CLASS if is_here else None


def why_hidden() -> str:
    from accel_cuda.device import nvml

    return why_absent() if VISIBLE_DEVICES in os.environ and nvml.has_gpu() and _is_hidden() else ""


def why_absent() -> str:
    import torch

    from accel_cuda.device import nvml

    reasons = []
    if _is_hidden():
        reasons.append(f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]!r} leaves no GPU visible")
    if not torch.version.cuda:
        kind = "a ROCm" if torch.version.hip else "an XPU" if torch.version.xpu else "a CPU"
        reasons.append(f"torch {torch.__version__} is {kind} build, without CUDA")
    found = "an NVIDIA GPU is present, but " if nvml.has_gpu() else "no NVIDIA GPU was found; "
    return (found + " and ".join(reasons)).removesuffix("; ")


def _is_hidden() -> bool:
    """Whether the variable, and not the driver or torch, is why no card shows."""
    from accel_cuda.device import cards, nvml

    listed = os.environ.get(VISIBLE_DEVICES)
    if listed is None or cards.count():
        return False
    # Without NVML, the device nodes still say whether the first index names a card.
    first = listed.partition(",")[0].strip()
    return nvml.list_cards() is not None or first not in map(str, range(nvml.count_nodes()))
