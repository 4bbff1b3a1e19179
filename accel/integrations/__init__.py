"""accel inside other libraries. Each module is imported on first use, with its library."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("diffusers", "transformers", "vllm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
