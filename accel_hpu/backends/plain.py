"""The core's two backends, fitted to Gaudi."""

from accel.plugin import HostReferenceBackend, SdpaBackend

BLOCK_SIZE = 128


class HpuSdpa(SdpaBackend):
    default_block_size = BLOCK_SIZE


class HostReference(HostReferenceBackend):
    default_block_size = BLOCK_SIZE
