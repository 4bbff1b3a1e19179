"""One workload through accel and its peers. Nothing is timed before its result is checked."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from accel.attn.capabilities import Feature, needs_only
from accel.attn.spec import Layout
from accel.bench.portable import Bench, Peer, bench_for
from accel.bench.problem import Contender, Problem
from accel.bench.workloads import Workload
from accel.errors import one_line
from accel.platform.base import OmniPlatform
from accel.platform.detection import get_platform
from accel.testing.tolerance import FP8_MATMUL_ERROR

MAX_ERRORS = {2: 2e-2, 4: 1e-4, 8: 1e-6}  # relative, by the dtype's bytes
# A peer is asked for nothing else, unless its bench says that it knows more.
PEER_FEATURES = (Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.MASK, Feature.OTHER_VALUE_SIZE)
FAR_BEHIND = 3  # times the best peer's time. Such a peer is timed in one round only.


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
def measure(bench: Bench, problem: Problem, peer: Peer, may_round: bool = False) -> dict[str, Any]:
    """Times in microseconds, or why it `failed`, or nothing if it has no such call.

    With `may_round`, it may multiply in fp8 even if the spec does not say so.
    """
    try:
        if (contender := peer(problem)) is None:
            return {}
        run, plan = contender
        if plan:
            plan()
        spec = problem.spec
        is_rough = may_round or spec.matmul_dtype
        limit = FP8_MATMUL_ERROR if is_rough else MAX_ERRORS[spec.dtype.itemsize]
        if (error := problem.error(run())) > limit:
            return {"failed": f"wrong result (relative error {error:.2g})"}
        times = {"us": bench.device_us(run), "error": error}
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
    """A row of the results. Its `cost` is accel's time over that without the patterns."""
    spec, problem = workload.spec, Problem(workload, platform)
    backend = platform.get_attn_backend(spec)
    trials = {"accel": partial(measure, bench, problem, partial(Problem.through, backend=backend))}
    if plain := workload.without_patterns():
        through = partial(Problem.through, backend=platform.get_attn_backend(plain.spec))
        trials["plain"] = partial(measure, bench, Problem(plain, platform), through)
    rivals = {  # most peers round the queries to read an 8-bit cache
        name: partial(measure, bench, problem, peer, may_round=spec.kv_dtype is not None)
        for name, peer in peers.items()
        if knows(bench, name, workload)
    }
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    for _ in range(bench.rounds):  # in turns, so that a slow spell hits all alike
        _keep_best(ours, trials)
        _keep_best(theirs, rivals)
        times = {name: result["us"] for name, result in theirs.items() if "us" in result}
        best = min(times.values(), default=0)
        rivals = {name: rivals[name] for name in times if times[name] <= FAR_BEHIND * best}
    time, served = ours["accel"].get("us"), None
    if time and spec.layout is Layout.DENSE:
        served = backend._dense_kernel_for(workload.descriptor)[0].name
    elif time:
        served = problem.latest_plan.backend_name
    flops, moved = problem.least_work()
    tflops = ceilings.tflops * (2 if spec.matmul_dtype and platform.supports_fp8() else 1)
    row = {
        "name": workload.name,
        "group": workload.group,
        "spec": str(spec),
        "lengths": _lengths(workload),
        "floor_us": max(flops / tflops / 1e6, moved / ceilings.gb_per_s / 1e3),
        "backend": served,
        "lead": best / time if best and time else None,
        **ours,
        "peers": theirs,
    }
    if time and "us" in ours.get("plain", ()):
        row["cost"] = time / ours["plain"]["us"]
    return row


def _keep_best(results: dict[str, Any], trials: Mapping[str, Callable[[], Any]]) -> None:
    """A failure counts before any time."""
    for name, trial in trials.items():
        if result := trial():
            results[name] = min(results.get(name, result), result, key=lambda x: x.get("us", 0))


@torch.inference_mode()
def rehearse(job: tuple[Workload, str | None]) -> None:
    """One call of a peer, or of accel for `None`, which leaves its kernels in the disk's caches."""
    (workload, name), platform = job, get_platform()
    bench, problem = bench_for(platform), Problem(workload, platform)
    if name is None:
        contender: Contender | None = problem.through(platform.get_attn_backend(workload.spec))
    else:
        contender = bench.peers()[name](problem)
    for call in filter(None, reversed(contender or ())):
        call()


def knows(bench: Bench, peer: str, workload: Workload) -> bool:
    return needs_only(workload.spec, (*PEER_FEATURES, *bench.peer_features.get(peer, ())))


def _lengths(workload: Workload) -> str:
    """Sequences x queries x keys."""
    lists = workload.query_lens, workload.valid_keys or workload.kv_lens
    ranges = ("-".join(map(str, sorted({min(each), max(each)}))) for each in lists)
    return " x ".join([str(len(workload.kv_lens)), *ranges])
