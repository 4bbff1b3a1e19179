"""The core's two backends, as they run on Ascend."""

from accel.plugin import AttentionImpl, AttentionMetadata, HostReferenceBackend, SdpaBackend
from accel_npu.backends.base import AscendBackend


class AscendSdpaBackend(SdpaBackend, AscendBackend):
    """Plain arithmetic: torch's fused call would only lead back to the vendor's operators."""

    capabilities = SdpaBackend.capabilities

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return self.uncapturable(super().build_varlen(metadata))


class AscendReferenceBackend(HostReferenceBackend, AscendBackend):
    capabilities = HostReferenceBackend.capabilities

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return self.uncapturable(super().build_varlen(metadata))
