"""A decoder-only model, driven by plans over a paged cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

import accel
from accel.runtime.models import probe
from accel.runtime.models.fusing import fuse
from accel.runtime.models.layers import Layers, Plans, on_device, padded_rows
from accel.runtime.request import Request

Chunks = Sequence[tuple[Request, int]]
Batches = Mapping[bool, accel.Batch]  # by whether it is for cross-attention


class Decoder:
    """The constructor probes the model, and refuses one that would give wrong results."""

    encoder_len = 0

    @torch.no_grad()
    def __init__(self, model: Any, platform: accel.OmniPlatform, operators: Any) -> None:
        self._model, self._platform, self.device = model, platform, model.device
        config, name = model.config.get_text_config(decoder=True), type(model).__name__
        is_whisper = config.model_type == "whisper"
        if model.get_output_embeddings() is None or (config.is_encoder_decoder and not is_whisper):
            raise accel.UnsupportedError(f"{name} is neither a decoder-only model nor Whisper")
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.max_len = getattr(config, "max_target_positions", None) or probe.max_length(config)
        stops: Any = getattr(getattr(model, "generation_config", config), "eos_token_id", None)
        self.stop_tokens = [t for t in np.ravel(stops).tolist() if t in range(self.vocabulary)]
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._has_experts = any("expert" in name for name, _ in model.named_parameters())

        sequences = [ids[: self.max_len] for ids in probe.probe_ids(self.vocabulary)]
        expected = [self._plain_logits(on_device([ids], self.device))[0] for ids in sequences]
        self.layers = self._discover()
        probe.check_config(self.layers, config)
        with self.layers.probing():
            self._fuse(operators)
            self._check(sequences, expected)

    def _plain_logits(self, ids: torch.Tensor) -> Any:
        return self._model(input_ids=ids, use_cache=False).logits

    def _discover(self) -> Layers:
        layers = Layers(self._model, self._platform)
        ids = on_device([probe.probe_ids(self.vocabulary)[0][:2]], self.device)

        def type_of(module: Any, is_causal: bool) -> str:
            if not is_causal:
                raise layers.refusal("its attention is not causal")
            return "decoder"

        with layers.discovering("paged", type_of):
            self._plain_logits(ids)
        queries: list[torch.Tensor] = []

        def keep_query(module: Any, q: Any, k: Any, v: Any, options: Any) -> Any:
            queries.append(q.flatten())
            return q.new_zeros(*q.shape[:2], v.shape[2])

        with layers.serving(keep_query), layers.probing():
            for positions in on_device([[[0, 1]], [[0, 2]]], self.device):
                self._model(input_ids=ids, position_ids=positions, use_cache=False)
        if torch.equal(*torch.cat(queries).chunk(2)):  # the probe's tolerance could hide this
            raise layers.refusal("it ignores position_ids")
        return layers

    def _fuse(self, operators: Any) -> None:
        fuse(self._model, operators)

    def _check(self, sequences: list[list[int]], expected: list[torch.Tensor]) -> None:
        """Two sequences in two steps, so that the second reads the cache."""
        size = self._platform.get_block_size(self.layers.specs)
        width = -(-max(map(len, sequences)) // size)
        backend_for = self._platform.get_attn_backend
        self.allocate(lambda spec: backend_for(spec, device=self.device), 2 * width, 2)
        tables = np.arange(2 * width).reshape(2, width)
        requests = [Request(ids, 0, 1, (), None, self._probe_features()) for ids in sequences]
        for is_last in (False, True):
            chunks = []
            for slot, request in enumerate(requests):
                start, end = request._cached, len(request._ids) // (1 if is_last else 3)
                request._slot, request._cached = slot, end
                chunks.append((request, end - start))
            ids = [i for r, count in chunks for i in r._ids[r._cached - count : r._cached]]
            plans = self.plan(self.batches(chunks, tables))
            actual = self.logits(on_device(ids, self.device), plans, None, requests)[: len(ids)]
        wanted = torch.cat([logits[len(logits) // 3 :] for logits in expected])
        probe.check_match(self.layers, actual, wanted)

    def _probe_features(self) -> torch.Tensor | None:
        return None

    @property
    def can_capture(self) -> bool:
        """Routing to experts syncs with the host, which a graph cannot do."""
        backends = self.layers.backends.values()
        return not self._has_experts and all(backend.supports_capture for backend in backends)

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        """The bytes of one block and of one request's cross-attention cache, over all layers."""
        sizes = {False: 0, True: 0}
        for spec in self.layers.specs:
            row = spec.num_kv_heads * (spec.head_size + spec.value_head_size)
            sizes[spec.is_cross] += block_size * row * (spec.kv_dtype or spec.dtype).itemsize
        return sizes[False], sizes[True] * -(-self.encoder_len // block_size)

    def allocate(
        self,
        backend_for: Callable[[accel.AttentionSpec], accel.AttentionBackend],
        num_blocks: int,
        max_num_seqs: int,
    ) -> None:
        def blocks_for(backend: accel.AttentionBackend) -> int:
            self._block_size = backend.block_size
            per_slot = -(-self.encoder_len // backend.block_size)
            return max_num_seqs * per_slot if backend.spec.is_cross else num_blocks

        self.layers.bind(backend_for, blocks_for)

    def start(
        self, prompt: list[int] | None, features: torch.Tensor | None, language: str | None
    ) -> tuple[list[int], int, torch.Tensor | None]:
        """The prompt, how many more of its tokens the model writes itself, and the features."""
        if features is not None or language is not None:
            raise accel.InvalidInputError("features and language are for Whisper alone")
        if not prompt:
            raise accel.InvalidInputError("prompt must hold at least one token")
        return prompt, 0, None

    def split(self, chunks: Chunks, tables: Any) -> list[list[tuple[Request, int]]]:
        """The passes of a step, in order. With buckets, each fits one of every backend's."""
        if not any(backend.buckets for backend in self.layers.backends.values()):
            return [list(chunks)]
        # A clip gets a pass of its own, so that the encoder has one shape.
        groups = [[chunk] for chunk in chunks if chunk[0]._features is not None]
        if others := [chunk for chunk in chunks if chunk[0]._features is None]:
            groups.append(others)
        for spec, backend in self.layers.backends.items():
            groups = [
                [group[i] for i in part]
                for group in groups
                for part in backend.split(self.batches(group, tables)[spec.is_cross])
            ]
        return groups

    def batches(self, chunks: Chunks, tables: Any) -> dict[bool, accel.Batch]:
        kv_lens = [request._cached for request, _ in chunks]
        slots, width = (
            [request._slot for request, _ in chunks],
            -(-max(kv_lens) // self._block_size),
        )
        query_lens = [count for _, count in chunks]
        batch = accel.Batch(
            query_lens=query_lens, kv_lens=kv_lens, block_tables=tables[slots, :width]
        )
        return {False: batch}

    def plan(self, batches: Batches) -> Plans:
        return {s: backend.plan(batches[s.is_cross]) for s, backend in self.layers.backends.items()}

    def run(self, ids: torch.Tensor, plans: Plans, chunks: Chunks) -> torch.Tensor:
        """The logits of each chunk's last token."""
        ends = on_device([end - 1 for end in accumulate(count for _, count in chunks)], self.device)
        return self.logits(ids, plans, ends, [request for request, _ in chunks])

    def logits(
        self, ids: torch.Tensor, plans: Plans, rows: torch.Tensor | None, requests: list[Request]
    ) -> torch.Tensor:
        """The logits of these rows, or of every row if `rows` is `None`."""
        if padding := padded_rows(len(ids), plans) - len(ids):
            ids = torch.nn.functional.pad(ids, (0, padding))
        positions = plans[self.layers.specs[0]].positions[: len(ids)]
        with self.layers.running(plans):
            return self._forward(ids[None], positions[None], rows, requests, plans)

    def _forward(
        self, ids: Any, positions: Any, rows: Any, requests: list[Request], plans: Plans
    ) -> torch.Tensor:
        kept = {"logits_to_keep": rows} if self._keeps_logits and rows is not None else {}
        outputs = self._model(input_ids=ids, position_ids=positions, use_cache=False, **kept)
        logits: torch.Tensor = outputs.logits[0]
        return logits if kept or rows is None else logits[rows]

    def constrain(self, logits: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        return logits

    def warm_up(self) -> None:
        self.layers.warm_up()

    def sample_requests(self, max_len: int) -> Iterator[dict[str, Any]]:
        """Warm-up requests, which give a mixed step and then decode steps."""
        for length in (1, 300):
            if (tokens := min(length, max_len - 1)) > 0:
                yield {"prompt": [0] * tokens, "max_tokens": min(3, max_len - tokens)}
