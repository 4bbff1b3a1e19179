"""The generation worker: one pass over packed sequences, with pooling and no sampling."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F

import accel
from accel.runtime.models.encoder import Encoder
from accel.runtime.models.layers import on_device, refusing_on_failure
from accel.runtime.models.loading import load_encoder
from accel.runtime.worker import Model, Priority, Worker, checked_ids
from accel.utils import validate

POOLINGS = ("mean", "first", "last")


class GenerationWorker(Worker):
    """Embeds with an encoder. The other arguments are as for `ARWorker`.

    Args:
        pooling: "mean", or the "first" or "last" token's state.
        normalize: whether to scale each embedding to length 1.
        token_budget: tokens in one pass. A longer sequence gets a pass of its own.
    """

    def __init__(
        self,
        model: Model,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        dtype: torch.dtype | None = None,
        platform: accel.OmniPlatform | None = None,
        device: int | None = None,
        token_budget: int = 8192,
        max_model_len: int | None = None,
        op_priority: Priority | None = None,
    ) -> None:
        super().__init__(platform, device, token_budget, op_priority)
        self._pooling = str(pooling).strip().lower()
        if self._pooling not in POOLINGS:
            raise accel.InvalidInputError(f"pooling is {pooling!r}; use {', '.join(POOLINGS)}")
        self._normalize = validate.flag("normalize", normalize)
        loaded = load_encoder(model, dtype, self.platform, self.device)
        with refusing_on_failure(type(loaded).__name__):
            self._model = Encoder(loaded, self.platform, self._op_priority)
        self.max_model_len = self._limit_length(max_model_len, self._model.max_len)
        self._model.layers.bind(self.get_attn_backend)
        self._static = self.get_static_shapes(list(self._model.layers.backends.values()))

    @torch.inference_mode()
    def embed(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """`[sequences, size]`, in float32 on the CPU, for lists of token ids."""
        if not isinstance(sequences, Sequence | torch.Tensor):
            raise accel.InvalidInputError("sequences must be a list of lists of token ids")
        checked = [self._checked(f"sequences[{i}]", ids) for i, ids in enumerate(sequences)]
        embeddings = torch.empty(len(checked), self._model.size)
        for group in self._groups([len(ids) for ids in checked]):
            members = [checked[i] for i in group]
            embeddings[group] = self._run_pass(members)
        return F.normalize(embeddings, dim=-1) if self._normalize else embeddings

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every kind of attention, or every bucket, so that nothing compiles later."""
        if self._static:
            for lengths in self._static.warm_up_lengths(self.max_model_len):
                self._run_pass([[0] * length for length in lengths])
            return
        self._model.layers.warm_up()
        token = int(self._model.unfit_token == 0)
        self.embed([[token] * min(length, self.max_model_len) for length in (1, 300)])

    def _checked(self, name: str, sequence: Sequence[int]) -> list[int]:
        ids = checked_ids(name, sequence, self._model.vocabulary)
        if not 0 < len(ids) <= self.max_model_len:
            raise accel.InvalidInputError(
                f"{name} has {len(ids)} tokens; this model takes 1 to {self.max_model_len}"
            )
        if (token := self._model.unfit_token) in ids:
            raise accel.InvalidInputError(
                f"{name} holds the mask token {token}, with which this model cannot be packed"
            )
        return ids

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        first = 0
        while first < len(lengths):
            end, tokens = first + 1, lengths[first]
            while end < len(lengths) and (tokens := tokens + lengths[end]) <= self.token_budget:
                end += 1
            for group in self._model.layers.split(accel.Batch(query_lens=lengths[first:end])):
                yield [first + i for i in group]
            first = end

    def _run_pass(self, members: list[list[int]]) -> torch.Tensor:
        states = self._model.run(members)
        if not self._static:
            return self._pool(states, members).cpu()
        # Pooling gets a fixed number of sequences: empty ones, the members, then the padding.
        padding = len(states) - sum(map(len, members))
        filled = [*members, [0] * padding] if padding else members
        empty = max(self._static.max_prompts + 1 - len(filled), 0)
        return self._pool(states, [[]] * empty + filled).cpu()[empty : empty + len(members)]

    def _pool(self, states: torch.Tensor, members: list[list[int]]) -> torch.Tensor:
        """`states` may end in padding."""
        starts = on_device([0, *accumulate(map(len, members))], self.device)
        if self._pooling != "mean":
            return states[starts[:-1] if self._pooling == "first" else starts[1:] - 1].float()
        rows = torch.arange(sum(map(len, members)), device=self.device)
        return F.embedding_bag(rows, states.float(), starts[:-1], mode="mean")
