"""Huawei Ascend. This module only detects: it imports neither the platform nor torch_npu."""

import importlib.util
import os

from accel_npu.device import nodes

PLATFORM_CLASS = "accel_npu.platform.NpuPlatform"
BACKEND_NAMES = ("ASCEND_FIA", "ASCEND_ATB", "ASCEND_FUSION")
HAS_STAND_IN = True
VISIBLE_DEVICES = nodes.VISIBLE_DEVICES
_STAND_IN_CLASS = "accel_npu.standin.platform.StandInPlatform"
_INSTALL_CANN = (
    "install CANN (Ascend-cann-toolkit and the kernels package for this chip) "
    "and run `source set_env.sh` in its folder"
)


def detect() -> str | None:
    from accel.plugin import settings

    if settings.simulated()[0] == "npu":
        return _STAND_IN_CLASS
    return PLATFORM_CLASS if nodes.visible_count(nodes.count()) and _has_torch_npu() else None


def why_hidden() -> str:
    present = nodes.count()
    return nodes.why_hidden(present) if present and not nodes.visible_count(present) else ""


def why_absent() -> str:
    if nodes.count():
        return why_hidden() or (
            'an Ascend device is present, but torch-npu is not installed; pip install ".[npu]"'
        )
    reason = f"there is no device node {nodes.FOLDER}/davinci<n>"
    if _has_torch_npu() and not os.environ.get("ASCEND_HOME_PATH"):
        return f"{reason}, and torch-npu is installed without CANN; {_INSTALL_CANN}"
    return reason


def _has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None
