"""The core's two backends, as they run on Ascend."""

import logging
from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import (
    AttentionImpl,
    AttentionMetadata,
    HostReferenceBackend,
    Machine,
    SdpaBackend,
)
from accel_npu.backends.base import AscendBackend
from accel_npu.device.machine import lacks_bfloat16

logger = logging.getLogger("accel")


class AscendSdpaBackend(SdpaBackend, AscendBackend):
    """Plain arithmetic: torch's fused call would only lead back to the vendor's operators."""

    capabilities = SdpaBackend.capabilities

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        if spec.dtype is torch.bfloat16 and lacks_bfloat16(machine.device_name):
            _warn_of_bfloat16(machine.device_name)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return self.uncapturable(super().build_varlen(metadata))


class AscendReferenceBackend(HostReferenceBackend, AscendBackend):
    capabilities = HostReferenceBackend.capabilities

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return self.uncapturable(super().build_varlen(metadata))


@cache
def _warn_of_bfloat16(chip: str) -> None:
    logger.warning("%s has no bfloat16, so CANN may refuse these tensors; use float16", chip)
