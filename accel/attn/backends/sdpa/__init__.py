"""`TORCH_SDPA`: every valid spec, on torch's own operators, in memory linear in the tokens."""

from accel.attn.backends.sdpa.backend import SdpaBackend

__all__ = ["SdpaBackend"]
