"""What choice knows of one plan or dense call, beyond its spec."""

import enum
from typing import NamedTuple

import torch


class MaskKind(enum.StrEnum):
    NONE = "none"
    KEYS = "keys"  # boolean, and the same for every head and query: padding
    GENERAL = "general"


class BatchDescriptor(NamedTuple):
    sequences: int
    max_query_len: int
    max_kv_len: int
    mask: MaskKind = MaskKind.NONE
    has_device_values: bool = False
    has_capacity: bool = False
    is_on_device: bool = False  # made by `plan_on_device`
    has_only_device_tables: bool = False  # of the device values; the host has the exact lengths

    @property
    def dispatch_key(self) -> tuple[MaskKind, bool, bool, bool, bool]:
        """All but the sizes."""
        return self[3:]

    def rounded(self) -> "BatchDescriptor":
        """With sizes rounded up to powers of two. Batches that round alike get the same choice."""
        return BatchDescriptor(
            1 << ((self.sequences or 1) - 1).bit_length(),
            1 << ((self.max_query_len or 1) - 1).bit_length(),
            1 << ((self.max_kv_len or 1) - 1).bit_length(),
            *self.dispatch_key,
        )


def mask_kind(mask: torch.Tensor | None) -> MaskKind:
    """The mask has four axes."""
    if mask is None:
        return MaskKind.NONE
    sizes, strides = mask.shape, mask.stride()
    if (sizes[1] > 1 and strides[1]) or (sizes[2] > 1 and strides[2]):
        return MaskKind.GENERAL
    return MaskKind.KEYS if mask.dtype is torch.bool else MaskKind.GENERAL
