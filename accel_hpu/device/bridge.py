"""Intel's PyTorch bridge: what accel takes from it, and what to say when it does not load."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from accel import PlatformError
from accel.plugin import one_line

DISTRIBUTION = "habana-torch-plugin"
OLDEST_RELEASE = "1.24.1"  # the first that is built for a torch which accel takes
NAMESPACE = "habana_frameworks"
SOURCE = "from Intel's installer (habanalabs-installer.sh) or Gaudi container images, not from pip"


@dataclass(frozen=True)
class Bridge:
    hpu: Any
    fused_sdpa: Callable[..., torch.Tensor]
    is_lazy: bool
    mark_step: Callable[[], None]

    def flush(self) -> None:
        """In lazy mode, operators only pile up until they are launched."""
        if self.is_lazy:
            self.mark_step()


def load() -> Bridge:
    """Importing the bridge opens no card."""
    if fault := installation_fault():
        raise PlatformError(fault)
    try:
        hpu, kernels, internal, core = (
            importlib.import_module(f"{NAMESPACE}.torch.{name}")
            for name in ("hpu", "hpex.kernels", "utils.internal", "core")
        )
        return Bridge(hpu, kernels.FusedSDPA.apply, internal.is_lazy(), core.mark_step)
    except Exception as error:  # it asserts, and loads native libraries
        if "Lazy mode" in str(error):
            raise PlatformError(
                f"lazy mode needs Intel's build of torch, not torch {torch.__version__}; "
                "set PT_HPU_LAZY_MODE=0"
            ) from error
        raise PlatformError(
            f"Intel's PyTorch bridge does not load with torch {torch.__version__}: "
            f"{one_line(error)[:200]}. It comes {SOURCE}"
        ) from error


def version() -> str | None:
    try:
        return importlib.metadata.version(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_installed() -> bool:
    return importlib.util.find_spec(NAMESPACE) is not None


def installation_fault() -> str | None:
    """What can be seen without importing it."""
    found = importlib.util.find_spec(NAMESPACE)
    if found is None:
        return f"Intel's PyTorch bridge ({DISTRIBUTION}) is not installed; it comes {SOURCE}"
    for folder in found.submodule_search_locations or ():
        path = Path(folder, "torch", "required_version.txt")
        needed = path.read_text().strip().split(".")[:2] if path.is_file() else None
        if needed and needed != str(torch.__version__).split(".")[:2]:
            return (
                f"Intel's PyTorch bridge was built for torch {'.'.join(needed)}, but this is "
                f"torch {torch.__version__}; accel needs Gaudi software {OLDEST_RELEASE} or later "
                f"with its own torch, {SOURCE}"
            )
    return None
