"""The CUDA driver, through cuda-bindings.

The launch and a plan's upload go through ctypes, which costs less at each step. So does the
encoding of a tensor map, whose result cuda-bindings does not align as the driver requires.
"""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char, c_char_p, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy.typing as npt
import torch

from accel_cuda.jit import runtime

# CUlaunchConfig: grid, block, shared memory, stream, attributes and their count.
_LAUNCH_CONFIG = struct.Struct("3I3IIPPI4x")
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


@cache
def _cuda() -> Any:
    from cuda.bindings import driver  # late, as planning on the CPU works without it

    return driver


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _through_ctypes(name: str) -> Any:
    """The driver's function, which returns its status in a tuple, as those of cuda-bindings do."""
    function: Any = _library()[name]
    function.errcheck = lambda status, *_: (status,)
    return function


def _call(function: Any, *arguments: Any) -> list[Any]:
    """Calls the driver on torch's current device, and returns the results after the status."""
    status, *results = function(*arguments)
    if not status:
        return results
    cuda = _cuda()
    if status == cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # torch has not used this thread yet
        _, device = cuda.cuDeviceGet(runtime.current_device())
        _, context = cuda.cuDevicePrimaryCtxRetain(device)
        cuda.cuCtxSetCurrent(context)
        status, *results = function(*arguments)
    if status:
        status = cuda.CUresult(status)
        is_memory = status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        error = torch.OutOfMemoryError if is_memory else RuntimeError
        raise error(f"{function.__name__} failed with {status.name}")
    return results


def load_module(cubin: bytes) -> Any:
    return _call(_cuda().cuModuleLoadData, cubin)[0]


def address_of(module: Any, variable: str) -> int:
    return int(_call(_cuda().cuModuleGetGlobal, module, variable.encode())[0])


def copy_to_device(address: int, values: npt.NDArray[Any], stream: int) -> None:
    """Up to 64 KiB, CUDA takes the values at once and does not wait for the stream."""
    host, size = byref(c_char.from_buffer(values.data)), c_size_t(values.nbytes)
    _call(_through_ctypes("cuMemcpyHtoDAsync_v2"), c_size_t(address), host, size, c_void_p(stream))


def capture_id(stream: int) -> int:
    """The id of the graph that the stream is being captured into, unique in this process."""
    _, number, *_ = _call(_cuda().cuStreamGetCaptureInfo, stream)
    return int(number)


@contextmanager
def keeping_dependencies(stream: int) -> Iterator[None]:
    """What a graph captures after this block also waits directly for what it captured before."""
    _, _, _, nodes, *_ = _call(_cuda().cuStreamGetCaptureInfo, stream)
    handles = struct.pack(f"{len(nodes)}P", *map(int, nodes))
    yield
    # cuda-bindings 12 and 13 differ in this function's arguments. The driver's own does not.
    add = _through_ctypes("cuStreamUpdateCaptureDependencies")
    _call(add, c_void_p(stream), handles, c_size_t(len(nodes)), 0)


@cache
def _tensor_map_options(itemsize: int, box_bytes: int, fetched_bytes: int) -> tuple[int, ...]:
    cuda = _cuda()
    return (
        int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}")),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_bytes}B")),
        int(
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched_bytes}B")
        ),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


def encode_tensor_map(
    address: int,
    sizes: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    itemsize: int,
) -> bytes:
    """A TMA descriptor whose swizzle is as wide as a box's row. Axes run innermost first."""
    # Fetching 256 bytes at a time costs an H200 a tenth of its bandwidth. But where rows of keys
    # and values take 128 bytes in turn, as in vLLM's cache, it keeps their reads together.
    fetched = 256 if sizes[0] * itemsize == 128 and min(byte_strides) == 256 else 128
    data_type, *options = _tensor_map_options(itemsize, box[0] * itemsize, fetched)
    rank, room = len(sizes), ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_ALIGNMENT
    _call(
        _through_ctypes("cuTensorMapEncodeTiled"),
        c_void_p(start),
        data_type,
        rank,
        c_void_p(address),
        struct.pack(f"{rank}Q", *sizes),
        struct.pack(f"{rank - 1}Q", *byte_strides),
        struct.pack(f"{rank}I", *box),
        struct.pack("I", 1) * rank,
        *options,
    )
    return ctypes.string_at(start, TENSOR_MAP_BYTES)


@cache
def _pdl_attribute() -> Any:
    """Launches hold its address, so the cache keeps it alive."""
    cuda = _cuda()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class Kernel:
    """A kernel whose one parameter is a struct. With `pdl`, it may overlap the kernel before it."""

    def __init__(
        self, module: Any, name: str, threads: int, shared_bytes: int = 0, *, pdl: bool
    ) -> None:
        cuda = _cuda()
        (function,) = _call(cuda.cuModuleGetFunction, module, name.encode())
        if shared_bytes:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
        self._handle, self._threads, self._shared = c_void_p(int(function)), threads, shared_bytes
        self._pdl, self._attribute = pdl, _pdl_attribute().getPtr()
        self._launch = _library().cuLaunchKernelEx

    def launch(self, grid_x: int, grid_y: int, stream: int, params: bytes) -> None:
        config = _LAUNCH_CONFIG.pack(
            grid_x, grid_y, 1, self._threads, 1, 1, self._shared, stream, self._attribute, self._pdl
        )
        arguments = config, self._handle, byref(c_char_p(params)), None
        if self._launch(*arguments):  # nothing was queued, so `_call` may try again
            _call(_through_ctypes("cuLaunchKernelEx"), *arguments)
