"""Compiling a kernel for stated argument types, and launching it at little cost to the host.

Triton's own call looks at every argument to pick a variant, which is slow, and compiles again
for a new alignment or a count of 1. Here the traits alone decide what is compiled.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from accel.attn.capabilities import release
from accel.errors import BuildError
from accel.kernels.runtime import DeviceRuntime, Target
from accel.kernels.triton.arguments import Costs, Given, Scales
from accel.kernels.triton.traits import KernelTraits
from accel.utils.jit import compiling
from accel.utils.tensors import ALIGNMENT

# Takes the number of programs, the raw stream, the tensors, and the other arguments.
Launcher = Callable[[int, int, Sequence[torch.Tensor], Sequence[Any]], None]
KNOWN_TRITONS = ((3, 6), (3, 7), (3, 8), (3, 9))  # whose private arguments are those used below
FUSED = {"enable_fp_fusion": True}  # the default only until Triton 3.10
SCALE_TYPES = Scales._make(("*fp32", "i64") * 2)
logger = logging.getLogger("accel")


class KernelBuild(NamedTuple):
    kernel: Any
    traits: Any  # the constant argument `T`
    warps: int = 4
    stages: int = 1
    registers: int | None = None


@cache
def compile_kernel(build: KernelBuild, target: Target) -> CompiledKernel:
    """Needs no GPU."""
    kernel, traits, signature = build.kernel, build.traits, {}
    promises: dict[tuple[int, ...], Any] = {}
    for i, name in enumerate(kernel.arg_names):
        signature[name], divisor = _parameter(name, traits)
        record = kernel.fn.__annotations__[name]
        if signature[name] == "i32" and hasattr(record, "_fields"):  # a named tuple of ints
            signature[name] = record(*["i32"] * len(record._fields))
        # The last stride is an element's: 1, or in a strided traits anything.
        paths = [(i, axis) for axis in range(3)] if name.endswith("_strides") else [(i,)]
        promises |= {path: [["tt.divisibility", divisor]] for path in paths if divisor > 1}
    source = ASTSource(kernel, signature, {"T": traits}, promises)
    stages = min(build.stages, target.max_stages or build.stages)
    options = {"num_warps": build.warps, "num_stages": stages, "maxnreg": build.registers}
    return triton.compile(source, _gpu_target(target), options | FUSED)


@cache
def converts_fp8(target: Target) -> bool:
    """Whether Triton has torch's `float8_e4m3fn` for this chip."""
    return "fp8e4nv" in make_backend(_gpu_target(target)).parse_options(FUSED).supported_fp8_dtypes


def _gpu_target(target: Target) -> GPUTarget:
    return GPUTarget(target.backend, target.arch, target.warp_size)


def _parameter(name: str, traits: KernelTraits) -> tuple[Any, int]:
    """Its type, and what divides its value."""
    match name:
        case "q" | "new_k" | "new_v":
            return f"*{traits.dtype}", traits.vector * traits.itemsize
        case "k" | "v":
            stored = "i8" if traits.is_quantized else traits.dtype
            return f"*{stored}", traits.kv_vector * traits.kv_itemsize
        case "k_strides" | "v_strides":
            return ("i64",) * 4, traits.kv_vector
        case "k_tiles" | "v_tiles" if traits.has_descriptors:
            width = traits.head_width if name == "k_tiles" else traits.value_width
            return f"tensordesc<{traits.dtype}[1,1,{traits.keys},{width}]>", 1
        case "out":
            return f"*{traits.dtype}", ALIGNMENT
        case "partials":
            return "*fp32", ALIGNMENT
        case "lse" | "sinks":
            return "*fp32", 1
        case "work":
            return "*i32", ALIGNMENT
        case "slots" | "starts" | "kv_lens" | "block_table" | "spans" | "lists":
            return "*i32", 1
        case "block_mask":
            return "*u8", 1
        case "list_steps":
            return ("i64",) * 3, 1
        case "scales":
            return SCALE_TYPES, 1
        case "given":
            mask = f"*{traits.mask if traits.has_bias else 'u8'}", ("i64",) * 4, "i32"
            picks, slopes = ("*i32", ("i64",) * 3, "i32"), ("*fp32", "i64", "i32")
            return Given._make((*mask, *picks, *slopes, SCALE_TYPES)), 1
        case "mask_strides":
            return ("i64",) * 4, 1
        case "costs":
            return Costs("fp32", "fp32", "fp32"), 1
        case "scale" | "softcap":
            return "fp32", 1
        case "T":
            return "constexpr", 1
    return (("i64",) * 4, traits.vector) if name.endswith("_strides") else ("i32", 1)


class Kernel(NamedTuple):
    launch: Launcher
    traits: Any


def build(choices: Iterable[KernelBuild], runtime: DeviceRuntime, what: str) -> Kernel:
    """The first choice that fits the chip, ready to launch."""
    first, *_ = choices = list(choices)
    if not isinstance(first.kernel, triton.JITFunction):  # defined under TRITON_INTERPRET=1
        return Kernel(partial(_interpret, first), first.traits)
    with compiling(what):
        fitting = first_that_fits(choices, runtime.target)
        return Kernel(_load(fitting, runtime), fitting.traits)


def _interpret(
    build: KernelBuild, programs: int, _: int, tensors: Sequence[torch.Tensor], others: Any
) -> None:
    """The interpreter takes a pointer's type from its tensor."""
    tensors = [x.view(torch.int8) if x.dtype is torch.float8_e4m3fn else x for x in tensors]
    build.kernel[(programs,)](*tensors, *others, build.traits)


def first_that_fits(choices: Iterable[KernelBuild], target: Target) -> KernelBuild:
    for build in choices:
        needed = compile_kernel(build, target).metadata.shared
        if needed <= target.shared_bytes:
            return build
    raise BuildError(
        f"TRITON_ATTN needs {needed} bytes of shared memory for heads of this size and dtype, "
        f"but the GPU has {target.shared_bytes}"
    )


@cache
def _load(build: KernelBuild, runtime: DeviceRuntime) -> Launcher:
    """Puts the kernel on the runtime's device, where it runs whichever one is current."""
    compiled, traits = compile_kernel(build, runtime.target), build.traits
    # A compiled kernel keeps the handle of the first device that loads it, so each gets a copy.
    own = CompiledKernel(compiled.src, compiled.metadata_group, compiled.hash)
    with runtime.as_current():
        start = _starter(own) if runtime.has_private_launcher else _public_starter(own)
    is_current = runtime.is_current

    def launch(
        programs: int, stream: int, tensors: Sequence[torch.Tensor], others: Sequence[Any]
    ) -> None:
        if is_current():
            start(programs, stream, *[tensor.data_ptr() for tensor in tensors], *others, traits)
        else:
            with runtime.as_current():
                launch(programs, stream, tensors, others)

    return launch


def _public_starter(compiled: CompiledKernel) -> Callable[..., None]:
    compiled[1, 1, 1]  # loads the kernel now, while its device is current
    return lambda programs, stream, *args: compiled[programs, 1, 1](*args, stream=stream)


def _starter(compiled: CompiledKernel) -> Callable[..., None]:
    runner = compiled.run  # loads the kernel, and builds its launcher with the C compiler
    version = release(triton.__version__)
    if version not in KNOWN_TRITONS:
        _warn_of_slow_launches(triton.__version__)
        return _public_starter(compiled)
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
