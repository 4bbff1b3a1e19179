"""nvidia-ml-py, for a list of made-up cards."""

from dataclasses import dataclass
from types import SimpleNamespace

GIB = 1 << 30
RESERVED = 400 << 20


@dataclass(frozen=True)
class Gpu:
    name: str = "NVIDIA H100"
    capability: tuple = (9, 0)
    uuid: str = "GPU-0a1b2c3d-0000-4000-8000-000000000000"
    memory: int = 80 * GIB
    slices: tuple | None = None
    island: int | None = None  # cards of one island are joined by NVLink


class Nvml:
    NVML_P2P_CAPS_INDEX_NVLINK, NVML_P2P_STATUS_OK, NVML_P2P_STATUS_NOT_SUPPORTED = 2, 0, 5
    nvmlMemory_v2 = 0x02000028

    class NVMLError(Exception):
        pass

    def __init__(self, gpus):
        self._gpus, self.users = gpus, 0

    def nvmlInit(self):
        if not self._gpus:
            raise self.NVMLError("Driver Not Loaded")
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount(self):
        assert self.users
        return len(self._gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._gpus[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self._one([gpu for gpu in self._gpus if gpu.uuid == uuid], "Not Found")

    def nvmlDeviceGetName(self, handle):
        return handle.name

    def nvmlDeviceGetUUID(self, handle):
        return handle.uuid

    def nvmlDeviceGetCudaComputeCapability(self, handle):
        return self._one([handle.capability] * (handle in self._gpus), "Invalid Argument")

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        if handle.slices is not None:
            raise self.NVMLError("Insufficient Permissions")
        reserved = {"reserved": RESERVED} if version == self.nvmlMemory_v2 else {}
        return SimpleNamespace(total=handle.memory + RESERVED, **reserved)

    def nvmlDeviceGetMigMode(self, handle):
        return self._one([[1, 1]] * (handle.slices is not None), "Not Supported")

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        return self._one(handle.slices[index:][:1], "Not Found")

    def nvmlDeviceGetP2PStatus(self, first, second, kind):
        assert kind == self.NVML_P2P_CAPS_INDEX_NVLINK and first != second
        is_linked = first.island is not None and first.island == second.island
        return self.NVML_P2P_STATUS_OK if is_linked else self.NVML_P2P_STATUS_NOT_SUPPORTED

    def _one(self, found, complaint):
        if not found:
            raise self.NVMLError(complaint)
        return found[0]
