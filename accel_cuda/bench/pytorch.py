"""The peers that come with torch."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from accel.plugin import Contender, Layout, Problem
from accel_cuda.bench.common import fits_flash, starts, used_keys

FLEX_SHAPES = 1024  # past torch's own limit, it would quietly run uncompiled


def cudnn(problem: Problem) -> Contender | None:
    spec, sizes = problem.spec, problem.workload.descriptor
    is_square = sizes.max_query_len == sizes.max_kv_len
    if spec.layout is not Layout.DENSE or spec.window or not fits_flash(problem):
        return None
    if spec.is_causal and not is_square:
        return None
    q, k, v = (x.transpose(1, 2) for x in problem.dense)
    options: dict[str, Any] = {"is_causal": spec.is_causal, "enable_gqa": spec.group_size > 1}

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, problem.mask, **options).transpose(1, 2)

    return Contender(run)


def variable_length(problem: Problem) -> Contender | None:
    spec, sizes = problem.spec, problem.workload.descriptor
    if spec.layout is Layout.PAGED or spec.value_head_size != spec.head_size:
        return None
    if not fits_flash(problem):
        return None
    options: dict[str, Any] = {} if problem.mask is None else {"seqused_k": used_keys(problem)}
    if spec.window:
        options |= {"window_size_left": spec.window - 1, "window_size_right": 0}
    lengths = *starts(problem), sizes.max_query_len, sizes.max_kv_len
    forward = partial(torch.ops.aten._flash_attention_forward, problem.q, problem.k, problem.v)
    return Contender(partial(forward, *lengths, 0.0, spec.is_causal, False, **options))


def flex(problem: Problem) -> Contender | None:
    spec = problem.spec
    has_rule = spec.window is not None or problem.mask is not None
    if spec.layout is not Layout.DENSE or has_rule == bool(spec.sparse_block):
        return None
    if spec.sparse_block and spec.is_causal:
        return None
    blocks = _chosen_blocks(problem) if spec.sparse_block else _blocks_by_rule(problem)
    options: Any = {"compile_threads": 1}  # its pool takes longer to start than one kernel to build
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False, options=options)
    inputs = [x.transpose(1, 2) for x in problem.dense]
    attend = partial(compiled, *inputs, block_mask=blocks, enable_gqa=spec.group_size > 1)
    with torch._dynamo.config.patch(recompile_limit=FLEX_SHAPES):
        attend()
    return Contender(lambda: attend().transpose(1, 2))


def _blocks_by_rule(problem: Problem) -> flex_attention.BlockMask:
    spec, sizes, valid = problem.spec, problem.workload.descriptor, used_keys(problem)
    queries, keys = sizes.max_query_len, sizes.max_kv_len

    def is_visible(sequence: Any, head: Any, query: Any, key: Any) -> Any:
        behind, visible = query + keys - queries - key, key < valid[sequence]
        visible = visible & (behind >= 0) if spec.is_causal else visible
        return visible & (behind.abs() < spec.window) if spec.window else visible

    return flex_attention.create_block_mask(
        is_visible, sizes.sequences, None, queries, keys, problem.device
    )


def _chosen_blocks(problem: Problem) -> flex_attention.BlockMask:
    """All are whole blocks, which it need not mask. Listing them is not timed."""
    chosen, sizes = problem.patterns["block_mask"].int(), problem.workload.descriptor
    counts, columns = chosen.sum(-1).int(), chosen.argsort(descending=True, stable=True).int()
    return flex_attention.BlockMask.from_kv_blocks(
        kv_num_blocks=torch.zeros_like(counts),
        kv_indices=columns,
        full_kv_num_blocks=counts,
        full_kv_indices=columns,
        BLOCK_SIZE=problem.spec.sparse_block or 0,
        seq_lengths=(sizes.max_query_len, sizes.max_kv_len),
    )
