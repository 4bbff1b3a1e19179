"""`ASCEND_FUSION`: encoders, dense masks, gradients, float32 and unusual head sizes."""

from accel_npu.backends.fusion.backend import FusionBackend

__all__ = ["FusionBackend"]
