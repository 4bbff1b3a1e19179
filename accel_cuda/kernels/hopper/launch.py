"""One variant's kernels on one device, and the packing of their parameters."""

import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from accel.attn.cache import KVCache
from accel.attn.notice import compiling
from accel.attn.spec import AttentionSpec
from accel.attn.tensors import Result
from accel_cuda.kernels import driver
from accel_cuda.kernels.driver import View
from accel_cuda.kernels.entries import Geometry, reach
from accel_cuda.kernels.hopper.counters import counter_set
from accel_cuda.kernels.hopper.tiling import token_steps
from accel_cuda.kernels.hopper.variant import CROWDS, MAX_WORKERS, TILE_KEYS, Variant
from accel_cuda.kernels.hopper.work import Work
from accel_cuda.kernels.nvrtc import cached_cubin
from accel_cuda.kernels.worklist import WorkList

LOG2_E = 1.4426950408889634
# The structures of layout.cuh, decode.cuh and kernels.cu.
_CALL = struct.Struct("7P8i")
_OPERANDS = struct.Struct("2P7q6i2f")
_DECODE = struct.Struct("P2q6i2f48x")
_WRITE = struct.Struct("2P5q2P5qP2i")
MERGE_BLOCKS = 16  # for each multiprocessor


class _Functions(NamedTuple):
    attend: driver.Function
    merge: driver.Function
    write: driver.Function
    decode: dict[int, driver.Function]  # by crowd
    empty: Callable[..., torch.Tensor]  # torch's quickest way to a tensor, which Inductor takes


