"""What is fixed when the latent kernel is compiled, and the parameters that are not."""

from dataclasses import asdict, dataclass

import torch

from accel import AttentionSpec
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels import params
from accel_cuda.kernels.sm90 import params as sm90_params
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT
from accel_cuda.kernels.sources import read_sources

TILE = 64  # the query rows of a CTA, and the keys of a KV tile
BAND_KEYS = 8  # that one warp loads
VALUE_SIZE = 512
HEAD_SIZES = 512, 576
THREADS = 384

# What a plan fixes.
DIVISION = abi.Struct(
    "Division",
    params.PARAMS,
    stream_tokens="int",  # the most queries of a sequence, for stream-K
    is_read_once="int",  # whether a stream-K job's keys should leave the L2 cache first
    num_split_records="int",
)

LATENT_PARAMS = abi.Struct(
    "LatentParams",
    DIVISION,
    split_records="void*",  # of `Combine`, for the splits that no work list has
    key_indices="const int*",  # [tokens, top_k], or null
    indices_stride="i64",
    top_k="int",
    max_splits="int",  # of a token's indices
    k_cache=params.PAGED_CACHE,
    k_map="TensorMap",
    v_cache=params.PAGED_CACHE,
    v_map="TensorMap",
)

HEADERS = sm90_params.HEADERS | {"generated/latent_params.cuh": abi.header(DIVISION, LATENT_PARAMS)}


@dataclass(frozen=True, kw_only=True)
class LatentTraits:
    """Each field is a member of the C++ `Config`, in upper case."""

    bf16: bool  # else fp16
    latent: bool  # else the values are stored apart from the keys
    head_size: int
    kv_heads: int
    group: int  # query heads for each KV head
    block_size: int
    sinks: bool
    top_k: bool
    narrow: bool  # whether the cache has 8 bits
    int8: bool  # else fp8, if narrow
    paired: bool = False
    release_at: int = 27

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "LatentTraits":
        return cls(
            bf16=spec.dtype is torch.bfloat16,
            latent=spec.latent,
            head_size=spec.head_size,
            kv_heads=spec.num_kv_heads,
            group=spec.group_size,
            block_size=block_size,
            sinks=spec.has_sinks,
            top_k=spec.has_key_indices,
            narrow=spec.kv_dtype is not None,
            int8=spec.kv_dtype is torch.int8,
        )

    @property
    def uses_tma(self) -> bool:
        return self.block_size % BAND_KEYS == 0 and not (self.top_k or self.narrow)

    def program(self) -> nvrtc.Program:
        absent = dict.fromkeys(("windowed", "chunked", "spans", "window_in_spans"), False)
        config = abi.config(
            **asdict(self),
            **absent,
            value_head_size=VALUE_SIZE,
            uses_tma=self.uses_tma,
            shared_bytes=SHARED_LIMIT,
        )
        headers = read_sources("common") | read_sources("sm90") | read_sources("sm90/latent")
        cluster = "__cluster_dims__(2, 1, 1)" * self.paired
        source = f'{config}#define CLUSTER {cluster}\n#include "sm90/latent/attention.cu"\n'
        return nvrtc.Program(source, headers | HEADERS, "sm_90a")
