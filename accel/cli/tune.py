"""Measure the backends that can serve a layer, so that automatic choice takes the fastest."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from accel.attn.batch import MAX_TOKENS
from accel.attn.dispatch.select import choose
from accel.attn.dispatch.tuning import load_timings, save_timings, shape_class, tuning_path
from accel.attn.spec import AttentionSpec, Layout
from accel.bench.compare import measure
from accel.bench.portable import bench_for
from accel.bench.problem import Problem, check_fits
from accel.bench.workloads import Workload
from accel.cli.options import add_spec_arguments, kinds_of_model, spec_of
from accel.cli.terminal import progress
from accel.errors import AccelError, InvalidInputError, UnsupportedError
from accel.platform.base import OmniPlatform
from accel.platform.detection import get_platform
from accel.utils import validate
from accel.utils.report import Report, printable, table

# Of the default shapes: all keys, and all queries times keys.
ACCELERATOR_LIMITS, HOST_LIMITS = (1 << 19, 1 << 28), (1 << 12, 1 << 20)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser)
    shapes = parser.add_argument_group("the shapes, as comma-separated lists")
    shapes.add_argument("--sequences", type=_sizes, help="default: 1, 2, 4 ... 256")
    shapes.add_argument("--query-lens", type=_sizes, help="default: decode and whole prefill")
    shapes.add_argument("--kv-lens", type=_sizes, help="default: 256, 512 ... 32768")


def run(args: argparse.Namespace) -> Report:
    if args.model is None:
        specs = [spec_of(args)]
    else:
        specs = list(dict.fromkeys(kind.spec for kind in kinds_of_model(args)[0] if kind.spec))
    if not specs:
        raise UnsupportedError(
            f"{args.model} has no softmax attention, so there is nothing to tune"
        )
    if specs[0].requires_grad:
        raise InvalidInputError("accel tune times the forward pass alone; leave out --grad")
    platform = get_platform()
    shapes = {
        spec: list(_workloads(spec, args, bench_for(platform).is_accelerator)) for spec in specs
    }
    for workload in itertools.chain(*shapes.values()):
        check_fits(workload, platform)
    save_timings(platform.get_machine(), {})  # a file that cannot be written shows now
    reports = [_tune(platform, workloads, args) for workloads in shapes.values()]
    if args.model is None:
        return reports[0]
    data = {"model": args.model, "path": str(tuning_path()), "layers": [r.data for r in reports]}
    return Report(data, "\n\n".join(report.text for report in reports))


def _tune(platform: OmniPlatform, workloads: list[Workload], args: argparse.Namespace) -> Report:
    spec, machine, bench = workloads[0].spec, platform.get_machine(), bench_for(platform)
    candidates = choose(spec, machine, platform.attention_order(machine, spec)).candidates
    backends = {
        c.name: platform.get_attn_backend(spec, c.name) for c in candidates if not c.reasons
    }
    notes, keys = [], [spec]
    if len(backends) == 1:
        notes.append(f"There is nothing to choose: only {''.join(backends)} serves {spec} here.")
        if not (args.sequences or args.query_lens or args.kv_lens):
            workloads = workloads[:1]  # which shows that it works
    if args.model is not None and spec.layout is Layout.PAGED:  # engines state their block size
        keys.append(replace(spec, block_size=platform.get_block_size([spec])))

    timings: dict[str, dict[str, float]] = {}
    failures: dict[str, str] = {}
    try:
        for workload in progress(workloads, "accel tune", len(workloads), "shape"):
            problem = Problem(workload, platform)
            for name, backend in backends.items():
                most = backend.capabilities.by_name_past_queries
                if most is not None and workload.descriptor.max_query_len > most:
                    continue  # it would be slow, and is never chosen
                result = measure(bench, problem, partial(Problem.through, backend=backend))
                if "us" in result:
                    timings.setdefault(shape_class(workload.descriptor), {})[name] = result["us"]
                else:
                    failures.setdefault(name, result["failed"])
    finally:  # an interrupted run keeps what it measured
        save_timings(machine, dict.fromkeys(keys, timings))
    if not timings:
        raise AccelError(f"nothing could be measured: {failures}")

    winners = {size: min(times, key=times.__getitem__) for size, times in timings.items()}
    rows = (
        [
            size,
            winners[size],
            *(f"{times[name]:.1f}" if name in times else "-" for name in backends),
        ]
        for size, times in timings.items()
    )
    notes += [f"{name} is left out where it failed: {why}" for name, why in failures.items()]
    notes.append(f"{len(load_timings(machine, spec))} shapes of {spec} are in {tuning_path()}")
    text = table(["Shape (times in microseconds)", "Winner", *backends], rows)
    data: dict[str, Any] = {"spec": str(spec), "path": str(tuning_path()), "winners": winners}
    data |= {"timings": timings, "failures": failures, "backends": list(backends)}
    return Report(data, "\n".join([text, "", *map(printable, notes)]))


def _sizes(text: str) -> list[int]:
    try:
        return [validate.integer("size", int(part), most=MAX_TOKENS) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 1,8") from None


def _workloads(spec: AttentionSpec, args: argparse.Namespace, is_big: bool) -> Iterator[Workload]:
    """Large shapes are left out, but each size that was asked for has at least its smallest."""
    most_keys, most_scores = ACCELERATOR_LIMITS if is_big else HOST_LIMITS
    counts = args.sequences or [1 << power for power in range(9)]
    kv_lens = args.kv_lens or [256 << power for power in range(8)]
    decodes = (spec.is_causal or spec.is_cross) and spec.layout is not Layout.PACKED
    shapes, is_dense = [], spec.layout is Layout.DENSE
    for count, listed in itertools.product(counts, kv_lens):
        is_asked = (args.sequences or count == counts[0]) and (args.kv_lens or listed == kv_lens[0])
        for queries in args.query_lens or [1] * decodes + [listed]:
            keys = listed if args.kv_lens or spec.is_cross else max(listed, queries)
            if is_asked or (count * keys <= most_keys and count * keys * queries <= most_scores):
                shapes.append((count, queries, keys))
    for count, queries, keys in dict.fromkeys(shapes):
        valid = (keys - keys // 4,) * count if spec.has_mask and is_dense else None
        spans = [[(keys // 2, keys * 3 // 4)]] * count if spec.has_spans else None
        name = f"the shape of {count} sequences with {keys} keys"
        yield Workload(name, spec, (queries,) * count, (keys,) * count, valid, spans=spans)
