"""The workers on Gaudi: the whole model runs on the buckets' shapes, and on no others.

Whatever has a length of its own is padded on the host, since on the card each would compile.
"""

from collections.abc import Iterator
from itertools import cycle, islice

import torch

import accel
from accel.runtime import ARWorker, GenerationWorker, Request
from accel.runtime.ar_worker import Chunk, _InFlight
from accel.runtime.models.layers import Layers, Plans, on_device
from accel.runtime.request import Sampling
from accel.runtime.sampling import sample
from accel_hpu.backends.attention import HpuAttention, HpuPlan

GREEDY = Sampling(1.0, 1, 1.0)  # for a greedy row beside sampled ones


class HpuARWorker(ARWorker):
    _device_memory_share = 0.7  # a card also holds the graphs

    def _backend_for(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        backend, encoder_len = super()._backend_for(spec), self._model.encoder_len
        if not isinstance(backend, HpuAttention):
            return backend
        # Whisper's prompts are never merged, as each clip more would be a shape of the encoder.
        prompts = 1 if encoder_len else min(backend.settings.max_prompts, self._seats)
        return backend.with_settings(
            max_prompts=prompts,
            max_tokens=max(min(self._token_budget, prompts * self.max_model_len), 2),
            max_model_len=encoder_len if spec.is_cross else self.max_model_len,
            max_sequences=self._seats,
        )

    def _launch(self, chunks: list[Chunk]) -> _InFlight | None:
        if not _bucketed(self._model.layers):
            return super()._launch(chunks)
        passes = []
        for group in self._groups(chunks):
            members = [request for request, _ in group]
            ended = {r: row for row, r in enumerate(members) if r._cached == len(r._ids)}
            samplings = [r._next_sampling() if r in ended else None for r in members]
            passes.append((ended, self._sample(self._forward(group), members, samplings)))
        read = [(ended, tokens.tolist()) for ended, tokens in passes]
        chosen = {request: tokens[row] for ended, tokens in read for request, row in ended.items()}
        if not chosen:
            return None
        on_host = torch.tensor(list(chosen.values()))
        return _InFlight(list(chosen), on_host, on_host, self.platform.record_device_event())

    def _groups(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Each fits one bucket of every kind of layer, and holds at most one clip."""
        groups = [[chunk] for chunk in chunks if chunk[0]._features is not None]
        if others := [chunk for chunk in chunks if chunk[0]._features is None]:
            groups.append(others)
        model, tables = self._model, self._scheduler.tables
        for spec, backend in model.layers.backends.items():
            groups = [
                [group[i] for i in part]
                for group in groups
                for part in backend.split(model.batches(group, tables)[spec.is_cross])
            ]
        return groups

    def _forward(self, group: list[Chunk]) -> torch.Tensor:
        """With buckets, rows of padding follow the logits."""
        if not _bucketed(self._model.layers):
            return super()._forward(group)
        latest = self._in_flight.on_host.tolist() if self._in_flight else []
        listed = (i for r, count in group for i in r._ids[r._cached - count : r._cached])
        plans = self._model.plan(self._model.batches(group, self._scheduler.tables))
        ids = [i if i >= 0 else latest[~i] for i in listed]
        return self._logits(ids, plans, [request for request, _ in group])

    def _logits(self, ids: list[int], plans: Plans, requests: list[Request]) -> torch.Tensor:
        first, *others = plans.values()
        assert isinstance(first, HpuPlan)
        if all(plan.num_tokens == first.num_tokens for plan in others):
            ids = ids + [0] * (first.num_tokens - len(ids))
        rows = first.last_token_indices
        logits = self._model.logits(on_device(ids, self.device), plans, rows, requests)
        _bucketed(self._model.layers)[0]._bridge.flush()  # or lazy mode would join the passes
        return logits

    def _sample(
        self, logits: torch.Tensor, requests: list[Request], samplings: list[Sampling | None]
    ) -> torch.Tensor:
        """All rows are drawn or none is, so that sampling has two shapes."""
        padding = len(logits) - len(requests)
        logits = self._model.constrain(logits, requests + requests[:1] * padding)
        filler = GREEDY if any(samplings) else None
        tokens = sample(logits, [each or filler for each in samplings] + [filler] * padding)
        _bucketed(self._model.layers)[0]._bridge.flush()
        return tokens

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the whole model, and sampling, for each bucket."""
        if self.is_busy or not _bucketed(self._model.layers):
            return super().warm_up()
        nobody = [Request([0], 0, 1, (), None, None)]
        for plans in _sample_plans(self._model.layers):
            step = next(iter(plans.values()))._step
            logits = self._logits([0] * step.total_queries, plans, nobody)
            for sampling in (None, GREEDY):
                self._sample(logits, nobody, [sampling])
        for arguments in self._model.sample_requests(self.max_model_len):  # they bring the clips
            self.submit(**arguments, stop_tokens=())
        self.run()
        self._scheduler.start_over()


class HpuGenerationWorker(GenerationWorker):
    def _backend_for(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        backend, longest = super()._backend_for(spec), self.max_model_len
        if not isinstance(backend, HpuAttention):
            return backend
        tokens = min(self._token_budget, backend.settings.max_prompts * longest)
        return backend.with_settings(max_tokens=max(tokens, longest, 2), max_model_len=longest)

    def _pool(self, states: torch.Tensor, members: list[list[int]]) -> torch.Tensor:
        if not (backends := _bucketed(self._model.layers)):
            return super()._pool(states, members)
        # The padding is one more sequence. Empty ones lead, where their first and last rows exist.
        padding = len(states) - sum(map(len, members))
        filled = [*members, [0] * padding] if padding else members
        empty = max(backends[0].settings.max_prompts + 1 - len(filled), 0)
        return super()._pool(states, [[]] * empty + filled).cpu()[empty : empty + len(members)]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the whole model, and pooling, for each bucket."""
        if not (backends := _bucketed(self._model.layers)):
            return super().warm_up()
        settings, longest = backends[0].settings, self.max_model_len
        for batch, query in sorted({bucket[:2] for bucket in backends[0].buckets}):
            row = [min(longest, query - start) for start in range(0, query, longest)]
            lengths = row if settings.merged_prefill else row[:1] * batch
            members = [[0] * length for length in lengths[: settings.max_prompts]]
            self._pool(self._model.run(members), members)


def _bucketed(layers: Layers) -> list[HpuAttention]:
    """The model's backends, or none if one of them has no buckets, as in float16."""
    backends = [each for each in layers.backends.values() if isinstance(each, HpuAttention)]
    return backends if len(backends) == len(layers.backends) else []


def _sample_plans(layers: Layers) -> Iterator[Plans]:
    """Passes that write nothing, and between them reach each bucket of each kind of layer."""
    backends = _bucketed(layers)
    for rows in sorted({bucket[:2] for bucket in backends[0].buckets}):
        choices = [[bucket for bucket in each.buckets if bucket[:2] == rows] for each in backends]
        for buckets in islice(zip(*map(cycle, choices), strict=False), max(map(len, choices))):
            plans = map(next, map(HpuAttention._sample_plans, backends, buckets))
            yield dict(zip(layers.backends, plans, strict=True))
