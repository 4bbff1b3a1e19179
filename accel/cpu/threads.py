"""torch's own OpenMP threads. They spin after each operator, so a second pool would fight them."""

import ctypes
import os
from functools import cache

import torch

_FIRST_PROCESS = os.getpid()


def run_on_team() -> int | None:
    """The address of `GOMP_parallel`. With `None` the kernel starts threads of its own."""
    # A fork keeps the runtime's record of its threads but not the threads, and it would hang.
    return _entry() if os.getpid() == _FIRST_PROCESS else None


@cache
def _entry() -> int | None:
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
