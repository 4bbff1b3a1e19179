"""What a model's layers compute, read from the names in their code."""

import inspect
import logging
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

TORCHS_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
SOFTMAX = {"softmax", "Softmax"}
logger = logging.getLogger("accel")


@lru_cache(4096)
def names_in(kind: type) -> frozenset[str]:
    """The globals and attributes that a class's methods use, inherited methods included."""
    members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
    methods = (inspect.unwrap(getattr(each, "__func__", each)) for each in members.values())
    return frozenset(
        name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names
    )


def computes_attention(layer: Any) -> bool:
    """Whether the layer's own code holds softmax attention."""
    names = names_in(layer.__class__)
    is_named_so = re.search("Attention|Attn", type(layer).__name__)
    return bool(names & TORCHS_ATTENTION or (is_named_so and names & SOFTMAX))


def warn_of(model: object, layers: Iterable[torch.nn.Module]) -> None:
    """Tell the user which layers stay off accel, if any do."""
    if counts := Counter(type(layer).__name__ for layer in layers):
        logger.warning(
            "These layers of %s compute attention themselves, and do not run on accel: %s.",
            type(model).__name__,
            ", ".join(f"{count} {name}" for name, count in counts.items()),
        )
