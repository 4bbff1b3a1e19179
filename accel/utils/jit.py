"""Telling the user about a compile, and keeping its result for the next process."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from torch import OutOfMemoryError

from accel import settings
from accel.errors import AccelError, BuildError, one_line
from accel.utils import files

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


def cached_binary(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from the cache folder if it has run for this `recipe` before.

    A stored file is its content's hash and then the content, so damage only costs a compile.
    """
    path = settings.cache_dir() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()}.v1"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    binary = build()
    try:
        files.write_atomically(path, hashlib.sha256(binary).digest() + binary)
    except OSError as error:
        logger.warning("accel cannot keep a compiled kernel for next time: %s", error)
    return binary
