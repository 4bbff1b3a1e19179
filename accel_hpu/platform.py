"""The Gaudi platform. A process holds one card, and its tensors all live on `hpu:0`."""

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import torch

from accel import AttentionSpec, InvalidInputError, OmniPlatform, PlatformError
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    DeviceEvent,
    Machine,
    Package,
    disable_pinning,
    one_line,
)
from accel_hpu.backends.attention import HpuAttention
from accel_hpu.backends.plain import HostReference, HpuSdpa
from accel_hpu.backends.writes import Writes
from accel_hpu.device import bridge, cards

MODULE_ID = "HLS_MODULE_ID"  # the card that the bridge will open


class HpuPlatform(OmniPlatform):
    name = "hpu"
    dist_backend = "hccl"
    fp8_chips = "GAUDI[23]"
    op_providers: ClassVar[Mapping[str, str]] = {"habana": "accel_hpu.ops"}

    def __init__(
        self, found: Sequence[cards.Card] | None = None, tensor_device: str = "hpu:0"
    ) -> None:
        self._bridge = bridge.load()
        found = cards.scan() if found is None else found
        if not found:
            raise PlatformError(cards.why_none())
        self._cards, self._tensor_device = cards.visible(found), torch.device(tensor_device)
        disable_pinning("hpu")  # the bridge drains its queue before it copies pinned memory
        Writes(self._cards[0].name, self._bridge.is_lazy).register(self._tensor_device.type)
        self._chosen = self._launchers_choice()

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return HpuAttention, HpuSdpa, HostReference

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        packages = (Package(bridge.DISTRIBUTION),)
        return {
            name.lower(): Machine(platform=cls.name, device_name=name, packages=packages)
            for name in ("GAUDI2", "GAUDI3")
        }

    def get_torch_device(self, device: Device = None) -> torch.device:
        self._check_is_own(device)
        return self._tensor_device

    def set_device(self, device: Device) -> None:
        index = self.device_index(device)
        if self._chosen is not None or self._bridge.hpu.is_initialized():
            return self._check_is_own(index)  # the bridge would keep its card and say nothing
        self._list_modules()
        try:
            self._bridge.hpu.set_device(index)
        except AssertionError as error:
            raise PlatformError(f"cannot choose device {index}: {one_line(error)}") from error
        self._chosen = index

    def get_device_count(self) -> int:
        return len(self._cards)

    def get_device_name(self, device: Device = None) -> str:
        return self._cards[self.device_index(device)].name

    def get_device_version(self, device: Device = None) -> str | None:
        self.device_index(device)
        # Without the package's record: what the bridge calls a capability is the driver's version.
        return bridge.version() or self._bridge.hpu.get_device_capability() or None

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        """The modules of one server are wired each to each."""
        chosen = [self._cards[index] for index in self.device_indices(devices)]
        return len(chosen) <= 1 or all(
            card.module is not None and card.name in cards.NAMES.values() for card in chosen
        )

    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        index = self.device_index(device)
        monitored = _monitored_memory(self._cards[index])
        if index != self.current_device_index():
            if monitored is None:
                raise PlatformError(
                    f"the memory of device {index}, which this process does not hold, can be read "
                    "only through habana-pyhlml; install the hpu extra"
                )
            return monitored
        # The allocator takes its whole pool at once, so only the pool knows what is free.
        free, pool = self._bridge.hpu.mem_get_info()
        return free, monitored[1] if monitored else pool

    def get_device_total_memory(self, device: Device = None) -> int:
        monitored = _monitored_memory(self._cards[self.device_index(device)])
        return (monitored or self.get_device_memory(device))[1]

    def empty_cache(self) -> None:
        """The bridge never gives its pool back."""

    def synchronize(self, device: Device = None) -> None:
        self._check_is_own(device)
        self._bridge.flush()
        self._bridge.hpu.synchronize()

    def record_device_event(self, device: Device = None) -> DeviceEvent:
        self._check_is_own(device)
        self._bridge.flush()
        event: DeviceEvent = self._bridge.hpu.Event()
        event.record()  # type: ignore[attr-defined]
        return event

    def supports_torch_inductor(self) -> bool:
        return False

    def supports_float64(self) -> bool:
        return False

    def get_omni_ar_worker_cls(self) -> str:
        return "accel_hpu.worker.HpuARWorker"

    def get_omni_generation_worker_cls(self) -> str:
        return "accel_hpu.worker.HpuGenerationWorker"

    def get_default_ir_op_priority(self) -> dict[str, list[str]]:
        """The bridge has no kernel for the gate."""
        return super().get_default_ir_op_priority() | {"silu_and_mul": ["native"]}

    def kernel_packages(self) -> tuple[Package, ...]:
        return (Package(bridge.DISTRIBUTION, bridge.version() or "unknown"),)

    def current_device_index(self) -> int:
        return self._chosen or 0

    def device_index(self, device: Device) -> int:
        is_tensors = isinstance(device, torch.device) and device == self._tensor_device
        return super().device_index(None if is_tensors else device)

    def _launchers_choice(self) -> int | None:
        """The device that a launcher chose before accel was loaded, if one did."""
        preset, rank = (os.environ.get(name, "").strip() for name in (MODULE_ID, "LOCAL_RANK"))
        # With no list of modules, importing the bridge takes the local rank for a module id.
        is_rank = preset == rank and rank in map(str, range(len(self._cards)))
        if is_rank and not self._bridge.hpu.is_initialized() and self._list_modules():
            os.environ[MODULE_ID] = preset = str(self._cards[int(rank)].module)
        modules = [str(card.module) for card in self._cards]
        return modules.index(preset) if preset in modules else None

    def _list_modules(self) -> bool:
        """Tells the bridge the modules of a part of a server, which it cannot find by itself."""
        modules = [card.module for card in self._cards]
        is_part = 1 < len(modules) < cards.MAX_MODULES and None not in modules
        if is_needed := is_part and cards.VISIBLE_MODULES not in os.environ:
            os.environ[cards.VISIBLE_MODULES] = ",".join(map(str, modules))
        return is_needed

    def _check_is_own(self, device: Device) -> None:
        index, own = self.device_index(device), self.current_device_index()
        if index != own:
            raise InvalidInputError(
                f"a process holds one Gaudi card, and this one has device {own}, not {index}; "
                f"call set_device({index}) before anything else, in a process of its own"
            )


def _monitored_memory(card: cards.Card) -> tuple[int, int] | None:
    """`(free, total)` from the management library, which does not open the card."""
    try:
        hlml = importlib.import_module("pyhlml")
        hlml.hlmlInit()  # never shut down, as that would end it for its other users too
        memory = hlml.hlmlDeviceGetMemoryInfo(hlml.hlmlDeviceGetHandleByPCIBusID(card.pci_address))
    except Exception:  # optional, and its native half may be missing
        return None
    return int(memory.free), int(memory.total)
