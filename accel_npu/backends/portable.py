"""The core's two backends, as they run on Ascend."""

from accel.attn.host_reference import HostReferenceBackend
from accel.attn.portable import PortableBackend

from accel_npu.backends.base import AscendBackend


class AscendPortableBackend(PortableBackend, AscendBackend):
    """Plain arithmetic: torch's fused call would only lead back to the vendor's operators."""


class AscendReferenceBackend(HostReferenceBackend, AscendBackend):
    pass
