"""Which keys a query sees, worked out on the device from a few integers a row."""

import torch

from accel.attn.batch import MAX_TOKENS
from accel.attn.spec import AttentionSpec

# Finite, as the kernel works on slices of a row and can fail on one that is all -inf.
MASKED = -(2.0**126)


def key_range(
    spec: AttentionSpec, positions: torch.Tensor, keys: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first and the end of the keys seen from each position. It sees none if they meet."""
    reach = min(spec.window or 4 * MAX_TOKENS, 4 * MAX_TOKENS)
    end = torch.minimum(positions + (1 if spec.is_causal else reach), keys).clamp(min=0)
    return torch.minimum((positions - reach + 1).clamp(min=0), end), end


def within(first: torch.Tensor, end: torch.Tensor, keys: int) -> torch.Tensor:
    """`[..., keys]`: true from `first` up to `end`."""
    columns = torch.arange(keys, device=first.device, dtype=torch.int32)
    return (columns >= first[..., None].int()) & (columns < end[..., None].int())


def as_bias(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(visible, 0, torch.full((), MASKED, dtype=dtype, device=visible.device))
