"""Loads Hopper's kernels for one set of traits, and launches them."""

from dataclasses import dataclass
from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import compiling
from accel_cuda.jit import driver, nvrtc, runtime
from accel_cuda.kernels.counters import counter_set
from accel_cuda.kernels.decode import DecodeModule
from accel_cuda.kernels.launch import BaseLauncher, Call
from accel_cuda.kernels.sm90.decode import DECODE_PARAMS, HopperDecodeTraits
from accel_cuda.kernels.sm90.params import BLOCK_MASK, COMBINE_PARAMS, TILE_PARAMS
from accel_cuda.kernels.sm90.quantize import Quantizer
from accel_cuda.kernels.sm90.tma import kv_sources, tensor_map
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import WorkPlanner

COMBINE_THREADS = 128  # each takes four columns
COMBINE_CTAS_PER_SM = 16
RESIDENT_COMBINE_CTAS = 4  # on each SM at once


@dataclass(frozen=True)
class _Kernels:
    tile: driver.Kernel
    combine: driver.Kernel
    decode: DecodeModule | None
    quantizer: Quantizer | None


@cache
def _load(
    traits: KernelTraits, decode: HopperDecodeTraits | None, device: torch.device
) -> _Kernels:
    with compiling(f"HOPPER_ATTN for head size {traits.head_size}"), torch.cuda.device(device):
        module = driver.load_module(nvrtc.cached_cubin(traits.program()))
        threads = 128 * (traits.warpgroups + 1)
        decoder = None
        if decode:
            decoder = DecodeModule(decode, decode.program(), DECODE_PARAMS, pdl=True)
        return _Kernels(
            tile=driver.Kernel(module, "attend", threads, traits.shared_bytes, pdl=True),
            combine=driver.Kernel(module, "combine", COMBINE_THREADS, pdl=True),
            decode=decoder,
            quantizer=Quantizer(module) if traits.fp8_pv else None,
        )


class Launcher(BaseLauncher):
    def __init__(self, spec: AttentionSpec, traits: KernelTraits, device: torch.device) -> None:
        super().__init__(spec, traits, device)
        self.traits, self.planner = traits, WorkPlanner(spec, traits, self.runtime)
        self.sms, decode = self.planner.sms, self.planner.decode_traits
        self._kernels = _load(traits, decode, device)
        self._q_box = traits.box_tokens, traits.group
        self._producer_stores = traits.producer_stores
        self._kv_box = traits.box_keys, traits.cache_bytes
        self._decode_box = decode.box_keys if decode else 0, traits.cache_bytes
        self._cta_group_bytes = spec.num_kv_heads * decode.cta_scratch_bytes if decode else 0
        self._ctas_per_combine = -(-spec.num_heads * spec.value_head_size // (4 * COMBINE_THREADS))

    def _launch(self, call: Call) -> None:
        work = call.work
        decode = self._kernels.decode if work.cta_groups else None
        if decode and work.num_jobs and not work.may_run_both and runtime.is_capturing():
            return self._capture_both(decode, call)
        if work.num_jobs and (quantizer := self._kernels.quantizer):
            with quantizer.quantize(call.k, call.v, self.sms, call.stream) as sources:
                self._launch_tile(call, sources)
        elif work.num_jobs:
            self._launch_tile(call, (*kv_sources(call.k, call.v, *self._kv_box), b""))
        if decode:
            decode.launch(call, True, False, *kv_sources(call.k, call.v, *self._decode_box))
        elif work.num_combines:
            self._launch_combine(call, COMBINE_CTAS_PER_SM)

    def _capture_both(self, decode: DecodeModule, call: Call) -> None:
        """Given a capacity, one of the two kernels finds nothing to do. The likelier goes first,
        and an edge of the graph bypasses the other, so that most steps wait for no idle launch."""

        def decodes(is_bypassed: bool) -> None:
            decode.launch(call, False, is_bypassed, *kv_sources(call.k, call.v, *self._decode_box))

        def tiles(is_bypassed: bool) -> None:
            self._launch_tile(call, (*kv_sources(call.k, call.v, *self._kv_box), b""), is_bypassed)
            self._launch_combine(call, RESIDENT_COMBINE_CTAS, is_bypassed)

        likely, other = (decodes, tiles) if call.work.expects_decodes else (tiles, decodes)
        likely(False)
        with driver.keeping_dependencies(call.stream):
            other(True)

    def _launch_combine(self, call: Call, ctas_per_sm: int, is_bypassed: bool = False) -> None:
        ctas = min(call.work.num_combines * self._ctas_per_combine, ctas_per_sm * self.sms) or 1
        params = COMBINE_PARAMS.pack(call.params, is_bypassed)
        self._kernels.combine.launch(ctas, 1, call.stream, params)

    def _launch_tile(
        self, call: Call, sources: tuple[bytes, ...], is_bypassed: bool = False
    ) -> None:
        work, stream, block_mask = call.work, call.stream, call.inputs.block_mask
        v_at, v_shape, v_strides = call.v
        out = call.out, (call.q[1][0], *work.out_sizes), work.out_strides
        ctas = min(work.num_jobs, work.tile_ctas or self.sms)
        claims_jobs = work.num_jobs > ctas or work.may_run_both
        params = TILE_PARAMS.pack(
            call.params,
            v_at, v_strides[0], v_strides[-3], v_strides[-2], v_shape[0],
            call.scratch, counter_set(stream) if claims_jobs else 0, is_bypassed,
            b"" if block_mask is None else _pack_block_mask(block_mask),
            tensor_map(call.q, *self._q_box),
            tensor_map(out, *self._q_box) if self._producer_stores else b"",
            *sources,
        )  # fmt: skip
        self._kernels.tile.launch(ctas, 1, stream, params)


def _pack_block_mask(mask: torch.Tensor) -> bytes:
    strides = (stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return BLOCK_MASK.pack(mask.data_ptr(), *strides)
