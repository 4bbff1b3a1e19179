"""Compiling CUDA C++ with NVRTC, which comes with torch, so that no toolkit is needed."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from accel import files, settings

OPTIONS = (b"-std=c++17", b"-default-device", b"--ptxas-options=-v")
logger = logging.getLogger("accel")


def cached_cubin(source: str, headers: Mapping[str, str], architecture: str) -> bytes:
    """A stored file is its content's hash and then the content, so damage only costs a compile."""
    from cuda.bindings import nvrtc

    recipe = repr((source, sorted(headers.items()), architecture, nvrtc.nvrtcVersion()[1:]))
    path = settings.cache_dir() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()}.v1"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin, _ = compile_cubin(source, headers, architecture)
    try:
        files.write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        logger.warning("accel cannot keep a compiled kernel for next time: %s", error)
    return cubin


def compile_cubin(source: str, headers: Mapping[str, str], architecture: str) -> tuple[bytes, str]:
    """The machine code, and the compiler's log with each kernel's registers and spills."""
    from cuda.bindings import nvrtc

    def checked(status: Any, value: Any = None) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed with {status!r}")
        return value

    texts, names = ([item.encode() for item in items] for items in (headers.values(), headers))
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"a.cu", len(names), texts, names))
    try:
        options = [f"-arch={architecture}".encode(), *OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        checked(*nvrtc.nvrtcGetProgramLog(program, log))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(log.decode(errors="replace"))
        cubin = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
