"""One variant's kernels on one device, and the packing of their parameters."""

import itertools
import struct
from functools import cache
from typing import NamedTuple

import torch

from accel.attn.cache import KVCache
from accel.attn.notice import compiling
from accel.attn.spec import AttentionSpec
from accel.attn.tensors import Result, aligned
from accel_cuda.kernels.hopper import driver
from accel_cuda.kernels.hopper.variant import Variant
from accel_cuda.kernels.nvrtc import cached_cubin
from accel_cuda.kernels.schedule import Geometry, reach
from accel_cuda.kernels.worklist import WorkList

LOG2_E = 1.4426950408889634
# The structures of layout.cuh and kernels.cu.
_CALL = struct.Struct("7P8i")
_OPERANDS = struct.Struct("2P7q6i2f")
_WRITE = struct.Struct("2P5q2P5qP2i")
MERGE_BLOCKS_PER_WORKER = 16

# Launches that may run at once need a counter each: one per stream, and one per captured launch.
STREAM_COUNTERS, COUNTERS = 1 << 12, 1 << 16
_new_stream_counter = itertools.cycle(range(STREAM_COUNTERS))
_new_graph_counter = itertools.cycle(range(STREAM_COUNTERS, COUNTERS))
_stream_counters: dict[int, int] = {}


class Work(NamedTuple):
    """The sizes of one launch. layout.cuh says which the kernels take from the work list."""

    items: int
    entries: int
    section: int
    merges: int
    slots: int
    sizes: tuple[int, int, int, int]  # Call.batch to Call.pieces
    listed: WorkList | None = None


class _Functions(NamedTuple):
    attend: driver.Function
    merge: driver.Function
    write: driver.Function


@cache
def _load(variant: Variant, device: torch.device) -> _Functions:
    with compiling(f"HOPPER_ATTN for head size {variant.head}"), torch.cuda.device(device):
        module = driver.load_module(cached_cubin(*variant.sources(), "sm_90a"))
        return _Functions(
            driver.Function(module, "attend", 128 * (variant.warpgroups + 1), variant.shared_bytes),
            driver.Function(module, "merge", 128),
            driver.Function(module, "write", 256),
        )


class Kernels:
    """Making one compiles it. Calls may come from several threads."""

    def __init__(self, spec: AttentionSpec, variant: Variant, device: torch.device) -> None:
        self._spec, self._device, self._index = spec, device, device.index
        self._functions, self._box = _load(variant, device), variant.box_keys
        self._workers = torch.cuda.get_device_properties(device).multi_processor_count
        self.geometry = Geometry(variant.tile_tokens, variant.tile_keys, self._workers)
        self._q_box = variant.box_tokens, variant.group
        self._left, self._right = reach(spec)
        self._scale = (spec.softcap or spec.scale) * LOG2_E
        self._cap_scale = spec.scale / (spec.softcap or 1)
        self._merge_rows = -(-spec.num_heads * spec.value_head_size // (4 * 128))

    def attend(
        self,
        work: Work,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._device):
                return self.attend(work, q, k, v, mask, sinks, out)
        spec, (items, entries, section, merges, slots, sizes, listed) = self._spec, work
        q_at, q_strides, v_at, v_shape, v_strides = (
            q.data_ptr(), q.stride(), v.data_ptr(), v.shape, v.stride()
        )  # fmt: skip
        k_map = driver.tensor_map(k.data_ptr(), k.shape, k.stride(), self._box)
        v_map = driver.tensor_map(v_at, v_shape, v_strides, self._box)
        q_map = driver.tensor_map(q_at, q.shape, q_strides, *self._q_box)
        if not (q_map and k_map and v_map):
            return self.attend(work, aligned(q), aligned(k), aligned(v), mask, sinks, out)

        if out is None:
            is_like_q = spec.value_head_size == spec.head_size and q.is_contiguous()
            out = torch.empty_like(q) if is_like_q else q.new_empty(*q.shape[:-1], v_shape[-1])
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if spec.return_lse else None
        partials_at = partial_lses_at = mask_at = mask_stride = 0
        if slots:
            rows = slots * spec.num_heads
            partials = q.new_empty(rows * (spec.value_head_size + 1), dtype=torch.float32)
            partials_at = partials.data_ptr()
            partial_lses_at = partials_at + 4 * rows * spec.value_head_size
        if mask is not None:
            if mask.shape[3] != v_shape[1] or mask.stride(3) != 1:
                mask = mask[:, 0, 0].expand(-1, v_shape[1]).contiguous()
            mask_at, mask_stride = mask.data_ptr(), mask.stride(0) * (mask.shape[0] > 1)
        if sinks is not None:
            sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        work_at = merges_at = blocks_at = 0
        if listed is not None:
            listed.use_on(stream)
            work_at, merges_at, blocks_at = (
                listed.buffer.data_ptr(),
                listed.merges_at,
                listed.blocks_at,
            )

        call = _CALL.pack(
            q_at, out.data_ptr(), 0 if lse is None else lse.data_ptr(),
            0 if sinks is None else sinks.data_ptr(), partials_at, partial_lses_at, work_at,
            merges_at, blocks_at,
            spec.num_kv_heads, sinks is not None and sinks.dtype is torch.float32, *sizes,
        )  # fmt: skip
        operands = _OPERANDS.pack(
            v_at, mask_at,
            q_strides[0], q_strides[-3], q_strides[-2],
            v_strides[0], v_strides[-3], v_strides[-2], mask_stride,
            v_shape[0], self._left, self._right, _counter(stream) if items > self._workers else 0,
            entries, section, self._scale, self._cap_scale,
        )  # fmt: skip
        blocks = min(items, self._workers)
        self._functions.attend.launch(blocks, 1, stream, q_map + k_map + v_map + call + operands)
        if merges:
            most = MERGE_BLOCKS_PER_WORKER * self._workers // self._merge_rows + 1
            self._functions.merge.launch(min(merges, most), self._merge_rows, stream, call)
        return out, lse

    def write(self, listed: WorkList, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._device):
                return self.write(listed, k, v, cache)
        k, v, keys, values = aligned(k), aligned(v), cache.key, cache.value
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        listed.use_on(stream)
        parameter = _WRITE.pack(
            k.data_ptr(), keys.data_ptr(), *k.stride()[:2], *keys.stride()[:3],
            v.data_ptr(), values.data_ptr(), *v.stride()[:2], *values.stride()[:3],
            listed.buffer.data_ptr() + 4 * listed.slots_at, k.shape[1], cache.num_blocks,
        )  # fmt: skip
        return self._functions.write.launch(k.shape[0], 1, stream, parameter)


def _counter(stream: int) -> int:
    if torch._C._cuda_isCurrentStreamCapturing():
        return next(_new_graph_counter)
    if stream not in _stream_counters:
        _stream_counters[stream] = next(_new_stream_counter)
    return _stream_counters[stream]
