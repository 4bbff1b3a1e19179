"""Telling the user about a compile, so that a long wait is never a mystery."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import OutOfMemoryError

from accel.errors import AccelError, BuildError, one_line

MOMENT_SECONDS = 1.0
logger = logging.getLogger("accel")


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Announces the block if it outlasts a moment, and turns its failure into a `BuildError`."""
    message = "accel is compiling %s. This happens once; backend.warm_up() does it in advance."
    timer = threading.Timer(MOMENT_SECONDS, logger.warning, (message, what))
    timer.daemon = True
    timer.start()
    try:
        yield
    except (AccelError, MemoryError, OutOfMemoryError):
        raise
    except Exception as error:  # compilers and their drivers fail in many ways
        raise BuildError(f"cannot build {what}: {one_line(error)}") from error
    finally:
        timer.cancel()
