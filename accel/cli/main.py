"""Ask any accelerator for its facts and for attention."""

import argparse
import ast
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from accel import settings
from accel.cli.terminal import notices, say
from accel.errors import AccelError, InvalidInputError, one_line
from accel.platform import plugins
from accel.utils.report import Report, printable
from accel.version import VERSION

OWN_COMMANDS = ("bench", "check", "explain", "info", "run", "tune")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidInputError(f"{message} (see `{self.prog} --help`)")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = _parser(sys.argv[1:] if arguments is None else arguments).parse_args(arguments)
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


def _commands(asked: str | None) -> dict[str, str]:
    """Each command's module. The vendors are not looked at for one of our own."""
    commands = {name: f"accel.cli.{name}" for name in OWN_COMMANDS}
    for declared in () if asked in commands else plugins.declared_by_all("COMMANDS").values():
        commands |= declared
    return commands


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Only the command that is asked for is imported, since most import torch."""
    asked = next((word for word in arguments if not word.startswith("-")), None)
    parser = _Parser(prog="accel", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"accel {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, path in _commands(asked).items():
        about = _docstring(path)
        command = commands.add_parser(
            name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        if name == asked:
            (module := importlib.import_module(path)).add_arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON, not a table")
            command.set_defaults(run=module.run)
    return parser


def _docstring(module: str) -> str:
    loader: Any = getattr(importlib.util.find_spec(module), "loader", None)
    source = loader.get_source(module) if hasattr(loader, "get_source") else None
    return ast.get_docstring(ast.parse(source or "")) or ""


def _print(report: Report, as_json: bool) -> None:
    from accel.platform.detection import stand_in  # it imports torch

    data, text = report.data, report.text
    simulated, forced = settings.read(settings.SIMULATE), settings.read(settings.PLATFORM)
    if simulated and (not forced or forced.lower() == stand_in()):
        data = {**data, "simulated": simulated}
        text += f"\n\nSimulated: ACCEL_SIMULATE={printable(simulated)} is a stand-in, not a device."
    if as_json or text:  # a command that streams has said it all
        say(json.dumps(data, indent=2) if as_json else text, sys.stdout)
