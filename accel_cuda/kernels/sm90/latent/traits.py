"""What is fixed when the latent kernel is compiled, and the parameters that are not."""

from dataclasses import asdict, dataclass

from accel import AttentionSpec
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels.params import PAGED_CACHE, PARAMS
from accel_cuda.kernels.sm90 import params
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT
from accel_cuda.kernels.sources import read_sources
from accel_cuda.kernels.traits import AttentionTraits

TILE = 64  # the query rows of a CTA, and the keys of a KV tile
BAND_KEYS = 8  # that one warp loads
VALUE_SIZE = 512
HEAD_SIZES = 512, 576
THREADS = 384
COMBINE_THREADS = 128
COMBINE_CTAS_PER_SM = 8

LATENT_PARAMS = abi.Struct(
    "LatentParams",
    PARAMS,
    ctas="int",  # of the attention kernel
    stream_tokens="int",  # the most queries of a sequence, for stream-K
    split_records="void*",  # of `Combine`, for the splits that no work list has
    key_indices="const int*",  # [tokens, top_k], or null
    indices_stride="i64",
    top_k="int",
    k_cache=PAGED_CACHE,
    k_map="TensorMap",
    v_cache=PAGED_CACHE,
    v_map="TensorMap",
)
HEADERS = params.HEADERS | {"generated/latent_params.cuh": abi.header(LATENT_PARAMS)}


@dataclass(frozen=True, kw_only=True)
class LatentTraits(AttentionTraits):
    latent: bool  # else the values are stored apart from the keys
    top_k: bool
    kv_heads: int
    job_tiles: int = 2
    rehearses: bool = True
    release_at: int = 27

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "LatentTraits":
        return cls(
            **cls.fields_of(spec, block_size),
            latent=spec.latent,
            top_k=spec.has_key_indices,
            kv_heads=spec.num_kv_heads,
        )

    @property
    def uses_tma(self) -> bool:
        return not (self.small_blocks or self.top_k) and self.cache_bytes == 2

    def program(self) -> nvrtc.Program:
        config = abi.config(
            **asdict(self),
            uses_tma=self.uses_tma,
            shared_bytes=SHARED_LIMIT,
            combine_threads=COMBINE_THREADS,
            combine_ctas_per_sm=COMBINE_CTAS_PER_SM,
        )
        headers = read_sources("common") | read_sources("sm90") | read_sources("sm90/latent")
        source = config + '#include "sm90/latent/attention.cu"\n'
        return nvrtc.Program(source, headers | HEADERS, "sm_90a")
