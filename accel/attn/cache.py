"""The paged key and value cache of one layer."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.attn.batch import Lengths
from accel.attn.spec import AttentionSpec
from accel.attn.tables import INDEX_DTYPES, MAX_SLOTS
from accel.errors import InvalidInputError
from accel.utils import checks
from accel.utils.host import host_memory
from accel.utils.index import Ints
from accel.utils.tensors import is_aligned, overlap, to_device, wants_grad
from accel.utils.validate import host_integers

CACHE_AXES = "blocks, block_size, kv_heads, size"
ROW_AXES = "rows, kv_heads, size"
# Takes the cache, k, v and a slot for each of their rows, and skips slots outside the cache.
CacheWriter = Callable[["KVCache", torch.Tensor, torch.Tensor, torch.Tensor], None]
_writers: dict[str, Callable[["KVCache"], CacheWriter | None]] = {}


class CacheFormat(NamedTuple):
    """What a cache's blocks hold, whatever their number and strides."""

    block_size: int
    kv_heads: int
    head_size: int
    value_head_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, device: torch.device) -> "CacheFormat":
        sizes = spec.num_kv_heads, spec.head_size, spec.value_head_size
        return cls(block_size, *sizes, spec.dtype, device)

    @property
    def token_bytes(self) -> int:
        return self.kv_heads * (self.head_size + self.value_head_size) * self.dtype.itemsize

    def shapes(self, num_blocks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the key store and of the value store."""
        rows = num_blocks, self.block_size, self.kv_heads
        return (*rows, self.head_size), (*rows, self.value_head_size)

    def allocate(self, num_blocks: int) -> "KVCache":
        check_cache_size(num_blocks, self.block_size)
        needed = math.prod((num_blocks, self.block_size, self.token_bytes))
        # A device refuses by itself. A host would promise the memory, and then kill the process.
        if needed > 1 << 30 and self.device.type == "cpu" and needed > (free := host_memory()[0]):
            raise InvalidInputError(
                f"a cache of {num_blocks} blocks takes {needed >> 20} MiB, but this machine has "
                f"{free >> 20} MiB free"
            )
        shapes = self.shapes(num_blocks)
        return KVCache(*(torch.zeros(x, dtype=self.dtype, device=self.device) for x in shapes))


class KVCache:
    """Wraps two tensors `[blocks, block_size, kv_heads, size]`, never copied or cast.

    Attributes:
        is_aligned: whether every row is contiguous and starts on a 16-byte boundary.
    """

    def __init__(self, key: torch.Tensor, value: torch.Tensor) -> None:
        checks.check_axes("key", key, 4, CACHE_AXES)
        checks.check_axes("value", value, 4, CACHE_AXES)
        blocks, block_size, heads, size = key.shape
        self.format = CacheFormat(block_size, heads, size, value.shape[3], key.dtype, key.device)
        self._key, self._value, self._num_blocks = key, value, blocks
        self._check_stores(self.format, "")
        checks.check_writable("key", key)
        checks.check_writable("value", value)
        check_cache_size(blocks, block_size)
        if overlap(key, value):
            raise InvalidInputError(
                "key and value are one tensor, or overlap; give each memory of its own"
            )
        self.is_aligned = is_aligned(key) and is_aligned(value)
        self._storages = {store.untyped_storage().data_ptr() for store in (key, value)}
        # Read once here, so that each `plan.run` compares one tuple.
        layout = key.stride(), value.stride(), self.is_aligned
        self._signature = self.format, blocks, layout, key.requires_grad, value.requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._key, self._value)

    @property
    def key(self) -> torch.Tensor:
        return self._key

    @property
    def value(self) -> torch.Tensor:
        return self._value

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @property
    def block_size(self) -> int:
        return self.format.block_size

    def write(self, k: torch.Tensor, v: torch.Tensor, slots: Lengths) -> None:
        """Store row `i` at slot `slots[i] = block * block_size + offset`, or skip it for -1.

        `k` and `v` are `[rows, kv_heads, size]`. Slots on the host are checked. Slots on the
        device are not, as that would wait for it; there, any outside the cache is skipped.
        """
        device, total = self._key.device, self.num_blocks * self.block_size
        if _on_device(slots):
            assert isinstance(slots, torch.Tensor)
            index = _device_index("slots", slots, device)
        else:
            host = _host_index("slots", slots, -1, total)
            check_distinct("slots", host[host >= 0])
            index = to_device(host, device)
        for name, rows, store in (("k", k, self._key), ("v", v, self._value)):
            shape = (len(index), *store.shape[2:])
            checks.check_tensor(name, rows, shape, ROW_AXES, store.dtype, device)
        if wants_grad(k, v):
            raise InvalidInputError("a cache cannot carry gradients; write under torch.no_grad()")
        self.store(k, v, index)

    def store(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        slot_mapping: torch.Tensor,
        writer: CacheWriter | None = None,
    ) -> None:
        """`write` without its checks, for backends. Slots past the last row are ignored.

        It never waits for the device. A `writer` takes the place of the device's usual kernel.
        """
        if not (rows := k.shape[0]) or not self._num_blocks:
            return
        if rows != slot_mapping.shape[0]:
            slot_mapping = slot_mapping[:rows]
        storages = self._storages
        if k.untyped_storage().data_ptr() in storages or v.untyped_storage().data_ptr() in storages:
            k, v = k.clone(), v.clone()  # the write itself could change them
        (writer or self._writer)(self, k, v, slot_mapping)

    def copy_blocks(self, src: Lengths, dst: Lengths) -> None:
        """Copy block `src[i]` to block `dst[i]`. All reads come before any write."""
        sources = _host_index("src", src, 0, self.num_blocks)
        targets = _host_index("dst", dst, 0, self.num_blocks)
        if len(sources) != len(targets):
            raise InvalidInputError(f"src has {len(sources)} blocks but dst has {len(targets)}")
        check_distinct("dst", targets)
        read, written = (to_device(blocks, self._key.device) for blocks in (sources, targets))
        with torch.inference_mode():
            keys, values = self._key[read], self._value[read]
            self._key[written], self._value[written] = keys, values

    @cached_property
    def _writer(self) -> CacheWriter:
        find = _writers.get(self.format.device.type)
        return (find and find(self)) or reshape_and_cache

    def _check_format(self, wanted: CacheFormat) -> None:
        if self.format != wanted:
            self._check_stores(wanted, "cache.")

    def _check_stores(self, wanted: CacheFormat, prefix: str) -> None:
        stores = {"key": self._key, "value": self._value}
        for (name, store), shape in zip(
            stores.items(), wanted.shapes(self._num_blocks), strict=True
        ):
            checks.check_tensor(
                prefix + name, store, shape, CACHE_AXES, wanted.dtype, wanted.device
            )


def register_cache_writer(device_type: str, find: Callable[[KVCache], CacheWriter | None]) -> None:
    """`find` gives the kernel that writes to a cache on such a device, or `None` for torch's."""
    _writers[device_type] = find


@torch.inference_mode()  # which may write to tensors made inside it or outside
def reshape_and_cache(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    """The `CacheWriter` on torch's operators."""
    total = cache.num_blocks * cache.block_size
    if not (slots.is_cpu and 0 <= int(slots.min()) <= int(slots.max()) < total):
        kept = (slots >= 0) & (slots < total)
        # Dropping rows would make the shape depend on the data. So a skipped row repeats a
        # kept one, or, when none is kept, rewrites slot 0 with what it holds.
        rows = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
        any_kept = kept.any()
        slots = torch.where(any_kept, slots[rows], 0)
        k = torch.where(any_kept, k[rows], cache.key[0, 0])
        v = torch.where(any_kept, v[rows], cache.value[0, 0])
    for store, rows in ((cache.key, k), (cache.value, v)):
        if (flat := slot_rows(store)) is not None:
            flat.index_put_((slots,), rows)
        else:
            store[slots // cache.block_size, slots % cache.block_size] = rows


def slot_rows(store: torch.Tensor) -> torch.Tensor | None:
    """A cache tensor as `[slots, kv_heads, size]`, if its strides allow such a view."""
    per_block, per_slot, _, _ = store.stride()
    return store.flatten(0, 1) if per_block == store.shape[1] * per_slot else None


def check_cache_size(num_blocks: int, block_size: int) -> None:
    if not block_size or num_blocks * block_size > MAX_SLOTS:
        raise InvalidInputError(
            f"a cache of {num_blocks} blocks of {block_size} tokens is not possible; "
            f"blocks hold at least 1 token, and a cache at most {MAX_SLOTS}"
        )


def check_distinct(name: str, targets: Ints) -> None:
    ordered = targets.copy()
    ordered.sort()
    if np.count_nonzero(repeats := ordered[1:] == ordered[:-1]):
        target = ordered[repeats.argmax()]
        raise InvalidInputError(f"{name} would write to {target} twice; each must differ")


def _on_device(values: object) -> bool:
    return isinstance(values, torch.Tensor) and values.device.type != "cpu"


def _device_index(name: str, index: torch.Tensor, device: torch.device) -> torch.Tensor:
    checks.check_is_tensor(name, index, device)
    if index.ndim != 1 or index.dtype not in INDEX_DTYPES:
        raise InvalidInputError(f"{name} must be a 1-D int32 or int64 tensor")
    return index


def _host_index(name: str, values: Lengths, least: int, end: int) -> Ints:
    index = host_integers(name, values)
    if index and not least <= min(index) <= max(index) < end:
        bad = next(item for item in index if not least <= item < end)
        raise InvalidInputError(f"{name} holds {bad}; this cache takes {least} to {end - 1}")
    return np.array(index, np.int64)
