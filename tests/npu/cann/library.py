"""The counters of the loaded mock."""

import ctypes


def counter(name):
    """`waits` or `launches`; read and set its `value`."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libascendcl.so"), f"mock_{name}")
