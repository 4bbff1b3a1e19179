"""Compiling a kernel for stated argument types, and launching it at little cost to the host.

Triton's own call looks at every argument to pick a variant, which is slow, and compiles again
for a new alignment or a count of 1. Here the form alone decides what is compiled.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
from accel.attn.limits import release
from accel.attn.tensors import ALIGNMENT
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from accel_cuda.kernels.triton.form import Form

# Takes the number of programs, the raw stream, the tensors, and the other arguments.
Launcher = Callable[[int, int, Sequence[torch.Tensor], Sequence[Any]], None]
KNOWN_TRITONS = ((3, 6), (3, 7), (3, 8), (3, 9))  # whose private arguments are those used below
logger = logging.getLogger("accel")


@cache
def compile_kernel(
    kernel: triton.JITFunction,
    form: Form,
    warps: int,
    stages: int,
    registers: int | None,
    capability: int,
) -> CompiledKernel:
    """Needs no GPU."""
    signature = {}
    promises: dict[tuple[int, ...], Any] = {}
    for i, name in enumerate(kernel.arg_names):
        signature[name], divisor = _parameter(name, form)
        # The last stride is an element's: 1, or in a strided form anything.
        paths = [(i, axis) for axis in range(3)] if name.endswith("_strides") else [(i,)]
        promises |= {path: [["tt.divisibility", divisor]] for path in paths if divisor > 1}
    source = ASTSource(kernel, signature, {"F": form}, promises)
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    options["enable_fp_fusion"] = True  # the default only until Triton 3.10
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def _parameter(name: str, form: Form) -> tuple[Any, int]:
    """Its type, and what divides its value."""
    match name:
        case "q" | "k" | "v" | "k_cache" | "v_cache":
            return f"*{form.dtype}", form.vector * form.itemsize
        case "out":
            return f"*{form.dtype}", ALIGNMENT
        case "partials":
            return "*fp32", ALIGNMENT
        case "lse" | "sinks":
            return "*fp32", 1
        case "work":
            return "*i32", ALIGNMENT
        case "mask":
            return f"*{form.mask if form.has_bias else 'u8'}", 1
        case "mask_strides":
            return ("i64",) * 4, 1
        case "scale" | "softcap":
            return "fp32", 1
        case "F":
            return "constexpr", 1
    return (("i64",) * 4, form.vector) if name.endswith("_strides") else ("i32", 1)


def interpreted(kernel: Any, form: Form) -> Launcher:
    """For a kernel that was defined under `TRITON_INTERPRET=1`."""
    return lambda programs, _, tensors, others: kernel[(programs,)](*tensors, *others, form)


def load(compiled: CompiledKernel, form: Form, index: int) -> Launcher:
    """Puts the kernel on the GPU with this index, where it runs whichever one is current."""
    # A compiled kernel keeps the handle of the first device that loads it, so each gets a copy.
    own = CompiledKernel(compiled.src, compiled.metadata_group, compiled.hash)
    with torch.cuda.device(index):
        start = _starter(own)
    current_device = torch.cuda.current_device

    def launch(
        programs: int, stream: int, tensors: Sequence[torch.Tensor], others: Sequence[Any]
    ) -> None:
        if current_device() == index:
            start(programs, stream, *[tensor.data_ptr() for tensor in tensors], *others, form)
        else:
            with torch.cuda.device(index):
                launch(programs, stream, tensors, others)

    return launch


def _starter(compiled: CompiledKernel) -> Callable[..., None]:
    runner = compiled.run  # loads the kernel, and builds its launcher with the C compiler
    version = release(triton.__version__)
    if version not in KNOWN_TRITONS:
        _warn_of_slow_launches(triton.__version__)
        return lambda programs, stream, *args: compiled[programs, 1, 1](*args, stream=stream)
    launch = runner.launch
    # No cooperative or dependent launch, scratch memory, profiler's record or hooks.
    if version == (3, 6):
        fixed = (compiled.function, False, False, None, None, compiled.packed_metadata, *[None] * 3)
        return lambda programs, stream, *args: launch(programs, 1, 1, stream, *fixed, *args)
    types = runner.arg_annotations, runner.kernel_signature
    rest = (False, False, compiled.packed_metadata, *[None] * 5, *types)
    # The closure holds `compiled`, which would unload its function if it were collected.
    return lambda programs, stream, *args: launch(
        programs, 1, 1, stream, compiled.function, *rest, args
    )


@cache
def _warn_of_slow_launches(version: str) -> None:
    logger.warning(
        "accel does not know Triton %s, so TRITON_ATTN takes Triton's own, slower launch", version
    )
