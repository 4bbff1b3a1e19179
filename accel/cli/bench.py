"""Time accel beside each installed peer and the hardware's floor."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.bench import built_in, chart, results
from accel.bench.compare import compare, knows, measure_ceilings, rehearse
from accel.bench.portable import Bench, Peer, bench_for
from accel.bench.problem import check_fits
from accel.bench.results import FORMAT_VERSION
from accel.bench.workloads import Workload, built_in_workloads, read_workloads
from accel.cli.options import add_jobs_argument, jobs_of, names
from accel.cli.terminal import progress, say
from accel.errors import InvalidInputError
from accel.platform.detection import get_platform
from accel.utils import files
from accel.utils.processes import run_jobs
from accel.utils.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", type=Path, help="JSON Lines; default: built-in")
    parser.add_argument(
        "--only", type=_pattern, metavar="REGEX", help="the workloads whose name or group has it"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a few workloads, once, and no peer that compiles"
    )
    parser.add_argument("--peers", type=names, help="only these, comma-separated")
    add_jobs_argument(parser)
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    parser.add_argument("--chart", type=Path, help="draw a chart in this .svg or .png file")
    parser.add_argument("--show", type=Path, metavar="RESULTS", help="an earlier run's --output")


def run(args: argparse.Namespace) -> Report:
    if args.chart:
        chart.check_can_draw(args.chart)
    for path in filter(None, (args.output, args.chart)):
        _check_writable(path, args.workloads)
    for flag, other in (("--output", args.output), ("--show", args.show)):
        if other and args.chart and files.is_same_file(other, args.chart):
            raise InvalidInputError(f"{flag} and --chart are both {other}")
    data = _stored(args) if args.show else _measured(args)
    if args.chart:
        chart.draw(data, args.chart)
    rows = data["rows"]
    has_failed = any("failed" in row.get(key, ()) for row in rows for key in ("accel", "plain"))
    return Report(data, results.text(data) if args.show else results.summary(rows), int(has_failed))


def _stored(args: argparse.Namespace) -> dict[str, Any]:
    if args.workloads or args.quick or args.jobs or args.output or args.peers is not None:
        raise InvalidInputError("--show measures nothing, so it takes only --only and --chart")
    data = results.read_results(args.show)
    rows = data["rows"]
    rows = _matching(rows, [(row["name"], row.get("group", "")) for row in rows], args.only)
    return data | {"geometric_mean_lead": results.mean_lead(rows), "rows": rows}


def _measured(args: argparse.Namespace) -> dict[str, Any]:
    platform = get_platform()
    bench = bench_for(platform)
    workloads, peers = _workloads(args, bench), _peers(args, bench)
    for workload in workloads:
        check_fits(workload, platform)
        platform.get_attn_backend(workload.spec)  # one named by the environment may refuse
    if args.quick:
        bench.rounds = 1
    if (processes := jobs_of(args, platform)) > 1:
        jobs = list(_rehearsals(bench, workloads, peers))
        for _ in progress(run_jobs(rehearse, jobs, processes), "compiling", len(jobs), "call"):
            pass  # a failure shows again when it is measured

    dtypes = dict.fromkeys(workload.spec.dtype for workload in workloads)
    ceilings = {dtype: measure_ceilings(bench, dtype) for dtype in dtypes}
    machine, rows = platform.get_machine(), list[results.Row]()
    data = {
        "version": FORMAT_VERSION,
        "device": machine.device_name,
        "libraries": {p.name: p.version for p in machine.packages if not p.fault},
        "ceilings": ceilings[workloads[0].spec.dtype]._asdict(),
        "geometric_mean_lead": None,
        "rows": rows,
    }
    table = results.Table(workload.name for workload in workloads)
    stream = sys.stderr if getattr(args, "json", False) else sys.stdout
    say(table.head(data), stream)
    for workload in workloads:
        rows.append(compare(platform, bench, workload, peers, ceilings[workload.spec.dtype]))
        data["geometric_mean_lead"] = results.mean_lead(rows)
        if args.output:  # an interrupted run keeps what it measured
            files.write_output(args.output, json.dumps(data, indent=1).encode())
        say(table.row(rows[-1]), stream)
    return data


def _workloads(args: argparse.Namespace, bench: Bench) -> list[Workload]:
    workloads = [workload for path in args.workloads for workload in read_workloads(path)]
    if not workloads:
        workloads = built_in_workloads(full_size=bench.is_accelerator)
        if args.quick and not args.only:
            workloads = [workload for workload in workloads if workload.name in built_in.QUICK]
    return _matching(workloads, [(w.name, w.group) for w in workloads], args.only)


def _matching(
    items: list[Any], labels: Sequence[tuple[str, str]], pattern: re.Pattern[str] | None
) -> list[Any]:
    if pattern is None:
        return items
    pairs = zip(items, labels, strict=True)
    if not (found := [item for item, own in pairs if any(map(pattern.search, map(str, own)))]):
        known = ", ".join(str(name) for name, _ in labels)
        raise InvalidInputError(f"--only {pattern.pattern!r} matches none of {known}")
    return found


def _peers(args: argparse.Namespace, bench: Bench) -> Mapping[str, Peer]:
    peers = bench.peers()
    if args.peers is None:
        skipped = bench.compiling_peers if args.quick else ()
        return {name: peer for name, peer in peers.items() if name not in skipped}
    if unknown := [name for name in args.peers if name not in peers]:
        raise InvalidInputError(f"unknown peer {unknown[0]!r}; here there are {', '.join(peers)}")
    return {name: peers[name] for name in args.peers}


def _rehearsals(
    bench: Bench, workloads: Sequence[Workload], peers: Iterable[str]
) -> Iterator[tuple[Workload, str | None]]:
    """accel compiles for a spec and a kind of step. A peer may compile for any shape."""
    every = filter(None, (each for w in workloads for each in (w, w.without_patterns())))
    kinds = {(w.spec, max(w.query_lens).bit_length() // 4): w for w in every}
    for peer in (peer for peer in peers if peer in bench.compiling_peers):
        yield from ((workload, peer) for workload in workloads if knows(bench, peer, workload))
    yield from ((workload, None) for workload in kinds.values())


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _check_writable(path: Path, inputs: list[Path]) -> None:
    """Before the minutes of measuring, not after."""
    if any(files.is_same_file(path, given) for given in inputs):
        raise InvalidInputError(f"{path} is a workload file; write the results elsewhere")
    target = Path(os.path.realpath(path))
    nearest = next(each for each in (target, *target.parents) if os.path.lexists(each))
    is_right_kind = nearest.is_file() if nearest == target else nearest.is_dir()
    if not is_right_kind or not os.access(nearest, os.W_OK):  # a pipe could block for ever
        raise InvalidInputError(f"cannot write a file at {path}")
