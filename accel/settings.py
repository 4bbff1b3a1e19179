"""The environment variables that accel reads. An empty one counts as unset."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

PLATFORM = "ACCEL_PLATFORM"
ATTENTION_BACKEND = "ACCEL_ATTENTION_BACKEND"
SIMULATE = "ACCEL_SIMULATE"
CACHE_DIR = "ACCEL_CACHE_DIR"


def read(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def watcher(variable: str) -> Callable[[], Hashable]:
    """A function whose result changes when the variable does, cheap enough for every call."""
    table = getattr(os.environ, "_data", None)  # `os.environ.get` takes a microsecond to miss
    if table is None:
        return partial(read, variable)
    return partial(table.get, os.environ.encodekey(variable))


def cache_dir() -> Path:
    """Where compiled kernels and tuning results are kept."""
    if chosen := read(CACHE_DIR):
        return Path(chosen).expanduser()
    return Path(read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "accel"
