"""What is fixed when the kernels are compiled. No length is."""

import math
from dataclasses import asdict, dataclass

import torch

from accel import AttentionSpec
from accel.plugin import Layout
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels.sm90.counters import COUNTER_SETS
from accel_cuda.kernels.sm90.params import HEADERS
from accel_cuda.kernels.sources import read_sources

SHARED_LIMIT = 227 << 10
CONTROL_BYTES = 1024  # of shared memory, for barriers and jobs
TILE_KEYS = 64  # in a KV tile of the tile kernel
DECODE_ROWS = 16  # the most query tokens times heads of a GQA group that the decode kernel takes
CTAS_PER_SM = 1, 2  # among which the decode kernel may divide an SM's warps
JOB_STAGES = 4
MAX_SPARSE_KEYS = 1 << 20  # shared memory has a bit for each of their KV tiles
MAX_SMS = 144  # of a whole Hopper chip


@dataclass(frozen=True, kw_only=True)
class KernelTraits:
    """Each field is a member of the C++ `Config`, in upper case."""

    bf16: bool  # else fp16
    head_size: int
    value_head_size: int
    group: int  # query heads that share a tile: those of one KV head, unless block-sparse
    unpacked_group: int  # 1, unless each query head counts as a KV head; then those of a real one
    dense: bool
    paged: bool
    block_size: int
    windowed: bool  # whether a KV tile's first keys may be hidden
    chunked: bool
    spans: bool
    window_in_spans: bool
    sparse_block: int  # or 0
    alibi: bool
    softcap: bool
    sinks: bool
    masked: bool  # by a key mask if dense, else by a tree
    warpgroups: int  # the tile kernel's consumers
    q_stages: int
    decode_warps: int  # on each SM
    warp_keys: int  # that a warp of the decode kernel takes at a time

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, masked: bool = False) -> "KernelTraits":
        widest = max(spec.head_size, spec.value_head_size)
        is_paged = spec.layout is Layout.PAGED
        # Each head has its own block mask, and a job lies within one block of queries.
        group = 1 if spec.sparse_block else spec.group_size
        # As many as the registers allow: more rows share each key, and hide each softmax.
        is_wide = spec.sparse_block or spec.value_head_size > 128
        warpgroups = 2 if is_wide else 3 if widest > 64 else 4
        return cls(
            bf16=spec.dtype is torch.bfloat16,
            head_size=spec.head_size,
            value_head_size=spec.value_head_size,
            group=group,
            unpacked_group=spec.group_size // group,
            dense=spec.layout is Layout.DENSE,
            paged=is_paged,
            block_size=block_size if is_paged else 1,
            windowed=bool(spec.window or spec.chunk or spec.sparse_block),
            chunked=spec.chunk is not None,
            spans=spec.has_spans,
            window_in_spans=spec.window_in_spans,
            sparse_block=spec.sparse_block or 0,
            alibi=spec.has_alibi,
            softcap=spec.softcap is not None,
            sinks=spec.has_sinks,
            masked=masked if spec.layout is Layout.DENSE else spec.has_mask,
            warpgroups=warpgroups,
            q_stages=3 if widest <= 64 else 2 if warpgroups * widest <= 384 else 1,
            # The decode kernel has 64 KiB in flight. With more, memory serves CTAs less evenly.
            decode_warps=8 if widest <= 128 else 4,
            warp_keys=32 if widest <= 64 else 16,
        )

    @property
    def tile_tokens(self) -> int:
        return self.sparse_block or 64 * self.warpgroups // self.group

    @property
    def box_tokens(self) -> int:
        """The query tokens of one TMA load. Its rows are a multiple of 8, as the swizzle needs."""
        least = 8 // math.gcd(self.group, 8)
        return least * max(1, 32 // (least * self.group))

    @property
    def small_blocks(self) -> bool:
        """Whether `cp.async` gathers the keys, as a block is no whole number of 8-row TMA boxes."""
        return self.paged and self.block_size % 8 != 0

    @property
    def box_keys(self) -> int:
        """The keys of one load in the tile kernel. A job's first key is rounded down to it."""
        if self.small_blocks:
            return 1
        if self.dense:
            return TILE_KEYS
        return math.gcd(TILE_KEYS, self.block_size if self.paged else 32, 32)

    @property
    def kv_stages(self) -> int:
        return min(4, (SHARED_LIMIT - self._control_bytes - self._q_bytes) // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._q_bytes + self.kv_stages * self._stage_bytes + self._control_bytes

    @property
    def has_decode(self) -> bool:
        return self.paged and self.group <= DECODE_ROWS

    @property
    def decode_box_keys(self) -> int:
        return min(self.box_keys, self.warp_keys)

    @property
    def decode_partial_bytes(self) -> int:
        """At least the size of `DecodePartial`."""
        return DECODE_ROWS * 4 * (_padded(self.value_head_size) + 4)

    def decode_shared_bytes(self, ctas_per_sm: int) -> int:
        """Padded so that no further CTA fits an SM. Under PDL, CTAs would else crowd a few SMs."""
        warp_bytes = self._stage_bytes // TILE_KEYS * self.warp_keys + self.decode_partial_bytes
        needed = self.decode_warps // ctas_per_sm * warp_bytes
        return CONTROL_BYTES + max(needed, SHARED_LIMIT // (ctas_per_sm + 1))

    @property
    def _kv_tile_words(self) -> int:
        return MAX_SPARSE_KEYS // TILE_KEYS // 32 * bool(self.sparse_block) + 1

    @property
    def _control_bytes(self) -> int:
        return CONTROL_BYTES + JOB_STAGES * 4 * (self._kv_tile_words - 1)

    @property
    def _q_bytes(self) -> int:
        """With the room through which the output leaves."""
        widest = _padded(max(self.head_size, self.value_head_size))
        columns = self.q_stages * widest if self.q_stages > 1 else _padded(self.head_size) + 64
        return 64 * self.warpgroups * 2 * columns

    @property
    def _stage_bytes(self) -> int:
        return TILE_KEYS * 2 * (_padded(self.head_size) + _padded(self.value_head_size))

    def program(self) -> nvrtc.Program:
        config = abi.config(
            **asdict(self),
            tile_keys=TILE_KEYS,
            job_stages=JOB_STAGES,
            kv_tile_words=self._kv_tile_words,
            box_tokens=self.box_tokens,
            small_blocks=self.small_blocks,
            box_keys=self.box_keys,
            kv_stages=self.kv_stages,
            shared_bytes=self.shared_bytes,
            decode_rows=DECODE_ROWS,
            decode_box_keys=self.decode_box_keys,
            decode_partial_bytes=self.decode_partial_bytes,
            counter_sets=COUNTER_SETS,
            counters=max(CTAS_PER_SM) * MAX_SMS if self.has_decode else 1,
        )
        source = f'{config}#define HAS_DECODE {self.has_decode:d}\n#include "sm90/attention.cu"\n'
        headers = read_sources("common") | read_sources("sm90") | HEADERS
        return nvrtc.Program(source, headers, "sm_90a")


def _padded(size: int) -> int:
    return -(-size // 64) * 64
