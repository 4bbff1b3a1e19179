"""The one place that calls FusedSDPA."""

from collections.abc import Callable, Iterator

import torch

from accel import AttentionSpec, UnsupportedError

PLANE_LIMIT = 2**31  # bytes: at this size a mask makes the kernel return NaN, with no error
TILE_BYTES = 2**29  # of bias in one call
# The bias of a masked key. The kernel works on slices of a row, and can fail on one of only -inf.
MASKED = -(2.0**126)


def can_fuse(spec: AttentionSpec) -> bool:
    """FusedSDPA has no softcap, and does not return the log-sum-exp."""
    return not (spec.softcap or spec.has_sinks or spec.return_lse) and spec.scale > 0


def fused_attention(
    kernel: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    pattern: torch.Tensor | bool,
) -> torch.Tensor:
    """Tensors are `[batch, tokens, heads, size]`.

    `pattern` is either whether to be causal or a bias, since the kernel cannot take both. Its
    causality starts at the top left. Every row of a bias must show a key.
    """
    bias = None
    if isinstance(pattern, torch.Tensor):
        _, heads, rows, _ = pattern.shape
        bias = pattern.expand(len(q), heads, rows if heads == 1 else q.shape[1], k.shape[1])
        if bias.shape[2] * bias.shape[3] * bias.element_size() >= PLANE_LIMIT:
            raise UnsupportedError(f"HPU_ATTN cannot mask {k.shape[1]} keys; TORCH_SDPA can")
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    # The first 11 arguments, by position, are what every release of the bridge takes. The exact
    # softmax is asked for: the vendor's "fast" one is a hidden loss of precision.
    out = kernel(q, k, v, bias, 0.0, pattern is True, scale, "None", True, None, "right")
    return out.transpose(1, 2)


def query_tiles(queries: int, row_bytes: int) -> Iterator[slice]:
    rows = max(1, TILE_BYTES // row_bytes)
    return (slice(first, first + rows) for first in range(0, queries, rows))


def joined(parts: list[torch.Tensor], axis: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
