"""Time accel beside each installed peer and the hardware's floor."""

import argparse
import json
import os
import statistics
from pathlib import Path
from typing import Any

from tqdm import tqdm

from accel.bench import chart
from accel.bench.compare import compare, measure_ceilings
from accel.bench.portable import bench_for
from accel.bench.problem import check_fits
from accel.bench.workloads import built_in_workloads, read_workloads
from accel.cli.options import names
from accel.errors import InvalidInputError
from accel.platform.detection import get_platform
from accel.utils import files
from accel.utils.report import Report, printable, table

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", type=Path, help="JSON Lines; default: built-in")
    parser.add_argument("--peers", type=names, help="only these, comma-separated")
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    parser.add_argument("--chart", type=Path, help="draw a chart in this .svg or .png file")


def run(args: argparse.Namespace) -> Report:
    platform = get_platform()
    bench = bench_for(platform)
    workloads = [workload for path in args.workloads for workload in read_workloads(path)]
    workloads = workloads or built_in_workloads(full_size=bench.is_accelerator)
    peers = dict(bench.peers())
    if args.peers is not None:
        if unknown := [name for name in args.peers if name not in peers]:
            raise InvalidInputError(
                f"unknown peer {unknown[0]!r}; here there are {', '.join(peers)}"
            )
        peers = {name: peers[name] for name in args.peers}
    if args.chart:
        chart.check_can_draw(args.chart)
    for path in filter(None, (args.output, args.chart)):
        _check_writable(path, args.workloads)
    if args.output and args.chart and files.is_same_file(args.output, args.chart):
        raise InvalidInputError(f"--output and --chart are both {args.output}")
    for workload in workloads:
        check_fits(workload, platform)
        platform.get_attn_backend(workload.spec)  # one named by the environment may refuse

    dtypes = dict.fromkeys(workload.spec.dtype for workload in workloads)
    ceilings = {dtype: measure_ceilings(bench, dtype) for dtype in dtypes}
    progress = tqdm(workloads, "accel bench", unit="workload", leave=False, disable=None)
    rows = [compare(platform, bench, w, peers, ceilings[w.spec.dtype]) for w in progress]
    leads = [row["lead"] for row in rows if row["lead"]]
    machine = platform.get_machine()
    data = {
        "version": FORMAT_VERSION,
        "device": machine.device_name,
        "libraries": {p.name: p.version for p in machine.packages if not p.fault},
        "ceilings": ceilings[workloads[0].spec.dtype]._asdict(),
        "geometric_mean_lead": statistics.geometric_mean(leads) if leads else None,
        "rows": rows,
    }
    if args.output:
        files.write_output(args.output, json.dumps(data, indent=1).encode())
    if args.chart:
        chart.draw(data, args.chart)
    has_failed = any("failed" in row["accel"] for row in rows)
    return Report(data, _text(data), exit_code=int(has_failed))


def _check_writable(path: Path, inputs: list[Path]) -> None:
    """Before the minutes of measuring, not after."""
    if any(files.is_same_file(path, given) for given in inputs):
        raise InvalidInputError(f"{path} is a workload file; write the results elsewhere")
    target = Path(os.path.realpath(path))
    nearest = next(each for each in (target, *target.parents) if os.path.lexists(each))
    is_right_kind = nearest.is_file() if nearest == target else nearest.is_dir()
    if not is_right_kind or not os.access(nearest, os.W_OK):  # a pipe could block for ever
        raise InvalidInputError(f"cannot write a file at {path}")


def _text(data: dict[str, Any]) -> str:
    def micros(result: dict[str, Any]) -> str:
        return f"{result['us']:.1f}" if "us" in result else "failed" if result else "-"

    rows, ceilings = data["rows"], data["ceilings"]
    peers = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    lines = [
        f"{data['device']}: {ceilings['tflops']:.3g} TFLOP/s and {ceilings['gb_per_s']:.0f} GB/s "
        "as measured. Times are microseconds; the lead is the best peer's time over accel's.",
        table(
            ["Workload", "Floor", "accel", "Backend", "Lead", *peers],
            (
                [row["name"], f"{row['floor_us']:.1f}", micros(row["accel"]), row["backend"] or "-"]
                + [f"{row['lead']:.2f}" if row["lead"] else "-"]
                + [micros(row["peers"].get(name, {})) for name in peers]
                for row in rows
            ),
        ),
    ]
    if data["geometric_mean_lead"]:
        lines.append(f"Geometric mean of the leads: {data['geometric_mean_lead']:.3f}")
    failures = [
        printable(f"{name} failed on {row['name']}: {result['failed']}")
        for row in rows
        for name, result in {"accel": row["accel"], **row["peers"]}.items()
        if "failed" in result
    ]
    return "\n\n".join([*lines, "\n".join(failures)]).rstrip()
