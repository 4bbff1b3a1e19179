"""Say which backend would serve an attention layer, and why not each of the others."""

import argparse
import dataclasses

from accel.attn.dispatch.select import Explanation
from accel.attn.spec import AttentionSpec
from accel.cli.options import add_spec_arguments, names, spec_of
from accel.errors import InvalidInputError
from accel.platform import detection
from accel.utils.report import Report, printable, table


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
    spec = spec_of(args)
    if args.device is not None:
        device, verdict = _on_described(spec, args.device, args.packages or [], args.on_device)
    elif args.packages is not None:
        raise InvalidInputError("--with describes a machine, so it needs --device")
    else:
        platform = detection.get_platform()
        device, verdict = (
            platform.get_device_name(),
            platform.explain(spec, on_device=args.on_device),
        )
    rows = (
        [c.name, "chosen" if c.name == verdict.chosen else "; ".join(c.reasons) or "ranks lower"]
        for c in verdict.candidates
    )
    title = f"{verdict.chosen or 'Nothing'} serves {spec} on {device}, by {verdict.basis}"
    data = {
        "spec": str(spec),
        "device": device,
        "chosen": verdict.chosen,
        "basis": verdict.basis,
        "candidates": [{"name": c.name, "reasons": list(c.reasons)} for c in verdict.candidates],
    }
    text = f"{printable(title)}\n\n{table(['Backend', 'Verdict'], rows)}"
    return Report(data, text, exit_code=int(verdict.chosen is None))


def _on_described(
    spec: AttentionSpec, device: str, packages: list[str], on_device: bool
) -> tuple[str, Explanation]:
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
    return machine.device_name, platform._explain_on(machine, spec, on_device=on_device)
