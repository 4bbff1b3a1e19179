"""The vendor's library: loading it, and asking what it came with."""

import importlib
from typing import Any

import torch

from accel import PlatformError
from accel.plugin import one_line
from accel_npu import _INSTALL_CANN
from accel_npu.device.machine import UNKNOWN_CANN, cann_release


def torch_npu() -> Any:
    """Imported on use, so that a machine without it can still explain an Ascend one."""
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:  # native libraries fail to load in many ways
        cause = one_line(error)
        # The advice leads, as a long message is cut short when it is quoted.
        if any(library in cause for library in ("libhccl", "libascend", "libacl")):
            raise PlatformError(f"torch-npu cannot find CANN; {_INSTALL_CANN} ({cause})") from error
        raise PlatformError(
            f"torch-npu does not load; install the release made for torch {torch.__version__} "
            f"and this CANN, beside a CPU build of torch ({cause})"
        ) from error


def is_capturing() -> bool:
    return bool(torch_npu().npu.is_current_stream_capturing())


def cann_version() -> str:
    """From the installer's record or, where that is missing, from CANN's own library."""
    utils = torch_npu().npu.utils  # importing it sets torch.version.cann
    version = str(getattr(torch.version, "cann", None))
    if cann_release(version) is None:
        try:
            version = str(utils.get_cann_version("CANN"))
        except RuntimeError:
            return UNKNOWN_CANN
    return version.strip() if cann_release(version) else UNKNOWN_CANN


def atb_fault() -> str | None:
    """The ATB operators exist without NNAL and fail on first use, so try one, with no work."""
    try:
        torch_npu()._npu_reshape_and_cache()
    except (OSError, AttributeError) as error:
        return (
            "NNAL is missing or does not match; install Ascend-cann-nnal for this CANN and run "
            f"`source set_env.sh` in its atb folder ({one_line(error)})"
        )
    except (RuntimeError, TypeError):  # it loaded, and wants its arguments
        pass
    return None
