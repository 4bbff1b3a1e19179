"""What is fixed when the tile kernel is compiled. No length is."""

import math
from dataclasses import asdict, dataclass

from accel import AttentionSpec
from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels.counters import COUNTER_SETS
from accel_cuda.kernels.sm90.params import HEADERS
from accel_cuda.kernels.sources import read_sources
from accel_cuda.kernels.traits import AttentionTraits

SHARED_LIMIT = 227 << 10
CONTROL_BYTES = 1024  # of shared memory, for barriers and jobs
TILE_KEYS = 64  # in a KV tile of the tile kernel
JOB_STAGES = 4
MAX_SPARSE_KEYS = 1 << 20  # shared memory has a bit for each of their KV tiles
MAX_SMS = 144  # of a whole Hopper chip


@dataclass(frozen=True, kw_only=True)
class KernelTraits(AttentionTraits):
    warpgroups: int  # the tile kernel's consumers
    q_stages: int
    causal_alibi: bool  # ALiBi, and no query sees a later key

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, masked: bool = False) -> "KernelTraits":
        widest = max(spec.head_size, spec.value_head_size)
        # As many as the registers allow: more rows share each key, and hide each softmax.
        is_wide = spec.sparse_block or spec.value_head_size > 128
        warpgroups = 2 if is_wide else 3 if widest > 64 else 4
        return cls(
            **cls.fields_of(spec, block_size, masked),
            warpgroups=warpgroups,
            causal_alibi=spec.has_alibi and spec.is_causal and not spec.has_spans,
            q_stages=3 if widest <= 64 else 2 if warpgroups * widest <= 384 else 1,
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
            counter_sets=COUNTER_SETS,
            counters=1,
        )
        source = f'{config}#include "sm90/attention.cu"\n'
        headers = read_sources("common") | read_sources("sm90") | HEADERS
        return nvrtc.Program(source, headers, "sm_90a")


def _padded(size: int) -> int:
    return -(-size // 64) * 64
