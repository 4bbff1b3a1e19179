"""One workload through accel and its peers. Nothing is timed before its result is checked."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.attn.capabilities import Feature, needs_only
from accel.attn.spec import Layout
from accel.bench.portable import Bench, Peer
from accel.bench.problem import Problem
from accel.bench.workloads import Workload
from accel.errors import one_line
from accel.platform.base import OmniPlatform
from accel.testing.tolerance import FP8_MATMUL_ERROR

MAX_ERRORS = {2: 2e-2, 4: 1e-4, 8: 1e-6}  # relative, by the dtype's bytes
# Peers are given `q`, `k`, `v` and a padding mask, so they are not asked for anything else.
PEER_FEATURES = (Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.MASK, Feature.OTHER_VALUE_SIZE)


class Ceilings(NamedTuple):
    """What a large matrix product and a large copy reach."""

    tflops: float
    gb_per_s: float


def measure_ceilings(bench: Bench, dtype: torch.dtype) -> Ceilings:
    device = bench.platform.get_torch_device()
    side, elements = (8192, 1 << 28) if bench.is_accelerator else (1024, 1 << 25)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source, target = (torch.ones(elements, device=device) for _ in range(2))
    product_us = bench.device_us(lambda: matrix @ matrix)
    reading = source.nbytes / bench.device_us(source.sum)
    copying = 2 * source.nbytes / bench.device_us(lambda: torch.neg(source, out=target))
    return Ceilings(2 * side**3 / product_us / 1e6, max(reading, copying) / 1e3)


@torch.inference_mode()
def measure(bench: Bench, problem: Problem, peer: Peer) -> dict[str, Any]:
    """Times in microseconds, or why it `failed`, or nothing if it has no such call."""
    try:
        if (contender := peer(problem)) is None:
            return {}
        run, plan = contender
        if plan:
            plan()
        spec = problem.spec
        limit = FP8_MATMUL_ERROR if spec.matmul_dtype else MAX_ERRORS[spec.dtype.itemsize]
        if (error := problem.error(run())) > limit:
            return {"failed": f"wrong result (relative error {error:.2g})"}
        times = {"us": bench.device_us(run)}
        if bench.is_accelerator:
            times["host_us"] = bench.host_us(run)
        return times | ({"plan_us": bench.host_us(plan)} if plan else {})
    except Exception as error:  # other libraries fail in many ways, and the rest must go on
        return {"failed": one_line(error)}


def compare(
    platform: OmniPlatform,
    bench: Bench,
    workload: Workload,
    peers: Mapping[str, Peer],
    ceilings: Ceilings,
) -> dict[str, Any]:
    problem, backend = Problem(workload, platform), platform.get_attn_backend(workload.spec)
    peers = peers if needs_only(workload.spec, PEER_FEATURES) else {}
    everyone: dict[str, Peer] = {"": partial(Problem.through, backend=backend), **peers}
    results: dict[str, dict[str, Any]] = {}
    for name in [*everyone] * bench.rounds:  # in turns, so that a slow spell hits all alike
        result = measure(bench, problem, everyone[name])
        results[name] = min(results.get(name, result), result, key=lambda each: each.get("us", 0))
    ours = results.pop("")
    theirs = {name: result for name, result in results.items() if result}
    best = min((result["us"] for result in theirs.values() if "us" in result), default=None)
    served = None
    if "us" in ours:
        is_dense = workload.spec.layout is Layout.DENSE
        served = (
            backend._dense_kernel_for(workload.descriptor)[0].name
            if is_dense
            else problem.latest_plan.backend_name
        )
    flops, moved = problem.least_work()
    return {
        "name": workload.name,
        "floor_us": max(flops / ceilings.tflops / 1e6, moved / ceilings.gb_per_s / 1e3),
        "backend": served,
        "lead": best / ours["us"] if best and served else None,
        "accel": ours,
        "peers": theirs,
    }
