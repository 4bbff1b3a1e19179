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
    ranked, order = logits[rows].float().sort(dim=-1, descending=True, stable=True)
    weights = ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-30)).exp()
    weights *= torch.arange(vocabulary, device=logits.device) < top_k
    totals = weights.cumsum(-1)
    # The nucleus ends with the first token at which its share reaches `top_p`.
    last = (totals < top_p * totals[:, -1:]).sum(-1, keepdim=True)
    place = (totals <= draw * totals.gather(1, last)).sum(-1, keepdim=True).minimum(last)
    return tokens.index_copy(0, rows, order.gather(1, place)[:, 0])
