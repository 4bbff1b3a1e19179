"""An engine's own lengths and block tables, which stay on the device."""

from dataclasses import dataclass

import torch

from accel.attn.batch import Capacity
from accel.attn.cache import CacheFormat
from accel.attn.descriptor import BatchDescriptor
from accel.attn.mask import Visibility
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import MAX_SLOTS
from accel.errors import InvalidInputError
from accel.utils.checks import check_axes, check_tensor
from accel.utils.index import cdiv


@dataclass(frozen=True, eq=False)
class DeviceMetadata:
    """The tensors are borrowed. Their shapes are checked, and their values may be anything.

    Attributes:
        query_start_loc: int32 `[sequences + 1]`, contiguous.
        kv_lens: int32 `[sequences]`, contiguous.
        block_tables: int32 `[sequences, width]`, with contiguous rows that hold `max_kv_len`.
    """

    spec: AttentionSpec
    block_size: int
    device: torch.device
    capacity: Capacity
    query_start_loc: torch.Tensor
    kv_lens: torch.Tensor
    block_tables: torch.Tensor

    def __post_init__(self) -> None:
        if self.spec.layout is not Layout.PAGED:
            raise InvalidInputError(
                f"plan_on_device needs layout='paged', got '{self.spec.layout}'"
            )
        if not isinstance(self.capacity, Capacity):
            raise InvalidInputError(f"capacity must be an accel.Capacity, got {self.capacity!r}")
        check_axes("block_tables", self.block_tables, 2, "sequences, width")
        count, width = self.capacity.sequences, self.block_tables.shape[1]
        for name, shape, axes in (
            ("query_start_loc", (count + 1,), "sequences + 1"),
            ("kv_lens", (count,), "sequences"),
            ("block_tables", (count, width), "sequences, width"),
        ):
            tensor = getattr(self, name)
            check_tensor(name, tensor, shape, axes, torch.int32, self.device)
            if tensor.stride(-1) != 1 and shape[-1] > 1:
                raise InvalidInputError(f"{name} is strided; it is never copied, so make it dense")
        if width < (needed := cdiv(self.capacity.max_kv_len, self.block_size)):
            raise InvalidInputError(
                f"block_tables has {width} columns, but max_kv_len={self.capacity.max_kv_len} "
                f"needs {needed} blocks of {self.block_size}"
            )
        if (span := (count - 1) * self.table_stride + width) > MAX_SLOTS:
            raise InvalidInputError(f"block_tables spans {span} entries, past {MAX_SLOTS}")

    @property
    def descriptor(self) -> BatchDescriptor:
        room = self.capacity
        sizes = room.sequences, room.max_query_len, room.max_kv_len
        return BatchDescriptor(*sizes, has_capacity=True, is_on_device=True)

    @property
    def table_stride(self) -> int:
        return self.block_tables.stride(0) if self.capacity.sequences > 1 else 0

    @property
    def visibility(self) -> Visibility:
        return Visibility.of(self.spec)

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat.of(self.spec, self.block_size, self.device)

    @property
    def num_tokens(self) -> int:
        return self.capacity.tokens

    @property
    def positions(self) -> torch.Tensor:
        """`[num_tokens]`: each query's position among its sequence's keys; 0 for padding."""
        starts = self.query_start_loc.long().cummax(0).values
        rows = torch.arange(self.num_tokens, device=self.device)
        owners = torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(self.kv_lens) - 1)
        keys, ends = self.kv_lens[owners], starts[owners + 1]
        return torch.where((starts[0] <= rows) & (rows < ends) & (keys > 0), rows - ends + keys, 0)
