"""AMD GPUs, through a ROCm build of torch. This module only detects, and starts no runtime."""

import os
import re
from pathlib import Path

PLATFORM_CLASS = "accel_rocm.platform.RocmPlatform"
DEVICE_TYPE = "cuda"
BACKEND_NAMES = ("TRITON_ATTN",)
VISIBLE_DEVICES = "HIP_VISIBLE_DEVICES"
CUDA_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"  # HIP reads it in place of its own
ROCR_VISIBLE_DEVICES = "ROCR_VISIBLE_DEVICES"  # applies first; the others index what it leaves
DRIVER_NODE = Path("/dev/kfd")
TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def detect() -> str | None:
    import torch

    if not torch.version.hip:
        return None
    if not DRIVER_NODE.exists():  # Windows and WSL have another driver, so only torch can say
        return PLATFORM_CLASS if torch.cuda.is_available() else None
    # A GPU that nobody hid counts even if it does not work, so that the user hears the cause.
    return None if why_hidden() else PLATFORM_CLASS


def why_hidden() -> str:
    import torch

    if not torch.version.hip or not DRIVER_NODE.exists():
        return ""
    for variable in (ROCR_VISIBLE_DEVICES, hip_variable()):
        if (listed := os.environ.get(variable)) is not None and _names_no_gpu(listed):
            return f"an AMD GPU is present, but {variable}={listed!r} leaves none visible"
    return ""


def why_absent() -> str:
    import torch

    if torch.version.hip:
        return why_hidden() or f"no AMD GPU was found; there is no device node {DRIVER_NODE}"
    found = "an AMD GPU is present, but" if DRIVER_NODE.exists() else "no AMD GPU was found;"
    return f"{found} torch {torch.__version__} is not a ROCm build"


def hip_variable() -> str:
    """The one of its two variables that HIP obeys."""
    return VISIBLE_DEVICES if VISIBLE_DEVICES in os.environ else CUDA_VISIBLE_DEVICES


def _names_no_gpu(listed: str) -> bool:
    """A bad entry ends the list, so the first decides."""
    first = listed.partition(",")[0].strip()
    if not re.fullmatch("[0-9]{1,9}", first):
        return not first.startswith("GPU-")
    try:
        nodes = [path.read_text().strip() for path in TOPOLOGY.glob("*/gpu_id")]
    except OSError:  # a container may not read those of other GPUs
        return False
    return 0 < sum(node != "0" for node in nodes) <= int(first)  # a CPU's is 0
