"""The host's time for a small dense call, beside torch's, and for a decode step's plan."""

import itertools
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import accel
from accel.bench.portable import bench_for

platform = accel.current_platform
bench = bench_for(platform)
DTYPE = torch.bfloat16 if bench.is_accelerator else torch.float32
ROUNDS = 40


def report(name: str, **calls: Callable[[], Any]) -> None:
    """They take turns, so that a slow spell hits all alike."""
    rounds = [[bench.host_us(call) for call in calls.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    figures = {f"{key}_us": round(time, 1) for key, time in zip(calls, times, strict=True)}
    print(json.dumps({"benchmark": name, **figures, "ratio": round(times[0] / times[1], 2)}))


def dense(batch: int, tokens: int, causal: bool) -> None:
    shape, device = (3, batch, tokens, 16, 128), platform.get_torch_device()
    q, k, v = torch.randn(shape, dtype=DTYPE, device=device)
    ours = partial(accel.attention, q, k, v, causal=causal)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    theirs = partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal)
    torch.testing.assert_close(ours(), theirs().transpose(1, 2), atol=2e-2, rtol=2e-2)
    report(f"dense {batch} x {tokens}, causal={causal}", accel=ours, torch=theirs)


def plans(sequences: int, keys: int, shared_blocks: int = 0) -> None:
    """Some plans take an earlier step's cuts, so a benchmark that repeats a batch flatters them."""
    sizes: Any = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}
    spec = accel.AttentionSpec(attn_type="decoder", layout="paged", dtype=DTYPE, **sizes)
    backend = platform.get_attn_backend(spec)
    width = -(-keys // backend.block_size)
    tables = torch.randperm(sequences * width, dtype=torch.int32).view(sequences, width)
    tables[:, :shared_blocks] = tables[0, :shared_blocks].clone()
    steps = torch.randint(
        max(keys // 2, shared_blocks * backend.block_size + 1), keys, (1000, sequences)
    ).tolist()

    def plan(lengths: Any) -> None:
        queries = [1] * sequences
        backend.plan(accel.Batch(query_lens=queries, kv_lens=next(lengths), block_tables=tables))

    new, same = (partial(plan, itertools.cycle(some)) for some in (steps, steps[:1]))
    report(f"plan {sequences} x {keys}, {shared_blocks} blocks shared", new=new, repeated=same)


if __name__ == "__main__":
    print(json.dumps({"device": platform.get_device_name()}))
    with torch.inference_mode():
        dense(1, 128, causal=True)
        dense(4, 512, causal=False)
        plans(8, 8192)
        plans(256, 1024)
        plans(64, 8448, shared_blocks=512)
