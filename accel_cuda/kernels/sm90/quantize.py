"""When a dense call is multiplied in 8 bits, and the launches that quantise its keys and values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accel import AttentionSpec
from accel.plugin import BatchDescriptor, MaskKind
from accel_cuda.jit import driver, runtime
from accel_cuda.kernels.sm90.params import QUANTIZE_PARAMS, QUANTIZED
from accel_cuda.kernels.sm90.tma import tensor_map
from accel_cuda.kernels.sm90.traits import TILE_KEYS
from accel_cuda.kernels.strides import View, paged_cache

CHANNELS = 128  # of a quantised key or value
THREADS, CTAS_PER_SM = 256, 3
MAX_PARTS = 64  # of one head's keys; each CTA reads the statistics of all
STATISTICS_BYTES = 2064  # of `HeadStatistics`; `PartStatistics` is smaller
# Below these, quantising and the shorter jobs' rescales cost more than the products save.
MIN_ROWS = 16_384  # of queries that see a key, on average
MIN_KEYS = 12_288  # that a query sees, on average
MIN_HEAD_SIZE = 104


def gains_in_8_bits(spec: AttentionSpec, descriptor: BatchDescriptor) -> bool:
    """With narrower heads or a score hook, the softmax takes longer than the products."""
    sizes = spec.head_size, spec.value_head_size
    if spec.matmul_dtype is None or not all(MIN_HEAD_SIZE <= size <= CHANNELS for size in sizes):
        return False
    hides_keys = spec.window or spec.chunk or spec.sparse_block or descriptor.mask != MaskKind.NONE
    if hides_keys or spec.softcap or spec.has_alibi:
        return False
    queries, keys = descriptor.max_query_len, descriptor.max_kv_len
    seen = keys
    if spec.is_causal:
        queries = min(queries, keys)
        seen = keys - queries // 2
    return seen >= MIN_KEYS and queries * spec.group_size * seen >= MIN_ROWS * keys


class Quantizer:
    def __init__(self, module: Any) -> None:
        names = "measure", "quantize"
        self._kernels = [driver.Kernel(module, name, THREADS, pdl=True) for name in names]

    @contextmanager
    def quantize(self, k: View, v: View, sms: int, stream: int) -> Iterator[tuple[bytes, ...]]:
        """Gives the last fields of `TileParams`, for a launch on the same stream."""
        batch, keys, kv_heads, _ = k[1]
        heads, kv_tiles = batch * kv_heads, -(-keys // TILE_KEYS)
        parts = max(1, min(CTAS_PER_SM * sms // heads, kv_tiles, MAX_PARTS))
        head_bytes = kv_tiles * TILE_KEYS * CHANNELS
        values = heads * head_bytes
        statistics = 2 * values
        part_statistics = statistics + heads * STATISTICS_BYTES
        key_scales = part_statistics + heads * parts * STATISTICS_BYTES
        at = runtime.allocate(key_scales + 4 * heads * kv_tiles, stream)

        def tiles(address: int, row_bytes: int) -> bytes:
            shape = batch, head_bytes // row_bytes, kv_heads, row_bytes
            view = address, shape, (kv_heads * head_bytes, row_bytes, head_bytes, 1)
            return tensor_map(view, TILE_KEYS * CHANNELS // row_bytes, 0, 1, row_bytes)

        try:
            scales = QUANTIZED.pack(at + statistics, at + key_scales, kv_tiles)
            params = QUANTIZE_PARAMS.pack(
                scales, paged_cache(k), paged_cache(v), kv_heads, keys,
                at + part_statistics, at, at + values,
            )  # fmt: skip
            for kernel in self._kernels:
                kernel.launch(heads, parts, stream, params)
            yield tiles(at, CHANNELS), tiles(at + values, TILE_KEYS), b"", b"", scales
        finally:
            runtime.free(at)
