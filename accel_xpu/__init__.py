"""Intel GPUs, through an XPU build of torch. This module only detects."""

import os
from pathlib import Path

PLATFORM_CLASS = "accel_xpu.platform.XpuPlatform"
BACKEND_NAMES = ("TRITON_ATTN",)
VISIBLE_DEVICES = "ZE_AFFINITY_MASK"
SELECTOR = "ONEAPI_DEVICE_SELECTOR"  # SYCL's own filter
DEVICE_NODES = Path("/dev/dri")
DEVICE_FACTS = Path("/sys/class/drm")
INTEL = "0x8086"


def detect() -> str | None:
    import torch

    if torch.xpu.is_available():
        return PLATFORM_CLASS
    # A GPU that nobody hid counts even if it does not work, so that the user hears the cause.
    return PLATFORM_CLASS if torch.version.xpu and gpu_nodes() and not why_hidden() else None


def why_hidden() -> str:
    import torch

    if not torch.version.xpu or not (count := len(gpu_nodes())) or torch.xpu.is_available():
        return ""
    mask = os.environ.get(VISIBLE_DEVICES, "").strip()  # an empty one hides nothing
    cards = {entry.partition(".")[0].strip() for entry in mask.split(",")}
    if mask and cards.isdisjoint(map(str, range(count))):
        return f"an Intel GPU is present, but {VISIBLE_DEVICES}={mask!r} leaves none visible"
    if selector := os.environ.get(SELECTOR):
        return f"an Intel GPU is present, but none shows under {SELECTOR}={selector!r}"
    return ""


def why_absent() -> str:
    import torch

    if torch.version.xpu:
        return why_hidden() or f"no Intel GPU was found in {DEVICE_NODES}"
    found = "an Intel GPU is present, but" if gpu_nodes() else "no Intel GPU was found;"
    return f"{found} torch {torch.__version__} is not an XPU build"


def gpu_nodes() -> list[Path]:
    """Intel's render nodes, whether or not a library can reach them."""
    vendors = {x: DEVICE_FACTS / x.name / "device/vendor" for x in DEVICE_NODES.glob("renderD*")}
    return [x for x, file in vendors.items() if file.exists() and file.read_text().strip() == INTEL]
