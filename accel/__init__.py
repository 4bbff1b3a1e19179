"""Attention that means the same on every accelerator, and is the fastest that the device has."""

import importlib
from typing import TYPE_CHECKING

from accel import _compat as _compat
from accel.version import VERSION as __version__

__all__ = [
    "AccelError",
    "AttentionBackend",
    "AttentionSpec",
    "AttentionType",
    "Batch",
    "Capacity",
    "DeviceCapability",
    "DevicePlan",
    "InvalidInputError",
    "KVCache",
    "OmniPlatform",
    "Plan",
    "PlatformError",
    "UnsupportedError",
    "__version__",
    "attention",
    "current_platform",
    "distributed",
    "get_platform",
    "integrations",
    "merge_attention",
    "ops",
    "override_sdpa",
    "scaled_dot_product_attention",
]

if TYPE_CHECKING:
    from accel import distributed, integrations, ops
    from accel.attn.backend import AttentionBackend
    from accel.attn.batch import Batch, Capacity
    from accel.attn.cache import KVCache
    from accel.attn.device_plan import DevicePlan
    from accel.attn.merge import merge_attention
    from accel.attn.plan import Plan
    from accel.attn.spec import AttentionSpec, AttentionType
    from accel.drop_in import override_sdpa, scaled_dot_product_attention
    from accel.errors import AccelError, InvalidInputError, PlatformError, UnsupportedError
    from accel.functional import attention
    from accel.machine import DeviceCapability
    from accel.platform.base import OmniPlatform
    from accel.platform.detection import get_platform

    current_platform: OmniPlatform
else:
    _HOMES = (
        *("attn.backend", "attn.batch", "attn.cache", "attn.device_plan", "attn.merge"),
        *("attn.plan", "attn.spec", "distributed", "errors", "functional", "integrations"),
        *("machine", "ops", "platform.base", "platform.detection", "drop_in"),
    )

    def __getattr__(name: str) -> object:
        """The first use of a name imports them all, and torch. `accel --help` uses none."""
        if name == "current_platform":
            return importlib.import_module("accel.platform.detection").get_platform()
        if name in ("errors", "settings", "utils"):
            return importlib.import_module(f"accel.{name}")
        if name in __all__ or name in (home.partition(".")[0] for home in _HOMES):
            for home in _HOMES:
                members = vars(importlib.import_module(f"accel.{home}"))
                globals().update({key: members[key] for key in __all__ if key in members})
            return globals()[name]
        raise AttributeError(f"module 'accel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
