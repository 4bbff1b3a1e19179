"""Hopper's decode kernel: its sizes, its program and its launch."""

import math
from dataclasses import asdict, dataclass

from accel import AttentionSpec
from accel_cuda.jit import abi, driver, nvrtc
from accel_cuda.kernels.counters import COUNTER_SETS, counter_set
from accel_cuda.kernels.decode import CTAS_PER_SM, DECODE_ROWS, DecodeTraits
from accel_cuda.kernels.params import PARAMS
from accel_cuda.kernels.sm90 import params
from accel_cuda.kernels.sm90.tma import kv_sources
from accel_cuda.kernels.sm90.traits import MAX_SMS, SHARED_LIMIT
from accel_cuda.kernels.sources import read_sources
from accel_cuda.kernels.strides import View
from accel_cuda.kernels.work import Work

CONTROL_BYTES = 1024  # of shared memory, for barriers

DECODE_PARAMS = abi.Struct(
    "DecodeParams",
    PARAMS,
    cta_partials="void*",  # [kv_heads, 2 * cta_groups] of DecodePartial
    counter_set="int",
    **params.KV_SOURCES,
)
HEADERS = params.HEADERS | {"generated/sm90_decode_params.cuh": abi.header(DECODE_PARAMS)}


@dataclass(frozen=True, kw_only=True)
class HopperDecodeTraits(DecodeTraits):
    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "HopperDecodeTraits | None":
        """None if the decode kernel can take no step of this spec."""
        fields = cls.fields_of(spec, block_size)
        if not fields["paged"] or spec.group_size > DECODE_ROWS:
            return None
        widest = max(spec.head_size, spec.value_head_size)
        # It has 64 KiB in flight. With more, memory serves CTAs less evenly.
        warps, keys = 8 if widest <= 128 else 4, 32 if widest <= 64 else 16
        return cls(**fields, decode_warps=warps, warp_keys=keys)

    @property
    def box_keys(self) -> int:
        """The keys of one load. A sequence's first key is rounded down to it."""
        return 1 if self.small_blocks else math.gcd(self.block_size, self.warp_keys)

    def shared_bytes(self, ctas_per_sm: int) -> int:
        """Padded so that no further CTA fits an SM. Under PDL, CTAs would else crowd a few SMs."""
        panels = sum(-(-size // 64) for size in (self.head_size, self.value_head_size))
        warp_bytes = 128 * panels * self.warp_keys + self.decode_partial_bytes
        needed = self.decode_warps // ctas_per_sm * warp_bytes
        return CONTROL_BYTES + max(needed, SHARED_LIMIT // (ctas_per_sm + 1))

    def program(self) -> nvrtc.Program:
        config = abi.config(
            **asdict(self),
            small_blocks=self.small_blocks,
            decode_rows=DECODE_ROWS,
            decode_box_keys=self.box_keys,
            decode_partial_bytes=self.decode_partial_bytes,
            counter_sets=COUNTER_SETS,
            counters=max(CTAS_PER_SM) * MAX_SMS,
        )
        headers = read_sources("common") | read_sources("sm90") | HEADERS
        return nvrtc.Program(config + '#include "sm90/decode.cu"\n', headers, "sm_90a")


class DecodeKernel:
    """Making one compiles it, for the current device."""

    def __init__(self, traits: HopperDecodeTraits) -> None:
        module = driver.load_module(nvrtc.cached_cubin(traits.program()))
        threads = 32 * traits.decode_warps
        self._kernels = {
            n: driver.Kernel(module, "decode", threads // n, traits.shared_bytes(n), pdl=True)
            for n in reversed(CTAS_PER_SM)  # the last sets the limit of shared memory
        }
        self._box_keys, self._itemsize = traits.box_keys, traits.cache_bytes

    def launch(
        self, work: Work, stream: int, common: bytes, k: View, v: View, scratch: int
    ) -> None:
        sources = kv_sources(k, v, self._box_keys, self._itemsize)
        packed = DECODE_PARAMS.pack(common, scratch, counter_set(stream), *sources)
        self._kernels[work.ctas_per_sm].launch(work.kv_heads, work.cta_groups, stream, packed)
