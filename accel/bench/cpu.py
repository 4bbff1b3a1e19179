"""The CPU's peers: torch, and the kernel of vLLM's CPU build where that is installed."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

from accel.attn.spec import Layout
from accel.bench.portable import Bench, Peer
from accel.bench.problem import Contender, Problem
from accel.utils.index import cdiv

VLLM_BLOCK_SIZE = 128  # its default on a CPU


class CpuBench(Bench):
    def peers(self) -> Mapping[str, Peer]:
        has_vllm = importlib.util.find_spec("vllm") is not None
        return {**super().peers(), **({"vllm": vllm_attention} if has_vllm else {})}


def vllm_attention(problem: Problem) -> Contender | None:
    """On a copy of the keys and values in its own cache layout, which is made before timing."""
    spec, workload = problem.spec, problem.workload
    if spec.layout is not Layout.PAGED or not spec.is_causal or spec.dtype is torch.float64:
        return None
    if spec.value_head_size != spec.head_size or workload.shared_prefix:
        return None
    with redirect_stdout(sys.stderr):  # its log would land in the report
        ops = importlib.import_module("vllm._custom_ops")
    if not hasattr(torch.ops._C, "cpu_attention_with_kv_cache"):  # a build for another device
        return None
    backend = importlib.import_module("vllm.v1.attention.backends.cpu_attn")
    if spec.head_size not in backend.CPUAttentionBackend.get_supported_head_sizes():
        return None
    isa = backend._get_attn_isa(spec.dtype, VLLM_BLOCK_SIZE, spec.head_size)
    key_cache, value_cache, tables = _vllm_cache(problem, ops, isa)
    starts, lens = torch.tensor(problem.cu_seqlens_q).int(), torch.tensor(workload.kv_lens).int()
    out, window = torch.empty_like(problem.q), spec.window or -1
    attend = partial(
        ops.cpu_attention_with_kv_cache,
        query=problem.q,
        key_cache=key_cache,
        value_cache=value_cache,
        output=out,
        query_start_loc=starts,
        seq_lens=lens,
        scale=spec.scale,
        causal=True,
        alibi_slopes=None,
        sliding_window=window,
        block_table=tables,
        softcap=0,
        s_aux=None,
    )
    schedule = None

    def plan() -> None:
        nonlocal schedule
        sizes = len(lens), spec.num_heads, spec.num_kv_heads, spec.head_size
        schedule = ops.cpu_attn_get_scheduler_metadata(
            *sizes, lens, spec.dtype, starts, True, window, isa, enable_kv_split=True
        )

    def run() -> torch.Tensor:
        attend(scheduler_metadata=schedule)
        return out

    return Contender(run, plan)


def _vllm_cache(problem: Problem, ops: Any, isa: str) -> tuple[torch.Tensor, ...]:
    """Its key store, its value store and the block tables."""
    spec, lens, size = problem.spec, problem.workload.kv_lens, VLLM_BLOCK_SIZE
    counts = [cdiv(keys, size) for keys in lens]
    tables = torch.randperm(sum(counts)).split(counts)
    both = problem.k.new_zeros(sum(counts), spec.num_kv_heads, 2 * size, spec.head_size)
    stores = both.chunk(2, dim=2)
    for keys, table, own in zip(lens, tables, problem.tables, strict=True):
        slots = (table[:, None] * size + torch.arange(size)).flatten()[:keys]
        k, v = (x[own].flatten(0, 1)[:keys] for x in (problem.k, problem.v))
        ops.cpu_attn_reshape_and_cache(k, v, *stores, slots, isa)
    return *stores, torch.nn.utils.rnn.pad_sequence(list(tables), batch_first=True).int()
