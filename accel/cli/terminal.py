"""What commands show while they work."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def say(text: str, stream: TextIO, end: str = "\n") -> None:
    """At once, and whatever the stream's encoding."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream)
    stream.flush()


def progress(items: Iterable[Item], title: str, total: int, unit: str) -> Iterable[Item]:
    """With a bar, if a terminal shows it."""
    return tqdm(items, title, total, unit=unit, leave=False, disable=None)


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        fact, _, advice = message.partition(". ")
        if message not in self._shown:
            tqdm.write(f"{fact}." if advice and advice in self._shown else message, sys.stderr)
            self._shown |= {message, advice}


@contextmanager
def notices() -> Iterator[None]:
    """Shows each of accel's messages once, above any bar, unless the program has its own log."""
    logger = logging.getLogger("accel")
    handler = logging.NullHandler() if logger.hasHandlers() else _Notices()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
