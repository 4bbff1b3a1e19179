"""One kind of attention layer: everything about it that can rule a kernel out."""

import enum
from dataclasses import dataclass, fields

import torch

from accel.errors import InvalidInputError
from accel.utils import validate

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
MAX_SIZE = 2**20  # of a head, of a block, and of the count of heads


class AttentionType(enum.StrEnum):
    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_DECODER = "encoder_decoder"


class Layout(enum.StrEnum):
    DENSE = "dense"
    PACKED = "packed"
    PAGED = "paged"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(text: object) -> torch.dtype:
    """Reads `bf16` and `bfloat16` alike."""
    for short, dtype in DTYPES.items():
        if str(text).strip().lower() in (short, dtype_name(dtype), str(dtype)):
            return dtype
    raise InvalidInputError(f"dtype must be one of {', '.join(DTYPES)}, got {text!r}")


@dataclass(frozen=True, init=False)
class AttentionSpec:
    """Frozen and hashable. Defaults are filled in, so equal layers give equal specs."""

    attn_type: AttentionType
    layout: Layout
    num_heads: int
    num_kv_heads: int
    head_size: int
    value_head_size: int
    dtype: torch.dtype
    scale: float
    window: int | None
    softcap: float | None
    has_mask: bool
    has_sinks: bool
    return_lse: bool
    requires_grad: bool
    block_size: int | None

    def __init__(
        self,
        *,
        attn_type: AttentionType | str,
        layout: Layout | str,
        num_heads: int,
        head_size: int,
        dtype: torch.dtype,
        num_kv_heads: int | None = None,
        value_head_size: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        has_mask: bool = False,
        has_sinks: bool = False,
        return_lse: bool = False,
        requires_grad: bool = False,
        block_size: int | None = None,
    ) -> None:
        def size(name: str, value: int | None, default: int | None = None) -> int | None:
            return default if value is None else validate.integer(name, value, most=MAX_SIZE)

        num_heads = validate.integer("num_heads", num_heads, most=MAX_SIZE)
        head_size = validate.integer("head_size", head_size, most=MAX_SIZE)
        vars(self).update(
            attn_type=validate.member("attn_type", attn_type, AttentionType),
            layout=validate.member("layout", layout, Layout),
            num_heads=num_heads,
            num_kv_heads=size("num_kv_heads", num_kv_heads, num_heads),
            head_size=head_size,
            value_head_size=size("value_head_size", value_head_size, head_size),
            dtype=dtype,
            scale=head_size**-0.5 if scale is None else validate.real("scale", scale),
            window=None if window is None else validate.integer("window", window),
            softcap=None if softcap is None else validate.real("softcap", softcap, positive=True),
            has_mask=validate.flag("has_mask", has_mask),
            has_sinks=validate.flag("has_sinks", has_sinks),
            return_lse=validate.flag("return_lse", return_lse),
            requires_grad=validate.flag("requires_grad", requires_grad),
            block_size=size("block_size", block_size),
        )
        self._check_combination()

    def _check_combination(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or self.dtype not in DTYPES.values():
            known = ", ".join(map(str, DTYPES.values()))
            raise InvalidInputError(f"dtype must be one of {known}, got {self.dtype!r}")
        if self.num_heads % self.num_kv_heads:
            raise InvalidInputError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.window is not None and self.is_cross:
            raise InvalidInputError(
                f"window={self.window} has no meaning for attn_type='encoder_decoder'; leave it out"
            )
        for name, layout in (
            ("has_mask", Layout.DENSE),
            ("requires_grad", Layout.DENSE),
            ("block_size", Layout.PAGED),
        ):
            if getattr(self, name) and self.layout is not layout:
                raise InvalidInputError(
                    f"{name}={getattr(self, name)} needs layout='{layout}', got '{self.layout}'"
                )

    @property
    def is_causal(self) -> bool:
        return self.attn_type is AttentionType.DECODER

    @property
    def is_cross(self) -> bool:
        return self.attn_type is AttentionType.ENCODER_DECODER

    @property
    def group_size(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    def __str__(self) -> str:
        words = [
            f"{self.layout} {self.attn_type} {dtype_name(self.dtype)}",
            f"heads={self.num_heads}/{self.num_kv_heads}",
            f"head_size={self.head_size}",
        ]
        defaults = {"value_head_size": self.head_size, "scale": self.head_size**-0.5}
        shown = {"layout", "attn_type", "dtype", "num_heads", "num_kv_heads", "head_size"}
        for name in (field.name for field in fields(self) if field.name not in shown):
            value = getattr(self, name)
            if value is not False and value != defaults.get(name):
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)
