"""From logits to tokens, without waiting for the device."""

from collections.abc import Sequence

import torch

from accel.runtime.models.layers import on_device
from accel.runtime.request import Sampling


def sample(logits: torch.Tensor, samplings: Sequence[Sampling | None]) -> torch.Tensor:
    """One token per row. `None` is greedy."""
    tokens, vocabulary = logits.argmax(-1), logits.shape[1]
    drawn = {row: sampling for row, sampling in enumerate(samplings) if sampling}
    if not drawn:
        return tokens
    rows = on_device(list(drawn), logits.device)
    terms = [
        (s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, s.draw)
        for s in drawn.values()
    ]
    temperature, top_k, top_p, draw = on_device(terms, logits.device, torch.float32).split(1, -1)
    scores = logits[rows].float()
    ranked = scores.sort(dim=-1, descending=True).values
    weights = ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-30)).exp()
    weights *= torch.arange(vocabulary, device=logits.device) < top_k
    totals = weights.cumsum(-1)
    # The nucleus ends with the first token at which its share reaches `top_p`.
    last = (totals < top_p * totals[:, -1:]).sum(-1, keepdim=True)
    place = (totals <= draw * totals.gather(1, last)).sum(-1, keepdim=True).minimum(last)
    return tokens.index_copy(0, rows, _token_at(place, scores, ranked))


def _token_at(place: torch.Tensor, scores: torch.Tensor, ranked: torch.Tensor) -> torch.Tensor:
    """The token that a stable sort would put there. Some devices do that sort on the host."""
    score = ranked.gather(1, place)
    earlier_ties = place - (scores > score).sum(-1, keepdim=True)
    token = ((scores == score).cumsum(-1) <= earlier_ties).sum(-1)
    return token.clamp(max=scores.shape[1] - 1)  # NaN equals no score
