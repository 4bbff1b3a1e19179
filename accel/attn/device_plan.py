"""A plan that follows an engine's own tensors from step to step."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from accel.attn.batch import Batch
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.host_planned import HostPlanned
from accel.attn.inputs import AttentionInputs, check_optional, check_tree_width, direct_output
from accel.attn.metadata import check_spans_declared
from accel.attn.plan import ROW_AXES, Backend, CheckedRun, Plan
from accel.attn.results import empty_result
from accel.errors import InvalidInputError
from accel.utils.checks import check_axes
from accel.utils.tensors import Result


class DevicePlan(Plan):
    """Made by `backend.plan_on_device(...)`. It never writes keys; `cache.write` does."""

    def __init__(self, backend: Backend, step: DeviceMetadata) -> None:
        self._is_refreshed = False
        self._hint: Batch | None = None
        self._start(backend, step)

    @property
    def num_kv_tokens(self) -> int:
        return 0

    def refresh(self, batch: Batch | None = None) -> None:
        """Take the step that the three tensors now describe. Call it once, before the layers run.

        `batch` may give the same step as the host knows it. A backend that plans on the host then
        need not wait for the device. It also carries the step's spans; without it there are none.
        """
        if batch is not None:
            _check_hint(batch, self._metadata.capacity.sequences)
            check_spans_declared(self._spec, batch)
        self._is_refreshed, self._hint = False, batch
        for impl in self._impls.values():
            impl.refresh(batch)
        self._is_refreshed = True

    def update(self, batch: Batch) -> None:
        raise InvalidInputError("this plan follows its tensors; fill them and call plan.refresh()")

    def _index(self, name: str, rows: int) -> torch.Tensor:
        if is_dynamo_compiling():
            return super()._index(name, rows)
        if name == "positions":
            return self._metadata.positions
        return torch.empty(0, dtype=torch.int64, device=self._metadata.device)

    def _build(self, backend: Any) -> Any:
        impl = backend.build_on_device(self._metadata)
        if self._is_refreshed:  # a cache has called for another backend in mid-step
            impl.refresh(self._hint)
        return impl

    def _check(self, inputs: AttentionInputs, signature: Hashable) -> CheckedRun:
        if inputs.k is not None or inputs.v is not None:
            raise InvalidInputError(
                "a plan on the device takes k = v = None; store them with cache.write(k, v, slots)"
            )
        check_axes("q", inputs.q, 3, ROW_AXES)
        if (rows := inputs.q.shape[0]) > self.num_tokens:
            raise InvalidInputError(
                f"q has {rows} rows, over the plan's capacity of tokens={self.num_tokens}"
            )
        self._check_rows("q", inputs.q, rows, rows)
        check_optional(self._spec, self._metadata.device, inputs)
        self._checked_cache(inputs.cache)
        impl = self._impl_for(inputs.cache)
        if not isinstance(impl, HostPlanned):  # which knows each step's longest query
            check_tree_width(inputs.mask, self._metadata.capacity.max_query_len)
        return CheckedRun(signature, impl, rows, 0)

    def _forward(self, call: CheckedRun, inputs: AttentionInputs) -> Result:
        cache: Any = inputs.cache
        if not self._is_refreshed:
            self.refresh(self._hint)
        if not call.query_rows or not cache._num_blocks:
            return empty_result(self._spec, inputs.q, inputs.sinks)
        inputs.k, inputs.v = cache._key, cache._value
        if inputs.v is None:
            inputs.v = inputs.k[..., : self._spec.value_head_size]
        if inputs.out is not None:
            inputs.out = direct_output(inputs, inputs.out)
        return call.impl.forward(inputs)


def _check_hint(batch: Batch, sequences: int) -> None:
    if not isinstance(batch, Batch):
        raise InvalidInputError(f"batch must be an accel.Batch, got {type(batch).__name__}")
    if batch.kv_lens is None or any(batch.new_kv_lens or ()):
        raise InvalidInputError("refresh takes a batch with kv_lens, and with no new keys")
    if len(batch.query_lens) > sequences:
        raise InvalidInputError(
            f"the batch needs sequences={len(batch.query_lens)}, over the plan's capacity of "
            f"{sequences}"
        )
