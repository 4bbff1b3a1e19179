"""What the decode kernels of all architectures share on the host: their sizes and their grid."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from accel import AttentionSpec
from accel.kernels import MAX_KV_TILES, CtaGroups
from accel.plugin import BatchDescriptor
from accel_cuda.kernels.traits import AttentionTraits

DECODE_ROWS = 16  # the most query tokens times heads of a GQA group that a decode kernel takes
CTAS_PER_SM = 1, 2  # among which it may divide an SM's warps


@dataclass(frozen=True, kw_only=True)
class DecodeTraits(AttentionTraits, ABC):
    decode_warps: int  # on each SM
    warp_keys: int  # that a warp takes at a time

    @property
    def decode_partial_bytes(self) -> int:
        """At least the size of `DecodePartial`."""
        return DECODE_ROWS * 4 * (-(-self.value_head_size // 64) * 64 + 4)

    @property
    def cta_scratch_bytes(self) -> int:
        """A CTA has up to two split sequences, one at each end of its range."""
        return 2 * self.decode_partial_bytes

    @abstractmethod
    def shared_bytes(self, ctas_per_sm: int) -> int:
        """Of one CTA."""


class DecodeGrid:
    """Chooses the CTAs of a decode kernel for each step."""

    def __init__(self, spec: AttentionSpec, traits: DecodeTraits, sms: int) -> None:
        self.max_queries = DECODE_ROWS // traits.group
        self._kv_heads, self._sms = spec.num_kv_heads, sms
        self._cta_groups = {
            ctas: CtaGroups(
                tile_keys=traits.decode_warps // ctas * traits.warp_keys,
                most=ctas * sms // spec.num_kv_heads or 1,
            )
            for ctas in CTAS_PER_SM
        }

    def choose(self, sizes: BatchDescriptor) -> tuple[int, CtaGroups | None]:
        """The CTAs per SM and the CTA groups, unless the kernel's counts would overflow."""
        # Where a CTA would have several sequences, two of half the size hide each other's combines.
        ctas_per_sm = 2 if sizes.sequences * self._kv_heads > self._sms else 1
        groups = self._cta_groups[ctas_per_sm]
        if sizes.sequences * (sizes.max_kv_len // groups.tile_keys + 1) > MAX_KV_TILES:
            return 0, None
        return ctas_per_sm, groups
