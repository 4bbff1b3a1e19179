"""What is fixed when the kernel is compiled, and its parameters. They are alike on every card."""

from dataclasses import dataclass

from accel import AttentionSpec
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels import params
from accel_cuda.kernels.decode import DecodeTraits
from accel_cuda.kernels.sources import read_sources

DECODE_PARAMS = abi.Struct(
    "DecodeParams",
    params.PARAMS,
    cta_partials="void*",
    arrivals="u32*",
    k_cache=params.PAGED_CACHE,
    v_cache=params.PAGED_CACHE,
)
HEADERS = params.HEADERS | {"generated/sm80_decode_params.cuh": abi.header(DECODE_PARAMS)}


@dataclass(frozen=True, kw_only=True)
class AmpereTraits(DecodeTraits):
    architecture: int  # the compute capability, times 10

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, architecture: int) -> "AmpereTraits":
        return cls(
            **cls.fields_of(spec, block_size) | cls.sizes_of(spec),
            box_keys=1,
            partial_rows=8,  # more would not fit 99 KiB
            row_tiles=True,
            converts_fp8=architecture >= 89,
            architecture=architecture,
        )

    def program(self) -> nvrtc.Program:
        source = self.config() + '#include "sm80/decode.cu"\n'
        headers = read_sources("common") | read_sources("sm80") | HEADERS
        return nvrtc.Program(source, headers, f"sm_{self.architecture}")
