"""A stand-in for torch_npu on CPU tensors. It shares no code with accel's backends.

It computes what the vendor documents from the arguments that it is given, and rejects what the
vendor says that the device rejects. It is for testing, and never a fallback.
"""

from accel_npu.standin.library import install, remove
from accel_npu.standin.meter import watch

__all__ = ["install", "remove", "watch"]
