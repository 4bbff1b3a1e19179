"""Hopper's decode kernel: its sizes, its parameters and its program."""

import math
from dataclasses import dataclass

from accel import AttentionSpec
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels.decode import DecodeTraits
from accel_cuda.kernels.params import PARAMS
from accel_cuda.kernels.sm90 import params
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT
from accel_cuda.kernels.sources import read_sources

SHORT_WINDOW = 256

DECODE_PARAMS = abi.Struct(
    "DecodeParams",
    PARAMS,
    cta_partials="void*",
    arrivals="u32*",
    combines="int",  # whether it follows the tile kernel, and combines any partials of that
    is_bypassed="int",  # see `leave_idle_launch`
    **params.KV_SOURCES,
)
HEADERS = params.HEADERS | {"generated/sm90_decode_params.cuh": abi.header(DECODE_PARAMS)}


@dataclass(frozen=True, kw_only=True)
class HopperDecodeTraits(DecodeTraits):
    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "HopperDecodeTraits | None":
        """None if the decode kernel can take no step of this spec."""
        fields = cls.fields_of(spec, block_size) | cls.sizes_of(spec)
        if not fields["paged"] or spec.group_size > fields["decode_rows"]:
            return None
        box_keys = math.gcd(block_size, fields["warp_keys"])
        # A gather starts at a window's first key, where boxes would need one more KV tile.
        gathers = box_keys < 8 or (spec.window or math.inf) <= SHORT_WINDOW
        return cls(
            **fields,
            box_keys=1 if gathers else box_keys,
            partial_rows=fields["decode_rows"],
            row_tiles=False,
            converts_fp8=True,
        )

    def shared_bytes(self, ctas_per_sm: int) -> int:
        """Padded so that no further CTA fits an SM. Under PDL, CTAs would else crowd a few SMs."""
        return max(super().shared_bytes(ctas_per_sm), SHARED_LIMIT // (ctas_per_sm + 1) + 1024)

    def program(self) -> nvrtc.Program:
        headers = read_sources("common") | read_sources("sm90") | HEADERS
        return nvrtc.Program(self.config() + '#include "sm90/decode.cu"\n', headers, "sm_90a")
