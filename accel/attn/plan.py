"""One step's host work, done once and run by every layer."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from accel.attn import checks
from accel.attn.batch import Batch
from accel.attn.cache import CACHE_AXES, KVCache
from accel.attn.handles import handle_for
from accel.attn.kernel import Launch
from accel.attn.results import deliver, without_keys
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.step import Step
from accel.attn.tensors import Result, pad_rows
from accel.errors import BuildError, InvalidInputError

if TYPE_CHECKING:
    from accel.attn.backend import AttentionBackend


class Plan:
    """Made by `backend.plan(batch)`. It is a value, and serves one thread at a time."""

    def __init__(self, backend: "AttentionBackend", step: Step) -> None:
        self._backend, self._step, self._spec = backend, step, backend.spec
        self._server, launch = backend._route(step.shape, lambda each: each._prepare(step))
        # By whether the cache's strides are odd, which shows only in `run`.
        self._servers, self._launches = {False: self._server}, {False: launch}
        self._passed: Hashable = None  # the form of the last call, if its checks still hold
        self._indices: dict[str, torch.Tensor] = {}
        self._cache_blocks: int | None = None
        self._handle = handle_for(self)
        if step.capacity is not None:  # made now, as their first use may be inside a capture
            self._both_indices = both = step.indices()
            self._indices = {"positions": both[: step.num_tokens], "slots": both[step.num_tokens :]}

    @property
    def spec(self) -> AttentionSpec:
        return self._spec

    @property
    def backend_name(self) -> str:
        """The kernel family that runs."""
        return self._server.name

    @property
    def num_tokens(self) -> int:
        """Query rows, as rounded up by a capacity."""
        return self._step.num_tokens

    @property
    def num_kv_tokens(self) -> int:
        """New key rows, as rounded up by a capacity."""
        return self._step.num_kv_tokens

    @property
    def positions(self) -> torch.Tensor:
        """`[num_tokens]`, int64, on the device: each query's position. 0 for padding."""
        return self._index("positions")

    @property
    def slots(self) -> torch.Tensor:
        """`[num_kv_tokens]`, int64, on the device: each new key's cache slot. -1 for padding."""
        return self._index("slots")

    def _index(self, name: str) -> torch.Tensor:
        if name not in self._indices:  # a copy, so that editing it cannot misdirect a write
            self._indices[name] = getattr(self._step, name).clone()
        return self._indices[name]

    def update(self, batch: Batch) -> None:
        """Take another batch within the capacity, at the same addresses."""
        if self._step.capacity is None:
            raise InvalidInputError(
                "only a plan made with capacity=accel.Capacity(...) can be updated; "
                "otherwise call backend.plan(batch) again"
            )
        step = self._backend._check(batch, self._step.capacity, self.num_kv_tokens)
        for server in self._servers.values():
            server._require(step.shape)
        self._check_blocks(step, self._cache_blocks)  # a replay will not pass through `run`
        with torch.inference_mode():
            for launch in set(self._launches.values()):
                launch.update(step)
            self._both_indices.copy_(step.indices())
        self._step, self._passed = step, None

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        cache: KVCache | None = None,
        *,
        sinks: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        """Append `k` and `v` to the cache, if paged, and attend.

        Args:
            q: `[sum(query_lens), heads, size]`, or `num_tokens` rows.
            k, v: packed: `[sum(kv_lens), kv_heads, size]`. Paged: `[sum(new_kv_lens), kv_heads,
                size]`, or both `None` to write nothing. Either may have `num_kv_tokens` rows.
            cache: the layer's cache; paged only.
            sinks: `[heads]`.
            out: receives the output.

        Returns:
            The output, `[rows of q, heads, value size]`; with `return_lse`, `(output, lse)`.
        """
        if is_dynamo_compiling():
            return self._run_traced(q, k, v, cache, sinks, out)
        cache_form = cache._whole_form if isinstance(cache, KVCache) else cache is None
        form = checks.form_of(q, k, v, None, sinks, out), cache_form
        if form != self._passed:
            self._passed = None
            self._check_call(q, k, v, cache, sinks, out)
            self._passed = form
        launch = self._launch_for(cache)
        try:
            return deliver(self._spec, self._attend(launch, q, k, v, cache, sinks, out), out)
        except BuildError as error:  # some kernels compile only when first launched
            self._backend._retire(self._server, error)
        self._servers, self._launches = {}, {}
        return self.run(q, k, v, cache, sinks=sinks, out=out)

    def _run_traced(self, q: Any, k: Any, v: Any, cache: Any, sinks: Any, out: Any) -> Any:
        from accel import compiled

        spec, stores = self._spec, (None, None) if cache is None else (cache._key, cache._value)
        checks.check_gradients(spec, out, q, k, v, sinks)
        form = spec.value_head_size, spec.return_lse
        result, lse = compiled.run_plan(self._handle, q, k, v, *stores, sinks, *form)
        if out is not None:
            checks.check_tensor("out", out, result.shape, "tokens, heads, size", q.dtype, q.device)
            result = out.copy_(result)
        return (result, lse) if spec.return_lse else result

    def _attend(
        self,
        launch: Launch,
        q: torch.Tensor,
        k: Any,
        v: Any,
        cache: KVCache | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        step, rows = self._step, self._rows
        if cache is not None:
            if self._key_rows and cache._num_blocks:
                launch.write(k, v, cache)
            k, v = cache._key, cache._value
        elif self._key_rows != step.num_kv_tokens:
            k, v = pad_rows(k, step.num_kv_tokens), pad_rows(v, step.num_kv_tokens)
        if not rows or not (step.num_kv_tokens if cache is None else cache._num_blocks):
            return without_keys(self._spec, q, sinks)
        if rows == step.num_tokens:
            direct = None if out is None else checks.direct_output(out, q, k, v)
            return launch.attend(q, k, v, sinks, direct)
        padded, lse = launch.attend(pad_rows(q, step.num_tokens), k, v, sinks, None)
        return padded[:rows], None if lse is None else lse[:rows]

    def _check_call(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        cache: KVCache | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> None:
        """Also notes the call's row counts."""
        spec, step = self._spec, self._step
        self._rows = self._check_rows("q", q, step.total_queries, step.num_tokens, spec.num_heads)
        self._key_rows = self._check_keys(k, v)
        if sinks is not None:
            checks.check_sinks(spec, step.device, sinks)
        if out is not None:
            checks.check_output(spec, out, q)
        checks.check_gradients(spec, out, q, k, v, sinks)
        if spec.layout is Layout.PAGED:
            cache = self._checked_cache(cache)
            checks.check_gradients(spec, None, cache._key, cache._value)
        elif cache is not None:
            raise InvalidInputError("cache needs layout='paged', got 'packed'")

    def _launch_for(self, cache: KVCache | None) -> Launch:
        is_odd = cache is not None and cache._is_odd
        if is_odd not in self._launches:
            made = {server: self._launches[key] for key, server in self._servers.items()}
            self._servers[is_odd], self._launches[is_odd] = self._backend._route(
                self._step.shape._replace(has_odd_cache=is_odd),
                lambda server: made.get(server) or server._prepare(self._step),
            )
        self._server = self._servers[is_odd]
        return self._launches[is_odd]

    def _check_rows(
        self, name: str, tensor: torch.Tensor, exact: int, rounded: int, heads: int
    ) -> int:
        spec = self._spec
        axes = "tokens, heads, size"
        checks.check_axes(name, tensor, 3, axes)
        rows = rounded if tensor.shape[0] == rounded else exact
        size = spec.value_head_size if name == "v" else spec.head_size
        checks.check_tensor(name, tensor, (rows, heads, size), axes, spec.dtype, self._step.device)
        return rows

    def _check_keys(self, k: torch.Tensor | None, v: torch.Tensor | None) -> int:
        """Gives the number of key rows."""
        spec, step = self._spec, self._step
        if k is None and v is None and spec.layout is Layout.PAGED:
            if step.total_new_keys and spec.is_cross:
                raise InvalidInputError(
                    f"k and v are None, but new_kv_lens announces {step.total_new_keys} encoder "
                    "keys; pass them, or set new_kv_lens to zeros once they are cached"
                )
            return 0
        if k is None or v is None:
            raise InvalidInputError("give both k and v; only a paged plan takes None, for both")
        counts = step.total_new_keys, step.num_kv_tokens
        rows = self._check_rows("k", k, *counts, spec.num_kv_heads)
        return self._check_rows("v", v, rows, rows, spec.num_kv_heads)

    def _checked_cache(self, cache: KVCache | None) -> KVCache:
        if not isinstance(cache, KVCache):
            raise InvalidInputError(
                f"cache must be an accel.KVCache, such as backend.new_cache() makes, "
                f"got {type(cache).__name__}"
            )
        spec, step = self._spec, self._step
        blocks = cache._num_blocks
        rows = (step.block_size, spec.num_kv_heads)
        if cache._form != (*rows, spec.head_size, spec.value_head_size, spec.dtype, step.device):
            for name, tensor, size in (
                ("cache.key", cache.key, spec.head_size),
                ("cache.value", cache.value, spec.value_head_size),
            ):
                shape = (blocks, *rows, size)
                checks.check_tensor(name, tensor, shape, CACHE_AXES, spec.dtype, step.device)
        self._check_blocks(step, blocks)
        self._cache_blocks = min(blocks, self._cache_blocks or blocks)  # a graph may hold any
        return cache

    @staticmethod
    def _check_blocks(step: Step, num_blocks: int | None) -> None:
        if num_blocks is None or step.block_bound < num_blocks:
            return
        if step.last_block >= num_blocks:
            raise InvalidInputError(
                f"block_tables names block {step.last_block}, but the cache has {num_blocks} blocks"
            )
