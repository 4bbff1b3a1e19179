"""The plans of layers that share a block table, from step to step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

import accel
from accel.attn.batch import Span
from accel.attn.spec import Layout
from accel.integrations.vllm import support
from accel.integrations.vllm.metadata import AccelMetadata, LayerPlans

RECENT_SHAPES = 32  # of steps that no graph holds


@dataclass(frozen=True)
class _Plans:
    distinct: list[accel.DevicePlan]
    by_layer: LayerPlans


class Planner:
    """Turns vLLM's `CommonAttentionMetadata`, here `step`, into a plan for each kind of layer.

    A spec's spans are left out of the steps that have no use for them, which are most.
    """

    def __init__(self, specs: Mapping[str, accel.AttentionSpec], device: torch.device) -> None:
        self._specs, self._device = specs, device
        self._kinds = list(dict.fromkeys(specs.values()))
        self._backend, self._lens_buffer = cache(self._new_backend), cache(self._new_lens_buffer)
        self._captured: dict[Hashable, _Plans] = {}
        self._recent: dict[Hashable, _Plans] = {}
        self.backends = [self._backend(spec, True, False) for spec in self._kinds]
        self.plans_on_device = all(support.plans_on_device(each.spec) for each in self.backends)

    def plan(self, step: Any) -> AccelMetadata:
        if self._kinds[0].layout is Layout.PACKED:
            batch = accel.Batch(query_lens=_query_lens(step))
            plans = self._by_layer({backend.spec: backend.plan(batch) for backend in self.backends})
            return AccelMetadata([plans], sum(batch.query_lens), step.slot_mapping)
        parts: list[LayerPlans] = []
        metadata = AccelMetadata(parts, step.num_actual_tokens, step.slot_mapping)
        kv_lens = self._kv_lens_by_causality(step)
        for causal, lens in kv_lens.items():
            paged = self._paged_plans(step, lens, causal, False)
            parts.append(paged.by_layer)
            for plan in paged.distinct:
                if support.refreshes_on_device(plan):
                    metadata.refreshed_by[plan] = None
                else:
                    plan.refresh(None if lens.is_cpu else self._hint(step, lens))
        if spans := _spans_of_queries(step):
            metadata.mm_prefix_range = step.mm_req_doc_ranges
            metadata.parts_with_spans = [
                self._with_spans(step, lens, spans) if causal else self._all_seeing(step, part)
                for (causal, lens), part in zip(kv_lens.items(), parts, strict=True)
            ]
        return metadata

    def keep(self, metadata: AccelMetadata) -> None:
        """A graph will hold this step's plans, so they are never dropped."""
        for key, plans in list(self._recent.items()):
            if any(plans.by_layer is part for part in metadata.parts):
                self._captured[key] = self._recent.pop(key)

    def _kv_lens_by_causality(self, step: Any) -> dict[bool, torch.Tensor]:
        """Each part sees the other's requests as padding, which has no keys and gives zeros."""
        count = step.num_reqs
        if isinstance(step.causal, bool):
            return {step.causal: step.seq_lens}
        lens, flags = step.seq_lens[:count], step.causal[:count] != 0
        causal = torch.mul(lens, flags, out=self._lens_buffer(count, True))
        return {True: causal, False: torch.sub(lens, causal, out=self._lens_buffer(count, False))}

    def _with_spans(self, step: Any, kv_lens: torch.Tensor, spans: list[list[Span]]) -> LayerPlans:
        """No graph holds such a step."""
        plans, hint = self._paged_plans(step, kv_lens, True, True), self._hint(step, kv_lens, spans)
        for plan in plans.distinct:
            plan.refresh(hint)
        return plans.by_layer

    def _all_seeing(self, step: Any, part: LayerPlans) -> LayerPlans:
        """A bidirectional request sees its spans anyway, unless a window hides some of one."""
        if step.causal is False and any(spec.window for spec in self._kinds):
            raise accel.UnsupportedError("accel has no image spans in a two-sided window")
        return part

    def _paged_plans(self, step: Any, kv_lens: torch.Tensor, causal: bool, spans: bool) -> _Plans:
        count, starts, tables = step.num_reqs, step.query_start_loc, step.block_table_tensor
        tokens = 1 << (int(step.num_actual_tokens) - 1).bit_length()
        # Only what is the same at a capture and at its replays. Plans keep their tensors alive,
        # so no other tensor can come to lie at these addresses.
        addresses = starts.data_ptr(), kv_lens.data_ptr(), tables.data_ptr()
        key = count, tokens, causal, spans, addresses, tables.shape[1], tables.stride(0)
        if plans := self._captured.get(key):
            return plans
        if not (plans := self._recent.pop(key, None)):
            backends = {spec: self._backend(spec, causal, spans) for spec in self._kinds}
            plans = self._new_plans(backends, step, kv_lens, tokens)
        self._recent[key] = plans  # last, as the first is dropped
        if len(self._recent) > RECENT_SHAPES:
            del self._recent[next(iter(self._recent))]
        return plans

    def _new_plans(self, backends: Any, step: Any, kv_lens: torch.Tensor, tokens: int) -> _Plans:
        count = step.num_reqs
        capacity = accel.Capacity(
            sequences=count, tokens=tokens, max_query_len=tokens, max_kv_len=self._max_kv_len(step)
        )
        by_spec = {
            spec: backend.plan_on_device(
                capacity,
                query_start_loc=step.query_start_loc[: count + 1],
                kv_lens=kv_lens[:count],
                block_tables=step.block_table_tensor[:count],
            )
            for spec, backend in backends.items()
        }
        return _Plans([*by_spec.values()], self._by_layer(by_spec))

    def _by_layer(self, by_spec: Mapping[accel.AttentionSpec, accel.Plan]) -> LayerPlans:
        return {layer: by_spec[spec] for layer, spec in self._specs.items()}

    def _new_backend(
        self, spec: accel.AttentionSpec, causal: bool, spans: bool
    ) -> accel.AttentionBackend:
        spec = spec if spans else support.without_spans(spec)
        if spec.is_causal and not causal:
            spec = replace(spec, attn_type=accel.AttentionType.ENCODER)
        return accel.current_platform.get_attn_backend(spec, device=self._device)

    def _new_lens_buffer(self, count: int, causal: bool) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)

    def _max_kv_len(self, step: Any) -> int:
        return step.block_table_tensor.shape[1] * self.backends[0].block_size

    def _hint(self, step: Any, kv_lens: torch.Tensor, spans: Any = None) -> accel.Batch | None:
        """What the host knows. With speculation, it has only bounds on the lengths."""
        if (bounds := step.seq_lens_cpu_upper_bound) is None:
            return None
        count = step.num_reqs
        return accel.Batch(
            query_lens=_query_lens(step),
            kv_lens=bounds[:count].clamp(max=self._max_kv_len(step)),
            new_kv_lens=[0] * count,
            device_kv_lens=kv_lens[:count],
            spans=spans,
        )


def _query_lens(step: Any) -> torch.Tensor:
    return step.query_start_loc_cpu[: step.num_reqs + 1].diff()


def _spans_of_queries(step: Any) -> list[list[Span]] | None:
    """Each request's spans that hold a query of this step, if any does.

    vLLM's ranges include their last position. Its bounds on the lengths are exact in a prompt.
    """
    ranges = step.mm_req_doc_ranges
    if not ranges or not any(ranges.values()):
        return None
    ends = step.seq_lens_cpu_upper_bound[: step.num_reqs]
    spans = [
        [(first, last + 1) for first, last in ranges.get(i, ()) if first < end and last >= start]
        for i, (start, end) in enumerate(
            zip((ends - _query_lens(step)).tolist(), ends.tolist(), strict=True)
        )
    ]
    return spans if any(spans) else None
