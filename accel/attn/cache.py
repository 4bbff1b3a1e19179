"""The paged key and value cache of one layer."""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.attn.batch import Lengths
from accel.attn.capabilities import Feature
from accel.attn.quantize import checked_scale, dequantize, quantize
from accel.attn.spec import DTYPES, AttentionSpec
from accel.attn.tables import INDEX_DTYPES, MAX_SLOTS
from accel.errors import InvalidInputError
from accel.utils import checks
from accel.utils.host import host_memory
from accel.utils.index import Ints
from accel.utils.tensors import is_aligned, overlap, to_device, wants_grad
from accel.utils.validate import host_integers

CACHE_AXES = "blocks, block_size, kv_heads, size"
ROW_AXES = "rows, kv_heads, size"
# Takes the cache, k, v and a slot for each of their rows, and skips slots outside the cache. It is
# given a quantised cache, or a latent one with `v = None`, only if it came with that feature.
CacheWriter = Callable[["KVCache", torch.Tensor, Any, torch.Tensor], None]
FindWriter = Callable[["KVCache"], CacheWriter | None]
_writers: dict[str, tuple[FindWriter, Collection[Feature]]] = {}
_QUANTIZED = {torch.float8_e4m3fn: Feature.FP8_CACHE, torch.int8: Feature.INT8_CACHE}


class CacheFormat(NamedTuple):
    """What a cache's blocks hold, whatever their number and strides."""

    block_size: int
    kv_heads: int
    head_size: int
    value_head_size: int | None  # `None` if latent, as there is no value store
    dtype: torch.dtype  # as stored
    device: torch.device

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, device: torch.device) -> "CacheFormat":
        sizes = spec.num_kv_heads, spec.head_size, None if spec.latent else spec.value_head_size
        return cls(block_size, *sizes, spec.kv_dtype or spec.dtype, device)

    @property
    def is_latent(self) -> bool:
        return self.value_head_size is None

    @property
    def is_quantized(self) -> bool:
        return self.dtype in _QUANTIZED

    @property
    def features(self) -> list[Feature]:
        """What a kernel must know of to read or write such a cache."""
        quantized = [_QUANTIZED[self.dtype]] if self.is_quantized else []
        return quantized + [Feature.LATENT] * self.is_latent

    @property
    def token_bytes(self) -> int:
        return self.kv_heads * (self.head_size + (self.value_head_size or 0)) * self.dtype.itemsize

    def shapes(self, num_blocks: int) -> list[tuple[int, ...]]:
        """The shapes of the key store and, unless latent, of the value store."""
        rows, sizes = (
            (num_blocks, self.block_size, self.kv_heads),
            (self.head_size, self.value_head_size),
        )
        return [(*rows, size) for size in sizes if size is not None]

    def allocate(
        self,
        num_blocks: int,
        key_scale: torch.Tensor | None = None,
        value_scale: torch.Tensor | None = None,
    ) -> "KVCache":
        check_cache_size(num_blocks, self.block_size)
        needed = math.prod((num_blocks, self.block_size, self.token_bytes))
        # A device refuses by itself. A host would promise the memory, and then kill the process.
        if needed > 1 << 30 and self.device.type == "cpu" and needed > (free := host_memory()[0]):
            raise InvalidInputError(
                f"a cache of {num_blocks} blocks takes {needed >> 20} MiB, but this machine has "
                f"{free >> 20} MiB free"
            )
        key, *value = (
            torch.zeros(shape, dtype=self.dtype, device=self.device)
            for shape in self.shapes(num_blocks)
        )
        return KVCache(key, value[0] if value else None, key_scale, value_scale)


