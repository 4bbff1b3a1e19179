"""Tensors in the forms that the kernels take."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from accel.attn.cache import KVCache
from accel.attn.inputs import AttentionInputs
from accel.attn.spec import AttentionSpec
from accel.kernels.triton.traits import KernelTraits

Strides = tuple[int, ...]  # always four; rows without a leading axis get a stride of 0 for it


class Scales(NamedTuple):
    key: Any = 0
    key_stride: int = 0
    value: Any = 0
    value_stride: int = 0


class Costs(NamedTuple):
    """For the scheduler: two of `Geometry`, and `mixed.fixed_tokens`."""

    partial: tl.tensor
    decode: tl.tensor
    fixed_tokens: tl.tensor


class Given(NamedTuple):
    """The optional tensors. A kernel reads only those that its traits name."""

    mask: Any = 0
    mask_strides: Strides = (0, 0, 0, 0)
    mask_width: int = 0  # of a tree; 0 if it was left out
    picks: Any = 0  # the key indices
    pick_strides: tuple[int, ...] = (0, 0, 0)
    num_picks: int = 0
    slopes: Any = 0
    slope_stride: int = 0
    has_slopes: int = 0
    scales: Scales = Scales()


NOTHING = Given()


def given_in(inputs: AttentionInputs, mask: torch.Tensor | None, traits: KernelTraits) -> Given:
    picks, slopes = inputs.key_indices, inputs.alibi_slopes
    fields: dict[str, Any] = {}
    if mask is not None:
        strides = (0, 0, *mask.stride())[-4:]
        fields.update(mask=mask, mask_strides=strides, mask_width=mask.shape[-1])
    elif traits.has_tree:
        fields.update(mask=inputs.q)  # it stands in, and is not read
    if picks is not None:
        strides = (0, *picks.stride())[-3:]
        fields.update(picks=picks, pick_strides=strides, num_picks=picks.shape[-1])
    if slopes is not None:
        fields.update(slopes=slopes, slope_stride=slopes.stride(0), has_slopes=1)
    if traits.is_quantized:
        assert inputs.cache is not None
        fields.update(scales=scales_of(inputs.cache))
    return Given(**fields) if fields else NOTHING


def scales_of(cache: KVCache) -> Scales:
    if (key := cache.key_scale) is None:
        return NOTHING.scales
    value = key if cache.value_scale is None else cache.value_scale
    return Scales(key, _head_stride(key), value, _head_stride(value))


def _head_stride(scale: torch.Tensor) -> int:
    return scale.stride(0) if scale.numel() > 1 else 0


def descriptors(k: torch.Tensor, v: torch.Tensor, traits: KernelTraits) -> tuple[Any, Any]:
    """Of readable tensors, as `[sequences, heads, keys, size]`."""
    if not traits.has_descriptors:
        return 0, 0
    return _descriptor(k, traits.keys, traits.head_width), _descriptor(
        v, traits.keys, traits.value_width
    )


def _descriptor(tensor: torch.Tensor, keys: int, width: int) -> TensorDescriptor:
    sequences, rows, heads, size = (1, *tensor.shape)[-4:]
    outer, row, head, _ = (0, *tensor.stride())[-4:]
    return TensorDescriptor(
        tensor, [sequences, heads, rows, size], [outer, head, row, 1], [1, 1, keys, width]
    )


def outputs_for(
    spec: AttentionSpec, inputs: AttentionInputs, scratch_floats: int
) -> tuple[torch.Tensor, torch.Tensor | None, tuple[torch.Tensor, ...], tuple[int, int]]:
    """The output and lse; the kernels' `out, lse, sinks, partials`; and `has_lse, sink_bytes`.

    `out` stands in for an absent tensor, which a flag tells the kernel not to touch. Scratch memory
    comes from torch's allocator, which keeps streams and graphs apart.
    """
    q, sinks, out = inputs.q, inputs.sinks, inputs.out
    if out is None:
        out = q.new_empty((*q.shape[:-1], spec.value_head_size))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if spec.return_lse else None
    partials = q.new_empty(scratch_floats, dtype=torch.float32) if scratch_floats else out
    if sinks is None:
        sinks, sink_bytes = out, 0
    else:
        sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        sink_bytes = sinks.element_size()
    tensors = out, out if lse is None else lse, sinks, partials
    return out, lse, tensors, (int(spec.return_lse), sink_bytes)


def suits(tensor: torch.Tensor, strides: Strides, vector: int) -> bool:
    """Whether loads of `vector` elements, a power of two, can read the tensor."""
    outer, row, head, element = strides
    start = tensor.data_ptr() // tensor.element_size()
    return element == 1 and not (start | outer | row | head) % vector


def readable(tensor: torch.Tensor, vector: int) -> tuple[torch.Tensor, Strides]:
    """The tensor, or a copy if its layout would need another kernel, and its strides."""
    strides = tensor.stride()
    if len(strides) == 3:
        strides = (0, *strides)
    if suits(tensor, strides, vector):
        return tensor, strides
    copy = tensor.new_empty(tensor.shape).copy_(tensor.detach())
    return copy, (0, *copy.stride())[-4:]


def is_strided(keys: torch.Tensor, values: torch.Tensor, vector: int) -> bool:
    """Whether a cache needs the kernel that loads an element at a time."""
    of_keys, of_values = keys.stride(), values.stride()
    is_vast = (of_keys[0] | of_keys[1] | of_values[0] | of_values[1]) >> 32
    return bool(is_vast) or not (suits(keys, of_keys, vector) and suits(values, of_values, vector))
