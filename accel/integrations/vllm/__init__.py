"""accel as vLLM's attention backend `CUSTOM`. See docs/from-vllm.md.

vLLM imports this module in each of its processes, so the rest loads only once it is chosen.
"""

import logging
from typing import Any

from accel.attn.capabilities import release
from accel.errors import UnsupportedError, one_line

__all__ = ["register"]

BACKEND_PATH = f"{__name__}.AccelBackend"
OLDEST, NEWEST = "0.32", "0.35"
logger = logging.getLogger("accel")


def register() -> None:
    """The entry point. It offers the backend, which runs only with `--attention-backend CUSTOM`."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError as error:  # raising would stop a vLLM that has no use for accel
        logger.warning("%s, so it offers no backend (%s)", _mismatch(), one_line(error))
        return
    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, BACKEND_PATH)
    elif (other := custom.get_path()) != BACKEND_PATH:
        logger.warning(
            "vLLM's attention backend CUSTOM is %s, and accel leaves it so; "
            "to serve with accel, load no other plugin that takes it: VLLM_PLUGINS=accel",
            other,
        )


def __getattr__(name: str) -> Any:
    if name != "AccelBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = release(_vllm_version())
    if found and found < release(OLDEST):
        raise UnsupportedError(f"{_mismatch()}; upgrade vLLM")
    if not found or found > release(NEWEST):
        logger.warning("%s; compare its results with those of vLLM's own backend", _mismatch())
    try:
        from accel.integrations.vllm.backend import AccelBackend
    except ImportError as error:
        raise UnsupportedError(f"{_mismatch()}: {one_line(error)}") from error
    globals()[name] = AccelBackend
    return AccelBackend


def _vllm_version() -> str:
    import vllm

    return vllm.__version__


def _mismatch() -> str:
    return f"accel is written for vLLM {OLDEST} to {NEWEST}, and this is {_vllm_version()}"
