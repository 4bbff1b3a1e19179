"""An encoder, driven with packed tokens."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch

import accel
from accel.runtime.models import probe
from accel.runtime.models.fusing import fuse, operators_for
from accel.runtime.models.layers import Layers, on_device, padded_rows
from accel.runtime.models.windows import follow_masks


class Encoder:
    """The constructor probes the model, and refuses one that would give wrong results."""

    @torch.no_grad()
    def __init__(
        self, model: Any, platform: accel.OmniPlatform, priority: Mapping[str, Sequence[str]]
    ) -> None:
        self._model, self.device, config = model, model.device, model.config
        keywords = inspect.signature(model.forward).parameters
        if config.is_encoder_decoder or not {"input_ids", "position_ids"} <= keywords.keys():
            raise accel.UnsupportedError(
                f"{type(model).__name__} cannot be driven with packed tokens: it is not a single "
                "stack of layers that takes input_ids and position_ids"
            )
        self._has_types, self._has_cache = "token_type_ids" in keywords, "use_cache" in keywords
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        # RoBERTa-like models start their positions after the padding token's id.
        table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        self._pad = pad = getattr(table, "padding_idx", None)
        self.max_len = probe.max_length(config) - (0 if pad is None else pad + 1)
        # ESM scales a whole row by its share of this token, and so would mix packed sequences.
        self.unfit_token = config.mask_token_id if getattr(config, "token_dropout", 0) else None

        sequences = [ids[: self.max_len // 2] for ids in probe.probe_ids(self.vocabulary)]
        plain = (model(input_ids=on_device([ids], self.device))[0][0] for ids in sequences)
        expected = torch.cat(list(plain))
        self.size = expected.shape[1]
        self.layers = Layers(model, platform)
        with self.layers.discovering(
            "packed", lambda _, causal: "decoder" if causal else "encoder"
        ):
            self._forward(*on_device([[0, 0], [0, 1]], self.device))
        probe.check_config(self.layers, config)
        follow_masks(self.layers, model, sequences[0][0], self.max_len)
        with self.layers.probing():
            fuse(model, operators_for(priority))
            self.layers.bind(lambda spec: platform.get_attn_backend(spec, device=self.device))
            actual = self.run(sequences)[: len(expected)]
            for rows in (slice(len(sequences[0])), slice(len(sequences[0]), None)):
                probe.check_match(self.layers, actual[rows], expected[rows])

    def run(self, sequences: list[list[int]]) -> torch.Tensor:
        """Each token's last state, then any padding."""
        batch = accel.Batch(query_lens=[len(ids) for ids in sequences])
        plans = {spec: backend.plan(batch) for spec, backend in self.layers.backends.items()}
        listed = list(chain(*sequences))
        # Padding on the device would compile for each length, where shapes are static.
        listed += [0] * (padded_rows(len(listed), plans) - len(listed))
        ids = on_device(listed, self.device)
        with self.layers.running(plans):
            return self._forward(ids, plans[self.layers.specs[0]].positions[: len(ids)])

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        extra: dict[str, Any] = {"use_cache": False} if self._has_cache else {}
        if self._has_types:
            extra["token_type_ids"] = torch.zeros_like(ids)[None]
        positions = self._position_ids(ids, positions)[None]
        states: torch.Tensor = self._model(input_ids=ids[None], position_ids=positions, **extra)[0]
        return states[0]

    def _position_ids(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """RoBERTa-like models give padding tokens one fixed position, and do not count them."""
        if self._pad is None:
            return positions
        counts = (ids != self._pad).long()
        totals, firsts = counts.cumsum(0), torch.arange(len(ids), device=ids.device) - positions
        position_ids: torch.Tensor = (totals - (totals - counts)[firsts]) * counts + self._pad
        return position_ids
