"""`ASCEND_FIA`: prefill, with or without a cached prefix, and decode, mixed in one call."""

from accel_npu.backends.fia.backend import FiaBackend

__all__ = ["FiaBackend"]
