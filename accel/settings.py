"""The environment variables that accel reads. An empty one counts as unset."""

import difflib
import logging
import os
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path

PLATFORM = "ACCEL_PLATFORM"
ATTENTION_BACKEND = "ACCEL_ATTENTION_BACKEND"
SIMULATE = "ACCEL_SIMULATE"
CACHE_DIR = "ACCEL_CACHE_DIR"
GAUDI = (
    "MERGED_PREFILL",
    *(f"HPU_MAX_{x}" for x in ("PROMPTS", "TOKENS", "MODEL_LEN", "SEQUENCES")),
)
KNOWN = (PLATFORM, ATTENTION_BACKEND, SIMULATE, CACHE_DIR, *(f"ACCEL_{name}" for name in GAUDI))


def read(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def simulated() -> tuple[str, str]:
    """The platform and the version in `ACCEL_SIMULATE`. Either may be empty."""
    platform, _, version = (read(SIMULATE) or "").partition(":")
    return platform.strip().lower(), version.strip()


@cache
def warn_of_misspellings() -> None:
    """Once a process. A name that is near none of ours may be a plugin's."""
    stems = {name.removeprefix("ACCEL_"): name for name in KNOWN}
    for name in os.environ:
        if name.upper().startswith("ACCEL_") and name not in KNOWN:
            stem = name.upper().removeprefix("ACCEL_")
            for near in difflib.get_close_matches(stem, stems, n=1, cutoff=0.55):
                logging.getLogger("accel").warning(
                    "accel ignores %r; did you mean %s?", name, stems[near]
                )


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
