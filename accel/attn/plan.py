"""One step's host work, done once and run by every layer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache
from accel.attn.descriptor import BatchDescriptor
from accel.attn.handles import plan_handle
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import (
    AttentionInputs,
    check_gradients,
    check_no_value,
    check_optional,
    check_tree_width,
    direct_output,
)
from accel.attn.metadata import AttentionMetadata
from accel.attn.results import deliver, empty_result
from accel.attn.spec import AttentionSpec, Layout
from accel.errors import BuildError, InvalidInputError
from accel.utils.checks import check_axes, check_tensor
from accel.utils.tensors import Result, pad_rows, without_autocast

Built = TypeVar("Built")
ROW_AXES = "tokens, heads, size"


class Backend(Protocol):
    """What a plan needs of `AttentionBackend`."""

    name: str
    spec: AttentionSpec

    def build_metadata(
        self, batch: Batch, capacity: Capacity | None, num_kv_tokens: int | None
    ) -> AttentionMetadata: ...

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl: ...

    def refuses_cache(self, cache: KVCache) -> str | None: ...

    def _require(self, descriptor: BatchDescriptor, cache: KVCache | None = None) -> None: ...

    def _select(
        self,
        descriptor: BatchDescriptor,
        build: Callable[[Any], Built],
        cache: KVCache | None = None,
    ) -> tuple[Any, Built]: ...

    def _disable(self, selected: Any, error: BuildError) -> None: ...


class CheckedRun(NamedTuple):
    """What the checks found, which holds for every call of the same signature."""

    signature: Hashable
    impl: AttentionImpl
    query_rows: int
    key_rows: int


class Plan:
    """Made by `backend.plan(batch)`. It is a value, and serves one thread at a time."""

    def __init__(self, backend: Backend, step: AttentionMetadata) -> None:
        self._start(backend, step)
        self._indices: dict[str, torch.Tensor] = {}
        if step.capacity is not None:  # made now, as their first use may be inside a capture
            self._both_indices = step.indices()
            positions, slots = self._both_indices.split([step.num_tokens, step.num_kv_tokens])
            self._indices.update(positions=positions, slot_mapping=slots)

    def _start(self, backend: Backend, metadata: Any) -> None:
        self._backend, self._metadata, self._spec = backend, metadata, backend.spec
        self._device_type = metadata.device.type
        self._selected, impl = backend._select(metadata.descriptor, self._build)
        # More than one only if a cache, which shows first in `run`, needs another backend.
        self._impls: dict[Backend, Any] = {self._selected: impl}
        self._last_call: CheckedRun | None = None
        self._fewest_blocks: int | None = None
        self._handle = plan_handle(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is planned anew, so it has buffers and a handle of its own."""
        return type(self), (self._backend, self._metadata)

    @property
    def spec(self) -> AttentionSpec:
        return self._spec

    @property
    def metadata(self) -> AttentionMetadata:
        """The checked batch, for a platform's own kind of plan."""
        return self._metadata

    @property
    def backend_name(self) -> str:
        """The kernel family that runs."""
        return self._selected.name

    @property
    def num_tokens(self) -> int:
        """Query rows, as rounded up by a capacity."""
        return self._metadata.num_tokens

    @property
    def num_kv_tokens(self) -> int:
        """New key rows, as rounded up by a capacity."""
        return self._metadata.num_kv_tokens

    @property
    def positions(self) -> torch.Tensor:
        """`[num_tokens]`, int64, on the device: each query's position. 0 for padding."""
        return self._index("positions", self.num_tokens)

    @property
    def slots(self) -> torch.Tensor:
        """`[num_kv_tokens]`, int64, on the device: each new key's cache slot. -1 for padding."""
        return self._index("slot_mapping", self.num_kv_tokens)

    def _index(self, name: str, rows: int) -> torch.Tensor:
        if is_dynamo_compiling():
            from accel.attn import traced

            return traced.plan_index(self._handle, name, rows, self._metadata.device)
        if name not in self._indices:  # a copy, so that editing it cannot misdirect a write
            self._indices[name] = getattr(self._metadata, name).clone()
        return self._indices[name]

    def update(self, batch: Batch) -> None:
        """Take another batch within the capacity, at the same addresses."""
        if self._metadata.capacity is None:
            raise InvalidInputError(
                "only a plan made with capacity=accel.Capacity(...) can be updated; "
                "otherwise call backend.plan(batch) again"
            )
        metadata = self._backend.build_metadata(batch, self._metadata.capacity, self.num_kv_tokens)
        for backend in self._impls:
            backend._require(metadata.descriptor)
        if self._fewest_blocks is not None:  # a replay will not pass through `run`
            metadata.check_blocks(self._fewest_blocks)
        with torch.inference_mode():
            for impl in self._impls.values():
                impl.update(metadata)
            self._both_indices.copy_(metadata.indices())
        self._metadata, self._last_call = metadata, None

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        cache: KVCache | None = None,
        *,
        mask: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        key_indices: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        """Append `k` and `v` to the cache, if paged, and attend.

        Args:
            q: `[sum(query_lens), heads, size]`, or `num_tokens` rows.
            k, v: packed: `[sum(kv_lens), kv_heads, size]`. Paged: `[sum(new_kv_lens), kv_heads,
                size]`, or both `None` to write nothing. Either may have `num_kv_tokens` rows.
                `v` is `None` if latent.
            cache: the layer's cache; paged only.
            mask: boolean `[rows of q, width]`. Column `c` is the sequence's `c`-th query.
            sinks: `[heads]`.
            key_indices: int32 `[rows of q, k]`: the only keys that each query may see.
            alibi_slopes: float32 `[heads]`.
            out: receives the output.

        Returns:
            The output, `[rows of q, heads, value size]`; with `return_lse`, `(output, lse)`.
        """
        inputs = AttentionInputs(q, k, v, mask, sinks, out, cache, key_indices, alibi_slopes)  # type: ignore[arg-type]
        if is_dynamo_compiling():
            from accel.attn import traced

            return traced.run_plan(self._handle, self._spec, inputs)
        if torch.is_autocast_enabled(self._device_type):
            return without_autocast(self._device_type, self._run, inputs)
        return self._run(inputs)

    def _run(self, inputs: AttentionInputs) -> Any:
        k, v, out = inputs.k, inputs.v, inputs.out
        signature, call = inputs.signature(), self._last_call
        if call is None or call.signature != signature:
            self._last_call = None
            call = self._last_call = self._check(inputs, signature)
        try:
            return deliver(self._spec, self._forward(call, inputs), out)
        except BuildError as error:  # some kernels compile only when first launched
            self._backend._disable(self._selected, error)
        self._impls, self._last_call = {}, None
        inputs.k, inputs.v, inputs.out = k, v, out
        return self._run(inputs)

    def _forward(self, call: CheckedRun, inputs: AttentionInputs) -> Result:
        metadata, cache, rows = self._metadata, inputs.cache, call.query_rows
        if cache is not None:
            if call.key_rows and cache._num_blocks:
                call.impl.store(inputs.k, inputs.v, cache)
            inputs.k, inputs.v = cache._key, cache._value
        elif call.key_rows != metadata.num_kv_tokens:
            inputs.k = pad_rows(inputs.k, metadata.num_kv_tokens)
            if inputs.v is not None:
                inputs.v = pad_rows(inputs.v, metadata.num_kv_tokens)
        if inputs.v is None:
            inputs.v = inputs.k[..., : self._spec.value_head_size]
        if not rows or not (metadata.num_kv_tokens if cache is None else cache._num_blocks):
            return empty_result(self._spec, inputs.q, inputs.sinks)
        if rows == metadata.num_tokens:
            if inputs.out is not None:
                inputs.out = direct_output(inputs, inputs.out)
            return call.impl.forward(inputs)
        padded, lse = call.impl.forward(inputs.padded(metadata.num_tokens))
        return padded[:rows], None if lse is None else lse[:rows]

    def _build(self, backend: Backend) -> AttentionImpl:
        return backend.build_varlen(self._metadata)

    def _impl_for(self, cache: KVCache | None) -> AttentionImpl:
        for backend in self._impls:
            if cache is None or not backend.refuses_cache(cache):
                break
        else:
            backend, impl = self._backend._select(self._metadata.descriptor, self._build, cache)
            self._impls[backend] = impl
        self._selected = backend
        return self._impls[backend]

    def _check(self, inputs: AttentionInputs, signature: Hashable) -> CheckedRun:
        spec, metadata = self._spec, self._metadata
        rows = self._check_rows("q", inputs.q, metadata.total_queries, metadata.num_tokens)
        key_rows = self._check_keys(inputs.k, inputs.v)
        check_optional(spec, metadata.device, inputs)
        check_tree_width(inputs.mask, metadata.max_query_len)
        if spec.layout is Layout.PAGED:
            self._check_blocks(self._checked_cache(inputs.cache).num_blocks)
        elif inputs.cache is not None:
            raise InvalidInputError("cache needs layout='paged', got 'packed'")
        return CheckedRun(signature, self._impl_for(inputs.cache), rows, key_rows)

    def _check_rows(self, name: str, tensor: torch.Tensor, exact: int, rounded: int) -> int:
        spec = self._spec
        check_axes(name, tensor, 3, ROW_AXES)
        rows = rounded if tensor.shape[0] == rounded else exact
        heads = spec.num_heads if name == "q" else spec.num_kv_heads
        size = spec.value_head_size if name == "v" else spec.head_size
        check_tensor(name, tensor, (rows, heads, size), ROW_AXES, spec.dtype, self._metadata.device)
        return rows

    def _check_keys(self, k: torch.Tensor | None, v: torch.Tensor | None) -> int:
        """Gives the number of key rows."""
        spec, metadata = self._spec, self._metadata
        if spec.latent:
            check_no_value(v)
        if k is None and v is None and spec.layout is Layout.PAGED:
            if metadata.total_new_keys and spec.is_cross:
                raise InvalidInputError(
                    f"k and v are None, but new_kv_lens announces {metadata.total_new_keys} "
                    "encoder keys; pass them, or set new_kv_lens to zeros once they are cached"
                )
            return 0
        if k is None and spec.latent:
            raise InvalidInputError("give k; only a paged plan takes None")
        if k is None or (v is None and not spec.latent):
            raise InvalidInputError("give both k and v; only a paged plan takes None, for both")
        rows = self._check_rows("k", k, metadata.total_new_keys, metadata.num_kv_tokens)
        return rows if v is None else self._check_rows("v", v, rows, rows)

    def _checked_cache(self, cache: KVCache | None) -> KVCache:
        if not isinstance(cache, KVCache):
            raise InvalidInputError(
                f"cache must be an accel.KVCache, such as backend.new_cache() makes, "
                f"got {type(cache).__name__}"
            )
        cache._check_format(self._metadata.cache_format)
        check_gradients(self._spec, None, cache._key, cache._value)
        return cache

    def _check_blocks(self, blocks: int) -> None:
        self._metadata.check_blocks(blocks)
        self._fewest_blocks = min(blocks, self._fewest_blocks or blocks)  # a graph may hold any
