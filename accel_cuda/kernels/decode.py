"""What the decode kernels of all architectures share on the host: their sizes and their grid."""

from dataclasses import asdict, dataclass
from typing import Any

from accel import AttentionSpec
from accel.kernels import MAX_KV_TILES, CtaGroups
from accel.plugin import BatchDescriptor
from accel_cuda.jit import abi, driver, nvrtc
from accel_cuda.kernels.counters import COUNTER_SETS, counter_set
from accel_cuda.kernels.launch import Call
from accel_cuda.kernels.traits import AttentionTraits

MAX_SMS = 192  # that it uses
CONTROL_BYTES = 512  # of shared memory, for a CTA's range and any barriers


def decode_rows(spec: AttentionSpec) -> int:
    """The query tokens times heads of a GQA group that one CTA takes."""
    return 8 if max(spec.head_size, spec.value_head_size) > 256 else 16


@dataclass(frozen=True, kw_only=True)
class DecodeTraits(AttentionTraits):
    decode_rows: int
    decode_warps: int  # on each SM
    most_ctas: int  # among which it may divide an SM's warps: 1 or 2
    warp_keys: int  # that a warp takes at a time
    box_keys: int  # of one load, or 1 for a gather; a sequence's first key is rounded down to it
    partial_rows: int  # of each warp, that shared memory holds at once
    row_tiles: bool  # whether it takes steps of any number of rows, as there is no tile kernel
    converts_fp8: bool  # whether the card has that instruction

    @staticmethod
    def sizes_of(spec: AttentionSpec) -> dict[str, Any]:
        """These keep up to 64 KiB in flight on an SM. With more, memory serves CTAs less evenly."""
        widest = max(spec.head_size, spec.value_head_size)
        return {
            "decode_rows": decode_rows(spec),
            "decode_warps": 8 if widest <= 128 else 4 if widest <= 256 else 2,
            "most_ctas": 2 if widest <= 256 else 1,
            "warp_keys": 32 if widest <= (128 if spec.kv_dtype else 64) else 16,
        }

    @property
    def cta_scratch_bytes(self) -> int:
        """A CTA has up to two split sequences, one at each end of its range."""
        return 2 * self.decode_rows * self._partial_row_bytes

    @property
    def counters(self) -> int:
        """In a set, on which the CTAs of split sequences arrive. Each wraps to zero again."""
        return self.most_ctas * MAX_SMS

    def shared_bytes(self, ctas_per_sm: int) -> int:
        """Of one CTA."""
        sizes = self.head_size, self.value_head_size
        panels = sum(-(-size * self.cache_bytes // 128) for size in sizes)
        warp_bytes = 128 * panels * self.warp_keys + self.partial_rows * self._partial_row_bytes
        return self.decode_warps // ctas_per_sm * warp_bytes + CONTROL_BYTES

    def config(self) -> str:
        return abi.config(
            **asdict(self),
            partial_row_bytes=self._partial_row_bytes,
            control_bytes=CONTROL_BYTES,
            counter_sets=COUNTER_SETS,
            counters=self.counters,
        )

    @property
    def _partial_row_bytes(self) -> int:
        return 64 * -(-self.value_head_size // 16) + 16


class DecodeModule:
    """A decode kernel on the current device. Making one compiles it."""

    def __init__(
        self, traits: DecodeTraits, program: nvrtc.Program, params: abi.Struct, *, pdl: bool
    ) -> None:
        self._pack = params.pack
        module, threads = driver.load_module(nvrtc.cached_cubin(program)), 32 * traits.decode_warps
        self._kernels = {
            n: driver.Kernel(module, "decode", threads // n, traits.shared_bytes(n), pdl=pdl)
            for n in range(traits.most_ctas, 0, -1)  # the last sets the limit of shared memory
        }
        self._arrivals, self._set_bytes = driver.address_of(module, "arrivals"), 4 * traits.counters

    def launch(self, call: Call, *own: Any) -> None:
        """Its parameters are `Params`, two addresses, and those of its architecture."""
        work, stream = call.work, call.stream
        # This stream's counters. Looking their address up would make the kernel wait.
        arrivals = self._arrivals + counter_set(stream) * self._set_bytes
        params = self._pack(call.params, call.scratch + work.state_bytes, arrivals, *own)
        kernel = self._kernels[work.ctas_per_sm]
        kernel.launch(work.kv_heads * work.row_tiles, work.cta_groups, stream, params)


class DecodeGrid:
    """Chooses the CTAs of a decode kernel for each step."""

    def __init__(self, spec: AttentionSpec, traits: DecodeTraits, sms: int) -> None:
        self.max_queries = traits.decode_rows // traits.group  # of one row tile
        self._kv_heads, self._sms = spec.num_kv_heads, min(sms, MAX_SMS)
        self._tile_keys, self._most_ctas = traits.decode_warps * traits.warp_keys, traits.most_ctas
        self._box_keys = traits.box_keys

    def choose(self, sizes: BatchDescriptor, row_tiles: int = 1) -> tuple[int, CtaGroups | None]:
        """The CTAs per SM and the CTA groups, unless the kernel's counts would overflow."""
        group_ctas = self._kv_heads * row_tiles
        # Where a CTA would have several sequences, two of half the size hide each other's combines.
        ctas_per_sm = self._most_ctas if sizes.sequences * group_ctas > 1.5 * self._sms else 1
        tile_keys = self._tile_keys // ctas_per_sm
        if sizes.sequences * (sizes.max_kv_len // tile_keys + 1) > MAX_KV_TILES:
            return 0, None
        most = ctas_per_sm * self._sms // group_ctas or 1
        return ctas_per_sm, CtaGroups(tile_keys, most, self._box_keys)
