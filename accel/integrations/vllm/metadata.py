"""One of vLLM's steps, as its layers run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import accel

LayerPlans = Mapping[str, Any]  # by the layer's name


@dataclass
class AccelMetadata:
    """vLLM's own wrappers subclass it, and replace `slot_mapping`.

    Attributes:
        parts: one; or one for the causal requests and one for the others, whose outputs add up.
        refreshed_by: for each plan that refreshes on the device, the first layer to run it.
        mm_prefix_range: vLLM's image spans, if one holds a query of this step. `parts_with_spans`
            then run. Gemma 4 sets it to `None` for the layers that stay causal.
    """

    parts: Sequence[LayerPlans]
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    refreshed_by: dict[accel.Plan, str | None] = field(default_factory=dict)
    mm_prefix_range: Any = None
    parts_with_spans: Sequence[LayerPlans] = ()

    def attend(
        self, layer: str, *tensors: Any, out: torch.Tensor | None = None, **inputs: Any
    ) -> torch.Tensor:
        """Takes the layer's name, and then what `Plan.run` takes."""
        first, *others = self.parts_with_spans if self.mm_prefix_range else self.parts
        result = self._refreshed(first[layer], layer).run(*tensors, out=out, **inputs)
        for part in others:
            result += self._refreshed(part[layer], layer).run(*tensors, **inputs)
        return result

    def invalidate(self) -> None:
        """The lengths on the device have changed."""
        self.refreshed_by = dict.fromkeys(plan for part in self.parts for plan in part.values())

    def _refreshed(self, plan: Any, layer: str) -> accel.Plan:
        """The first layer refreshes a plan, so a graph holds the refresh too.

        A replay then costs the host nothing, and is right whichever plan the builder chose.
        """
        if self.refreshed_by.get(plan, "") in (None, layer):
            self.refreshed_by[plan] = layer
            plan.refresh()
        return plan
