"""Check each usable backend on this device against float64 arithmetic."""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from accel import settings
from accel.attn.capabilities import machine_reasons, unsupported_reasons
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.dispatch.names import resolve_name
from accel.attn.spec import AttentionSpec, with_dtypes
from accel.cli.options import add_jobs_argument, jobs_of
from accel.cli.terminal import progress
from accel.errors import BuildError, UnsupportedError, one_line
from accel.platform.base import OmniPlatform
from accel.platform.detection import get_platform
from accel.platform.plugins import backend_names
from accel.testing import Case, cases
from accel.utils.processes import JobError, run_jobs
from accel.utils.report import Report, printable, table

VERDICTS = ("passed", "refused", "failed")
SHOWN_FAILURES = 3  # for each backend
Job = tuple[str, list[Case]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="only this one; also one that runs only by name")
    parser.add_argument("--thorough", action="store_true", help="about six times as many cases")
    add_jobs_argument(parser)


def run(args: argparse.Namespace) -> Report:
    platform, suite = get_platform(), list(cases(args.thorough))
    names = _backends(platform, args.backend or settings.read(settings.ATTENTION_BACKEND))
    counts = {name: Counter[str]() for name in names}
    failures: list[dict[str, str]] = []

    def note(name: str, case: Case, why: str) -> None:
        code = f"from accel.testing import Case\n{case!r}.run({name!r})"
        failures.append({"backend": name, "error": why, "reproduce": code})

    verdicts = _verdicts(names, suite, jobs_of(args, platform))
    shown = progress(verdicts, "accel check", len(names) * len(suite), "case")
    for name, case, verdict, why in sorted(shown, key=lambda x: (names.index(x[0]), x[1].seed)):
        counts[name][verdict] += 1
        if verdict == "failed" and counts[name][verdict] <= SHOWN_FAILURES:
            note(name, case, why)
        if counts[name]["refused"] == len(suite):
            note(name, suite[0], "it refuses every case")

    machine, total = platform.get_machine(), sum(counts.values(), Counter[str]())
    data: dict[str, Any] = {verdict: total[verdict] for verdict in VERDICTS}
    data |= {"platform": platform.name, "device": machine.device_name}
    data["libraries"] = {
        package.name: package.fault or package.version for package in machine.packages
    }
    data["backends"] = {name: {v: tally[v] for v in VERDICTS} for name, tally in counts.items()}
    parts = [f"{f['backend']}: {printable(f['error'])}\n{f['reproduce']}" for f in failures]
    rows = ([name, *(tally[verdict] for verdict in VERDICTS)] for name, tally in counts.items())
    parts.append(table(["Backend", *map(str.title, VERDICTS)], rows))
    return Report(data | {"failures": failures}, "\n\n".join(parts), int(bool(failures)))


def _backends(platform: OmniPlatform, asked: str | None) -> list[str]:
    machine = platform.get_machine()
    offered = {
        backend.name: backend.capabilities_on(machine)
        for backend in platform.attention_order(machine)
    }
    faults = {name: list(machine_reasons(each, machine)) for name, each in offered.items()}
    if asked is None:
        return [name for name in offered if not faults[name] and not offered[name].by_name_only]
    if faults[name := resolve_name(asked, offered, platform.name, backend_names)]:
        raise UnsupportedError(f"{name} cannot run here: {'; '.join(faults[name])}")
    return [name]


def _verdicts(
    names: list[str], suite: list[Case], processes: int
) -> Iterator[tuple[str, Case, str, str]]:
    """A job is one backend's cases of one spec, which share their kernels."""
    groups = [list(group) for _, group in groupby(suite, lambda case: case.spec)]
    jobs = [(name, group) for name in names for group in groups]
    # Neighbours differ little, and would compile the same kernel side by side.
    mixed = random.Random(0).sample(jobs, len(jobs))
    ended = (
        run_jobs(_judge_apart, mixed, processes)
        if processes > 1
        else ((j, _judge(j)) for j in jobs)
    )
    for (name, group), result in ended:
        results = [("failed", str(result))] * len(group) if isinstance(result, JobError) else result
        for case, (verdict, why) in zip(group, results, strict=True):
            yield name, case, verdict, why


def _judge(job: Job) -> list[tuple[str, str]]:
    name, group = job
    return [_verdict(get_platform(), case, name) for case in group]


def _judge_apart(job: Job) -> list[tuple[str, str]]:
    verdicts = _judge(job)
    get_platform().synchronize()  # raises, and so ends the process, if the device is now unusable
    return verdicts


def _verdict(platform: OmniPlatform, case: Case, backend: str) -> tuple[str, str]:
    try:
        case.run(backend)
    except Exception as error:  # a crash is a failure too, and the other cases still count
        if not isinstance(error, UnsupportedError) or isinstance(error, BuildError):
            return "failed", one_line(error)
        if not _is_past_limits(platform, case, backend):
            return "failed", f"it refuses a case within its limits: {one_line(error)}"
        return "refused", one_line(error)
    return "passed", ""


def _is_past_limits(platform: OmniPlatform, case: Case, backend: str) -> bool:
    machine, spec = platform.get_machine(), AttentionSpec(**with_dtypes(case.spec))
    mask = {None: MaskKind.NONE, "keys": MaskKind.KEYS}.get(case.mask, MaskKind.GENERAL)
    shape = BatchDescriptor(len(case.kv_lens), max(case.query_lens), max(case.kv_lens), mask)
    offered = {
        each.name: each.capabilities_on(machine, spec)
        for each in platform.attention_order(machine, spec)
    }
    return bool(unsupported_reasons(offered[backend], machine, spec, shape))
