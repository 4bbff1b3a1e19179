"""The backend: one spec on one device. Subclasses add a kernel family and its capabilities."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch.compiler import is_dynamo_compiling

from accel.attn.batch import Batch, Capacity
from accel.attn.cache import CacheFormat, KVCache
from accel.attn.capabilities import Capabilities, Feature, unsupported_reasons
from accel.attn.descriptor import BatchDescriptor, mask_kind
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.device_plan import DevicePlan
from accel.attn.handles import backend_handle
from accel.attn.host_planned import HostPlanned
from accel.attn.impl import AttentionImpl, DenseKernel, DeviceImpl
from accel.attn.inputs import AttentionInputs, check_dense, direct_output
from accel.attn.metadata import AttentionMetadata
from accel.attn.plan import Built, Plan
from accel.attn.results import Output, deliver, empty_result
from accel.attn.spec import AttentionSpec, AttentionType, Layout
from accel.attn.warmup import run_samples
from accel.errors import BuildError, InvalidInputError, UnsupportedError
from accel.machine import Machine
from accel.utils import validate
from accel.utils.tensors import Result, without_autocast

DEFAULT_BLOCK_SIZE = 16
REMEMBERED_SHAPES = 256
CheckedCall = Callable[[AttentionInputs], Output]  # for inputs of one signature


class AttentionBackend:
    """Made by `platform.get_attn_backend(spec)`.

    A kernel family sets `name` and `capabilities`, and supplies `build_dense` for dense calls and
    `build_varlen` for plans. Both may compile; making the backend never does.

    Attributes:
        routes_per_plan: false if automatic choice must keep to this backend for all plans once
            it is the first choice, as its shapes were compiled in advance.
    """

    name: str
    capabilities: Capabilities = Capabilities()
    supports_capture: bool = False
    buckets: tuple[Any, ...] = ()
    plan_class: type[Plan] = Plan
    default_block_size: ClassVar[int] = DEFAULT_BLOCK_SIZE
    routes_per_plan: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        """A class with kernels of its own inherits no feature, as they may not know of it."""
        super().__init_subclass__(**options)
        own = vars(cls)
        if "capabilities" not in own and ("build_dense" in own or "build_varlen" in own):
            cls.capabilities = dataclasses.replace(cls.capabilities, features=())

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        self.spec, self.device, self.machine = spec, device, machine
        self.capabilities = self.capabilities_on(machine, spec)
        self.block_size = spec.block_size or math.lcm(
            self.default_block_size, self.capabilities.block_size_multiple
        )
        self._dense_kernel_for = lru_cache(REMEMBERED_SHAPES)(self._select_dense)
        self._accepted: set[Hashable] = set()
        self._checked_calls: dict[Hashable, CheckedCall] = {}
        self._handle = backend_handle(self)

    def __repr__(self) -> str:
        return f"<{self.name} for {self.spec} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made anew, since compiled kernels cannot be copied."""
        return type(self), (self.spec, self.device, self.machine)

    # What a runtime calls

    @classmethod
    def supports_attn_type(cls, attn_type: AttentionType | str) -> bool:
        return validate.member("attn_type", attn_type, AttentionType) in cls.capabilities.attn_types

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None,
        mask: torch.Tensor | None = None,
        *,
        sinks: torch.Tensor | None = None,
        key_indices: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        block_mask: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> Any:
        """Dense attention.

        Args:
            q: `[batch, queries, heads, size]`.
            k, v: `[batch, keys, kv_heads, size]`. `v` is `None` if latent.
            mask: broadcasts to `[batch, heads, queries, keys]`. True attends; a float is added.
            sinks: `[heads]`.
            key_indices: int32 `[batch, queries, k]`: the only keys that each query may see.
            alibi_slopes: float32 `[heads]`.
            block_mask: boolean; broadcasts to `[batch, heads, query blocks, key blocks]`.
            out: receives the output.

        Returns:
            The output, `[batch, queries, heads, value size]`; with `return_lse`, `(output, lse)`.
        """
        value: Any = v  # a latent call's is filled in after the checks
        inputs = AttentionInputs(
            q, k, value, mask, sinks, out, None, key_indices, alibi_slopes, block_mask
        )
        if is_dynamo_compiling():
            from accel.attn import traced

            return traced.run_dense(self._handle, self.spec, inputs)
        signature = inputs.signature()
        call = self._checked_calls.get(signature)
        if call is None:
            call = self._checked_call(inputs)
            if len(self._checked_calls) >= REMEMBERED_SHAPES:
                self._checked_calls.clear()
            self._checked_calls[signature] = call
        return call(inputs)

    def plan(self, batch: Batch, capacity: Capacity | None = None) -> Plan:
        """Do a packed or paged step's host work. With a capacity, the plan can be updated."""
        if capacity is not None and not isinstance(capacity, Capacity):
            raise InvalidInputError(f"capacity must be an accel.Capacity, got {capacity!r}")
        return self.plan_class(self, self.build_metadata(batch, capacity))

    def plan_on_device(
        self,
        capacity: Capacity,
        *,
        query_start_loc: torch.Tensor,
        kv_lens: torch.Tensor,
        block_tables: torch.Tensor,
    ) -> DevicePlan:
        """A plan that follows three int32 tensors on the device, which it never copies or changes.

        Args:
            query_start_loc: `[sequences + 1]`: each sequence's first query row, then the end.
            kv_lens: `[sequences]`: all its keys, this step's included.
            block_tables: `[sequences, width]`, wide enough for `capacity.max_kv_len`.
        """
        tensors = query_start_loc, kv_lens, block_tables
        metadata = DeviceMetadata(self.spec, self.block_size, self.device, capacity, *tensors)
        return DevicePlan(self, metadata)

    def new_cache(
        self,
        num_blocks: int,
        key_scale: torch.Tensor | None = None,
        value_scale: torch.Tensor | None = None,
    ) -> KVCache:
        """A zeroed cache for one layer. The scales are for a spec with a `kv_dtype`."""
        if self.spec.layout is not Layout.PAGED:
            raise InvalidInputError(f"a cache needs layout='paged', got '{self.spec.layout}'")
        num_blocks = validate.integer("num_blocks", num_blocks, least=0)
        cache_format = CacheFormat.of(self.spec, self.block_size, self.device)
        return cache_format.allocate(num_blocks, key_scale, value_scale)

    def split(self, batch: Batch) -> list[list[int]]:
        """The indices of the sequences to run together."""
        count = len(self.build_metadata(batch).query_lens)
        return [list(range(count))] if count else []

    def warm_up(self) -> None:
        """Compile now all that later calls could compile. Call it before serving or capturing."""
        run_samples(self)

    # What a kernel family supplies

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        """Override it where they differ from card to card, or between versions of a package."""
        return cls.capabilities

    @classmethod
    def check_available(cls) -> None:
        """Called when a user names the backend. It may raise `UnsupportedError`."""

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        """The kernel for dense inputs of these sizes. It is kept and reused."""
        raise NotImplementedError

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        """The host work for one packed or paged step."""
        raise NotImplementedError

    def build_on_device(self, metadata: DeviceMetadata) -> DeviceImpl:
        """By default, each step is planned on the host and given to `build_varlen`."""
        return HostPlanned(self, metadata)

    def refuses_cache(self, cache: KVCache) -> str | None:
        """Why the kernels cannot read a cache of this size and these strides, if they cannot."""
        if cache.is_aligned or self.capabilities.supports(Feature.UNALIGNED_CACHE):
            return None
        return f"does not support {Feature.UNALIGNED_CACHE.value}"

    def build_metadata(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> AttentionMetadata:
        """Checks a batch. A platform that pads steps to fixed shapes gives a subclass."""
        if self.spec.layout is Layout.DENSE:
            raise InvalidInputError(
                "a batch is for layout='packed' or 'paged'; for 'dense' call backend.run(q, k, v)"
            )
        return AttentionMetadata(
            self.spec,
            batch,
            block_size=self.block_size,
            device=self.device,
            device_is_host=self.machine.platform == "cpu",
            capacity=capacity,
            num_kv_tokens=num_kv_tokens,
        )

    # Selection, which automatic choice overrides

    def _select(
        self,
        descriptor: BatchDescriptor,
        build: Callable[["AttentionBackend"], Built],
        cache: KVCache | None = None,
    ) -> tuple["AttentionBackend", Built]:
        """The backend that serves this batch, and what `build` made with it."""
        self._require(descriptor, cache)
        return self, build(self)

    def _disable(self, selected: "AttentionBackend", error: BuildError) -> None:
        """`selected` could not compile. If this returns, selecting again gives another."""
        raise error

    def _require(self, descriptor: BatchDescriptor, cache: KVCache | None = None) -> None:
        reasons = []
        key = descriptor.dispatch_key
        if key not in self._accepted or not self.capabilities.takes_lengths(descriptor):
            reasons = unsupported_reasons(self.capabilities, self.machine, self.spec, descriptor)
        if cache is not None and (reason := self.refuses_cache(cache)):
            reasons.append(reason)
        if reasons:
            raise UnsupportedError(f"{self.name} cannot serve this call: {'; '.join(reasons)}")
        self._accepted.add(key)

    # Dense calls

    def _checked_call(self, sample: AttentionInputs) -> CheckedCall:
        """Checks a dense call and selects its kernel, once for all calls of its signature."""
        spec, device_type = self.spec, self.device.type
        if spec.layout is not Layout.DENSE:
            raise InvalidInputError(
                f"run() is for layout='dense'; for '{spec.layout}' call backend.plan(batch).run()"
            )
        check_dense(spec, self.device, sample)
        mask = _with_four_axes(sample.mask)
        needs_views = spec.latent or mask is not sample.mask or sample.block_mask is not None
        (batch, queries, _, _), keys = sample.q.shape, sample.k.shape[1]
        descriptor = BatchDescriptor(batch, queries, keys, mask_kind(mask))
        has_work = batch and queries and keys
        selected, kernel = self._dense_kernel_for(descriptor) if has_work else (self, self._empty)

        def call(inputs: AttentionInputs) -> Output:
            nonlocal selected, kernel
            if torch.is_autocast_enabled(device_type):
                return without_autocast(device_type, call, inputs)
            if needs_views:
                inputs.mask = _with_four_axes(inputs.mask)
                inputs.block_mask = _with_four_axes(inputs.block_mask)
                if spec.latent:
                    inputs.v = inputs.k[..., : spec.value_head_size]
            if (out := inputs.out) is not None:
                inputs.out = direct_output(inputs, out)
            while True:
                try:
                    return deliver(spec, kernel(inputs), out)
                except BuildError as error:  # some kernels compile only when first launched
                    self._disable(selected, error)
                    selected, kernel = self._dense_kernel_for(descriptor)

        return call

    def _select_dense(self, descriptor: BatchDescriptor) -> tuple["AttentionBackend", DenseKernel]:
        return self._select(descriptor, lambda backend: backend.build_dense(descriptor))

    def _empty(self, inputs: AttentionInputs) -> Result:
        return empty_result(
            self.spec, inputs.q, inputs.sinks, inputs.k, inputs.v, *inputs.optional()
        )


def _with_four_axes(mask: torch.Tensor | None) -> torch.Tensor | None:
    return (
        mask if mask is None or mask.ndim == 4 else mask.view((1,) * (4 - mask.ndim) + mask.shape)
    )
