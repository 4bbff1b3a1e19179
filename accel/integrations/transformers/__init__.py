"""`attn_implementation="accel"` for unmodified transformers models."""

from accel.errors import UnsupportedError

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise UnsupportedError(
        f"this needs transformers 5.17 or later ({error}); install accel's `transformers` extra"
    ) from error

from accel.integrations.transformers import guards
from accel.integrations.transformers.calls import attend, make_mask
from accel.integrations.transformers.records import record

__all__ = ["record", "register"]


def register() -> None:
    """Make the name "accel" known to transformers. Calling it again does nothing."""
    AttentionInterface.register(guards.NAME, attend)
    # Without a mask function, transformers silently passes no mask, padding or not.
    AttentionMaskInterface.register(guards.NAME, make_mask)
    guards.install()
