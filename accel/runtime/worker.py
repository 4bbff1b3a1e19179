"""What both kinds of worker share: the device, the limits, and one backend per kind of layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import accel
from accel.ops.providers import checked_order
from accel.runtime.static_shapes import StaticShapes
from accel.utils import validate
from accel.utils.validate import host_integers

MAX_NUM_SEQS, MAX_TOKEN_BUDGET = 1 << 14, 1 << 20
Model = str | Path | torch.nn.Module
Priority = Mapping[str, Sequence[str]]


class Worker:
    def __init__(
        self,
        platform: accel.OmniPlatform | None,
        device: int | None,
        token_budget: int,
        op_priority: Priority | None,
    ) -> None:
        self.platform = checked_platform(platform)
        if device is not None:
            self.platform.set_device(device)
        self.device = self.platform.get_torch_device(device)
        self.token_budget = validate.integer("token_budget", token_budget, most=MAX_TOKEN_BUDGET)
        if not isinstance(op_priority or {}, Mapping):
            raise accel.InvalidInputError("op_priority must map operators to lists of providers")
        self._op_priority = {
            operator: checked_order(self.platform, operator, order)
            for operator, order in (op_priority or {}).items()
        }

    def get_attn_backend(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        """A hook: the backend for one kind of layer. The worker's limits are set by then."""
        return self.platform.get_attn_backend(spec, device=self.device)

    def get_static_shapes(self, backends: Sequence[accel.AttentionBackend]) -> StaticShapes | None:
        """A hook, for a device that compiles each shape."""
        return None

    def _limit_length(self, asked: int | None, most: int) -> int:
        return most if asked is None else validate.integer("max_model_len", asked, most=most)


def checked_platform(platform: object) -> accel.OmniPlatform:
    if platform is None:
        return accel.get_platform()
    if not isinstance(platform, accel.OmniPlatform):
        raise accel.InvalidInputError(f"platform must be from accel.get_platform, got {platform!r}")
    return platform


def checked_ids(name: str, ids: Any, vocabulary: int) -> list[int]:
    values = host_integers(name, ids)
    if bad := [value for value in values if not 0 <= value < vocabulary]:
        raise accel.InvalidInputError(
            f"{name} holds {bad[0]}; this model's tokens run from 0 to {vocabulary - 1}"
        )
    return values
