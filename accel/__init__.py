"""Attention that means the same on every accelerator, and is the fastest that the device has."""

from typing import TYPE_CHECKING

from accel import _compat as _compat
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
    current_platform: OmniPlatform
else:

    def __getattr__(name: str) -> OmniPlatform:
        if name == "current_platform":  # detected on first use, so that importing stays light
            return get_platform()
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
