"""The masks, indices and slopes that a workload asks for, shaped as engines make them."""

import torch

from accel.attn.spec import Layout
from accel.bench.workloads import Workload
from accel.utils.index import cdiv


def patterns_for(workload: Workload, random: torch.Generator) -> dict[str, torch.Tensor]:
    """Keywords for `run`, on the host. `key_indices` has a row for each token, even if dense."""
    spec, given = workload.spec, {}
    if spec.has_mask and spec.layout is not Layout.DENSE:
        tree = _binary_tree(max(workload.query_lens))
        given["mask"] = torch.cat([tree[:queries] for queries in workload.query_lens])
    if spec.has_key_indices:
        given["key_indices"] = _spread_indices(workload, random)
    if spec.has_alibi:
        given["alibi_slopes"] = 2 ** (torch.arange(1, spec.num_heads + 1) * (-8 / spec.num_heads))
    if size := spec.sparse_block:
        blocks = cdiv(workload.query_lens[0], size), cdiv(workload.kv_lens[0], size)
        draws = torch.rand(len(workload.kv_lens), spec.num_heads, *blocks, generator=random)
        given["block_mask"] = (draws < workload.block_density) | torch.eye(*blocks).bool()
    return given


def pattern_bytes(workload: Workload) -> int:
    """About what making them takes."""
    spec, tokens = workload.spec, sum(workload.query_lens)
    tree = max(workload.query_lens) * (spec.has_mask and spec.layout is not Layout.DENSE)
    blocks = (
        spec.num_heads * workload.kv_lens[0] // spec.sparse_block**2 if spec.sparse_block else 0
    )
    return tokens * (2 * tree + 32 * workload.top_k * spec.has_key_indices + 5 * blocks)


def _binary_tree(size: int) -> torch.Tensor:
    """Each node sees itself and its ancestors. Counted from 1, a parent is half its child."""
    nodes = torch.arange(1, size + 1)[:, None]
    ancestors = (nodes >> torch.arange(size.bit_length())).clamp(min=1) - 1
    return torch.zeros(size, size, dtype=torch.bool).scatter_(1, ancestors, True)


def _spread_indices(workload: Workload, random: torch.Generator) -> torch.Tensor:
    """One key from each of `top_k` parts of the keys up to the query, or -1 for an empty part."""
    lengths, k = zip(workload.query_lens, workload.kv_lens, strict=True), workload.top_k
    if workload.spec.is_causal:
        ends = torch.cat([torch.arange(m - n, m) + 1 for n, m in lengths]).clamp(min=0)
    else:
        ends = torch.cat([torch.full((n,), m) for n, m in lengths])
    edges = ends[:, None] * torch.arange(k + 1) // k
    widths = edges.diff()
    picks = edges[:, :-1] + torch.randint(2**30, widths.shape, generator=random) % widths.clamp(
        min=1
    )
    return torch.where(widths > 0, picks, -1).int()[:, torch.randperm(k, generator=random)]
