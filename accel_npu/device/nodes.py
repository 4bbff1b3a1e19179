"""Counting devices from the driver's nodes, which starts nothing."""

import os
import re
from pathlib import Path

FOLDER = Path("/dev")
VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"


def count() -> int:
    """`davinci_manager` is a control node, so only digits count."""
    return sum(bool(re.fullmatch("davinci[0-9]+", node.name)) for node in FOLDER.glob("davinci*"))


def visible_count(present: int) -> int:
    """How many of them the vendor's runtime will show, by its rules for the variable."""
    listed = os.environ.get(VISIBLE_DEVICES)
    if listed is None:
        return present
    readable = re.match("([0-9]{1,100}(,[0-9]{1,100})*)?", listed)
    ids = [int(text) for text in re.findall("[0-9]+", readable[0] if readable else "")]
    for i, device in enumerate(ids):
        if i and device <= ids[i - 1]:
            return 0
        if device >= present:
            return i
    return len(ids)


def why_hidden(present: int) -> str:
    return (
        f"{VISIBLE_DEVICES}={os.environ.get(VISIBLE_DEVICES)!r} hides every Ascend device; "
        f"list ids from 0 to {present - 1} in ascending order, with commas and no spaces"
    )
