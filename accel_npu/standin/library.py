"""Putting the stand-in where `import torch_npu` finds it, and taking it away."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from accel_npu.standin import atb, cache, device, fia, fusion, graphs, layers, runtime, sparse
from accel_npu.standin.meter import logged
from accel_npu.standin.operator import Operator

VERSION = "stand-in"
MODULES = ("torch_npu", "torch_npu.npu", "torch_npu.npu.utils")
_PLAIN: list[Any] = [
    *atb.KERNELS,
    *cache.KERNELS,
    *layers.KERNELS,
    fusion.npu_fusion_attention,
    sparse.npu_sparse_flash_attention,
]
KERNELS = {kernel.__name__: kernel for kernel in _PLAIN} | fia.KERNELS


def install(
    cann: str = device.DEFAULT_CANN,
    *,
    chip: str = "Ascend910B3",
    devices: int = 1,
    has_nnal: bool = True,
) -> None:
    """Simulate this machine, in place of any that was simulated before."""
    if getattr(sys.modules.get("torch_npu"), "__version__", VERSION) != VERSION:
        raise RuntimeError(
            "the real torch_npu is already imported; "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use the stand-in on this machine"
        )
    machine = device.Device(cann, chip, devices, has_nnal)
    device.replace(machine)
    library, npu, utils = modules = [ModuleType(name) for name in MODULES]
    for module in modules:
        module.__spec__ = ModuleSpec(module.__name__, None)  # other libraries ask find_spec
        sys.modules[module.__name__] = module
    vars(utils).update(get_cann_version=logged(runtime.get_cann_version))
    vars(npu).update(_by_name(*map(logged, (*runtime.FUNCTIONS, *graphs.FUNCTIONS))), utils=utils)
    vars(npu).update(_by_name(*runtime.CLASSES, *graphs.CLASSES))
    vars(library).update(_operators(machine), npu=npu, __version__=VERSION)
    vars(torch)["npu"], vars(torch.version)["cann"] = npu, cann


def remove() -> None:
    if getattr(sys.modules.get("torch_npu"), "__version__", None) != VERSION:
        return
    for name in MODULES:
        del sys.modules[name]
    del vars(torch)["npu"], vars(torch.version)["cann"]
    device.replace(None)


def _operators(machine: device.Device) -> dict[str, Any]:
    operators = {name: Operator(name, x) for name, x in KERNELS.items() if name not in fia.KERNELS}
    for name, kernel in fia.KERNELS.items():
        if machine.has_cann(8, 3) or not name.endswith("_v2"):
            operators |= fia.with_companions(name, kernel)
    return operators


def _by_name(*members: Callable[..., Any]) -> dict[str, Any]:
    return {member.__name__: member for member in members}
