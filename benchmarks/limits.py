"""How planning time and scratch memory grow with a batch, and whether a long run leaks."""

import argparse
import gc
import json
import random
from collections.abc import Sequence
from typing import Any

import psutil
import torch

import accel
from accel.bench.compare import MAX_ERRORS
from accel.bench.portable import bench_for
from accel.bench.problem import Problem
from accel.bench.workloads import Workload

platform = accel.current_platform
bench = bench_for(platform)
SPEC = accel.AttentionSpec(
    attn_type="decoder",
    layout="paged",
    num_heads=32 if bench.is_accelerator else 4,
    num_kv_heads=8 if bench.is_accelerator else 1,
    head_size=128,
    dtype=torch.bfloat16 if bench.is_accelerator else torch.float32,
)
Lengths = tuple[Sequence[int], Sequence[int]]
GROWTHS: dict[str, tuple[Lengths, Lengths]] = {  # a usual step, and ten times that
    "sequences": (([1] * 256, range(800, 1056)), ([1] * 2560, [*range(800, 1056)] * 10)),
    "context": (([1], [100_000]), ([1], [1_000_000])),
    "prompt": (([2048], [2048]), ([20480], [20480])),
}
MIB = 1 << 20


def report(name: str, **figures: Any) -> None:
    print(json.dumps({"benchmark": name} | figures), flush=True)


def check(problem: Problem, out: torch.Tensor) -> None:
    if (error := problem.error(out)) > MAX_ERRORS[SPEC.dtype.itemsize]:
        raise SystemExit(f"wrong result (relative error {error:.2g})")


def costs(backend: accel.AttentionBackend, lengths: Lengths) -> dict[str, float]:
    problem = Problem(Workload("step", SPEC, list(lengths[0]), list(lengths[1])), platform)
    run, plan = problem.through(backend)
    assert plan is not None
    plan()
    check(problem, out := run())
    found: dict[str, float] = {"plan_us": round(min(bench.host_us(plan) for _ in range(5)))}
    if platform.is_cuda():
        del problem.latest_plan
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        plan(), run()
        found["scratch_kib"] = (torch.cuda.max_memory_allocated() - held - out.nbytes) >> 10
    return found


def growth(backend: accel.AttentionBackend) -> None:
    for name, sizes in GROWTHS.items():
        usual, large = (costs(backend, lengths) for lengths in sizes)
        figures = {k: [usual[k], large[k], round(large[k] / max(usual[k], 1), 1)] for k in usual}
        report(f"ten times the {name}: usual, large, ratio", **figures)


def memory_mib() -> dict[str, float]:
    platform.synchronize()
    gc.collect()
    held = {"host": psutil.Process().memory_info().rss}
    if platform.is_cuda():
        held |= {"device": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    return {name: round(size / MIB, 1) for name, size in held.items()}


def endurance(backend: accel.AttentionBackend, steps: int) -> None:
    """Each step has new lengths, a new plan and a cache write. Every tenth has a prompt."""
    rng, seats, longest = random.Random(0), 8, 2048
    width = longest // backend.block_size
    cache = backend.new_cache(seats * width)
    tables = torch.arange(seats * width).view(seats, width).numpy()
    q, k, v = (
        torch.randn(128 + seats, heads, SPEC.head_size, dtype=SPEC.dtype, device=backend.device)
        for heads in (SPEC.num_heads, SPEC.num_kv_heads, SPEC.num_kv_heads)
    )
    marks = {}
    for step in range(1, steps + 1):
        queries = [1 if step % 10 else rng.randint(2, 128)] + [1] * rng.randrange(seats)
        keys = [rng.randint(count, longest) for count in queries]
        batch = accel.Batch(query_lens=queries, kv_lens=keys, block_tables=tables[: len(keys)])
        rows = sum(queries)
        backend.plan(batch).run(q[:rows], k[:rows], v[:rows], cache)
        if step in (steps // 10, steps // 2, steps):
            marks[f"step {step}"] = memory_mib()
    report("memory in MiB", **marks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    count, chosen = parser.parse_args().steps, platform.get_attn_backend(SPEC)
    report("machine", device=platform.get_device_name(), backend=chosen.name)
    with torch.inference_mode():
        endurance(chosen, count)
        growth(chosen)
