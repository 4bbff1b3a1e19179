"""Compiling CUDA C++ with NVRTC, which comes with torch, so that no toolkit is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel.plugin import cached_binary

OPTIONS = (b"-std=c++17", b"-default-device", b"--ptxas-options=-v")


@dataclass(frozen=True)
class Program:
    source: str
    headers: Mapping[str, str]  # by the name under which they are included
    architecture: str


def cached_cubin(program: Program) -> bytes:
    from cuda.bindings import nvrtc

    recipe = repr((program, nvrtc.nvrtcVersion()[1:]))
    return cached_binary(recipe, lambda: compile_cubin(program)[0])


def compile_cubin(program: Program) -> tuple[bytes, str]:
    """The machine code, and the compiler's log with each kernel's registers and spills."""
    from cuda.bindings import nvrtc

    def checked(status: Any, value: Any = None) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed with {status!r}")
        return value

    source, headers = program.source.encode(), program.headers
    texts, names = ([item.encode() for item in items] for items in (headers.values(), headers))
    handle = checked(*nvrtc.nvrtcCreateProgram(source, b"a.cu", len(names), texts, names))
    try:
        options = [f"-arch={program.architecture}".encode(), *OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(*nvrtc.nvrtcGetProgramLog(handle, log))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(log.decode(errors="replace"))
        cubin = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(handle)))
        checked(*nvrtc.nvrtcGetCUBIN(handle, cubin))
        return bytes(cubin), log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
