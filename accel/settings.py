"""The environment variables that accel reads. An empty one counts as unset."""

import difflib
import logging
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

PLATFORM = "ACCEL_PLATFORM"
ATTENTION_BACKEND = "ACCEL_ATTENTION_BACKEND"
SIMULATE = "ACCEL_SIMULATE"
CACHE_DIR = "ACCEL_CACHE_DIR"
OWN = (PLATFORM, ATTENTION_BACKEND, SIMULATE, CACHE_DIR)


def read(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def simulated() -> tuple[str, str]:
    """The platform and the version in `ACCEL_SIMULATE`. Either may be empty."""
    platform, _, version = (read(SIMULATE) or "").partition(":")
    return platform.strip().lower(), version.strip()


@cache
def warn_of_misspellings(of_vendors: Callable[[], Iterable[str]]) -> None:
    """Once a process. A name that is near no known one may be another program's."""
    others = [name for name in os.environ if name.upper().startswith("ACCEL_") and name not in OWN]
    known = (*OWN, *of_vendors()) if others else OWN
    stems = {name.removeprefix("ACCEL_"): name for name in known}
    for name in (name for name in others if name not in known):
        stem = name.upper().removeprefix("ACCEL_")
        for near in difflib.get_close_matches(stem, stems, n=1, cutoff=0.55):
            logging.getLogger("accel").warning(
                "accel ignores %r; did you mean %s?", name, stems[near]
            )


def cache_dir() -> Path:
    """Where compiled kernels and tuning results are kept."""
    if chosen := read(CACHE_DIR):
        return Path(chosen).expanduser()
    return Path(read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "accel"
