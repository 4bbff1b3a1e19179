"""Finding out which kernel packages are installed, and whether they work."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple

import torch

from accel import DeviceCapability
from accel.plugin import Package, one_line, probe_package, release
from accel_cuda.backends import flash, flash_vllm, trtllm
from accel_cuda.order import ADAPTERS

NVRTC_SINCE = (12, 3)
UNKNOWN_TO_0_1 = ("fa3-fwd", *flash.VLLM_BUILDS)


class Probe(NamedTuple):
    """`check` raises if the imported module is of no use, and may give its version."""

    module: str
    check: Callable[[ModuleType], str | None]
    distribution: str | None = None  # where the module does not know its own version


def installed(capability: DeviceCapability) -> tuple[Package, ...]:
    found = [_cudnn(), *(find(name, capability) for name in (*PROBES, *flash.VLLM_BUILDS))]
    if trtllm.TrtllmBackend.capabilities.takes_capability(capability) and _is_present("flashinfer"):
        found.append(_trtllm_fault())
    return tuple(
        dataclasses.replace(package, may_be_unrecorded=package.name in UNKNOWN_TO_0_1)
        for package in found
        if package
    )


def find(name: str, capability: DeviceCapability) -> Package | None:
    """A package with no kernels for the card is not imported: some die of it."""
    if name in flash.VLLM_BUILDS:  # not loaded either, as that takes long and may never be needed
        is_here = flash_vllm.library(flash.VLLM_BUILDS[name])
        return Package(name, _recorded_version("vllm") or Package.version) if is_here else None
    if not _is_present(PROBES[name].module):
        return None
    rows = [row for backend in ADAPTERS for row in backend.support if name in row.packages]
    if rows and not any(row.takes_capability(capability) for row in rows):
        return Package(name)
    return _probe(name)


@cache
def _probe(name: str) -> Package | None:
    module, check, distribution = PROBES[name]
    found = probe_package(name, module, lambda each: check(each) or _version(each, distribution))
    if found and found.fault:
        # FlashAttention 4 alone leaves a folder `flash_attn` with nothing of version 2 in it.
        if name == "flash-attn-2" and _is_bare_folder(sys.modules.get(module)):
            return None
        if name == "flash-attn-4" and _is_only_a_draft():
            return None
    return found


def _is_present(module: str) -> bool:
    """Without importing the module or its parents."""
    if module in sys.modules:
        return sys.modules[module] is not None
    first, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(first)
    except ValueError:  # a parent that was put into `sys.modules` by hand
        return False
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec is not None


def _is_bare_folder(module: ModuleType | None) -> bool:
    has_code = getattr(module, "__file__", None) or hasattr(module, "flash_attn_func")
    return module is not None and not has_code and _is_present("flash_attn.cute")


def _is_only_a_draft() -> bool:
    """Version 2 brings an early `flash_attn.cute`, which is no broken copy of version 4."""
    return bool(_recorded_version("flash-attn")) and not _recorded_version("flash-attn-4")


def _recorded_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _version(module: ModuleType, distribution: str | None) -> str:
    recorded = distribution and _recorded_version(distribution)
    return recorded or str(getattr(module, "__version__", "unknown"))


def _offers(names: tuple[str, ...], module: ModuleType) -> None:
    for name in names:
        if not callable(getattr(module, name, None)):
            raise ImportError(f"{module.__name__} has no {name}")


def _check_flash_4(module: ModuleType) -> None:
    _offers(flash.FUNCTIONS[4], module)
    # FlashAttention 2 ships an early draft under the same name.
    inspect.signature(module.flash_attn_func).bind_partial(return_lse=True)


def _check_nvrtc(module: ModuleType) -> str:
    status, major, minor = module.nvrtcVersion()
    version = f"{major}.{minor}"
    if int(status) or release(version) < NVRTC_SINCE:
        raise ImportError(f"NVRTC {version} is older than {'.'.join(map(str, NVRTC_SINCE))}")
    return version


def _trtllm_fault() -> Package | None:
    if (parent := _probe("flashinfer")) is None or parent.fault:
        return None
    try:
        for module, function in (trtllm.RAGGED, trtllm.CONTEXT, trtllm.DECODE):
            _offers((function,), importlib.import_module(module))
    except Exception as error:
        return Package(trtllm.PART, fault=one_line(error))
    return None


def _cudnn() -> Package | None:
    if not torch.backends.cudnn.is_available():
        return None
    try:  # `torch.backends.cudnn.version` would start CUDA
        return Package("cudnn", ".".join(map(str, torch._C._cudnn.getRuntimeVersion())))
    except Exception as error:
        return Package("cudnn", fault=one_line(error))


def _functions(*names: str) -> Callable[[ModuleType], None]:
    return partial(_offers, names)


PROBES = {
    "triton": Probe("triton", _functions("jit")),
    "nvrtc": Probe("cuda.bindings.nvrtc", _check_nvrtc),
    "flashinfer": Probe(
        "flashinfer",
        _functions("BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"),
    ),
    "flash-attn-2": Probe(flash.MODULES["flash-attn-2"], _functions(*flash.FUNCTIONS[2])),
    "flash-attn-3": Probe(
        flash.MODULES["flash-attn-3"], _functions(*flash.FUNCTIONS[3]), "flash-attn-3"
    ),
    "flash-attn-4": Probe(flash.MODULES["flash-attn-4"], _check_flash_4, "flash-attn-4"),
    "fa3-fwd": Probe(flash.MODULES["fa3-fwd"], _functions(*flash.DENSE_AND_PACKED), "fa3-fwd"),
    "kernels": Probe("kernels", _functions("get_kernel")),
    "sageattention": Probe("sageattention", _functions("sageattn"), "sageattention"),
    "sageattn3": Probe("sageattn3", _functions("sageattn3_blackwell"), "sageattn3"),
}
