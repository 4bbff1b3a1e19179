"""Attention over several devices, on `torch.distributed`. docs/distributed.md has the costs."""

import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accel.attn.merge import merge_attention
from accel.errors import InvalidInputError
from accel.functional import attention
from accel.platform.detection import get_platform
from accel.utils import checks, validate
from accel.utils.tensors import accumulator_dtype, wants_grad

__all__ = ["init_process_group", "merge_across_ranks", "sequence_parallel_attention"]

METHODS = ("all_to_all", "ring")
Group = dist.ProcessGroup | None
Shape = tuple[int, ...]


def init_process_group(timeout: float = 600.0) -> torch.device:
    """Under `torchrun`: take this rank's device, and join with the platform's own backend.

    A rank that is silent for `timeout` seconds gives the others an error.
    """
    needed = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    if missing := [name for name in needed if not os.environ.get(name)]:
        raise InvalidInputError(f"{missing[0]} is not set; start the program with torchrun")
    if not validate.real("timeout", timeout) > 0:
        raise InvalidInputError(f"timeout must be above 0 seconds, got {timeout}")
    platform = get_platform()
    platform.set_device(None if platform.is_cpu() else int(os.environ["LOCAL_RANK"]))
    device = platform.get_torch_device()
    backend = "gloo" if device.type == "cpu" else platform.dist_backend
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    return device


def sequence_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    method: str = "all_to_all",
    group: Group = None,
) -> torch.Tensor:
    """The output for this rank's queries, over every rank's keys. It has no gradients.

    Each rank holds the next piece of the sequence, of any length, as `[batch, tokens, heads,
    size]`. If `causal`, its queries and keys are the same tokens.
    """
    lengths = _agreed_lengths(q, k, v, (causal, scale, method), group)
    query_lens, kv_lens = ([pair[side] for pair in lengths] for side in (0, 1))
    if method == "ring":
        return _ring(q, k, v, kv_lens, causal, scale, group)
    return _all_to_all(q, k, v, query_lens, kv_lens, causal, scale, group)


def merge_across_ranks(
    out: torch.Tensor, lse: torch.Tensor, group: Group = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every rank gives its result for the same queries over its own keys, and gets the whole."""
    merge_attention([out], [lse])  # for its checks
    parts = [[x.new_empty(x.shape) for _ in range(dist.get_world_size(group))] for x in (out, lse)]
    for gathered, own in zip(parts, (out, lse), strict=True):
        dist.all_gather(gathered, own.contiguous(), group)
    return merge_attention(*parts)


def _agreed_lengths(q: Any, k: Any, v: Any, options: Any, group: Group) -> list[Any]:
    """Each rank's queries and keys. One rank's fault is raised on all, so that none hangs."""
    try:
        own: Any = _form(q, k, v, *options), (q.shape[1], k.shape[1])
    except InvalidInputError as error:
        own = str(error)
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    for rank, told in enumerate(everyone):
        if isinstance(told, str):
            raise InvalidInputError(f"on rank {rank}: {told}")
        if told[0] != everyone[0][0]:
            raise InvalidInputError(f"rank {rank} has {told[0]}, but rank 0 has {everyone[0][0]}")
    return [told[1] for told in everyone]


def _form(q: Any, k: Any, v: Any, causal: bool, scale: float | None, method: str) -> str:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.check_axes(name, tensor, 4, "batch, tokens, heads, size")
    if wants_grad(q, k, v):
        raise InvalidInputError("it has no gradients; call it under torch.no_grad()")
    attention(q[:, :0], k, v, causal=causal, scale=scale)  # for its checks
    if method not in METHODS:
        raise InvalidInputError(f"method must be {' or '.join(METHODS)}, got {method!r}")
    if causal and q.shape[1] != k.shape[1]:
        raise InvalidInputError(
            f"causal needs as many queries as keys, got {q.shape[1]} and {k.shape[1]}"
        )
    sizes = f"batch={len(q)} heads={q.shape[2]}/{k.shape[2]} sizes={q.shape[3]}/{v.shape[3]}"
    return f"{sizes} {q.dtype} {causal=} {scale=} {method=}"


def _ring(
    q: Any, k: Any, v: Any, kv_lens: list[int], causal: bool, scale: float | None, group: Group
) -> torch.Tensor:
    """Keys and values pass from rank to rank, each hop while the piece before is attended to."""
    rank, count = dist.get_rank(group), len(kv_lens)
    held, sizes = torch.cat([k, v], -1).contiguous(), [k.shape[3], v.shape[3]]
    merged = None
    for hop in range(count):
        source = (rank - hop) % count
        coming = held.new_empty(len(held), kv_lens[source - 1], *held.shape[2:])
        moves = [
            dist.P2POp(move, tensor, group=group, group_peer=(rank + step) % count)
            for move, tensor, step in ((dist.isend, held, 1), (dist.irecv, coming, -1))
            if hop < count - 1 and tensor.numel()
        ]
        transfers = dist.batch_isend_irecv(moves) if moves else []
        if not causal or source <= rank:
            options = {"causal": causal and not hop, "scale": scale, "return_lse": True}
            out, lse = attention(q, *held.split(sizes, -1), **options)  # type: ignore[arg-type]
            part = out.to(accumulator_dtype(q.dtype)), lse
            merged = merge_attention(*zip(merged, part, strict=True)) if merged else part
        for transfer in transfers:
            transfer.wait()
        held = coming
    assert merged is not None
    return merged[0].to(q.dtype)


def _all_to_all(
    q: Any,
    k: Any,
    v: Any,
    query_lens: list[int],
    kv_lens: list[int],
    causal: bool,
    scale: float | None,
    group: Group,
) -> torch.Tensor:
    """Each rank attends over the whole sequence for its share of the heads."""
    rank, count, heads_per_key = dist.get_rank(group), len(kv_lens), q.shape[2] // k.shape[2]
    # With fewer key heads than ranks, each is copied for a part of its group.
    divisors = [n for n in range(1, heads_per_key + 1) if heads_per_key % n == 0]
    copies = next((n for n in divisors if n * k.shape[2] >= count), heads_per_key)
    k, v = (x.repeat_interleave(copies, 2) if copies > 1 else x for x in (k, v))
    kv_heads = [len(share) for share in torch.arange(k.shape[2]).tensor_split(count)]
    heads = [share * heads_per_key // copies for share in kv_heads]

    def whole(x: torch.Tensor, shares: list[int], lens: list[int]) -> torch.Tensor:
        shapes = [(len(x), tokens, shares[rank], x.shape[3]) for tokens in lens]
        return torch.cat(_exchange(x.split(shares, 2), shapes, group), 1)

    q, k, v = whole(q, heads, query_lens), whole(k, kv_heads, kv_lens), whole(v, kv_heads, kv_lens)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    if heads[rank]:
        out = attention(q, k, v, causal=causal, scale=scale)
    shapes = [(len(q), query_lens[rank], share, v.shape[3]) for share in heads]
    return torch.cat(_exchange(out.split(query_lens, 1), shapes, group), 2)


def _exchange(parts: Sequence[torch.Tensor], shapes: Sequence[Shape], group: Group) -> list[Any]:
    """Sends part `i` to rank `i`, and gets one of shape `i` from it."""
    sizes, sent = [math.prod(shape) for shape in shapes], torch.cat([x.flatten() for x in parts])
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [x.numel() for x in parts], group)
    return [x.view(shape) for x, shape in zip(received.split(sizes), shapes, strict=True)]
