"""The paged key and value cache of one layer."""

import numpy as np
import torch

from accel.attn import checks
from accel.attn.batch import Lengths
from accel.attn.tables import INDEX_DTYPES, MAX_SLOTS, Ints, host_integers
from accel.attn.tensors import is_aligned, shares_memory, upload, wants_grad
from accel.errors import InvalidInputError

CACHE_AXES = "blocks, block_size, kv_heads, size"
ROW_AXES = "rows, kv_heads, size"


class KVCache:
    """Wraps two tensors `[blocks, block_size, kv_heads, size]`, never copied or cast."""

    def __init__(self, key: torch.Tensor, value: torch.Tensor) -> None:
        checks.check_axes("key", key, 4, CACHE_AXES)
        checks.check_axes("value", value, 4, CACHE_AXES)
        shape = (*key.shape[:3], value.shape[3])
        checks.check_tensor("value", value, shape, CACHE_AXES, key.dtype, key.device)
        checks.check_writable("key", key)
        checks.check_writable("value", value)
        check_cache_size(key.shape[0], key.shape[1])
        if key.data_ptr() and key.numel() and _place(key) == _place(value):
            raise InvalidInputError("key and value are one tensor; give each memory of its own")
        self._key, self._value = key, value
        self._num_blocks = key.shape[0]
        self._is_odd = not (is_aligned(key) and is_aligned(value))
        # Read once here, so that each `plan.run` compares one tuple.
        self._form = (*key.shape[1:], value.shape[3], key.dtype, key.device)
        self._whole_form = self._form, self._num_blocks, key.requires_grad, value.requires_grad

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
        return self._key.shape[1]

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
            index = upload(host, device)
        for name, rows, store in (("k", k, self._key), ("v", v, self._value)):
            shape = (len(index), *store.shape[2:])
            checks.check_tensor(name, rows, shape, ROW_AXES, store.dtype, device)
        if wants_grad(k, v):
            raise InvalidInputError("a cache cannot carry gradients; write under torch.no_grad()")
        store_rows(self, k, v, index)

    def copy_blocks(self, src: Lengths, dst: Lengths) -> None:
        """Copy block `src[i]` to block `dst[i]`. All reads come before any write."""
        sources = _host_index("src", src, 0, self.num_blocks)
        targets = _host_index("dst", dst, 0, self.num_blocks)
        if len(sources) != len(targets):
            raise InvalidInputError(f"src has {len(sources)} blocks but dst has {len(targets)}")
        check_distinct("dst", targets)
        read, written = (upload(blocks, self._key.device) for blocks in (sources, targets))
        with torch.inference_mode():
            keys, values = self._key[read], self._value[read]
            self._key[written], self._value[written] = keys, values


def apart_from(cache: KVCache, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Copies of rows that are views of the cache, which the write itself could change."""
    if shares_memory(cache._key, k, v) or shares_memory(cache._value, k, v):
        return k.clone(), v.clone()
    return k, v


@torch.inference_mode()  # which may write to tensors made inside it or outside
def store_rows(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """`KVCache.write` without its checks. It never waits for the device."""
    if not slots.numel() or not cache.num_blocks:
        return
    total = cache.num_blocks * cache.block_size
    if slots.is_cpu and 0 <= int(slots.min()) <= int(slots.max()) < total:
        k, v = apart_from(cache, k, v)
    else:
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


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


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
