"""What a command gives back: the same facts for programs and for people."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Controls, line breaks, overrides of direction, and undecoded bytes. Not what joins emoji.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    text: str
    exit_code: int = 0


def printable(value: object) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
