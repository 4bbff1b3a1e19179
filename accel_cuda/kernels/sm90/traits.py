"""What is fixed when the tile kernel is compiled. No length is."""

import math
from dataclasses import asdict, dataclass, replace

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
    qk_8_bit: bool  # whether Q K^T is in 8 bits: fp8 over an fp8 cache, or int8 if dense
    fp8_pv: bool = False  # whether P V is in fp8, which needs the quantiser's transposed values

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, masked: bool = False) -> "KernelTraits":
        widest = max(spec.head_size, spec.value_head_size)
        # As many as the registers allow: more rows share each key, and hide each softmax.
        is_wide = spec.sparse_block or spec.value_head_size > 128
        warpgroups = 2 if is_wide else 3 if widest > 64 else 4
        if spec.kv_dtype:  # widening needs the producers' registers, and room in shared memory
            warpgroups = 2 if widest > 128 else 3
        return cls(
            **cls.fields_of(spec, block_size, masked),
            warpgroups=warpgroups,
            causal_alibi=spec.has_alibi and spec.is_causal and not spec.has_spans,
            q_stages=3 if widest <= 64 else 2 if warpgroups * widest <= 384 else 1,
            qk_8_bit=spec.kv_dtype is not None and spec.kv_dtype == spec.matmul_dtype,
        )

    def in_8_bits(self) -> "KernelTraits":
        """For a dense call on quantised keys and values. The output's totals displace a Q tile."""
        return replace(self, qk_8_bit=True, fp8_pv=True, q_stages=1)

    @property
    def has_out_panels(self) -> bool:
        """A lone Q tile must be free for the next job sooner, so where there is room, each warp
        has a panel of its own for the output."""
        return self.q_stages == 1 and self.cache_bytes == 2 and not self.fp8_pv

    @property
    def producer_stores(self) -> bool:
        """Whether the output waits in the Q tile for its producer, which has no other work."""
        return self.q_stages > 1 and self.cache_bytes == 2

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
        """They leave room for two slots, if two stages remain. Narrow heads' jobs are often
        short, and further stages let the next one's keys load meanwhile."""
        most = 6 if self.warpgroups == 4 else 4
        return max(2, min(most, (self._room - 2 * self._slot_bytes) // self._stage_bytes))

    @property
    def slots(self) -> int:
        """The KV tiles of an 8-bit cache that can wait to be widened."""
        spare = self._room - self.kv_stages * self._stage_bytes
        return min(4, spare // self._slot_bytes) if self._slot_bytes else 1

    @property
    def shared_bytes(self) -> int:
        kv_bytes = self.kv_stages * self._stage_bytes + self.slots * self._slot_bytes
        return SHARED_LIMIT - self._room + kv_bytes

    @property
    def state_bytes(self) -> int:
        """Of a job's output in float32. Each of a row's four lanes has a maximum and a sum."""
        return 64 * self.warpgroups * 4 * (_padded(self.value_head_size) + 8)

    @property
    def _room(self) -> int:
        """What shared memory has left for keys and values."""
        totals = self.state_bytes * self.fp8_pv
        return SHARED_LIMIT - self._control_bytes - self._q_bytes - totals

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
        columns = _padded(self.head_size) + 64 if self.has_out_panels else self.q_stages * widest
        return 64 * self.warpgroups * 2 * columns

    @property
    def _stage_bytes(self) -> int:
        key_bytes = _row_bytes(self.head_size, 1 if self.qk_8_bit else 2)
        value_bytes = _row_bytes(self.value_head_size, 1 if self.fp8_pv else 2)
        return TILE_KEYS * (key_bytes + value_bytes)

    @property
    def _slot_bytes(self) -> int:
        if self.cache_bytes > 1:
            return 0
        key_bytes = 0 if self.qk_8_bit else _row_bytes(self.head_size, 1)
        return TILE_KEYS * (key_bytes + _row_bytes(self.value_head_size, 1))

    def program(self) -> nvrtc.Program:
        config = abi.config(
            **asdict(self),
            tile_keys=TILE_KEYS,
            job_stages=JOB_STAGES,
            kv_tile_words=self._kv_tile_words,
            box_tokens=self.box_tokens,
            small_blocks=self.small_blocks,
            slots=self.slots,
            has_out_panels=self.has_out_panels,
            producer_stores=self.producer_stores,
            box_keys=self.box_keys,
            kv_stages=self.kv_stages,
            shared_bytes=self.shared_bytes,
            counter_sets=COUNTER_SETS,
            counters=1 + MAX_SMS,
        )
        source = f'{config}#define FP8_PRODUCTS {self.fp8_pv:d}\n#include "sm90/attention.cu"\n'
        headers = read_sources("common") | read_sources("sm90") | HEADERS
        return nvrtc.Program(source, headers, "sm_90a")


def _padded(size: int) -> int:
    return -(-size // 64) * 64


def _row_bytes(size: int, itemsize: int) -> int:
    """In shared memory, where a panel has 128."""
    return -(-size * itemsize // 128) * 128
