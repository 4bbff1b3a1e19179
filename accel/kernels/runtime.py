"""What our kernels need from a device, beyond torch's tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from accel.utils.index import Ints

Fill = Callable[[Ints], None]


class Target(NamedTuple):
    """The chip, as Triton's compiler and the tile tables see it."""

    backend: str  # Triton's name for the vendor
    arch: Any  # in that backend's terms, such as a compute capability times ten
    warp_size: int
    sms: int
    shared_bytes: int  # that one CTA may use
    has_tensor_cores: bool = True
    multiplies_from_shared: bool = False  # so a tile of keys stays there during its product


class DeviceRuntime:
    """One device's streams, through `torch.<device>`. A vendor overrides what it can do faster.

    A stream is its raw handle.
    """

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    def current_stream(self) -> int:
        stream = self._module.current_stream(self.device)
        return int(stream.native_handle)

    def is_capturing(self) -> bool:
        return bool(self._module.is_current_stream_capturing())

    def is_current(self) -> bool:
        return bool(self._module.current_device() == self.device.index)

    def as_current(self) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = self._module.device(self.device.index)
        return guard

    def wait_for(self, stream: int, tensor: torch.Tensor) -> None:
        """Orders the current stream after another, and keeps `tensor` alive for its work."""
        module, device = self._module, self.device
        other = module.ExternalStream(stream, device) if stream else module.default_stream(device)
        current = module.current_stream(device)
        current.wait_stream(other)
        tensor.record_stream(current)

    def upload(self, fill: Fill, count: int, tensor: torch.Tensor, stream: int) -> None:
        """Has `fill` write `count` ints, and queues their copy to the start of `tensor`."""
        staged = torch.empty(count, dtype=torch.int32, pin_memory=True)
        fill(staged.numpy())
        tensor[:count].copy_(staged, non_blocking=True)


class InterpreterRuntime(DeviceRuntime):
    """For CPU tensors, on which Triton's interpreter runs the kernels."""

    def current_stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def is_current(self) -> bool:
        return True

    def upload(self, fill: Fill, count: int, tensor: torch.Tensor, stream: int) -> None:
        fill(tensor.numpy()[:count])
