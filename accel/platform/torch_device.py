"""A platform for any device that has a module like `torch.cuda`."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import permutations
from typing import Any, ClassVar

import torch

from accel.attn.backends.reference import ReferenceBackend
from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.backends.varlen.backend import capture_refusal
from accel.attn.backends.varlen.capture import Uncapturable
from accel.attn.descriptor import BatchDescriptor
from accel.attn.dispatch.select import BackendClass
from accel.attn.impl import AttentionImpl
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.machine import Machine
from accel.platform.base import OmniPlatform
from accel.platform.devices import Device, DeviceEvent


class GuardedSdpaBackend(SdpaBackend):
    """The fallback on a device with graphs, which cannot follow its updates."""

    capabilities = SdpaBackend.capabilities

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        impl, module = super().build_varlen(metadata), torch.get_device_module(self.device)
        is_capturing = getattr(module, "is_current_stream_capturing", None)
        if metadata.capacity is None or is_capturing is None:
            return impl
        return Uncapturable(impl, is_capturing, capture_refusal(self.name))


class TorchDevicePlatform(OmniPlatform):
    """A subclass sets `name`, `dist_backend` and `device_type`, and has every query answered.

    Attributes:
        device_type: of its tensors, and so the name of its module in `torch`.
    """

    device_type: ClassVar[str]

    @cached_property
    def device_module(self) -> Any:
        return getattr(torch, self.device_type)

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return GuardedSdpaBackend, ReferenceBackend

    def get_torch_device(self, device: Device = None) -> torch.device:
        return torch.device(self.device_type, self.device_index(device))

    def set_device(self, device: Device) -> None:
        self.device_module.set_device(self.device_index(device))

    def current_device_index(self) -> int:
        """Asking before the runtime has started would start it."""
        module = self.device_module
        return int(module.current_device()) if module.is_initialized() else 0

    def get_device_count(self) -> int:
        return int(self.device_module.device_count())

    def get_device_name(self, device: Device = None) -> str:
        return str(self.device_module.get_device_name(self.device_index(device)))

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        """As far as torch knows: each can reach the others' memory."""
        pairs = permutations(self.device_indices(devices), 2)
        return all(self.device_module.can_device_access_peer(*pair) for pair in pairs)

    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        free, total = self.device_module.mem_get_info(self.device_index(device))
        return int(free), int(total)

    def empty_cache(self) -> None:
        self.device_module.empty_cache()

    def synchronize(self, device: Device = None) -> None:
        self.device_module.synchronize(self.device_index(device))

    def record_device_event(self, device: Device = None) -> DeviceEvent:
        stream = self.device_module.current_stream(self.device_index(device))
        event: DeviceEvent = stream.record_event()
        return event
