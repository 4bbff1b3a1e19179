"""The counters of the loaded mock."""

import ctypes
import sys


def counter(name):
    """`waits` or `launches`; read and set its `value`."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libascendcl.so"), f"mock_{name}")


def is_loaded():
    return "tests.npu.cann.plugin" in sys.modules
