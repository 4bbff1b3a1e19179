"""Former module paths and names. Each is looked up on first use."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A former module, and where its names are now. Both are under `accel`.
HOMES = {
    "attn.automatic": ["attn.dispatch.auto"],
    "attn.checks": ["utils.checks", "attn.inputs"],
    "attn.host_reference": ["attn.backends.reference"],
    "attn.kernel": ["_compat.hooks"],
    "attn.limits": ["_compat.hooks", "attn.capabilities"],
    "attn.names": ["attn.dispatch.names"],
    "attn.notice": ["utils.jit"],
    "attn.portable": ["attn.backends.sdpa"],
    "attn.portable.backend": ["attn.backends.sdpa.backend"],
    "attn.portable.dense": ["attn.backends.sdpa.dense", "attn.mask"],
    "attn.portable.ragged": ["attn.backends.sdpa.varlen"],
    "attn.reference": ["attn.backends.reference"],
    "attn.scalars": ["utils.validate"],
    "attn.selection": ["attn.dispatch.select"],
    "attn.shape": ["attn.descriptor"],
    "attn.step": ["attn.metadata", "_compat.hooks"],
    "attn.tensors": ["utils.tensors"],
    "attn.tuning": ["attn.dispatch.tuning"],
    "cli.report": ["utils.report"],
    "files": ["utils.files"],
    "host": ["utils.host"],
}
# The same for modules that still exist, and have lost or renamed something.
ALSO_IN = {
    "attn.cache": ["_compat.hooks"],
    "attn.handles": [],
    "attn.results": [],
    "attn.tables": ["utils.index", "utils.validate"],
}
RENAMED = {
    "BAND_ELEMENTS": "CHUNK_ELEMENTS",
    "MIN_BAND_ROWS": "MIN_CHUNK_ROWS",
    "PackedLaunch": "PackedImpl",
    "PagedLaunch": "PagedImpl",
    "PortableBackend": "SdpaBackend",
    "SKIPPING_BAND_ROWS": "SKIPPING_CHUNK_ROWS",
    "Shape": "BatchDescriptor",
    "Step": "AttentionMetadata",
    "handle_for": "plan_handle",
    "owner_of": "plan_of",
    "machine_objections": "machine_reasons",
    "objections": "unsupported_reasons",
    "offsets": "indptr",
    "ranges": "ragged_arange",
    "upload": "to_device",
    "without_keys": "empty_result",
}


class _FormerModules(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("accel.") and name.removeprefix("accel.") in HOMES:
            return ModuleSpec(name, self, is_package=name.endswith(".portable"))
        if name in ("accel.attn", "accel.platform.base"):
            spec: Any = PathFinder.find_spec(name, path)
            spec.loader.exec_module = partial(_load_and_adapt, spec.loader.exec_module)
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module, HOMES[module.__name__.removeprefix("accel.")])


def install() -> None:
    sys.meta_path.insert(0, _FormerModules())  # or a stale folder would pass for a package


def _load_and_adapt(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    load(module)
    if module.__name__ == "accel.attn":
        importlib.import_module("accel._compat.hooks")
        _forward(module, [])
        for name, homes in ALSO_IN.items():
            _forward(importlib.import_module(f"accel.{name}"), [name, *homes])
    elif module.__name__ == "accel.platform.base":
        importlib.import_module("accel._compat.hooks").install_on_platform(module.OmniPlatform)


def _forward(module: ModuleType, homes: list[str]) -> None:
    vars(module)["__getattr__"] = partial(_look_up, module.__name__, homes)


def _look_up(module: str, homes: list[str], name: str) -> Any:
    if f"{module}.{name}".removeprefix("accel.") in HOMES:
        return importlib.import_module(f"{module}.{name}")
    for home in homes:
        members = vars(importlib.import_module(f"accel.{home}"))
        if not name.startswith("__") and (current := RENAMED.get(name, name)) in members:
            return members[current]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
