"""The installed platforms, and what each one's light module declares.

An entry point in the group `accel.platforms` names a light function that returns the dotted path
of a platform class, or `None` if its device is not here. Its module may also define:

    why_absent()     the reason for `None`, for messages
    PLATFORM_CLASS   the class's dotted path, for `accel explain --device`
    DEVICE_TYPE      of its tensors, if that is not the platform's name
    BACKEND_NAMES    its backends, so that another platform does not take them for typos
    VARIABLES        the `ACCEL_` variables that it reads, so that misspellings are reported
    COMMANDS         each `accel` command's module, with `add_arguments(parser)` and `run(args)`
    HAS_STAND_IN     true if `ACCEL_SIMULATE` may name it
    VISIBLE_DEVICES  the variable that can hide its devices
    why_hidden()     what to say when that variable hides them all, else an empty string
"""

import sys
import tomllib
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

GROUP = "accel.platforms"


@cache
def installed() -> dict[str, EntryPoint]:
    found = (*_in_source_tree(), *entry_points(group=GROUP))
    return {point.name.lower(): point for point in found}


def declared(platform: str, name: str) -> Any:
    """What one platform's module defines under this name, or `None`."""
    detect = installed()[platform].load()
    return getattr(sys.modules.get(detect.__module__), name, None)


def declared_by_all(name: str) -> dict[str, Any]:
    """The same for each platform that defines it."""
    values = {}
    for platform in installed():
        with suppress(Exception):  # detection reports a broken one
            values[platform] = declared(platform, name)
    return {platform: value for platform, value in values.items() if value}


def backend_names() -> list[str]:
    return [name for names in declared_by_all("BACKEND_NAMES").values() for name in names]


def _in_source_tree() -> list[EntryPoint]:
    """A checkout that was never installed has no metadata, only the file that it comes from."""
    try:
        text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
        listed = tomllib.loads(text)["project"]["entry-points"][GROUP]
    except (OSError, ValueError, KeyError):
        return []
    return [EntryPoint(name, value, GROUP) for name, value in listed.items()]