@cache
def _load(variant: Variant, device: torch.device) -> _Functions:
    with compiling(f"HOPPER_ATTN for head size {variant.head}"), torch.cuda.device(device):
        module = driver.load_module(cached_cubin(*variant.sources(), "sm_90a"))
        threads, shared_bytes = 32 * variant.decode_warps, variant.decode_shared_bytes
        decode = {
            crowd: driver.Function(module, "decode", threads // crowd, shared_bytes(crowd))
            for crowd in reversed(CROWDS)  # the last sets the function's limit of shared memory
            if variant.decodes
        }
        return _Functions(
            driver.Function(module, "attend", 128 * (variant.warpgroups + 1), variant.shared_bytes),
            driver.Function(module, "merge", 128),
            driver.Function(module, "write", 256),
            decode,
            vars(torch._C._dynamo.guards)["_empty_strided_cuda"],
        )


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    if driver.can_copy(tensor.data_ptr(), tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Kernels:
    """Making one compiles it. Calls may come from several threads."""

    def __init__(self, spec: AttentionSpec, variant: Variant, device: torch.device) -> None:
        self._spec, self._device, self._index = spec, device, device.index
        self._functions, self._box = _load(variant, device), variant.box_keys
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._workers = min(processors, MAX_WORKERS)
        self.geometry = Geometry(variant.tile_tokens, TILE_KEYS, self._workers, token_steps(spec))
        self.variant = variant
        self._run_keys = variant.run_keys
        self._team_bytes = 2 * spec.num_kv_heads * variant.part_bytes
        self._q_box = variant.box_tokens, variant.group
        self._left, self._right = reach(spec)
        self._scale = (spec.softcap or spec.scale) * LOG2_E
        self._cap_scale = spec.scale / (spec.softcap or 1)
        self._merge_spans = -(-spec.num_heads * spec.value_head_size // (4 * 128))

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
        q_at, q_strides = q.data_ptr(), q.stride()
        keys, values = (k.data_ptr(), k.shape, k.stride()), (v.data_ptr(), v.shape, v.stride())
        is_ready = driver.can_copy(q_at, q_strides)
        if not self.variant.paged:  # an odd cache goes to another backend
            is_ready = is_ready and driver.can_copy(*keys[::2]) and driver.can_copy(*values[::2])
        if not is_ready:
            if not self.variant.paged:
                k, v = _copyable(k), _copyable(v)
            return self.attend(work, _copyable(q), k, v, mask, sinks, out)

        spec, listed = self._spec, work.listed
        if out is None:
            out = self._functions.empty(work.out_shape, work.out_strides, spec.dtype)
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if spec.return_lse else None
        if sinks is not None:
            sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if listed is not None:
            listed.use_on(stream)

        team_bytes = work.teams * self._team_bytes if work.teams > 1 else 0
        rows = work.slots * spec.num_heads
        size = team_bytes + 4 * rows * (spec.value_head_size + 2)
        scratch = size and torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            call = _CALL.pack(
                q_at, out.data_ptr(), 0 if lse is None else lse.data_ptr(),
                0 if sinks is None else sinks.data_ptr(),
                scratch + team_bytes, scratch + size - 8 * rows, *work.places,
                spec.num_kv_heads, sinks is not None and sinks.dtype is torch.float32, *work.sizes,
            )  # fmt: skip
            if work.items:
                queries = q_at, q.shape, q_strides
                self._launch_items(work, stream, call, queries, keys, values, mask)
            if work.teams:
                self._launch_teams(work, stream, call, q_strides, keys, values, scratch)
            elif work.merges:
                blocks = min(work.merges * self._merge_spans, MERGE_BLOCKS * self._workers)
                self._functions.merge.launch(blocks, 1, stream, call)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return out, lse

    def _launch_items(
        self,
        work: Work,
        stream: int,
        call: bytes,
        queries: View,
        keys: View,
        values: View,
        mask: torch.Tensor | None,
    ) -> None:
        q_strides, (v_at, v_shape, v_strides) = queries[2], values
        q_map = driver.tensor_map(queries, *self._q_box)
        k_map, v_map = driver.tensor_map(keys, self._box), driver.tensor_map(values, self._box)
        mask_at = mask_stride = 0
        if mask is not None:
            if mask.shape[3] != v_shape[1] or mask.stride(3) != 1:
                mask = mask[:, 0, 0].expand(-1, v_shape[1]).contiguous()
            mask_at, mask_stride = mask.data_ptr(), mask.stride(0) * (mask.shape[0] > 1)
        counters = counter_set(stream) if work.items > self._workers else 0
        operands = _OPERANDS.pack(
            v_at, mask_at,
            q_strides[0], q_strides[-3], q_strides[-2],
            v_strides[0], v_strides[-3], v_strides[-2], mask_stride,
            v_shape[0], self._left, self._right, counters,
            work.entries, work.section, self._scale, self._cap_scale,
        )  # fmt: skip
        blocks = min(work.items, self._workers)
        self._functions.attend.launch(blocks, 1, stream, q_map + k_map + v_map + call + operands)

    def _launch_teams(
        self,
        work: Work,
        stream: int,
        call: bytes,
        q_strides: tuple[int, ...],
        keys: View,
        values: View,
        scratch: int,
    ) -> None:
        listed, box = work.listed, self._run_keys
        assert listed
        operands = _DECODE.pack(
            scratch, q_strides[0], q_strides[1],
            listed.sequences_at, listed.max_sequences, work.out_shape[0],
            self._left, self._right, counter_set(stream), self._scale, self._cap_scale,
        )  # fmt: skip
        parameter = driver.tensor_map(keys, box) + driver.tensor_map(values, box) + call + operands
        heads = self._spec.num_kv_heads
        self._functions.decode[work.crowd].launch(heads, work.teams, stream, parameter)

    def write(self, listed: WorkList, cache: KVCache, k: torch.Tensor, v: torch.Tensor) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._device):
                return self.write(listed, cache, k, v)
        k_at, k_strides, v_at, v_strides = k.data_ptr(), k.stride(), v.data_ptr(), v.stride()
        if not (driver.can_copy(k_at, k_strides) and driver.can_copy(v_at, v_strides)):
            return self.write(listed, cache, _copyable(k), _copyable(v))
        keys, values = cache._key, cache._value
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        listed.use_on(stream)
        parameter = _WRITE.pack(
            k_at, keys.data_ptr(), *k_strides[:2], *keys.stride()[:3],
            v_at, values.data_ptr(), *v_strides[:2], *values.stride()[:3],
            listed.address + 4 * listed.slots_at, self._spec.num_kv_heads, cache._num_blocks,
        )  # fmt: skip
        return self._functions.write.launch(k.shape[0], 1, stream, parameter)
