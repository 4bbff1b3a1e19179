"""The backend: one spec on one device. Subclasses add a kernel family and its limits."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import torch

from accel.attn import checks, scalars
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache, check_cache_size
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import Limits, objections
from accel.attn.plan import Plan
from accel.attn.results import Output, deliver, without_keys
from accel.attn.shape import MaskKind, Shape, mask_kind
from accel.attn.spec import AttentionSpec, AttentionType, Layout
from accel.attn.step import Step
from accel.attn.tensors import Result
from accel.attn.warmup import run_samples
from accel.errors import BuildError, InvalidInputError, UnsupportedError
from accel.host import host_memory
from accel.machine import Machine

DEFAULT_BLOCK_SIZE = 16
REMEMBERED_SHAPES = 256
Built = TypeVar("Built")
CheckedCall = Callable[..., Output]  # takes q, k, v, mask, sinks and out of one form


class AttentionBackend:
    """Made by `platform.get_attn_backend(spec)`.

    A kernel family sets `name` and `limits`, and supplies `_bind` for dense calls and
    `_prepare` for plans. Both may compile; making the backend never does.
    """

    name: str
    limits: ClassVar[Limits] = Limits()
    supports_capture: bool = False
    buckets: tuple[Any, ...] = ()
    _plan_class: type[Plan] = Plan
    _default_block_size = DEFAULT_BLOCK_SIZE

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        self.spec, self.device, self._machine = spec, device, machine
        self.block_size = spec.block_size or math.lcm(
            self._default_block_size, self.limits.block_size_multiple
        )
        self._dense_route = lru_cache(REMEMBERED_SHAPES)(self._route_dense)
        self._accepted: set[tuple[Any, ...]] = set()
        self._checked_calls: dict[Hashable, CheckedCall] = {}

    def __repr__(self) -> str:
        return f"<{self.name} for {self.spec} on {self.device}>"

    @classmethod
    def supports_attn_type(cls, attn_type: AttentionType | str) -> bool:
        return scalars.member("attn_type", attn_type, AttentionType) in cls.limits.attn_types

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None = None,
        *,
        sinks: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        """Dense attention.

        Args:
            q: `[batch, queries, heads, size]`.
            k, v: `[batch, keys, kv_heads, size]`.
            mask: broadcasts to `[batch, heads, queries, keys]`. True attends; a float is added.
            sinks: `[heads]`.
            out: receives the output.

        Returns:
            The output, `[batch, queries, heads, value size]`; with `return_lse`, `(output, lse)`.
        """
        form = checks.form_of(q, k, v, mask, sinks, out)
        call = self._checked_calls.get(form)
        if call is None:
            call = self._checked_call(q, k, v, mask, sinks, out)
            if len(self._checked_calls) >= REMEMBERED_SHAPES:
                self._checked_calls.clear()
            self._checked_calls[form] = call
        return call(q, k, v, mask, sinks, out)

    def plan(self, batch: Batch, capacity: Capacity | None = None) -> Plan:
        """Do a packed or paged step's host work. With a capacity, the plan can be updated."""
        if capacity is not None and not isinstance(capacity, Capacity):
            raise InvalidInputError(f"capacity must be an accel.Capacity, got {capacity!r}")
        return self._plan_class(self, self._check(batch, capacity))

    def new_cache(self, num_blocks: int) -> KVCache:
        """A zeroed cache for one layer."""
        spec = self.spec
        if spec.layout is not Layout.PAGED:
            raise InvalidInputError(f"a cache needs layout='paged', got '{spec.layout}'")
        num_blocks = scalars.integer("num_blocks", num_blocks, least=0)
        check_cache_size(num_blocks, self.block_size)
        rows = (num_blocks, self.block_size, spec.num_kv_heads)
        needed = math.prod(rows) * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
        # A device refuses by itself. A host would promise the memory, and then kill the process.
        if needed > 1 << 30 and self.device.type == "cpu" and needed > (free := host_memory()[0]):
            raise InvalidInputError(
                f"a cache of {num_blocks} blocks takes {needed >> 20} MiB, but this machine has "
                f"{free >> 20} MiB free"
            )
        key, value = (
            torch.zeros(*rows, size, dtype=spec.dtype, device=self.device)
            for size in (spec.head_size, spec.value_head_size)
        )
        return KVCache(key, value)

    def split(self, batch: Batch) -> list[list[int]]:
        """The indices of the sequences to run together."""
        count = len(self._check(batch).query_lens)
        return [list(range(count))] if count else []

    def warm_up(self) -> None:
        """Compile now all that later calls could compile. Call it before serving or capturing."""
        run_samples(self)

    def _bind(self, shape: Shape) -> DenseCall:
        """The call for dense inputs of this shape. It is kept and reused."""
        raise NotImplementedError

    def _prepare(self, step: Step) -> Launch:
        raise NotImplementedError

    def _route(
        self, shape: Shape, build: Callable[["AttentionBackend"], Built]
    ) -> tuple["AttentionBackend", Built]:
        """The backend that serves this shape, and what `build` made with it."""
        self._require(shape)
        return self, build(self)

    def _retire(self, server: "AttentionBackend", error: BuildError) -> None:
        """`server` could not compile. If this returns, routing again gives another."""
        raise error

    def _checked_call(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> CheckedCall:
        """Checks and routes a dense call, once for all calls of its `checks.form_of`."""
        spec, device = self.spec, self.device
        if spec.layout is not Layout.DENSE:
            raise InvalidInputError(
                f"run() is for layout='dense'; for '{spec.layout}' call backend.plan(batch).run()"
            )
        batch, queries, keys = checks.check_dense(spec, device, q, k, v)
        mask_sizes = None
        if mask is not None:
            whole = checks.checked_mask(spec, device, mask, (batch, spec.num_heads, queries, keys))
            mask, mask_sizes = whole, None if whole is mask else whole.shape
        if sinks is not None:
            checks.check_sinks(spec, device, sinks)
        if out is not None:
            checks.check_output(spec, out, q)
        checks.check_gradients(spec, out, q, k, v, mask, sinks)
        sizes = batch, queries, keys, mask_kind(mask)
        has_work = batch and queries and keys
        server, kernel = self._dense_route(*sizes) if has_work else (self, self._attend_nothing)

        def call(q: Any, k: Any, v: Any, mask: Any, sinks: Any, out: Any) -> Output:
            nonlocal server, kernel
            if mask_sizes is not None:
                mask = mask.view(mask_sizes)
            direct = None if out is None else checks.direct_output(out, q, k, v, mask)
            while True:
                try:
                    return deliver(spec, kernel(q, k, v, mask, sinks, direct), out)
                except BuildError as error:  # some kernels compile only when first launched
                    self._retire(server, error)
                    server, kernel = self._dense_route(*sizes)

        return call

    def _attend_nothing(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        return without_keys(self.spec, q, sinks, k, v, mask)

    def _route_dense(
        self, batch: int, queries: int, keys: int, mask: MaskKind
    ) -> tuple["AttentionBackend", DenseCall]:
        shape = Shape(batch, queries, keys, mask)
        return self._route(shape, lambda server: server._bind(shape))

    def _require(self, shape: Shape) -> None:
        if shape.traits not in self._accepted or not self.limits.takes_lengths(shape):
            if reasons := objections(self.limits, self._machine, self.spec, shape):
                raise UnsupportedError(f"{self.name} cannot serve this call: {'; '.join(reasons)}")
            self._accepted.add(shape.traits)

    def _check(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> Step:
        if self.spec.layout is Layout.DENSE:
            raise InvalidInputError(
                "a batch is for layout='packed' or 'paged'; for 'dense' call backend.run(q, k, v)"
            )
        return Step(
            self.spec,
            batch,
            block_size=self.block_size,
            device=self.device,
            device_is_host=self._machine.platform == "cpu",
            capacity=capacity,
            num_kv_tokens=num_kv_tokens,
        )
