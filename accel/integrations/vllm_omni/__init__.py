"""accel as vLLM-Omni's diffusion attention backend `ACCEL`. See docs/vllm-omni.md.

vLLM-Omni imports this module in each of its processes, so the rest loads only once it is chosen.
"""

from typing import Any

from accel.integrations.engines import Engine

__all__ = ["register"]

NAME = "ACCEL"
ENGINE = Engine(title="vLLM-Omni", package="vllm_omni", oldest="0.30", newest="0.30")


def register() -> None:
    """The entry point. It adds a name to the registry, and takes the place of no other backend."""
    try:
        from aenum import extend_enum  # with which vLLM-Omni itself extends vLLM's enums
        from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
    except ImportError as error:
        ENGINE.warn_not_offered(error)
        return
    if NAME not in DiffusionAttentionBackendEnum.__members__:
        extend_enum(DiffusionAttentionBackendEnum, NAME, f"{__name__}.AccelBackend")


def __getattr__(name: str) -> Any:
    if name != "AccelBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = globals()[name] = ENGINE.load(f"{__name__}.backend").AccelBackend
    return backend
