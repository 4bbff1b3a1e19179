"""The plans of layers that share a block table, from step to step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

import accel
from accel.attn.spec import Layout
from accel.integrations.vllm import support

RECENT_SHAPES = 32  # of steps that no graph holds
LayerPlans = Mapping[str, Any]


@dataclass
class AccelMetadata:
    """One step. vLLM's own wrappers subclass it, and replace `slot_mapping`.

    Attributes:
        plans: by the layer's name.
        refreshed_by: for each plan that refreshes on the device, the first layer to run it.
    """

    plans: LayerPlans
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    refreshed_by: dict[accel.Plan, str | None] = field(default_factory=dict)

    def plan_for(self, layer: str) -> accel.Plan:
        """The layer's plan, ready to run.

        The first layer refreshes it, so a graph holds the refresh too. A replay then costs the
        host nothing, and is right whichever plan the builder chose for that step.
        """
        plan = self.plans[layer]
        if self.refreshed_by.get(plan, "") in (None, layer):
            self.refreshed_by[plan] = layer
            plan.refresh()
        return plan

    def invalidate(self) -> None:
        """The lengths on the device have changed."""
        self.refreshed_by = dict.fromkeys(self.plans.values())


@dataclass(frozen=True)
class _Plans:
    distinct: list[accel.DevicePlan]
    by_layer: LayerPlans


class Planner:
    """Turns vLLM's `CommonAttentionMetadata`, here `step`, into a plan for each kind of layer."""

    def __init__(self, specs: Mapping[str, accel.AttentionSpec], device: torch.device) -> None:
        self._specs, self._device = specs, device
        self._kinds = list(dict.fromkeys(specs.values()))
        self._backend = cache(self._new_backend)
        self._captured: dict[Hashable, _Plans] = {}
        self._recent: dict[Hashable, _Plans] = {}
        self.backends = [self._backend(spec, True) for spec in self._kinds]
        self.plans_on_device = all(map(support.plans_on_device, self._kinds))

    def plan(self, step: Any) -> AccelMetadata:
        if not isinstance(step.causal, bool):
            raise accel.UnsupportedError("accel has no causality that differs between requests")
        if step.mm_req_doc_ranges and any(step.mm_req_doc_ranges.values()):
            raise accel.UnsupportedError("accel's vLLM backend has no bidirectional image spans")
        tokens, slots = step.num_actual_tokens, step.slot_mapping
        if self._kinds[0].layout is Layout.PACKED:
            batch = accel.Batch(query_lens=_query_lens(step))
            by_spec = {backend.spec: backend.plan(batch) for backend in self.backends}
            return AccelMetadata(self._by_layer(by_spec), sum(batch.query_lens), slots)
        plans = self._paged_plans(step)
        metadata = AccelMetadata(plans.by_layer, tokens, slots)
        for plan in plans.distinct:
            if support.refreshes_on_device(plan):
                metadata.refreshed_by[plan] = None
            else:
                plan.refresh(self._hint(step))
        return metadata

    def keep(self, metadata: AccelMetadata) -> None:
        """A graph will hold this step's plans, so they are never dropped."""
        for key in [key for key, each in self._recent.items() if each.by_layer is metadata.plans]:
            self._captured[key] = self._recent.pop(key)

    def _paged_plans(self, step: Any) -> _Plans:
        tables = step.block_table_tensor
        tokens = 1 << (int(step.num_actual_tokens) - 1).bit_length()
        # Only what is the same at a capture and at its replays. Plans keep their tensors alive,
        # so no other tensor can come to lie at these addresses.
        addresses = step.query_start_loc.data_ptr(), step.seq_lens.data_ptr(), tables.data_ptr()
        key = step.num_reqs, tokens, step.causal, addresses, tables.shape[1], tables.stride(0)
        if plans := self._captured.get(key):
            return plans
        plans = self._recent.pop(key) if key in self._recent else self._new_plans(step, tokens)
        self._recent[key] = plans  # last, as the first is dropped
        if len(self._recent) > RECENT_SHAPES:
            del self._recent[next(iter(self._recent))]
        return plans

    def _new_plans(self, step: Any, tokens: int) -> _Plans:
        count = step.num_reqs
        capacity = accel.Capacity(
            sequences=count, tokens=tokens, max_query_len=tokens, max_kv_len=self._max_kv_len(step)
        )
        by_spec = {
            spec: self._backend(spec, step.causal).plan_on_device(
                capacity,
                query_start_loc=step.query_start_loc[: count + 1],
                kv_lens=step.seq_lens[:count],
                block_tables=step.block_table_tensor[:count],
            )
            for spec in self._kinds
        }
        return _Plans([*by_spec.values()], self._by_layer(by_spec))

    def _by_layer(self, by_spec: Mapping[accel.AttentionSpec, accel.Plan]) -> LayerPlans:
        return {layer: by_spec[spec] for layer, spec in self._specs.items()}

    def _new_backend(self, spec: accel.AttentionSpec, causal: bool) -> accel.AttentionBackend:
        if spec.is_causal and not causal:
            spec = replace(spec, attn_type=accel.AttentionType.ENCODER)
        return accel.current_platform.get_attn_backend(spec, device=self._device)

    def _max_kv_len(self, step: Any) -> int:
        return step.block_table_tensor.shape[1] * self.backends[0].block_size

    def _hint(self, step: Any) -> accel.Batch | None:
        """What the host knows. With speculation, it has only bounds on the lengths."""
        if self._device.type == "cpu" or (bounds := step.seq_lens_cpu_upper_bound) is None:
            return None
        count = step.num_reqs
        return accel.Batch(
            query_lens=_query_lens(step),
            kv_lens=bounds[:count].clamp(max=self._max_kv_len(step)),
            new_kv_lens=[0] * count,
            device_kv_lens=step.seq_lens[:count],
        )


def _query_lens(step: Any) -> torch.Tensor:
    return step.query_start_loc_cpu[: step.num_reqs + 1].diff()
