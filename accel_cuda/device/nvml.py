"""What NVIDIA's management library knows. Asking it starts no CUDA, so a later fork is safe."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from accel import DeviceCapability, PlatformError
from accel.plugin import one_line

DEVICE_NODES = Path("/dev")


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG slice of one."""

    uuid: str
    name: str
    capability: DeviceCapability
    total_memory: int
    slices: tuple["Card", ...] | None = None  # if MIG is on


def list_cards() -> list[Card] | None:
    """Every card, hidden or not, in PCI order. `None` if NVML cannot say."""
    try:
        with _library() as nvml:
            handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return [_whole_card(nvml, handle) for handle in handles]
    except PlatformError:
        return None


def has_gpu() -> bool:
    """Hidden or not, and whether or not its driver works."""
    cards = list_cards()
    return bool(count_nodes() if cards is None else cards)


def count_nodes() -> int:
    """The cards that the kernel knows, even if no library can reach them."""
    return len(list(DEVICE_NODES.glob("nvidia[0-9]*")))


def are_linked(cards: Sequence[Card]) -> bool:
    """Whether NVLink joins every pair."""
    with _library() as nvml:
        try:
            handles = [nvml.nvmlDeviceGetHandleByUUID(card.uuid) for card in cards]
            return all(
                nvml.nvmlDeviceGetP2PStatus(a, b, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                == nvml.NVML_P2P_STATUS_OK
                for a, b in combinations(handles, 2)
            )
        except nvml.NVMLError:  # how cards without NVLink, and slices, answer
            return False


@contextmanager
def _library() -> Iterator[Any]:
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        try:
            yield nvml
        finally:
            nvml.nvmlShutdown()
    except Exception as error:  # no package, no driver, or a card that has fallen off the bus
        raise PlatformError(
            f"NVML does not answer ({one_line(error)}); it needs nvidia-ml-py and NVIDIA's driver"
        ) from error


def _whole_card(nvml: Any, handle: object) -> Card:
    capability = DeviceCapability(*nvml.nvmlDeviceGetCudaComputeCapability(handle))
    try:
        is_sliced = nvml.nvmlDeviceGetMigMode(handle)[0]
    except nvml.NVMLError:  # a card without MIG
        is_sliced = False
    if not is_sliced:
        return Card(*_names(nvml, handle), capability, _total_memory(nvml, handle))
    slices = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError):  # a vacant place
            part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            slices.append(Card(*_names(nvml, part), capability, _total_memory(nvml, part)))
    # A container that is given a slice may not read the whole card's memory.
    memory = sum(part.total_memory for part in slices)
    return Card(*_names(nvml, handle), capability, memory, tuple(slices))


def _names(nvml: Any, handle: object) -> tuple[str, str]:
    texts = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    uuid, name = (text.decode() if isinstance(text, bytes) else text for text in texts)
    return uuid, name


def _total_memory(nvml: Any, handle: object) -> int:
    """Less what the driver reserves, as CUDA counts it."""
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        return int(memory.total - memory.reserved)
    except (nvml.NVMLError, AttributeError):  # an older driver or package
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
