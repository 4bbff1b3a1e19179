"""Say which backend would serve a model's attention or one layer, and why not the others."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from accel.attn.dispatch.select import Explanation
from accel.attn.spec import AttentionSpec
from accel.cli.options import add_spec_arguments, kinds_of_model, names, spec_of
from accel.errors import InvalidInputError
from accel.machine import Machine
from accel.platform import detection
from accel.utils.report import Report, printable, table

BY_NAME, LACKS = "runs only by name", "does not support "


class _Target(NamedTuple):
    machine: Machine
    explain: Callable[[AttentionSpec, bool], Explanation]  # the second is `on_device`
    absent: Sequence[str] = ()  # packages that a described machine could have


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_spec_arguments(parser)
    parser.add_argument("--device", help="a described machine, such as h100, in place of this one")
    parser.add_argument(
        "--on-device", action="store_true", help="for plan_on_device, as vLLM and SGLang call it"
    )
    parser.add_argument(
        "--with",
        dest="packages",
        type=names,
        action="extend",
        metavar="PACKAGES",
        help="the described machine's kernel packages, such as flashinfer,triton, or all",
    )


def run(args: argparse.Namespace) -> Report:
    if args.packages is not None and args.device is None:
        raise InvalidInputError("--with describes a machine, so it needs --device")
    target = _here() if args.device is None else _described(args.device, args.packages or [])
    data, parts = _of_model(args, target) if args.model is not None else _of_layer(args, target)
    data = {"device": target.machine.device_name, **data}
    if args.device is not None:
        data["packages"] = [package.name for package in target.machine.packages]
        parts.append(_assumptions(data["packages"], target.absent))
    is_served = all(layer["chosen"] for layer in data.get("layers", [data]))
    return Report(data, "\n\n".join(parts), exit_code=int(not is_served))


def _of_layer(args: argparse.Namespace, target: _Target) -> tuple[dict[str, Any], list[str]]:
    verdict, device = target.explain(spec_of(args), args.on_device), target.machine.device_name
    title = f"{verdict.chosen or 'Nothing'} serves {verdict.spec} on {device}, by {verdict.basis}"
    names: dict[str, list[str]] = {}
    for candidate in verdict.candidates:
        why = "chosen" if candidate.name == verdict.chosen else _shortly(candidate.reasons)
        names.setdefault(why, []).append(candidate.name)
    by_name = names.pop(BY_NAME, None)
    rows = table(["Backend", "Verdict"], ([", ".join(own), why] for why, own in names.items()))
    last = f"\nOnly by name: {', '.join(by_name)}" if by_name else ""
    return _facts(verdict), [printable(title), rows + last]


def _of_model(args: argparse.Namespace, target: _Target) -> tuple[dict[str, Any], list[str]]:
    kinds, unbuilt = kinds_of_model(args)
    data: dict[str, Any] = {"model": args.model, "layers": [], "other_layers": []}
    parts = [printable(f"{args.model} on {target.machine.device_name}")]
    said: set[tuple[str, str]] = set()
    for kind in kinds:
        about = {"role": kind.role, "count": kind.count, "modules": list(kind.paths)}
        lines = [f"{kind.count} x {kind.role} ({', '.join(kind.paths)})"]
        if kind.spec is None:
            data["other_layers"].append(about)
        else:
            verdict = target.explain(kind.spec, args.on_device and kind.spec.layout == "paged")
            data["layers"].append(about | _facts(verdict))
            lines.append(f"  {verdict.chosen or 'Nothing'} serves {kind.spec}")
            for better in takewhile(lambda c: c.reasons, verdict.candidates):
                if (reason := (better.name, _shortly(better.reasons))) not in said:
                    said.add(reason)
                    lines.append(f"  not {': '.join(reason)}")
        parts.append("\n".join(map(printable, lines)))
    if unbuilt:
        data["from_config_alone"] = unbuilt
        parts.append(printable(f"Read from the config alone, so a scale may differ: {unbuilt}"))
    return data, parts


def _facts(verdict: Explanation) -> dict[str, Any]:
    return {
        "spec": str(verdict.spec),
        "chosen": verdict.chosen,
        "basis": verdict.basis,
        "candidates": [{"name": c.name, "reasons": list(c.reasons)} for c in verdict.candidates],
    }


def _shortly(reasons: Sequence[str]) -> str:
    """The one that is hardest to change. The JSON has them all."""
    for start in (BY_NAME, "needs compute", "needs a chip", "takes", LACKS, ""):
        if found := [reason for reason in reasons if reason.startswith(start)]:
            lacks = (reason.removeprefix(LACKS) for reason in found)
            return LACKS + ", ".join(lacks) if start == LACKS else _without_remarks(found[0])
    return "ranks lower"


def _without_remarks(reason: str) -> str:
    """Such as the other packages that would do, which `accel info` lists."""
    return re.sub(r"(?<=is absent) \([^;]* would also do\)$", "", reason)


def _assumptions(packages: list[str], absent: Sequence[str]) -> str:
    more = f" --with adds any of {', '.join(absent)}; --with all adds them all." if absent else ""
    return f"Assumed installed: {', '.join(['torch', *packages])}.{more}"


def _here() -> _Target:
    platform = detection.get_platform()
    return _Target(
        platform.get_machine(), lambda spec, on_device: platform.explain(spec, on_device=on_device)
    )


def _described(device: str, packages: list[str]) -> _Target:
    owners = {
        name: platform
        for platform in detection.described_platforms()
        for name in platform.described_machines()
    }
    name = device.strip().lower().replace("_", "-")
    if name not in owners:
        raise InvalidInputError(f"unknown --device {device!r}; use one of {', '.join(owners)}")
    platform = owners[name]
    machine, offered = platform.described_machines()[name], platform.described_packages()
    added = list(offered.values()) if "all" in packages else []
    for package in (typed for typed in packages if typed != "all"):
        if (known := offered.get(package.replace("_", "-"))) is None:
            raise InvalidInputError(
                f"unknown --with package {package!r}; {name} takes {', '.join(offered) or 'none'}"
            )
        added.append(known)
    machine = dataclasses.replace(
        machine, packages=tuple(dict.fromkeys((*machine.packages, *added)))
    )
    return _Target(
        machine,
        lambda spec, on_device: platform._explain_on(machine, spec, on_device=on_device),
        [key for key, package in offered.items() if not machine.package(package.name)],
    )
