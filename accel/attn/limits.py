"""What a backend cannot do, as data, and the one function that turns it into reasons."""

import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from accel.attn.shape import MaskKind, Shape
from accel.attn.spec import DTYPES, AttentionSpec, AttentionType, Layout, dtype_name
from accel.machine import Machine

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Feature(enum.Enum):
    """Something that a spec or a call may need, worded to follow "does not support"."""

    TWO_SIDED_WINDOW = "a window on bidirectional attention"
    SOFTCAP = "softcap"
    MASK = "masks"
    GENERAL_MASK = "masks other than a boolean [batch, 1, 1, keys]"
    GRADIENTS = "gradients"
    LSE_GRADIENTS = "gradients together with sinks or return_lse"
    OTHER_VALUE_SIZE = "a value_head_size that differs from head_size"
    NONPOSITIVE_SCALE = "a scale of 0 or less"
    DEVICE_VALUES = "lengths or block tables that only the device holds"
    ODD_CACHE = "a cache whose rows are strided or not aligned to 16 bytes"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The defaults allow everything."""

    packages: tuple[str, ...] = ()
    min_capability: tuple[int, int] | None = None
    only_capability: tuple[int, int] | None = None
    layouts: Collection[Layout] = tuple(Layout)
    attn_types: Collection[AttentionType] = tuple(AttentionType)
    dtypes: Collection[torch.dtype] = tuple(DTYPES.values())
    head_sizes: Collection[int] | None = None
    max_group_size: int | None = None
    block_size_multiple: int = 1
    lacks: Collection[Feature] = ()
    by_name_only: bool = False


def objections(
    limits: Limits, machine: Machine, spec: AttentionSpec, shape: Shape | None = None
) -> list[str]:
    """Why the backend cannot serve. An empty list means that it can."""
    return [*machine_objections(limits, machine), *_call_objections(limits, spec, shape)]


def machine_objections(limits: Limits, machine: Machine) -> Iterator[str]:
    have, least, only = machine.capability, limits.min_capability, limits.only_capability
    if least and (have is None or have < least):
        yield f"needs compute capability {least[0]}.{least[1]} or later, not {have}"
    if only and have != only:
        yield f"needs compute capability {only[0]}.{only[1]}, not {have}"
    for name in limits.packages:
        package = machine.package(name)
        if package is None:
            yield f"{name} is absent"
        elif package.fault:
            yield f"{name} is installed but broken: {package.fault}"


def _call_objections(limits: Limits, spec: AttentionSpec, shape: Shape | None) -> Iterator[str]:
    if spec.layout not in limits.layouts:
        yield f"takes layout {_either(limits.layouts)}, not {spec.layout}"
    if spec.attn_type not in limits.attn_types:
        yield f"takes attn_type {_either(limits.attn_types)}, not {spec.attn_type}"
    if spec.dtype not in limits.dtypes:
        names = [dtype_name(dtype) for dtype in limits.dtypes]
        yield f"takes dtype {_either(names)}, not {dtype_name(spec.dtype)}"
    for size in sorted({spec.head_size, spec.value_head_size}):
        if limits.head_sizes is not None and size not in limits.head_sizes:
            yield f"takes a head size of {_either(limits.head_sizes)}, not {size}"
    if limits.max_group_size and spec.group_size > limits.max_group_size:
        yield f"takes up to {limits.max_group_size} heads per key head, not {spec.group_size}"
    if spec.block_size and spec.block_size % limits.block_size_multiple:
        multiple = limits.block_size_multiple
        yield f"takes a block_size that is a multiple of {multiple}, not {spec.block_size}"
    for feature, is_needed in _needs(spec, shape).items():
        if is_needed and feature in limits.lacks:
            yield f"does not support {feature.value}"


def _needs(spec: AttentionSpec, shape: Shape | None) -> dict[Feature, bool]:
    needs = {
        Feature.TWO_SIDED_WINDOW: spec.window is not None and not spec.is_causal,
        Feature.SOFTCAP: spec.softcap is not None,
        Feature.MASK: spec.has_mask,
        Feature.GRADIENTS: spec.requires_grad,
        Feature.LSE_GRADIENTS: spec.requires_grad and (spec.has_sinks or spec.return_lse),
        Feature.OTHER_VALUE_SIZE: spec.value_head_size != spec.head_size,
        Feature.NONPOSITIVE_SCALE: spec.scale <= 0,
    }
    if shape is not None:
        needs[Feature.GENERAL_MASK] = shape.mask is MaskKind.GENERAL
        needs[Feature.DEVICE_VALUES] = shape.has_device_values
        needs[Feature.ODD_CACHE] = shape.has_odd_cache
    return needs


def _either(values: Collection[object]) -> str:
    if isinstance(values, range):
        steps = f" in steps of {values.step}" if values.step > 1 else ""
        return f"{values[0]} to {values[-1]}{steps}"
    return " or ".join(map(str, values))
