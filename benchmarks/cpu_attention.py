"""CPU_ATTN beside vLLM's CPU kernel, if that is installed, and beside the SDPA fallback.

They take turns, and the median of the rounds' ratios counts, so a slow spell hits all alike. On one
thread the clock is the thread's own. A ratio above 1 is a lead.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import accel
from accel.attn.spec import parse_dtype
from accel.bench.compare import MAX_ERRORS
from accel.bench.cpu import CpuBench
from accel.bench.problem import Contender, Problem
from accel.bench.workloads import Workload

CPU = accel.get_platform("cpu")
MIN_ROUNDS = 10
# Sequences, queries, keys, heads, KV heads and head size.
SHAPES = {
    "decode 1 x 2,048": (1, 1, 2048, 32, 8, 128),
    "decode 16 x 1,024": (16, 1, 1024, 32, 8, 128),
    "verify 8 x 4 over 1,024": (8, 4, 1024, 32, 8, 128),
    "chunk of 256 over 2,048": (1, 256, 2048, 32, 8, 128),
    "prefill of 1,024": (1, 1024, 1024, 16, 4, 64),
    "decode 8 x 512, no groups": (8, 1, 512, 16, 16, 128),
    "decode 8 x 1,024, groups of 7": (8, 1, 1024, 28, 4, 128),
    "decode 1 x 128, small model": (1, 1, 128, 9, 3, 64),
}


def interleaved(problem: Problem) -> Contender:
    """CPU_ATTN on one tensor [blocks, kv_heads, block, 2 * size], as vLLM has on other devices."""
    own = problem.k, problem.v
    problem.k, problem.v = (
        torch.cat(own, -1).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, -1)
    )
    contender = through("CPU_ATTN", problem)
    problem.k, problem.v = own
    return contender


def through(name: str, problem: Problem) -> Contender:
    return problem.through(CPU.get_attn_backend(problem.spec, name))


def rounds_us(
    problem: Problem, contenders: dict[str, Contender], seconds: float
) -> list[dict[str, float]]:
    """The time of each contender in each round. An untimed run warms the caches."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    deadline, rounds = clock() + seconds, list[dict[str, float]]()
    while len(rounds) < MIN_ROUNDS or clock() < deadline:
        rounds.append(times := {})
        for name, contender in contenders.items():
            if contender.plan:
                contender.plan()
            if (error := problem.error(contender.run())) > MAX_ERRORS[problem.spec.dtype.itemsize]:
                raise SystemExit(f"{name} is wrong: relative error {error:.2g}")
            contender.run()
            start = clock()
            contender.run()
            times[name] = (clock() - start) * 1e6
    return rounds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--only", default="", help="a part of the rows' names")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    makers: dict[str, Callable[[Problem], Contender | None]] = {
        "CPU_ATTN": partial(through, "CPU_ATTN"),
        "interleaved": interleaved,
        "TORCH_SDPA": partial(through, "TORCH_SDPA"),
        **{name: peer for name, peer in CpuBench(CPU).peers().items() if name != "torch"},
    }
    for dtype in args.dtypes:
        for name, (count, queries, keys, heads, kv_heads, size) in SHAPES.items():
            if args.only not in name:
                continue
            spec = accel.AttentionSpec(
                attn_type="decoder",
                layout="paged",
                num_heads=heads,
                num_kv_heads=kv_heads,
                head_size=size,
                dtype=parse_dtype(dtype),
            )
            problem = Problem(Workload(name, spec, [queries] * count, [keys] * count), CPU)
            contenders = {key: made for key, make in makers.items() if (made := make(problem))}
            rounds = rounds_us(problem, contenders, args.seconds)
            ours = statistics.median(times["CPU_ATTN"] for times in rounds)
            leads = {key: [t[key] / t["CPU_ATTN"] for t in rounds] for key in list(contenders)[1:]}
            ratios = "  ".join(f"{key} {statistics.median(x):5.2f}" for key, x in leads.items())
            print(f"{dtype} {name:30} {ours:8.0f} us   {ratios}", flush=True)


if __name__ == "__main__":
    main()
