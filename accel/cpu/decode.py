"""Paged decode that reads keys and values where they lie, since copying them costs as much."""

import math
import warnings
from functools import cache

import torch

from accel.attn.backends.sdpa.varlen import Group, PagedImpl, Results
from accel.attn.inputs import AttentionInputs
from accel.attn.merge import add_sinks
from accel.attn.spec import AttentionSpec
from accel.cpu import split_kv
from accel.utils.tensors import Result

DTYPES = (torch.float32, torch.float64)  # those of torch's sampled product
MAX_GROUP_SIZE = 4  # with more heads to a key, a matrix product repays the copy


class CpuPagedImpl(PagedImpl):
    def attend_groups(self, groups: list[Group], results: Results, inputs: AttentionInputs) -> None:
        spec, q, k, v, sinks = self.metadata.spec, inputs.q, inputs.k, inputs.v, inputs.sinks
        is_readable = (
            spec.dtype in DTYPES
            and spec.group_size <= MAX_GROUP_SIZE
            and k.is_contiguous()
            and v.is_contiguous()
            # A pattern lists its columns in any order, and never more than the matrix has.
            and not torch.sparse.check_sparse_tensor_invariants.is_enabled()
            and self.metadata.max_kv_len <= k.shape[0] * k.shape[1]
        )
        others, split_keys = [], max(self.keys_at_once, split_kv.MAX_QUERIES)
        gathers = None
        for group in groups:
            if is_readable and group.queries == 1:
                results.put(group.rows, _decode(spec, group, group.queries_of(q), k, v, sinks))
            elif group.slots.shape[1] > split_keys and split_kv.can_split(spec, group):
                gathers = gathers or (self.gatherer(k, split_keys), self.gatherer(v, split_keys))
                result = split_kv.attend_in_splits(
                    spec, group, group.queries_of(q), gathers, split_keys, sinks
                )
                results.put(group.rows, result)
            else:
                others.append(group)
        super().attend_groups(others, results, inputs)


def _decode(
    spec: AttentionSpec,
    group: Group,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
) -> Result:
    """Seen as matrices, the cache's tensors have a row for each slot and KV head."""
    _start_sparse()
    (sequences, keys), heads = group.slots.shape, spec.num_heads
    q, k, v = q.contiguous().view(-1, q.shape[3]), k.view(-1, k.shape[3]), v.view(-1, v.shape[3])
    rows = torch.add(
        _kv_heads(heads, spec.group_size), group.slots[:, None], alpha=spec.num_kv_heads
    )
    rows, starts = rows.view(-1), torch.arange(0, sequences * heads * keys + 1, keys, device="cpu")
    sizes = q.shape[0], k.shape[0]
    pattern = torch.sparse_csr_tensor(
        starts, rows, q.new_zeros(rows.shape), sizes, device="cpu", check_invariants=False
    )
    scores = torch.sparse.sampled_addmm(pattern, q, k.T, alpha=spec.scale).values()
    scores = scores.view(sequences, 1, heads, keys)
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    if group.kv_lens is not None:
        is_padding = torch.arange(keys, device="cpu") >= group.kv_lens.view(-1, 1, 1, 1)
        scores = scores + torch.where(is_padding, -math.inf, 0)
    weights = scores.softmax(-1).view(-1)
    out = torch.embedding_bag(v, rows, starts, False, 0, False, weights, True)[0]
    out = out.view(sequences, 1, heads, -1)
    if sinks is not None:
        return add_sinks(out, scores.logsumexp(-1), sinks)
    return out, scores.logsumexp(-1) if spec.return_lse else None


@cache
def _kv_heads(heads: int, group_size: int) -> torch.Tensor:
    return torch.arange(heads, device="cpu")[:, None] // group_size


@cache
def _start_sparse() -> None:
    """torch warns once that this layout is in beta and unchecked. Our caller need not hear."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        one = torch.zeros(1, 1, device="cpu").to_sparse_csr()
        torch.sparse_csr_tensor(one.crow_indices(), one.col_indices(), one.values(), one.shape)
