"""accel as vLLM's attention backend `CUSTOM`. See docs/from-vllm.md.

vLLM imports this module in each of its processes, so the rest loads only once it is chosen.
"""

import logging
from typing import Any

from accel.integrations.engines import Engine

__all__ = ["register"]

BACKEND_PATH = f"{__name__}.AccelBackend"
ENGINE = Engine(title="vLLM", package="vllm", oldest="0.32", newest="0.35")
logger = logging.getLogger("accel")


def register() -> None:
    """The entry point. It offers the backend, which runs only with `--attention-backend CUSTOM`."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError as error:
        ENGINE.warn_not_offered(error)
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
    backend = globals()[name] = ENGINE.load(f"{__name__}.backend").AccelBackend
    return backend
