"""Packs a call's mask and slopes, and its cache's scales, for any of the attention kernels."""

from dataclasses import replace

import torch

from accel.plugin import AttentionInputs
from accel_cuda.kernels.params import OPTIONAL_INPUTS


def with_unit_strides(inputs: AttentionInputs) -> AttentionInputs:
    """With a mask of whole, contiguous rows, and contiguous slopes. Keep it until the launch."""
    mask, slopes = inputs.mask, inputs.alibi_slopes
    if mask is not None:
        keys = inputs.k.shape[1] if mask.ndim == 4 else mask.shape[1]
        if mask.shape[-1] != keys or mask.stride(-1) != 1:
            inputs = replace(inputs, mask=mask.expand(*mask.shape[:-1], keys).contiguous())
    if slopes is not None and not slopes.is_contiguous():
        inputs = replace(inputs, alibi_slopes=slopes.contiguous())
    return inputs


def pack(inputs: AttentionInputs) -> bytes:
    """`OptionalInputs`, for the result of `with_unit_strides`."""
    mask, cache = inputs.mask, inputs.cache
    scales = (None, None) if cache is None else (cache.key_scale, cache.value_scale)
    return OPTIONAL_INPUTS.pack(
        _address(mask), _first_stride(mask), 0 if mask is None else mask.shape[-1],
        _address(inputs.alibi_slopes), *map(_address, scales), *map(_first_stride, scales),
    )  # fmt: skip


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _first_stride(tensor: torch.Tensor | None) -> int:
    """0 where that axis broadcasts."""
    return tensor.stride(0) if tensor is not None and tensor.ndim and tensor.shape[0] > 1 else 0
