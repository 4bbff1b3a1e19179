"""What choice knows of one plan or dense call, beyond its spec."""

import enum
from typing import NamedTuple

import torch


class MaskKind(enum.StrEnum):
    NONE = "none"
    KEYS = "keys"  # boolean, and the same for every head and query: padding
    GENERAL = "general"


class Shape(NamedTuple):
    sequences: int
    max_query_len: int
    max_kv_len: int
    mask: MaskKind = MaskKind.NONE
    has_device_values: bool = False
    has_capacity: bool = False
    has_odd_cache: bool = False

    @property
    def traits(self) -> tuple[object, ...]:
        """All but the sizes, which no limit looks at."""
        return self[3:]

    def rounded(self) -> "Shape":
        """With sizes rounded up to powers of two. Shapes that round alike get the same choice."""
        return Shape(
            1 << ((self.sequences or 1) - 1).bit_length(),
            1 << ((self.max_query_len or 1) - 1).bit_length(),
            1 << ((self.max_kv_len or 1) - 1).bit_length(),
            *self[3:],
        )


def mask_kind(mask: torch.Tensor | None) -> MaskKind:
    """Of a mask with four axes."""
    if mask is None:
        return MaskKind.NONE
    sizes, strides = mask.shape, mask.stride()
    if (sizes[1] > 1 and strides[1]) or (sizes[2] > 1 and strides[2]):
        return MaskKind.GENERAL
    return MaskKind.KEYS if mask.dtype is torch.bool else MaskKind.GENERAL
