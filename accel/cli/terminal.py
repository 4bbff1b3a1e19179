"""What commands show while they work."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO, TypeVar

from tqdm import tqdm

from accel.utils.report import printable

TICK_SECONDS = 0.5
Item = TypeVar("Item")


def say(text: str, stream: TextIO, end: str = "\n") -> None:
    """At once, and whatever the stream's encoding."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream)
    stream.flush()


def progress(items: Iterable[Item], title: str, total: int, unit: str) -> Iterable[Item]:
    """With a bar, if a terminal shows it."""
    return tqdm(items, title, total, unit=unit, leave=False, disable=None)


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """A terminal shows the title and a running clock, for work that has no steps to count."""
    has_ended = threading.Event()
    look = {"bar_format": "{desc} [{elapsed}]", "leave": False, "disable": None}
    with tqdm(None, f"accel is {printable(title)}", **look) as clock:  # type: ignore[call-overload]

        def tick() -> None:
            while not has_ended.wait(TICK_SECONDS):
                clock.refresh()

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            ticker.join()


def quieten_transformers(keeps_progress: bool) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    if not keeps_progress:
        transformers.logging.disable_progress_bar()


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
