"""One kind of attention layer: everything about it that can rule a kernel out."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from accel.errors import InvalidInputError
from accel.utils import validate

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
KV_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
MATMUL_DTYPES = {"fp8": torch.float8_e4m3fn}
SPARSE_BLOCKS = (64, 128)
MAX_SIZE = 2**20  # of a head, of a block, and of the count of heads


class AttentionType(enum.StrEnum):
    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_DECODER = "encoder_decoder"


class Layout(enum.StrEnum):
    DENSE = "dense"
    PACKED = "packed"
    PAGED = "paged"


# A field that is set, another field, and the values that the other may then have.
_NEEDS: tuple[tuple[str, str, tuple[object, ...]], ...] = (
    ("requires_grad", "layout", (Layout.DENSE,)),
    ("sparse_block", "layout", (Layout.DENSE,)),
    ("block_size", "layout", (Layout.PAGED,)),
    ("kv_dtype", "layout", (Layout.PAGED,)),
    ("has_spans", "layout", (Layout.PACKED, Layout.PAGED)),
    ("has_spans", "attn_type", (AttentionType.DECODER,)),
    ("chunk", "attn_type", (AttentionType.DECODER,)),
    ("window_in_spans", "has_spans", (True,)),
)


def _literal(value: object) -> str:
    return f"'{value}'" if isinstance(value, str) else str(value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(
    text: object, name: str = "dtype", choices: Mapping[str, torch.dtype] = DTYPES
) -> torch.dtype:
    """Reads `bf16` and `bfloat16` alike."""
    for short, dtype in choices.items():
        if str(text).strip().lower() in (short, dtype_name(dtype), str(dtype)):
            return dtype
    raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, got {text!r}")


def with_dtypes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's arguments, in which each dtype that was given by name is parsed."""
    choices = {"dtype": DTYPES, "kv_dtype": KV_DTYPES, "matmul_dtype": MATMUL_DTYPES}
    named = {name: text for name in choices if (text := fields.get(name)) is not None}
    return {**fields, **{name: parse_dtype(x, name, choices[name]) for name, x in named.items()}}


def checked_dtype(name: str, value: object, choices: Mapping[str, torch.dtype]) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in choices.values():
        known = ", ".join(map(str, choices.values()))
        raise InvalidInputError(f"{name} must be one of {known}, got {value!r}")
    return value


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
    # A spec that was pickled before a field existed finds its default here.
    kv_dtype: torch.dtype | None = None
    matmul_dtype: torch.dtype | None = None
    latent: bool = False
    has_key_indices: bool = False
    has_spans: bool = False
    window_in_spans: bool = False
    chunk: int | None = None
    has_alibi: bool = False
    sparse_block: int | None = None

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
        kv_dtype: torch.dtype | None = None,
        matmul_dtype: torch.dtype | None = None,
        latent: bool = False,
        has_key_indices: bool = False,
        has_spans: bool = False,
        window_in_spans: bool = False,
        chunk: int | None = None,
        has_alibi: bool = False,
        sparse_block: int | None = None,
    ) -> None:
        def size(name: str, value: int | None, default: int | None = None) -> int | None:
            return default if value is None else validate.integer(name, value, most=MAX_SIZE)

        def narrow(name: str, value: object, choices: Mapping[str, torch.dtype]) -> object:
            return None if value is None else checked_dtype(name, value, choices)

        num_heads = validate.integer("num_heads", num_heads, most=MAX_SIZE)
        head_size = validate.integer("head_size", head_size, most=MAX_SIZE)
        vars(self).update(
            attn_type=validate.member("attn_type", attn_type, AttentionType),
            layout=validate.member("layout", layout, Layout),
            num_heads=num_heads,
            num_kv_heads=size("num_kv_heads", num_kv_heads, num_heads),
            head_size=head_size,
            value_head_size=size("value_head_size", value_head_size, head_size),
            dtype=checked_dtype("dtype", dtype, DTYPES),
            scale=head_size**-0.5 if scale is None else validate.real("scale", scale),
            window=None if window is None else validate.integer("window", window),
            softcap=None if softcap is None else validate.real("softcap", softcap, positive=True),
            has_mask=validate.flag("has_mask", has_mask),
            has_sinks=validate.flag("has_sinks", has_sinks),
            return_lse=validate.flag("return_lse", return_lse),
            requires_grad=validate.flag("requires_grad", requires_grad),
            block_size=size("block_size", block_size),
            kv_dtype=narrow("kv_dtype", kv_dtype, KV_DTYPES),
            matmul_dtype=narrow("matmul_dtype", matmul_dtype, MATMUL_DTYPES),
            latent=validate.flag("latent", latent),
            has_key_indices=validate.flag("has_key_indices", has_key_indices),
            has_spans=validate.flag("has_spans", has_spans),
            window_in_spans=validate.flag("window_in_spans", window_in_spans),
            chunk=None if chunk is None else validate.integer("chunk", chunk),
            has_alibi=validate.flag("has_alibi", has_alibi),
            sparse_block=size("sparse_block", sparse_block),
        )
        self._check_combination()

    def _check_combination(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise InvalidInputError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.window is not None and self.is_cross:
            raise InvalidInputError(
                f"window={self.window} has no meaning for attn_type='encoder_decoder'; leave it out"
            )
        if self.latent and self.value_head_size > self.head_size:
            raise InvalidInputError(
                f"value_head_size ({self.value_head_size}) is over head_size ({self.head_size}), "
                "but a latent value is the first columns of its key"
            )
        if self.sparse_block not in (None, *SPARSE_BLOCKS):
            raise InvalidInputError(f"sparse_block must be 64 or 128, got {self.sparse_block}")
        if self.has_mask and self.is_cross and self.layout is not Layout.DENSE:
            raise InvalidInputError(
                "has_mask=True needs layout='dense' for attn_type='encoder_decoder': "
                f"a {self.layout} mask is among a sequence's own queries"
            )
        for name, other, allowed in _NEEDS:
            if getattr(self, name) and getattr(self, other) not in allowed:
                raise InvalidInputError(
                    f"{name}={getattr(self, name)} needs {other}="
                    f"{' or '.join(map(_literal, allowed))}, got {_literal(getattr(self, other))}"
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
                text = dtype_name(value) if isinstance(value, torch.dtype) else value
                words.append(name if value is True else f"{name}={text}")
        return " ".join(words)
