"""Stores new keys and values in a paged cache with one launch, on compute capability 7.5 and up."""

import logging
from functools import cache as memoized
from functools import lru_cache

import torch

from accel import InvalidInputError, KVCache
from accel.plugin import BuildError, CacheWriter, compiling
from accel_cuda.jit import abi, driver, nvrtc, runtime
from accel_cuda.kernels.sources import read_sources

CHUNK_BYTES = 16  # what a thread copies at once
THREADS = 256

# Strides are in elements.
CACHE_STRIDES = abi.Struct("CacheStrides", block="i64", token="i64", head="i64")
CACHE_LAYOUT = abi.Struct(
    "CacheLayout",
    key_strides=CACHE_STRIDES,
    value_strides=CACHE_STRIDES,
    num_slots="i64",
    kv_heads="int",
)
NEW_ROWS = abi.Struct(
    "NewRows", source="const u8*", cache="u8*", token_stride="i64", head_stride="i64"
)
PARAMS = abi.Struct(
    "CacheWriteParams",
    CACHE_LAYOUT,
    k=NEW_ROWS,
    v=NEW_ROWS,
    slots="const void*",
    slot_stride="i64",
    slots_are_int64="int",
)
HEADERS = {
    "generated/cache_write_params.cuh": abi.header(CACHE_STRIDES, CACHE_LAYOUT, NEW_ROWS, PARAMS)
}
Sizes = tuple[int, ...]
logger = logging.getLogger("accel")


def writer_for(cache: KVCache) -> CacheWriter | None:
    """`None` leaves the write to torch's operators."""
    if not can_write(cache):
        return None
    stored = cache.format
    sizes = stored.block_size, stored.head_size, stored.value_head_size
    return write if _builds(stored.device.index, stored.dtype.itemsize, *sizes) else None


@memoized
def _builds(*arguments: int) -> bool:
    try:
        load(*arguments)
    except BuildError as error:
        logger.warning("accel writes to caches with torch's slower operators: %s", error)
        return False
    return True


def can_write(cache: KVCache) -> bool:
    """Whether each row of the cache is contiguous, aligned to 16 bytes and a multiple of them."""
    return all(
        x.data_ptr() % CHUNK_BYTES == 0 and _is_chunked(x.shape, x.stride(), x.itemsize)
        for x in (cache.key, cache.value)
    )


def write(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """Stores row `i` of `k` and `v` at `slots[i]`, or skips it if that is outside the cache.

    The caller has checked that `k` and `v` fit the cache and are no views of it, and that `slots`
    is a 1-D int32 or int64 tensor on its device, with at least as many rows.
    """
    keys, values = cache.key, cache.value
    index = keys.get_device()
    if runtime.current_device() != index:
        with torch.cuda.device(index):
            return write(cache, k, v, slots)
    if not (rows := k.shape[0]):
        return None
    itemsize, keys_at, values_at = keys.itemsize, keys.data_ptr(), values.data_ptr()
    writer = _writer(index, itemsize, keys.shape, keys.stride(), values.shape, values.stride())
    if writer is None or (keys_at | values_at) % CHUNK_BYTES:
        raise InvalidInputError(
            "the CUDA cache write needs contiguous rows that start and end on 16-byte boundaries"
        )
    kernel, layout = writer
    k_at, (k_token, k_head, k_column) = k.data_ptr(), k.stride()
    v_at, (v_token, v_head, v_column) = v.data_ptr(), v.stride()
    offsets = k_at | v_at | (k_token | k_head | v_token | v_head) * itemsize
    if offsets % CHUNK_BYTES or k_column != 1 or v_column != 1:
        k, v = (x.clone(memory_format=torch.contiguous_format) for x in (k, v))
        return write(cache, k, v, slots)
    params = PARAMS.pack(
        layout,
        NEW_ROWS.pack(k_at, keys_at, k_token, k_head),
        NEW_ROWS.pack(v_at, values_at, v_token, v_head),
        slots.data_ptr(),
        slots.stride()[0],
        slots.dtype is torch.int64,
    )
    return kernel.launch(rows, 1, runtime.current_stream(index), params)


def program(
    capability: tuple[int, int], itemsize: int, block_size: int, key_size: int, value_size: int
) -> nvrtc.Program:
    config = abi.config(
        threads=THREADS,
        element_bytes=itemsize,
        block_size=block_size,
        key_chunks=key_size * itemsize // CHUNK_BYTES,
        value_chunks=value_size * itemsize // CHUNK_BYTES,
    )
    source = config + '#include "common/cache_write.cu"\n'
    return nvrtc.Program(source, read_sources("common") | HEADERS, "sm_{}{}".format(*capability))


@memoized
def load(
    index: int, itemsize: int, block_size: int, key_size: int, value_size: int
) -> driver.Kernel:
    """Compiles the kernel for such caches on that device. Otherwise the first write does."""
    with compiling("the cache write"), torch.cuda.device(index):
        capability = torch.cuda.get_device_capability(index)
        cubin = nvrtc.cached_cubin(program(capability, itemsize, block_size, key_size, value_size))
        module = driver.load_module(cubin)
        return driver.Kernel(module, "cache_write", THREADS, pdl=capability >= (9, 0))


@lru_cache(256)
def _writer(
    index: int, itemsize: int, k_shape: Sizes, k_strides: Sizes, v_shape: Sizes, v_strides: Sizes
) -> tuple[driver.Kernel, bytes] | None:
    """The kernel and the packed `CacheLayout` for a cache, if it can be written."""
    if not (
        _is_chunked(k_shape, k_strides, itemsize) and _is_chunked(v_shape, v_strides, itemsize)
    ):
        return None
    blocks, block_size, kv_heads, key_size = k_shape
    strides = (CACHE_STRIDES.pack(*each[:3]) for each in (k_strides, v_strides))
    layout = CACHE_LAYOUT.pack(*strides, blocks * block_size, kv_heads)
    return load(index, itemsize, block_size, key_size, v_shape[3]), layout


def _is_chunked(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    used = [stride for size, stride in zip(shape[:3], strides[:3], strict=True) if size > 1]
    return strides[3] == 1 and all(n * itemsize % CHUNK_BYTES == 0 for n in (shape[3], *used))
