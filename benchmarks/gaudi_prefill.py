"""Modelled prefill cost on four workloads. Run it with `ACCEL_SIMULATE=hpu`.

The costs are counts of work, the same on any machine. Only the time to split is measured.
"""

import random
import statistics
import time
from collections.abc import Callable

import torch

import accel
from accel.utils.report import table
from accel_hpu.bucketing import Settings
from accel_hpu.bucketing.fit import fit_lengths
from accel_hpu.bucketing.ranges import cdiv
from accel_hpu.bucketing.score import Score, Steps, arrivals, compare
from accel_hpu.bucketing.strategies import row_lengths

PROMPTS, LONGEST, SHAPES = 20_000, 4096, 12
WORKLOADS: dict[str, Callable[[random.Random], float]] = {
    "chat": lambda r: r.lognormvariate(5.5, 1.0),
    "uniform": lambda r: r.randint(1, LONGEST),
    "bimodal": lambda r: r.gauss(100, 30) if r.random() < 0.8 else r.gauss(3000, 300),
    "short": lambda r: r.randint(8, 64),
}


def lengths_of(workload: str, seed: int, prompts: int = PROMPTS) -> list[int]:
    draws = random.Random(seed)
    return [min(max(round(WORKLOADS[workload](draws)), 1), LONGEST) for _ in range(prompts)]


def steps_of(workload: str, seed: int, prompts: int = PROMPTS) -> Steps:
    return arrivals(lengths_of(workload, seed, prompts), Settings(), seed + 1000)


def scores_of(workload: str) -> dict[str, Score]:
    """Fitted on one seed and scored on another."""
    fitted = fit_lengths(steps_of(workload, 0), SHAPES, Settings())
    return compare(steps_of(workload, 1), fitted, Settings())


def split_seconds(backend: accel.AttentionBackend, lengths: list[int]) -> float:
    width = cdiv(LONGEST, backend.block_size)
    tables = torch.arange(len(lengths) * width).view(-1, width)
    batch = accel.Batch(query_lens=lengths, kv_lens=lengths, block_tables=tables)
    if sorted(i for group in backend.split(batch) for i in group) != list(range(len(lengths))):
        raise AssertionError(f"split lost or repeated a prompt of {lengths}")
    start = time.perf_counter()
    backend.split(batch)
    return time.perf_counter() - start


def main() -> None:
    spec = accel.AttentionSpec(
        attn_type="decoder", layout="paged", num_heads=32, head_size=128, dtype=torch.bfloat16
    )
    backend = accel.get_platform("hpu").get_attn_backend(spec, "HPU_ATTN")
    scores = [scores_of(workload) for workload in WORKLOADS]
    rows = [
        (
            name,
            max(each[name].shapes for each in scores),
            *(f"{each[name].flops:.3f}" for each in scores),
            f"{on_chat.passes_per_prompt:.2f}",
        )
        for name, on_chat in scores[0].items()
    ]
    print("Modelled FLOPs over the unpadded ideal\n")
    print(table(("scheme", "shapes", *WORKLOADS, "passes a prompt, chat"), rows))
    print("\naccel's own row lengths:", *row_lengths(Settings()))
    for count in (16, 160, 1600):
        times = [split_seconds(backend, lengths_of("chat", seed, count)) for seed in range(100)]
        print(f"backend.split of {count} chat prompts: {statistics.median(times) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
