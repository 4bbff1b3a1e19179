"""The kernel's shared library: built once for a machine, and loaded once in a process."""

import ctypes
import os
import tempfile
import threading
from ctypes import POINTER, c_bool, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path

from accel.cpu.compiler import Compiler, system_compiler
from accel.cpu.params import Call, Layer, Step, Tensor
from accel.errors import BuildError
from accel.utils.jit import cached_binary, compiling

SOURCE = Path(__file__).with_name("csrc") / "attention.cpp"
_lock = threading.Lock()


def library() -> ctypes.CDLL:
    with _lock:
        loaded = _library_or_error()
    if isinstance(loaded, str):
        raise BuildError(loaded)
    return loaded


def build(compiler: Compiler) -> ctypes.CDLL:
    sources = [path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    loaded = _load(cached_binary(repr((compiler, sources)), partial(compiler.build, SOURCE)))
    layer, tensor = POINTER(Layer), POINTER(Tensor)
    loaded.attend.argtypes, loaded.attend.restype = (layer, POINTER(Step), POINTER(Call)), c_bool
    loaded.write_cache.argtypes = layer, tensor, tensor, c_int64, c_void_p, c_int64, c_int64
    loaded.write_cache.restype = None
    return loaded


@cache
def _library_or_error() -> ctypes.CDLL | str:
    """A failure is kept too, or each layer would wait for the compiler to fail again."""
    try:
        with compiling("its CPU attention kernel"):
            if (compiler := system_compiler()) is None:
                raise FileNotFoundError("there is no C++ compiler")
            return build(compiler)
    except BuildError as error:
        return str(error)


def _load(binary: bytes) -> ctypes.CDLL:
    """From memory where possible, as a folder may be read-only or forbid running its files."""
    if hasattr(os, "memfd_create"):
        # It stays open, since the loader would take a later file of the same number for this one.
        path = Path(f"/proc/self/fd/{os.memfd_create('accel')}")
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "library.so")).write_bytes(binary)
        return ctypes.CDLL(str(path))


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()  # its holder did not come along


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
