"""Tensors in the forms that the kernels take."""

import torch

from accel.attn.inputs import AttentionInputs
from accel.attn.spec import AttentionSpec

Strides = tuple[int, ...]  # always four; rows without a leading axis get a stride of 0 for it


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
    return not (suits(keys, keys.stride(), vector) and suits(values, values.stride(), vector))
