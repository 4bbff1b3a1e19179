"""The CUDA driver's few calls that we need, through ctypes, which costs least per launch."""

import ctypes
import struct
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, lru_cache
from typing import Any

import numpy.typing as npt
import torch

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # a tensor's address, shape and strides
INVALID_CONTEXT, OUT_OF_MEMORY = 201, 2
MAX_DYNAMIC_SHARED_BYTES = 8  # a function attribute
UINT16, SWIZZLE_128_BYTES, FETCH_128_BYTES = 1, 3, 2
STRIDE_LIMIT = 1 << 39  # of a tensor map, in 16-bit elements
_LAUNCH_CONFIG = struct.Struct("7IPPI4x")
# One launch attribute: the kernel may start before the previous one has ended.
_START_EARLY = ctypes.create_string_buffer(struct.pack("I4xi60x", 6, 1))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    """On torch's current device."""
    function = getattr(_library(), name)
    status = function(*arguments)
    if status == INVALID_CONTEXT:  # a thread in which torch has not needed one yet
        context, device = c_void_p(), c_int()
        _library().cuDeviceGet(byref(device), torch.cuda.current_device())
        _library().cuDevicePrimaryCtxRetain(byref(context), device)
        _library().cuCtxSetCurrent(context)
        status = function(*arguments)
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        error = torch.OutOfMemoryError if status == OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")


def load_module(cubin: bytes) -> c_void_p:
    module = c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    return module


def copy_to_device(address: int, values: npt.NDArray[Any], stream: int) -> None:
    """Up to 64 KiB, CUDA takes the values at once and does not wait for the stream."""
    host, size = byref(c_char.from_buffer(values.data)), c_size_t(values.nbytes)
    _call("cuMemcpyHtoDAsync_v2", c_size_t(address), host, size, c_void_p(stream))


def capture_id(stream: int) -> int:
    """Of the graph that the stream is being captured into; no other in this process has it."""
    status, number = c_int(), c_size_t()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), *[None] * 3)
    return number.value


class Function:
    """A kernel whose one parameter is a structure."""

    def __init__(self, module: c_void_p, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._handle = c_void_p()
        _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
        if shared_bytes:
            _call("cuFuncSetAttribute", self._handle, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        self._threads, self._shared_bytes = threads, shared_bytes
        self._attributes, self._launch = ctypes.addressof(_START_EARLY), _library().cuLaunchKernelEx

    def launch(self, columns: int, rows: int, stream: int, parameter: bytes) -> None:
        config = _LAUNCH_CONFIG.pack(
            columns, rows, 1, self._threads, 1, 1, self._shared_bytes, stream, self._attributes, 1
        )
        arguments = config, self._handle, byref(c_char_p(parameter)), None
        if self._launch(*arguments):  # nothing was queued, so `_call` may try again
            _call("cuLaunchKernelEx", *arguments)


def can_copy(pointer: int, strides: tuple[int, ...]) -> bool:
    """`is_aligned` for 16-bit tensors of three or four axes, in a fraction of its time."""
    steps = strides[0] | strides[-3] | strides[-2]
    return not (pointer % 16 or steps % 8 or steps >= STRIDE_LIMIT or 0 in strides) and strides[-1] == 1


@lru_cache(4096)
def tensor_map(view: View, tokens: int, heads: int = 0) -> bytes:
    """How to copy a box, 64 columns wide, of a 16-bit `[outer, tokens, heads, size]` tensor.

    Coordinates run column, token, head, outer; given the box's `heads`, head comes before
    token. With three axes, `outer` is 1. The tensor is aligned.
    """
    pointer, shape, strides = view
    sizes = (1, *shape)[-4:]
    steps = [  # the stride of an axis of size 1 is never used, but the driver checks it
        step if size > 1 or (0 < step < STRIDE_LIMIT and step % 8 == 0) else sizes[3]
        for size, step in zip(sizes, (strides[0], *strides)[-4:], strict=True)
    ]
    order, box = ((2, 1, 0), (heads, tokens)) if heads else ((1, 2, 0), (tokens, 1))
    room = ctypes.create_string_buffer(192)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    _call(
        "cuTensorMapEncodeTiled",
        c_void_p(start),
        UINT16,
        4,
        c_size_t(pointer),
        struct.pack("4Q", sizes[3], *[sizes[axis] for axis in order]),
        struct.pack("3Q", *[2 * steps[axis] for axis in order]),
        struct.pack("4I", 64, *box, 1),
        struct.pack("4I", 1, 1, 1, 1),
        0,
        SWIZZLE_128_BYTES,
        FETCH_128_BYTES,  # fetching 256 at a time costs an H200 a tenth of its bandwidth
        0,
    )
    return ctypes.string_at(start, 128)
