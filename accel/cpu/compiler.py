"""The system's C++ compiler, which builds for the processor that it runs on."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from accel import settings
from accel.errors import one_line
from accel.machine import Package

PACKAGE = "c++"
COMMANDS = ("c++", "g++", "clang++")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-fno-math-errno")
LINK_FLAGS = ("-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Compiler:
    """`macros` are the predefined ones, so they name its version and the processor's features."""

    command: tuple[str, ...]
    macros: str

    @classmethod
    def of(cls, *command: str) -> "Compiler":
        macros = _run(*command, *FLAGS, "-dM", "-E", "-x", "c++", os.devnull)
        return cls((*command, *FLAGS, *LINK_FLAGS), "\n".join(sorted(macros.splitlines())))

    @property
    def version(self) -> str:
        found = re.search(r'__VERSION__ "[^"]*?(\d+(\.\d+)+)', self.macros)
        return found[1] if found else Package.version

    def build(self, source: Path) -> bytes:
        """A shared library."""
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "library.so")
            _run(*self.command, str(source), "-o", str(library))
            return library.read_bytes()


@cache
def system_compiler() -> Compiler | None:
    """The one in `CXX`, or else the first on the path. It raises if that one does not work."""
    command = settings.read("CXX") or next(filter(shutil.which, COMMANDS), None)
    if command is None:
        return None
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return Compiler.of(*shlex.split(command), "-march=native" if is_x86 else "-mcpu=native")


@cache
def compiler_package() -> Package | None:
    try:
        compiler = system_compiler()
    except (OSError, ValueError, RuntimeError, subprocess.TimeoutExpired) as error:
        return Package(PACKAGE, fault=one_line(error))
    return Package(PACKAGE, compiler.version, is_library=False) if compiler else None


def has_amx() -> bool:
    """Whether the processor has Intel's matrix unit, which our kernel does not use."""
    package = compiler_package()
    compiler = system_compiler() if package and not package.fault else None
    return compiler is not None and "__AMX_BF16__" in compiler.macros


def _run(*command: str) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise RuntimeError(f"{command[0]} failed: {cause}")
    return done.stdout
