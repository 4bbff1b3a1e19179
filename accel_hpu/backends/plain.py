"""The core's two backends, fitted to Gaudi."""

from accel.attn.host_reference import HostReferenceBackend
from accel.attn.portable import PortableBackend

BLOCK_SIZE = 128


class HpuSdpa(PortableBackend):
    _default_block_size = BLOCK_SIZE


class HostReference(HostReferenceBackend):
    _default_block_size = BLOCK_SIZE
