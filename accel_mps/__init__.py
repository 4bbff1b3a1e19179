"""Apple's GPUs, through Metal Performance Shaders. This module only detects."""

import sys
from platform import machine

PLATFORM_CLASS = "accel_mps.platform.MpsPlatform"


def detect() -> str | None:
    import torch

    # Apple silicon always has a GPU, so it counts even if torch cannot use it: the user hears why.
    has_gpu = torch.backends.mps.is_built() and _is_apple_silicon()
    return PLATFORM_CLASS if has_gpu or torch.backends.mps.is_available() else None


def why_absent() -> str:
    import torch

    if _is_apple_silicon():
        return f"an Apple GPU is present, but torch {torch.__version__} was built without MPS"
    return "this is not a Mac with Apple silicon"


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and machine() == "arm64"
