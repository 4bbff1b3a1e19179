"""The kernel's arguments, as csrc/params.h lays them out."""

from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from typing import Any

import torch

from accel.attn.spec import AttentionSpec, Layout

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tensor(Structure):
    _fields_ = [
        *_fields(c_void_p, "data"),
        *_fields(c_int64, "block_stride row_stride head_stride stride"),
    ]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Tensor":
        strides = tensor.stride()
        return cls(tensor.data_ptr(), *(strides if len(strides) == 4 else (0, *strides)))


class Layer(Structure):
    _fields_ = [
        *_fields(c_int64, "type kv_type heads kv_heads head_size value_size block_size"),
        *_fields(c_double, "scale softcap"),
    ]

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "Layer":
        return cls(
            type=TYPES.index(spec.dtype),
            kv_type=TYPES.index(spec.kv_dtype or spec.dtype),
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            value_size=spec.value_head_size,
            block_size=block_size if spec.layout is Layout.PAGED else 0,
            scale=spec.scale,
            softcap=min(max(spec.softcap, 1e-30), 1e30) if spec.softcap else 0,  # it is a float32
        )


class Step(Structure):
    """Its arrays are given as bytes, which it keeps alive."""

    _fields_ = [
        *_fields(c_int64, "sequences num_tokens"),
        *_fields(c_char_p, "query_starts kv_lens key_starts first_keys key_ends blocks"),
    ]


class Call(Structure):
    _fields_ = [
        *_fields(Tensor, "q k v"),
        *_fields(c_void_p, "out"),
        *_fields(c_int64, "threads"),
        *_fields(c_void_p, "run_on_team lse sinks slopes key_scales value_scales tree"),
        *_fields(c_int64, "tree_row_stride tree_stride"),
    ]
