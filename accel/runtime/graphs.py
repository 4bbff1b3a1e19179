"""Decode steps as replays of a captured graph. A platform's worker says how to capture."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

import accel
from accel.runtime.ar_worker import ARWorker, Chunk
from accel.runtime.models.layers import Plans

Replay = Callable[[], torch.Tensor]


class _Graph(NamedTuple):
    ids: torch.Tensor
    plans: Plans
    replay: Replay


class GraphedARWorker(ARWorker, ABC):
    _device_memory_share = 0.8

    @abstractmethod
    def _capture(self, forward: Callable[[], torch.Tensor]) -> Replay | None:
        """Captures `forward`, which has run once, if it can. A replay refills one tensor."""

    @cached_property
    def _graphs(self) -> dict[int, _Graph | None]:
        return {}

    def _graph_size(self, sequences: int) -> int:
        step = 32 if sequences > 32 else 1 << (sequences - 1).bit_length()
        return min(-(-sequences // step) * step, self._seats)

    def _graph(self, size: int) -> _Graph | None:
        """`None` if the model or a backend cannot be captured."""
        if size not in self._graphs:
            self._graphs[size] = self._make_graph(size) if self._model.can_capture else None
        return self._graphs[size]

    def _make_graph(self, size: int) -> _Graph | None:
        model, ids = self._model, torch.zeros(size, dtype=torch.int64, device=self.device)
        nobody = accel.Batch(query_lens=[], kv_lens=[], new_kv_lens=[], block_tables=[])
        plans = {}
        for spec, backend in model.layers.backends.items():
            keys = model.encoder_len if spec.is_cross else self.max_model_len
            room = accel.Capacity(sequences=size, tokens=size, max_query_len=1, max_kv_len=keys)
            plans[spec] = backend.plan(nobody, room)

        def forward() -> torch.Tensor:
            return model.logits(ids, plans, None, [])

        forward()
        replay = self._capture(forward)
        return _Graph(ids, plans, replay) if replay else None

    def _forward(self, group: list[Chunk]) -> torch.Tensor:
        is_decode = all(count == 1 and request._features is None for request, count in group)
        if not is_decode or (graph := self._graph(self._graph_size(len(group)))) is None:
            return super()._forward(group)
        batches = self._model.batches(group, self._scheduler.tables)
        for spec, plan in graph.plans.items():
            plan.update(batches[spec.is_cross])
        graph.ids[: len(group)] = self._input_ids(group)
        return graph.replay()[: len(group)]

    def warm_up(self) -> None:
        super().warm_up()
        with torch.inference_mode():
            for sequences in range(self._seats, 0, -1):  # the largest first, as they share memory
                self._graph(self._graph_size(sequences))
