"""What a platform says of its devices: which there are, their memory, and what they can do."""

import functools
import inspect
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Protocol

import torch

from accel.errors import InvalidInputError, UnsupportedError
from accel.machine import DeviceCapability
from accel.platform import plugins
from accel.utils import validate

Device = int | str | torch.device | None
# What vLLM and vLLM-Omni call the `device` argument of these methods.
UPSTREAM_KEYWORDS = {"get_torch_device": "local_rank"} | dict.fromkeys(
    (
        *("get_device_name", "get_device_capability", "get_device_total_memory"),
        *("get_device_uuid", "num_compute_units", "is_integrated_gpu"),
    ),
    "device_id",
)


class DeviceEvent(Protocol):
    def query(self) -> bool:
        """Whether the work queued before the event is done."""

    def synchronize(self) -> None:
        """Wait until it is."""


class DeviceQueries(ABC):
    """The part of `OmniPlatform` that knows nothing of attention.

    Attributes:
        fp8_chips: a pattern for the start of the names of devices that multiply 8-bit floats.
        compute_units_field: the device property that counts SMs, or their like.
    """

    name: ClassVar[str]
    fp8_chips: ClassVar[str | None] = None
    compute_units_field: ClassVar[str] = "multi_processor_count"
    _why_hidden: Callable[[], str] | None = None  # set by detection

    def __init_subclass__(cls, **options: Any) -> None:
        """Every override takes the upstream keyword, though its author never heard of it."""
        super().__init_subclass__(**options)
        for name, keyword in UPSTREAM_KEYWORDS.items():
            method = inspect.getattr_static(cls, name)
            if inspect.isfunction(method) and getattr(method, "_taker", None) is not method:
                setattr(cls, name, _taking(keyword, method))

    @functools.cached_property  # unlike a property, a plugin may assign to it
    def device_module(self) -> Any:
        """The platform's `torch.cuda`. The defaults here ask it, where it has the function."""
        return getattr(torch, self.name, None) or torch.get_device_module(self.get_torch_device())

    # Devices

    @abstractmethod
    def get_torch_device(self, device: Device = None) -> torch.device:
        """Where tensors go."""

    @abstractmethod
    def set_device(self, device: Device) -> None:
        """Make a device the current one."""

    @abstractmethod
    def get_device_count(self) -> int: ...

    @abstractmethod
    def get_device_name(self, device: Device = None) -> str: ...

    def get_device_capability(self, device: Device = None) -> DeviceCapability | None:
        """The compute capability, where the vendor has such a thing."""
        self.device_index(device)
        return None

    def has_device_capability(
        self, capability: tuple[int, int] | int, device_id: Device = None
    ) -> bool:
        """Whether it is at least `(8, 9)`, which may also be written `89`."""
        least, own = _capability(capability), self.get_device_capability(device_id)
        return own is not None and own >= least

    def is_device_capability_family(
        self, capability: tuple[int, int] | int, device_id: Device = None
    ) -> bool:
        """Whether the major number is the same: `100` stands for any 10.x."""
        family, own = _capability(capability), self.get_device_capability(device_id)
        return own is not None and own.major == family.major

    def get_device_uuid(self, device: Device = None) -> str | None:
        uuid = self._property(device, "uuid")
        return None if uuid is None else str(uuid)

    def num_compute_units(self, device: Device = None) -> int | None:
        """SMs, compute units or cores; `None` if the vendor's library does not say."""
        count = self._property(device, self.compute_units_field)
        return None if count is None else int(count)

    def is_integrated_gpu(self, device: Device = None) -> bool:
        """Whether it is a GPU that shares the host's memory."""
        return any(self._property(device, name) for name in ("is_integrated", "is_integrated_gpu"))

    def get_device_version(self, device: Device = None) -> str | None:
        """The version of the vendor's runtime, if there is one."""
        self.device_index(device)
        return None

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        """Whether each pair of these devices (by default, all) has a direct fast link."""
        return len(self.device_indices(devices)) <= 1

    # Visibility

    @functools.cached_property
    def device_control_env_var(self) -> str | None:
        """The variable that selects the visible devices, if there is one."""
        is_listed = self.name in plugins.installed()
        return plugins.declared(self.name, "VISIBLE_DEVICES") if is_listed else None

    def set_device_control_env_var(self, devices: str | int | None) -> None:
        """For processes that are started later. `None` sets it empty."""
        if not isinstance(devices, str | None):
            devices = validate.integer("devices", devices, least=0)
        if (variable := self.device_control_env_var) is None:
            raise UnsupportedError(f"the {self.name} platform has no variable that selects devices")
        os.environ[variable] = "" if devices is None else str(devices)

    def unset_device_control_env_var(self) -> None:
        if (variable := self.device_control_env_var) is not None:
            os.environ.pop(variable, None)

    def device_id_to_physical_device_id(self, device_id: Device) -> int:
        """The index that the device would have if none were hidden."""
        return listed_index(self.device_control_env_var, self.device_index(device_id))

    # Memory and order

    @abstractmethod
    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        """`(free, total)`, in bytes."""

    def get_free_memory(self, device: Device = None) -> int:
        return self.get_device_memory(device)[0]

    def get_device_total_memory(self, device: Device = None) -> int:
        return self.get_device_memory(device)[1]

    def get_current_memory_usage(self, device: Device = None) -> int:
        """The bytes in this process's tensors; on the host, all of its resident memory."""
        target = self.get_torch_device(device)
        if allocated := getattr(self.device_module, "memory_allocated", None):
            return int(allocated(target))
        import psutil  # importing accel does not pay for it

        return psutil.Process().memory_info().rss

    def memory_reserved(self, device: Device = None) -> int:
        """The bytes that torch's caching allocator holds, used or not; 0 without one."""
        target = self.get_torch_device(device)
        reserved = getattr(self.device_module, "memory_reserved", None)
        return int(reserved(target)) if reserved else 0

    @abstractmethod
    def empty_cache(self) -> None:
        """Give torch's unused memory back to the device."""

    @abstractmethod
    def synchronize(self, device: Device = None) -> None: ...

    @abstractmethod
    def record_device_event(self, device: Device = None) -> DeviceEvent:
        """An event that completes when the work queued so far has."""

    def is_current_stream_capturing(self) -> bool:
        return bool(getattr(self.device_module, "is_current_stream_capturing", bool)())

    def manual_seed_all(self, seed: int) -> None:
        """Seeds the generator of each of the platform's devices."""
        seed = validate.integer("seed", seed, least=-(2**63), most=2**64 - 1)
        getattr(self.device_module, "manual_seed_all", torch.manual_seed)(seed)

    def create_autocast_context(
        self, *, device_type: str, dtype: torch.dtype, enabled: bool = True
    ) -> AbstractContextManager[Any]:
        """If not `enabled`, it leaves any outer autocast as it is."""
        if not validate.flag("enabled", enabled):
            return nullcontext()
        try:
            return torch.autocast(device_type, dtype)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"there is no autocast to {dtype!r} on {device_type!r}: {error}"
            ) from error

    # Capabilities

    def supports_torch_inductor(self) -> bool:
        return True

    def supports_float64(self) -> bool:
        return True

    @functools.cached_property
    def supported_dtypes(self) -> list[torch.dtype]:
        """For a model's weights, the usual one first."""
        has_bfloat16 = getattr(self.device_module, "is_bf16_supported", lambda: True)()
        return [torch.bfloat16] * bool(has_bfloat16) + [torch.float16, torch.float32]

    def supports_fp8(self) -> bool:
        """Whether the device multiplies 8-bit floats. An 8-bit cache does not need that."""
        return bool(self.fp8_chips and re.match(self.fp8_chips, self.get_device_name()))

    def is_fp8_fnuz(self) -> bool:
        return False

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.is_fp8_fnuz() else torch.float8_e4m3fn

    def is_pin_memory_available(self) -> bool:
        return self.get_torch_device().type != "cpu"

    def supports_cpu_offload(self) -> bool:
        """Whether weights may wait on the host between uses."""
        return True

    # For subclasses

    def current_device_index(self) -> int:
        return 0

    def device_index(self, device: Device) -> int:
        """The checked index of a `device` argument."""
        if isinstance(device, str | torch.device):
            try:
                parsed = torch.device(device)
            except RuntimeError as error:
                raise self._no_device(f"device {device!r} is not a torch device") from error
            if parsed.type != self.get_torch_device().type:
                raise self._no_device(f"device '{parsed}' is not of the {self.name} platform")
            device = parsed.index
        if device is None:
            return self.current_device_index()
        index, count = validate.integer("device", device, least=0), self.get_device_count()
        if index >= count:
            raise self._no_device(
                f"device {index} does not exist; the {self.name} platform has {count}, from 0"
            )
        return index

    def _no_device(self, message: str) -> InvalidInputError:
        reason = self._why_hidden() if self._why_hidden else ""
        return InvalidInputError(f"{message}; {reason}" if reason else message)

    def device_indices(self, devices: Iterable[int] | None) -> list[int]:
        devices = range(self.get_device_count()) if devices is None else devices
        if not isinstance(devices, Iterable) or isinstance(devices, str):
            raise InvalidInputError(f"devices must be a list of indices, got {devices!r}")
        return sorted({self.device_index(device) for device in devices})

    def _property(self, device: Device, name: str) -> Any:
        index = self.device_index(device)
        properties = getattr(self.device_module, "get_device_properties", None)
        return getattr(properties(index), name, None) if properties else None


def listed_index(variable: str | None, index: int) -> int:
    """The index at this place of a variable's list, or the same one if it lists nothing."""
    listed = os.environ.get(variable, "").strip() if variable else ""
    if not listed or listed.lower() == "all":
        return index
    entry = "".join(listed.split(",")[index : index + 1]).strip()
    if not re.fullmatch("[0-9]{1,9}", entry):
        raise UnsupportedError(f"{variable}={listed!r} gives no index for device {index}")
    return int(entry)


def _capability(value: tuple[int, int] | int) -> DeviceCapability:
    if isinstance(value, tuple) and len(value) == 2:
        return DeviceCapability(*(validate.integer("capability", x, least=0) for x in value))
    return DeviceCapability(*divmod(validate.integer("capability", value, least=0), 10))


def _taking(keyword: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def taker(self: object, *arguments: Any, **options: Any) -> Any:
        if keyword not in options:
            return method(self, *arguments, **options)
        if arguments or "device" in options:
            raise InvalidInputError(f"give device or {keyword}, not both")
        return method(self, options.pop(keyword), **options)

    vars(taker)["_taker"] = taker
    return taker
