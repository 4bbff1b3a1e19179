"""The class paths that version 0.1 handed out for `TORCH_SDPA` and `REFERENCE`."""

from accel_npu.backends.fallback import AscendReferenceBackend
from accel_npu.backends.fallback import AscendSdpaBackend as AscendPortableBackend

__all__ = ["AscendPortableBackend", "AscendReferenceBackend"]
