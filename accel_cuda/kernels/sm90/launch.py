"""Loads the kernels for one set of traits, and launches them."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, Result, compiling
from accel_cuda.jit import driver, nvrtc, runtime
from accel_cuda.kernels import optional_inputs
from accel_cuda.kernels.device_runtime import runtime_for
from accel_cuda.kernels.params import PARAMS
from accel_cuda.kernels.sm90.counters import counter_set
from accel_cuda.kernels.sm90.params import BLOCK_MASK, DECODE_PARAMS, TILE_PARAMS
from accel_cuda.kernels.sm90.tma import View, can_read, paged_cache, readable, tensor_map
from accel_cuda.kernels.sm90.traits import CTAS_PER_SM, KernelTraits
from accel_cuda.kernels.sm90.work import Work, WorkPlanner

COMBINE_THREADS = 128  # each takes four columns
COMBINE_CTAS_PER_SM = 16
STATS_BYTES = 8  # a partial's row_max and row_sum


@dataclass(frozen=True)
class _Kernels:
    tile: driver.Kernel
    combine: driver.Kernel
    decode: dict[int, driver.Kernel]  # by CTAs per SM


@cache
def _load(traits: KernelTraits, device: torch.device) -> _Kernels:
    with compiling(f"HOPPER_ATTN for head size {traits.head_size}"), torch.cuda.device(device):
        module = driver.load_module(nvrtc.cached_cubin(traits.program()))

        def kernel(name: str, threads: int, shared_bytes: int = 0) -> driver.Kernel:
            return driver.Kernel(module, name, threads, shared_bytes, pdl=True)

        return _Kernels(
            tile=kernel("attend", 128 * (traits.warpgroups + 1), traits.shared_bytes),
            combine=kernel("combine", COMBINE_THREADS),
            decode={
                ctas: kernel(
                    "decode", 32 * traits.decode_warps // ctas, traits.decode_shared_bytes(ctas)
                )
                for ctas in reversed(CTAS_PER_SM)  # the last sets the limit of shared memory
                if traits.has_decode
            },
        )


class Launcher:
    """Making one compiles the kernels. Calls may come from several threads."""

    def __init__(self, spec: AttentionSpec, traits: KernelTraits, device: torch.device) -> None:
        self.traits = traits
        self.runtime = runtime_for(device)
        self.planner = WorkPlanner(spec, traits, self.runtime)
        self.sms = self.planner.sms
        self._spec, self._index = spec, device.index
        self._kernels, self._empty = _load(traits, device), runtime.tensor_factory()
        self._q_box = traits.box_tokens, traits.group
        self._box_keys, self._decode_box_keys = traits.box_keys, traits.decode_box_keys
        self._small_blocks = traits.small_blocks
        self._has_optional = traits.masked or traits.alibi or spec.kv_dtype is not None
        self._cta_group_bytes = 2 * spec.num_kv_heads * traits.decode_partial_bytes
        self._ctas_per_combine = -(-spec.num_heads * spec.value_head_size // (4 * COMBINE_THREADS))

    def attend(self, work: Work, inputs: AttentionInputs) -> Result:
        if runtime.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.attend(work, inputs)
        q, k, v, sinks, out = inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.out
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        q_strides, k_strides, v_strides = q.stride(), k.stride(), v.stride()
        if not can_read(q_at, q_strides):
            return self.attend(work, replace(inputs, q=readable(q)))
        # A cache is never copied: an unaligned one goes to another backend.
        if not (self.traits.paged or (can_read(k_at, k_strides) and can_read(v_at, v_strides))):
            return self.attend(work, replace(inputs, k=readable(k), v=readable(v)))
        k_view, v_view = (k_at, k.shape, k_strides), (v_at, v.shape, v_strides)

        spec, q_shape = self._spec, q.shape
        if out is None:
            out = self._empty((q_shape[0], *work.out_sizes), work.out_strides, spec.dtype)
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if spec.return_lse else None
        if sinks is not None:
            sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        optional = b""
        if self._has_optional:
            inputs = optional_inputs.with_unit_strides(inputs)
            optional = optional_inputs.pack(inputs)
        stream = runtime.current_stream(self._index)
        if work.work_list is not None:
            work.work_list.use_on(stream)

        # Scratch holds the decode kernel's partials, then the tile kernel's, then their stats.
        rows = work.num_partials * spec.num_heads
        partials_at = work.cta_groups * self._cta_group_bytes if work.cta_groups > 1 else 0
        stats_at = partials_at + 4 * rows * spec.value_head_size
        scratch = stats_at and runtime.allocate(stats_at + STATS_BYTES * rows, stream)
        try:
            params = PARAMS.pack(
                work.problem,
                q_at, q_strides[0], q_strides[-3], q_strides[-2],
                out.data_ptr(), 0 if lse is None else lse.data_ptr(),
                scratch + partials_at, scratch + stats_at,
                0 if sinks is None else sinks.data_ptr(),
                sinks is not None and sinks.dtype is torch.float32, q_shape[0], optional,
            )  # fmt: skip
            if work.num_jobs:
                q_view = q_at, q_shape, q_strides
                self._launch_tile(work, stream, params, q_view, k_view, v_view, inputs.block_mask)
            if work.cta_groups:
                self._launch_decode(work, stream, params, k_view, v_view, scratch)
            elif work.num_combines:
                wanted = work.num_combines * self._ctas_per_combine
                ctas = min(wanted, COMBINE_CTAS_PER_SM * self.sms)
                self._kernels.combine.launch(ctas, 1, stream, params)
        finally:
            if scratch:
                runtime.free(scratch)
        return out, lse

    def _launch_tile(
        self,
        work: Work,
        stream: int,
        common: bytes,
        q: View,
        k: View,
        v: View,
        block_mask: torch.Tensor | None,
    ) -> None:
        v_at, v_shape, v_strides = v
        params = TILE_PARAMS.pack(
            common,
            v_at, v_strides[0], v_strides[-3], v_strides[-2], v_shape[0],
            counter_set(stream) if work.num_jobs > self.sms else 0,
            b"" if block_mask is None else _pack_block_mask(block_mask),
            tensor_map(q, *self._q_box), *self._kv_sources(k, v, self._box_keys),
        )  # fmt: skip
        self._kernels.tile.launch(min(work.num_jobs, self.sms), 1, stream, params)

    def _launch_decode(
        self, work: Work, stream: int, common: bytes, k: View, v: View, scratch: int
    ) -> None:
        sources = self._kv_sources(k, v, self._decode_box_keys)
        params = DECODE_PARAMS.pack(common, scratch, counter_set(stream), *sources)
        kernel = self._kernels.decode[work.ctas_per_sm]
        kernel.launch(self._spec.num_kv_heads, work.cta_groups, stream, params)

    def _kv_sources(self, k: View, v: View, box_keys: int) -> tuple[bytes, bytes, bytes, bytes]:
        if self._small_blocks:
            return b"", b"", paged_cache(k), paged_cache(v)
        return tensor_map(k, box_keys), tensor_map(v, box_keys), b"", b""


def _pack_block_mask(mask: torch.Tensor) -> bytes:
    strides = (stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return BLOCK_MASK.pack(mask.data_ptr(), *strides)
