"""The NVIDIA platform. Detection imports no kernel package and starts no CUDA."""

import os

PLATFORM_CLASS = "accel_cuda.platform.CudaPlatform"


def detect() -> str | None:
    import torch

    from accel_cuda import cards

    return PLATFORM_CLASS if torch.version.cuda and cards.count() else None


def why_absent() -> str:
    import torch

    from accel_cuda import nvml
    from accel_cuda.visibility import VISIBLE_DEVICES

    has_gpu = nvml.has_gpu()
    if not torch.version.cuda:
        found = "an NVIDIA GPU is present, but" if has_gpu else "no NVIDIA GPU was found, and"
        return f"{found} torch {torch.__version__} is a CPU build, without CUDA"
    if VISIBLE_DEVICES in os.environ:
        return f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]!r} leaves no GPU visible"
    if has_gpu:
        return "an NVIDIA GPU is present, but its driver does not answer; try nvidia-smi"
    return "no NVIDIA GPU was found"
