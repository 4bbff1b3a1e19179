"""The environment variables that accel reads. An empty one counts as unset."""

import os
from pathlib import Path

PLATFORM = "ACCEL_PLATFORM"
ATTENTION_BACKEND = "ACCEL_ATTENTION_BACKEND"
CACHE_DIR = "ACCEL_CACHE_DIR"


def read(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def cache_dir() -> Path:
    """Where compiled kernels and tuning results are kept."""
    if chosen := read(CACHE_DIR):
        return Path(chosen).expanduser()
    return Path(read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "accel"
