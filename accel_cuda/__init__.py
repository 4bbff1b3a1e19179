"""The NVIDIA platform. Detection imports no kernel package and starts no CUDA."""

import os

import torch

from accel_cuda import cards, nvml
from accel_cuda.visibility import VISIBLE_DEVICES

PLATFORM_CLASS = "accel_cuda.platform.CudaPlatform"


def detect() -> str | None:
    if not torch.version.cuda:
        return None
    # A GPU that nobody hid counts even if its driver is broken, so that the user hears the cause.
    is_here = cards.count() or (VISIBLE_DEVICES not in os.environ and nvml.has_gpu())
    return PLATFORM_CLASS if is_here else None


def why_absent() -> str:
    reasons = []
    if VISIBLE_DEVICES in os.environ and not cards.count():
        reasons.append(f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]!r} leaves no GPU visible")
    if not torch.version.cuda:
        reasons.append(f"torch {torch.__version__} is a CPU build, without CUDA")
    found = "an NVIDIA GPU is present, but " if nvml.has_gpu() else "no NVIDIA GPU was found; "
    return (found + " and ".join(reasons)).removesuffix("; ")
