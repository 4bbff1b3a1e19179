"""Ask any accelerator for its facts and for attention."""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NoReturn

import accel.cli
from accel import settings
from accel.cli.terminal import notices, say
from accel.errors import AccelError, InvalidInputError, one_line
from accel.platform import plugins
from accel.platform.detection import stand_in
from accel.utils.report import Report, printable
from accel.version import VERSION


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidInputError(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(arguments)
        with notices():
            report = args.run(args)
        _print(report, args.json)
        return int(report.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting fails too
        return 1
    except KeyboardInterrupt:
        return 130
    except AccelError as error:
        print(f"accel: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, InvalidInputError) else 1
    except (OSError, MemoryError, RuntimeError, ImportError) as error:  # the machine's faults
        print(f"accel: {printable(one_line(error))}", file=sys.stderr)
        return 1


def _commands() -> Iterator[tuple[str, ModuleType]]:
    for found in pkgutil.iter_modules(accel.cli.__path__):
        module = importlib.import_module(f"accel.cli.{found.name}")
        if hasattr(module, "add_arguments") and hasattr(module, "run"):
            yield found.name, module
    for commands in plugins.declared_by_all("COMMANDS").values():
        for name, path in commands.items():
            yield name, importlib.import_module(path)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="accel", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"accel {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _commands():
        about = module.__doc__ or ""
        command = commands.add_parser(
            name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
        command.set_defaults(run=module.run)
    return parser


def _print(report: Report, as_json: bool) -> None:
    data, text = report.data, report.text
    simulated, forced = settings.read(settings.SIMULATE), settings.read(settings.PLATFORM)
    if simulated and (not forced or forced.lower() == stand_in()):
        data = {**data, "simulated": simulated}
        text += f"\n\nSimulated: ACCEL_SIMULATE={printable(simulated)} is a stand-in, not a device."
    say(json.dumps(data, indent=2) if as_json else text, sys.stdout)
