"""What a command gives back: the same facts for programs and for people."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    text: str
    exit_code: int = 0


def printable(value: object) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
