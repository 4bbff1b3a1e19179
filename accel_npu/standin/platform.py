"""What `ACCEL_SIMULATE=npu` loads: the real platform, on the stand-in."""

import torch

from accel import PlatformError
from accel.plugin import Device, settings
from accel_npu import standin
from accel_npu.device.machine import UNKNOWN_CANN, cann_release
from accel_npu.platform import NpuPlatform
from accel_npu.standin.device import DEFAULT_CANN


class StandInPlatform(NpuPlatform):
    def __init__(self) -> None:
        cann = settings.simulated()[1] or DEFAULT_CANN
        if cann_release(cann) is None and cann.lower() != UNKNOWN_CANN:
            raise PlatformError(
                f"ACCEL_SIMULATE names the CANN version {cann!r}; write npu, or npu:8.2.RC1"
            )
        standin.install(cann)
        super().__init__()

    def get_torch_device(self, device: Device = None) -> torch.device:
        self._any_index(device)
        return torch.device("cpu")
