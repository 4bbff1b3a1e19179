"""How `accel bench` times on an NVIDIA GPU, and its peers there, each called directly."""

import statistics
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch.nn.attention import flex_attention

from accel.plugin import Bench, Contender, Layout, Peer, Problem

HEAD_START_CYCLES = 1_000_000  # the GPU idles this long, so that the host's time is not counted


class CudaBench(Bench):
    repeats = 21
    rounds = 1
    is_accelerator = True

    def peers(self) -> Mapping[str, Peer]:
        peers = {**super().peers(), "torch-varlen": _variable_length, "torch-flex": _flex}
        machine = self.platform.get_machine()
        if (package := machine.package("flashinfer")) and not package.fault:
            peers["flashinfer-fa2"] = partial(_flashinfer_prefill, "fa2")
            if machine.capability == (9, 0):
                peers["flashinfer-fa3"] = partial(_flashinfer_prefill, "fa3")
            peers |= {
                "flashinfer-decode": _flashinfer_decode,
                "flashinfer-mixed": _flashinfer_mixed,
                "flashinfer-cascade": _flashinfer_cascade,
            }
        return peers

    def device_us(self, call: Callable[[], Any]) -> float:
        """Each call starts with nothing of its own in the L2 cache."""
        call()
        marks = [
            [torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(self.repeats)
        ]
        for start, end in marks:
            self._larger_than_l2.sum()
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in marks) * 1e3)

    @cached_property
    def _larger_than_l2(self) -> torch.Tensor:
        return torch.zeros(torch.cuda.get_device_properties().L2_cache_size, device="cuda")


def _int32(values: Any, device: Any = "cpu") -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def _is_plain(problem: Problem) -> bool:
    """No mask, and no window that looks ahead."""
    return problem.mask is None and (problem.spec.is_causal or problem.spec.window is None)


def _variable_length(problem: Problem) -> Contender | None:
    spec = problem.spec
    if spec.layout is Layout.PAGED or not _is_plain(problem):
        return None
    starts = [_int32(rows, problem.device) for rows in (problem.cu_seqlens_q, problem.key_starts)]
    sizes = problem.workload.descriptor
    arguments = (problem.q, problem.k, problem.v, *starts, sizes.max_query_len, sizes.max_kv_len)
    window = {"window_size_left": spec.window - 1, "window_size_right": 0} if spec.window else {}
    forward = partial(torch.ops.aten._flash_attention_forward, **window)
    return Contender(partial(forward, *arguments, 0.0, spec.is_causal, False))


def _flex(problem: Problem) -> Contender | None:
    spec, sizes = problem.spec, problem.workload.descriptor
    count, queries, keys = sizes.sequences, sizes.max_query_len, sizes.max_kv_len
    if spec.layout is not Layout.DENSE or (spec.window is None and problem.mask is None):
        return None
    valid = _int32(problem.workload.valid_keys or problem.workload.kv_lens, problem.device)

    def is_visible(sequence: Any, head: Any, query: Any, key: Any) -> Any:
        behind, visible = query + keys - queries - key, key < valid[sequence]
        visible = visible & (behind >= 0) if spec.is_causal else visible
        return visible & (behind.abs() < spec.window) if spec.window else visible

    blocks = flex_attention.create_block_mask(
        is_visible, count, None, queries, keys, problem.device
    )
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False)
    inputs = [x.transpose(1, 2) for x in problem.dense]
    return Contender(lambda: compiled(*inputs, block_mask=blocks, enable_gqa=True).transpose(1, 2))


@cache
def _workspace() -> torch.Tensor:
    return torch.empty(1 << 29, dtype=torch.uint8, device="cuda")


def _pages(problem: Problem, skipped: int = 0) -> list[torch.Tensor]:
    """Where each table starts, all the tables, and how full each last block is."""
    tables = [table[skipped:] for table in problem.tables]
    starts = _int32(accumulate(map(len, tables), initial=0))
    fills = _int32((keys - 1) % problem.block_size + 1 for keys in problem.workload.kv_lens)
    return [starts, _int32(chain(*tables), problem.device), fills]


def _planned(wrapper: Any, problem: Problem, *arguments: Any, **options: Any) -> Contender:
    keys = [(problem.k, problem.v)] if problem.tables else [problem.k, problem.v]
    plan = partial(wrapper.plan, *arguments, q_data_type=problem.spec.dtype, **options)
    return Contender(partial(wrapper.run, problem.q, *keys), plan)


def _heads(problem: Problem) -> tuple[int, int, int]:
    return problem.spec.num_heads, problem.spec.num_kv_heads, problem.spec.head_size


def _flashinfer_prefill(kernels: str, problem: Problem) -> Contender | None:
    import flashinfer

    if not _is_plain(problem):
        return None
    if problem.tables:
        kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        keys = [*_pages(problem), *_heads(problem), problem.block_size]
    else:
        kind = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        keys = [_int32(problem.key_starts), *_heads(problem)]
    pattern = {"causal": problem.spec.is_causal, "window_left": (problem.spec.window or 0) - 1}
    wrapper = kind(_workspace(), backend=kernels)
    return _planned(wrapper, problem, _int32(problem.cu_seqlens_q), *keys, **pattern)


def _flashinfer_decode(problem: Problem) -> Contender | None:
    import flashinfer

    if not problem.tables or problem.workload.descriptor.max_query_len > 1:
        return None
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
    arguments = *_pages(problem), *_heads(problem), problem.block_size
    return _planned(wrapper, problem, *arguments, window_left=(problem.spec.window or 0) - 1)


def _flashinfer_mixed(problem: Problem) -> Contender | None:
    import flashinfer

    spec, device = problem.spec, problem.device
    if not problem.tables or spec.window:
        return None
    starts, blocks, _ = _pages(problem)
    lists = _int32(problem.cu_seqlens_q), starts, blocks, _int32(problem.workload.kv_lens)
    sizes = *_heads(problem), spec.value_head_size, problem.block_size
    options = {"causal": spec.is_causal, "kv_data_type": spec.dtype}
    return _planned(
        flashinfer.BatchAttention(), problem, *(x.to(device) for x in lists), *sizes, **options
    )


def _flashinfer_cascade(problem: Problem) -> Contender | None:
    """It must be told where the shared prefix ends."""
    import flashinfer

    if not problem.workload.shared_prefix or problem.spec.window:
        return None
    size, rows = problem.block_size, problem.cu_seqlens_q
    shared = problem.tables[0][: problem.workload.shared_prefix // size]
    common = map(_int32, ([0, rows[-1]], [0, len(shared)], shared, [size]))
    pairs = zip(common, [_int32(rows), *_pages(problem, len(shared))], strict=True)
    levels = [[part.to(problem.device) for part in pair] for pair in pairs]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace())
    return _planned(
        wrapper, problem, *levels, *_heads(problem), size, causal=problem.spec.is_causal
    )
