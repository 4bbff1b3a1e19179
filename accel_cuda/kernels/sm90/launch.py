"""Loads Hopper's kernels for one set of traits, and launches them."""

from dataclasses import dataclass
from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, compiling
from accel_cuda.jit import driver, nvrtc, runtime
from accel_cuda.kernels.counters import counter_set
from accel_cuda.kernels.decode import DecodeModule
from accel_cuda.kernels.launch import BaseLauncher
from accel_cuda.kernels.sm90.decode import DECODE_PARAMS, HopperDecodeTraits
from accel_cuda.kernels.sm90.params import BLOCK_MASK, COMBINE_PARAMS, TILE_PARAMS
from accel_cuda.kernels.sm90.quantize import Quantizer
from accel_cuda.kernels.sm90.tma import kv_sources, tensor_map
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import WorkPlanner
from accel_cuda.kernels.strides import View
from accel_cuda.kernels.work import Work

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
        self._kv_box = traits.box_keys, traits.cache_bytes
        self._decode_box = decode.box_keys if decode else 0, traits.cache_bytes
        self._cta_group_bytes = spec.num_kv_heads * decode.cta_scratch_bytes if decode else 0
        self._ctas_per_combine = -(-spec.num_heads * spec.value_head_size // (4 * COMBINE_THREADS))

    def _launch(
        self,
        work: Work,
        stream: int,
        params: bytes,
        q: View,
        k: View,
        v: View,
        scratch: int,
        inputs: AttentionInputs,
    ) -> None:
        decode = self._kernels.decode if work.cta_groups else None
        if decode and work.num_jobs and runtime.is_capturing():
            return self._capture_both(decode, work, stream, params, q, k, v, scratch)
        if work.num_jobs and (quantizer := self._kernels.quantizer):
            with quantizer.quantize(k, v, self.sms, stream) as sources:
                self._launch_tile(work, stream, params, q, v, sources)
        elif work.num_jobs:
            sources = *kv_sources(k, v, *self._kv_box), b""
            self._launch_tile(work, stream, params, q, v, sources, inputs.block_mask)
        if decode:
            sources = kv_sources(k, v, *self._decode_box)
            decode.launch(work, stream, params, scratch, True, False, *sources)
        elif work.num_combines:
            self._launch_combine(work, stream, params, COMBINE_CTAS_PER_SM)

    def _capture_both(
        self,
        decode: DecodeModule,
        work: Work,
        stream: int,
        params: bytes,
        q: View,
        k: View,
        v: View,
        scratch: int,
    ) -> None:
        """Given a capacity, one of the two kernels finds nothing to do. The likelier goes first,
        and an edge of the graph bypasses the other, so that most steps wait for no idle launch."""

        def decodes(is_bypassed: bool) -> None:
            sources = kv_sources(k, v, *self._decode_box)
            decode.launch(work, stream, params, scratch, False, is_bypassed, *sources)

        def tiles(is_bypassed: bool) -> None:
            sources = *kv_sources(k, v, *self._kv_box), b""
            self._launch_tile(work, stream, params, q, v, sources, None, is_bypassed)
            self._launch_combine(work, stream, params, RESIDENT_COMBINE_CTAS, is_bypassed)

        likely, other = (decodes, tiles) if work.expects_decodes else (tiles, decodes)
        likely(False)
        with driver.keeping_dependencies(stream):
            other(True)

    def _launch_combine(
        self, work: Work, stream: int, common: bytes, ctas_per_sm: int, is_bypassed: bool = False
    ) -> None:
        ctas = min(work.num_combines * self._ctas_per_combine, ctas_per_sm * self.sms) or 1
        self._kernels.combine.launch(ctas, 1, stream, COMBINE_PARAMS.pack(common, is_bypassed))

    def _launch_tile(
        self,
        work: Work,
        stream: int,
        common: bytes,
        q: View,
        v: View,
        sources: tuple[bytes, ...],
        block_mask: torch.Tensor | None = None,
        is_bypassed: bool = False,
    ) -> None:
        v_at, v_shape, v_strides = v
        params = TILE_PARAMS.pack(
            common,
            v_at, v_strides[0], v_strides[-3], v_strides[-2], v_shape[0],
            counter_set(stream) if work.num_jobs > self.sms else 0, is_bypassed,
            b"" if block_mask is None else _pack_block_mask(block_mask),
            tensor_map(q, *self._q_box), *sources,
        )  # fmt: skip
        self._kernels.tile.launch(min(work.num_jobs, self.sms), 1, stream, params)


def _pack_block_mask(mask: torch.Tensor) -> bytes:
    strides = (stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return BLOCK_MASK.pack(mask.data_ptr(), *strides)
