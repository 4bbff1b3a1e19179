"""`TORCH_SDPA`: every valid spec, on torch's own operators, in memory linear in the tokens."""

from accel.attn.portable.backend import PortableBackend

__all__ = ["PortableBackend"]