class KVCache:
    """Wraps two tensors `[blocks, block_size, kv_heads, size]`, never copied or cast.

    A latent cache has `value=None`. An fp8 or int8 one stores `x / scale`. A scale is a float32
    tensor, one number or `[kv_heads]`. It is 1 by default, and is read at each use.

    Attributes:
        is_aligned: whether every row is contiguous and starts on a 16-byte boundary.
    """

    def __init__(
        self,
        key: torch.Tensor,
        value: torch.Tensor | None,
        key_scale: torch.Tensor | None = None,
        value_scale: torch.Tensor | None = None,
    ) -> None:
        self._stores = {"key": key} if value is None else {"key": key, "value": value}
        for name, store in self._stores.items():
            checks.check_axes(name, store, 4, CACHE_AXES)
        blocks, block_size, heads, size = key.shape
        value_size = None if value is None else value.shape[3]
        self.format = CacheFormat(block_size, heads, size, value_size, key.dtype, key.device)
        self._key, self._num_blocks = key, blocks
        self._value: Any = value
        self._check_stores(self.format, "")
        for name, store in self._stores.items():
            checks.check_writable(name, store)
        check_cache_size(blocks, block_size)
        if value is not None and overlap(key, value):
            raise InvalidInputError(
                "key and value are one tensor, or overlap; give each memory of its own, "
                "or give value=None for a latent cache"
            )
        self._key_scale = self._scale_of("key", key_scale)
        self._value_scale = self._scale_of("value", value_scale)
        self._features = self.format.features
        stores = self._stores.values()
        self.is_aligned = all(map(is_aligned, stores))
        self._storages = {store.untyped_storage().data_ptr() for store in stores}
        # Read once here, so that each `plan.run` compares one tuple.
        layout = tuple((store.stride(), store.requires_grad) for store in stores), self.is_aligned
        given = (x for x in (self._key_scale, self._value_scale) if x is not None)
        scales = tuple((scale.shape, scale.stride()) for scale in given)
        self._signature = self.format, blocks, layout, scales

    def _scale_of(self, store: str, scale: torch.Tensor | None) -> torch.Tensor | None:
        form, name = self.format, f"{store}_scale"
        if form.is_quantized and store in self._stores:
            return checked_scale(name, scale, form.kv_heads, form.device)
        if scale is None:
            return None
        if form.is_quantized:
            raise InvalidInputError(f"{name} was given, but a latent cache has key_scale alone")
        raise InvalidInputError(
            f"{name} was given, but the cache is {form.dtype}; only one with a kv_dtype has scales"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._key_scale is None:
            return type(self), (self._key, self._value)
        # pickle cannot load an fp8 tensor.
        key, value = _bits(self._key), None if self._value is None else _bits(self._value)
        return _from_bits, (self.format.dtype, key, value, self._key_scale, self._value_scale)

    @property
    def key(self) -> torch.Tensor:
        return self._key

    @property
    def value(self) -> Any:
        """A tensor, or `None` if latent."""
        return self._value

    @property
    def key_scale(self) -> torch.Tensor | None:
        """`None` unless quantised."""
        return self._key_scale

    @property
    def value_scale(self) -> torch.Tensor | None:
        """`None` unless quantised, and if latent."""
        return self._value_scale

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @property
    def block_size(self) -> int:
        return self.format.block_size

    def write(self, k: torch.Tensor, v: torch.Tensor | None, slots: Lengths) -> None:
        """Store row `i` at slot `slots[i] = block * block_size + offset`, or skip it for -1.

        `k` and `v` are `[rows, kv_heads, size]`. Slots on the host are checked. Slots on the
        device are not, as that would wait for it; there, any outside the cache is skipped.
        A latent cache takes `v=None`. A quantised one takes rows of any float dtype, and stores
        rows of its own dtype as they are.
        """
        device, total = self._key.device, self.num_blocks * self.block_size
        if _on_device(slots):
            assert isinstance(slots, torch.Tensor)
            index = _device_index("slots", slots, device)
        else:
            host = _host_index("slots", slots, -1, total)
            check_distinct("slots", host[host >= 0])
            index = to_device(host, device)
        if self._value is None and v is not None:
            raise InvalidInputError(
                "v was given, but a latent cache stores keys alone; pass v=None"
            )
        checks.check_is_tensor("k", k)
        is_float = self.format.is_quantized and k.dtype in DTYPES.values()
        dtype = k.dtype if is_float else self.format.dtype
        given: tuple[Any, ...] = k, v
        for name, rows, store in zip("kv", given, self._stores.values(), strict=False):
            checks.check_tensor(name, rows, (len(index), *store.shape[2:]), ROW_AXES, dtype, device)
        if wants_grad(k, v):
            raise InvalidInputError("a cache cannot carry gradients; write under torch.no_grad()")
        self.store(k, v, index)

    def store(
        self,
        k: torch.Tensor,
        v: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        writer: CacheWriter | None = None,
        features: Collection[Feature] = (),
    ) -> None:
        """`write` without its checks, for backends. Slots past the last row are ignored.

        It never waits for the device. A `writer` takes the place of the device's usual kernel,
        if the `features` that it implements cover this cache's format.
        """
        if not (rows := k.shape[0]) or not self._num_blocks:
            return
        if rows != slot_mapping.shape[0]:
            slot_mapping = slot_mapping[:rows]
        storages = self._storages
        if k.untyped_storage().data_ptr() in storages:
            k = k.clone()  # the write itself could change it
        if v is not None and v.untyped_storage().data_ptr() in storages:
            v = v.clone()
        if self._features:
            if k.dtype is self.format.dtype and self._key_scale is not None:
                writer = reshape_and_cache  # another would quantise these rows again
            elif not self._is_covered_by(features):
                writer = None
        (writer or self._writer)(self, k, v, slot_mapping)

    def gather(
        self, slots: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """New tensors of the keys and values at `slots`, dequantised, for backends.

        Each is `[*slots.shape, kv_heads, size]`; a latent cache gives `None` for the values. A
        slot outside the cache reads the nearest one inside.
        """
        index = slots.flatten().clamp(0, self._num_blocks * self.block_size - 1)

        def read(store: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
            if (flat := slot_rows(_bits(store))) is not None:
                rows = flat.index_select(0, index)
            else:
                rows = _bits(store)[index // self.block_size, index % self.block_size]
            rows = rows.unflatten(0, slots.shape)
            return (
                rows.to(dtype)
                if scale is None
                else dequantize(rows.view(store.dtype), scale, dtype)
            )

        values = None if self._value is None else read(self._value, self._value_scale)
        return read(self._key, self._key_scale), values

    def copy_blocks(self, src: Lengths, dst: Lengths) -> None:
        """Copy block `src[i]` to block `dst[i]`. All reads come before any write."""
        sources = _host_index("src", src, 0, self.num_blocks)
        targets = _host_index("dst", dst, 0, self.num_blocks)
        if len(sources) != len(targets):
            raise InvalidInputError(f"src has {len(sources)} blocks but dst has {len(targets)}")
        check_distinct("dst", targets)
        read, written = (to_device(blocks, self._key.device) for blocks in (sources, targets))
        with torch.inference_mode():
            for store in map(_bits, self._stores.values()):
                store[written] = store[read]

    @cached_property
    def _writer(self) -> CacheWriter:
        find, features = _writers.get(self.format.device.type, (None, ()))
        return (find(self) if find and self._is_covered_by(features) else None) or reshape_and_cache

    def _is_covered_by(self, features: Collection[Feature]) -> bool:
        return all(feature in features for feature in self._features)

    def _check_format(self, wanted: CacheFormat) -> None:
        if self.format.is_latent != wanted.is_latent:
            raise InvalidInputError(
                "cache has a value store, but the spec is latent; give accel.KVCache(key, None)"
                if wanted.is_latent
                else "cache has no value store, but the spec does not declare latent=True"
            )
        if self.format != wanted:
            self._check_stores(wanted, "cache.")

    def _check_stores(self, wanted: CacheFormat, prefix: str) -> None:
        for (name, store), shape in zip(
            self._stores.items(), wanted.shapes(self._num_blocks), strict=True
        ):
            checks.check_tensor(
                prefix + name, store, shape, CACHE_AXES, wanted.dtype, wanted.device
            )


def register_cache_writer(
    device_type: str, find: FindWriter, features: Collection[Feature] = ()
) -> None:
    """`find` gives the kernel that writes to a cache on such a device, or `None` for torch's.

    It is asked about a quantised or latent cache only if `features` has what that needs.
    """
    _writers[device_type] = find, features


@torch.inference_mode()  # which may write to tensors made inside it or outside
def reshape_and_cache(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor
) -> None:
    """The `CacheWriter` on torch's operators, for every format."""
    total, order = cache.num_blocks * cache.block_size, None
    if not (slots.is_cpu and 0 <= int(slots.min()) <= int(slots.max()) < total):
        kept = (slots >= 0) & (slots < total)
        # Dropping rows would make the shape depend on the data. So a skipped row repeats a
        # kept one, or, when none is kept, rewrites slot 0 with what it holds.
        order = torch.where(
            kept, torch.arange(len(slots), device=slots.device), kept.int().argmax()
        )
        any_kept = kept.any()
        slots = torch.where(any_kept, slots[order], 0)
    for store, rows, scale in (
        (cache._key, k, cache._key_scale),
        (cache._value, v, cache._value_scale),
    ):
        if rows is None:
            continue
        if scale is not None:
            rows = rows if rows.dtype is store.dtype else quantize(rows, scale, store.dtype)
            store, rows = _bits(store), _bits(rows)
        if order is not None:
            rows = torch.where(any_kept, rows[order], store[0, 0])
        if (flat := slot_rows(store)) is not None:
            flat.index_put_((slots,), rows)
        else:
            store[slots // cache.block_size, slots % cache.block_size] = rows


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Few operators take fp8, and moving it needs none that does."""
    return tensor.view(torch.int8) if tensor.dtype is torch.float8_e4m3fn else tensor


def _from_bits(
    dtype: torch.dtype, key: torch.Tensor, value: torch.Tensor | None, *scales: torch.Tensor | None
) -> KVCache:
    return KVCache(key.view(dtype), None if value is None else value.view(dtype), *scales)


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
