"""Stores new keys and values in a paged cache with one launch, on compute capability 7.5 and up.

For an 8-bit cache, the same launch quantises them.
"""

import logging
from functools import cache as memoized
from functools import lru_cache

import torch

from accel import AttentionSpec, InvalidInputError, KVCache
from accel.plugin import BuildError, CacheWriter, Feature, compiling
from accel_cuda.jit import abi, driver, nvrtc, runtime
from accel_cuda.kernels.sources import read_sources

FEATURES = Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.LATENT
CHUNK_BYTES = 16  # what a thread copies at once
QUANTIZED_CHUNK = 8  # the elements that it quantises at once
# Rows of any other type are already the cache's.
ROW_TYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.float64: 4}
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
    "NewRows",
    source="const u8*",
    cache="u8*",
    token_stride="i64",
    head_stride="i64",
    scale="const float*",
    scale_stride="i64",
)
PARAMS = abi.Struct(
    "CacheWriteParams",
    CACHE_LAYOUT,
    k=NEW_ROWS,
    v=NEW_ROWS,
    slots="const void*",
    slot_stride="i64",
    slots_are_int64="int",
    row_type="int",
)
HEADERS = {
    "generated/cache_write_params.cuh": abi.header(CACHE_STRIDES, CACHE_LAYOUT, NEW_ROWS, PARAMS)
}
_UNALIGNED = "the CUDA cache write needs contiguous rows that start and end on 16-byte boundaries"
Sizes = tuple[int, ...]
logger = logging.getLogger("accel")


def writer_for(cache: KVCache) -> CacheWriter | None:
    """`None` leaves the write to torch's operators."""
    if not can_write(cache):
        return None
    stored = cache.format
    sizes = stored.block_size, stored.head_size, stored.value_head_size or 0
    return write if _builds(stored.device.index, stored.dtype, *sizes) else None


@memoized
def _builds(index: int, dtype: torch.dtype, *sizes: int) -> bool:
    try:
        load(index, dtype.itemsize, *sizes, is_int8=dtype is torch.int8)
    except BuildError as error:
        logger.warning("accel writes to caches with torch's slower operators: %s", error)
        return False
    return True


def can_write(cache: KVCache) -> bool:
    """Whether each row of the cache is contiguous, aligned to 16 bytes and a multiple of them."""
    return all(
        x.data_ptr() % CHUNK_BYTES == 0 and _is_chunked(x.shape, x.stride(), x.itemsize)
        for x in (cache.key, cache.value)
        if x is not None
    )


def prepare(spec: AttentionSpec, block_size: int, device: torch.device) -> None:
    """Compiles the kernel for this spec's caches. Otherwise the first write does."""
    sizes = block_size, spec.head_size, 0 if spec.latent else spec.value_head_size
    dtype = spec.kv_dtype or spec.dtype
    load(device.index, dtype.itemsize, *sizes, is_int8=dtype is torch.int8)


def write(cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor) -> None:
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
    value_layout = () if v is None else (values.shape, values.stride())
    kernel, layout = _writer(index, keys.dtype, keys.shape, keys.stride(), *value_layout)
    # The names keep any copies alive until the launch.
    k, new_keys = _new_rows(k, keys, cache.key_scale)
    v, new_values = (None, b"") if v is None else _new_rows(v, values, cache.value_scale)
    params = PARAMS.pack(
        layout, new_keys, new_values,
        slots.data_ptr(), slots.stride()[0], slots.dtype is torch.int64, ROW_TYPES.get(k.dtype, 0),
    )  # fmt: skip
    return kernel.launch(rows, 1, runtime.current_stream(index), params)


def program(
    capability: tuple[int, int],
    itemsize: int,
    block_size: int,
    key_size: int,
    value_size: int,
    *,
    is_int8: bool = False,
) -> nvrtc.Program:
    """A latent cache has a `value_size` of 0."""
    chunk = QUANTIZED_CHUNK if itemsize == 1 else CHUNK_BYTES // itemsize
    config = abi.config(
        threads=THREADS,
        element_bytes=itemsize,
        quantized=itemsize == 1,
        int8_cache=is_int8,
        block_size=block_size,
        key_chunks=key_size // chunk,
        value_chunks=value_size // chunk,
    )
    source = config + '#include "common/cache_write.cu"\n'
    return nvrtc.Program(source, read_sources("common") | HEADERS, "sm_{}{}".format(*capability))


@memoized
def load(
    index: int,
    itemsize: int,
    block_size: int,
    key_size: int,
    value_size: int,
    *,
    is_int8: bool = False,
) -> driver.Kernel:
    with compiling("the cache write"), torch.cuda.device(index):
        capability = torch.cuda.get_device_capability(index)
        source = program(capability, itemsize, block_size, key_size, value_size, is_int8=is_int8)
        module = driver.load_module(nvrtc.cached_cubin(source))
        return driver.Kernel(module, "cache_write", THREADS, pdl=capability >= (9, 0))


def _new_rows(
    rows: torch.Tensor, store: torch.Tensor, scale: torch.Tensor | None
) -> tuple[torch.Tensor, bytes]:
    """The rows, copied if they are not aligned, and their packed `NewRows`."""
    address, (token, head, column), store_at = rows.data_ptr(), rows.stride(), store.data_ptr()
    if store_at % CHUNK_BYTES:
        raise InvalidInputError(_UNALIGNED)
    if (address | (token | head) * rows.itemsize) % CHUNK_BYTES or column != 1:
        return _new_rows(rows.clone(memory_format=torch.contiguous_format), store, scale)
    if scale is None:
        return rows, NEW_ROWS.pack(address, store_at, token, head, 0, 0)
    scale_stride = scale.stride(0) if scale.numel() > 1 else 0
    return rows, NEW_ROWS.pack(address, store_at, token, head, scale.data_ptr(), scale_stride)


@lru_cache(256)
def _writer(
    index: int,
    dtype: torch.dtype,
    k_shape: Sizes,
    k_strides: Sizes,
    v_shape: Sizes = (0, 0, 0, 0),
    v_strides: Sizes = (0, 0, 0, 1),
) -> tuple[driver.Kernel, bytes]:
    """The kernel and the packed `CacheLayout` for a cache."""
    layouts = (k_shape, k_strides), (v_shape, v_strides)
    if not all(_is_chunked(*layout, dtype.itemsize) for layout in layouts):
        raise InvalidInputError(_UNALIGNED)
    blocks, block_size, kv_heads, key_size = k_shape
    strides = (CACHE_STRIDES.pack(*each[:3]) for each in (k_strides, v_strides))
    layout = CACHE_LAYOUT.pack(*strides, blocks * block_size, kv_heads)
    sizes = block_size, key_size, v_shape[3]
    return load(index, dtype.itemsize, *sizes, is_int8=dtype is torch.int8), layout


def _is_chunked(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    used = [stride for size, stride in zip(shape[:3], strides[:3], strict=True) if size > 1]
    return strides[3] == 1 and all(n * itemsize % CHUNK_BYTES == 0 for n in (shape[3], *used))
