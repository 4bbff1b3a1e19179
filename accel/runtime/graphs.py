"""Decode steps as replays of a captured graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch

import accel
from accel.runtime.ar_worker import ARWorker, Chunk, _InFlight
from accel.runtime.host_sync import syncs_with_host
from accel.runtime.models.layers import Plans


class _Graph(NamedTuple):
    captured: Any
    ids: torch.Tensor
    plans: Plans
    logits: torch.Tensor


class GraphedARWorker(ARWorker, ABC):
    """The base of a platform's worker, where the vendor has graphs like `torch.cuda`'s."""

    device_memory_share = 0.8

    @property
    @abstractmethod
    def device_module(self) -> Any:
        """The vendor's `torch.cuda`, with `Stream` and `graph_pool_handle`."""

    @abstractmethod
    def new_graph(self) -> Any:
        """An empty graph, such as a `torch.cuda.CUDAGraph`."""

    def capture(self, graph: Any, pool: Any, stream: Any) -> AbstractContextManager[Any]:
        """Records the block's work in `graph`."""
        return self.device_module.graph(graph, pool, stream)

    def can_capture(self, sequences: int, caches: Sequence[accel.KVCache]) -> bool:
        """Whether the vendor's limits allow a graph of this size."""
        return True

    def device_guard(self) -> AbstractContextManager[Any]:
        """Makes the worker's device current, since a graph belongs to the current device."""
        self.platform.set_device(self.device)
        return nullcontext()

    @cached_property
    def _graphs(self) -> dict[int, _Graph | None]:
        return {}

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, Any]:
        """All graphs share their memory, as only one runs at a time."""
        return self.device_module.graph_pool_handle(), self.device_module.Stream(self.device)

    def _graph_size(self, sequences: int) -> int:
        multiple = 32 if sequences > 32 else 1 << (sequences - 1).bit_length()
        return min(-(-sequences // multiple) * multiple, self.max_sequences)

    def _graph(self, size: int) -> _Graph | None:
        """`None` if the model or a backend cannot be captured."""
        if size not in self._graphs:
            caches = [cache for cache in self._model.layers.caches if cache is not None]
            is_possible = self._model.can_capture and self.can_capture(size, caches)
            self._graphs[size] = self._make_graph(size) if is_possible else None
        return self._graphs[size]

    def _make_graph(self, size: int) -> _Graph | None:
        model, ids = self._model, torch.zeros(size, dtype=torch.int64, device=self.device)
        empty = accel.Batch(query_lens=[], kv_lens=[], new_kv_lens=[], block_tables=[])
        plans = {}
        for spec, backend in model.layers.backends.items():
            keys = model.encoder_len if spec.is_cross else self.max_model_len
            room = accel.Capacity(sequences=size, tokens=size, max_query_len=1, max_kv_len=keys)
            plans[spec] = backend.plan(empty, room)

        def forward() -> torch.Tensor:
            return model.logits(ids, plans, None, [])

        forward()  # the first run may compile, which syncs
        if syncs_with_host(forward):
            return None
        with self.capture(graph := self.new_graph(), *self._pool_and_stream):
            logits = forward()
        return _Graph(graph, ids, plans, logits)

    def _launch(self, chunks: list[Chunk]) -> _InFlight | None:
        with self.device_guard():
            return super()._launch(chunks)

    def _forward(self, group: list[Chunk]) -> torch.Tensor:
        is_decode = all(count == 1 and request._features is None for request, count in group)
        if not is_decode or (graph := self._graph(self._graph_size(len(group)))) is None:
            return super()._forward(group)
        batches = self._model.batches(group, self._scheduler.tables)
        try:
            for spec, plan in graph.plans.items():
                plan.update(batches[spec.is_cross])
        except accel.UnsupportedError:  # a limit of the vendor's that holds only in graphs
            return super()._forward(group)
        graph.ids[: len(group)] = self._input_ids(group)
        graph.captured.replay()
        return graph.logits[: len(group)]

    def warm_up(self) -> None:
        with self.device_guard(), torch.inference_mode():
            super().warm_up()
            # The largest comes first, so that the others fit in its memory.
            for sequences in range(self.max_sequences, 0, -1):
                self._graph(self._graph_size(sequences))
