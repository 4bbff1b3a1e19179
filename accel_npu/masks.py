"""Each operator's mask. In all of them, 0 shows a key and anything else hides it."""

import enum
import math
from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import Visibility

TEMPLATE_SIZE = 2048  # CANN slides this triangle over a context of any length, and takes no other
ATB_TEMPLATE_SIZE = 128
UNBOUNDED = 2**31 - 1
NO_MASK, CAUSAL, BAND = 0, 3, 4  # values of `sparse_mode`; the last two align queries at the end


class Operator(enum.Enum):
    FIA = enum.auto()
    FUSION = enum.auto()
    ATB_FLASH = enum.auto()
    ATB_QLENS = enum.auto()
    ATB_SPLITFUSE = enum.auto()


HIDDEN = {
    (Operator.FIA, torch.int8): 1,
    (Operator.FUSION, torch.bool): True,
    (Operator.ATB_FLASH, torch.float16): -math.inf,
    (Operator.ATB_FLASH, torch.bfloat16): 1,
    (Operator.ATB_QLENS, torch.float16): -math.inf,
    (Operator.ATB_QLENS, torch.bfloat16): 1,
    (Operator.ATB_SPLITFUSE, torch.float16): -math.inf,
    (Operator.ATB_SPLITFUSE, torch.bfloat16): -10000,
}


@cache
def template(operator: Operator, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Hides all above the diagonal. Every layer shares it, so nothing may write to it."""
    size = ATB_TEMPLATE_SIZE if operator is Operator.ATB_QLENS else TEMPLATE_SIZE
    with torch.inference_mode(False):  # autograd saves it, whoever asked first
        return causal(operator, dtype, torch.arange(size, device="cpu"), size).to(device)


def causal(
    operator: Operator, dtype: torch.dtype, positions: torch.Tensor, keys: int
) -> torch.Tensor:
    """`[positions, keys]`, hiding the keys after each position."""
    later = torch.arange(keys, device=positions.device) > positions[:, None]
    return torch.zeros_like(later, dtype=dtype).masked_fill_(later, HIDDEN[operator, dtype])


def sparse_mode(spec: AttentionSpec) -> tuple[int, int, int]:
    """CANN's mode, and how many keys it shows before and after a query's own position."""
    if spec.window is None:
        return CAUSAL if spec.is_causal else NO_MASK, UNBOUNDED, UNBOUNDED
    return BAND, *Visibility.of(spec).window_size(UNBOUNDED)
