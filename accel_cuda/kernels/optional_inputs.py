"""Packs a call's mask and slopes, and its cache's scales, for any of the attention kernels."""

import torch

from accel.plugin import AttentionInputs
from accel_cuda.kernels.params import OPTIONAL_INPUTS


def pack(inputs: AttentionInputs) -> tuple[bytes, tuple[torch.Tensor | None, ...]]:
    """`OptionalInputs`, and any copies that it points to. Keep those until the launch."""
    mask, slopes, cache = inputs.mask, inputs.alibi_slopes, inputs.cache
    mask_at = mask_stride = width = key_at = value_at = key_stride = value_stride = 0
    if mask is not None:  # its rows must be whole and contiguous
        shape, strides = mask.shape, mask.stride()
        width = inputs.k.shape[1] if len(shape) == 4 else shape[1]
        if shape[-1] != width or strides[-1] != 1:
            mask = mask.expand(*shape[:-1], width).contiguous()
            strides = mask.stride()
        mask_at, mask_stride = mask.data_ptr(), strides[0] * (shape[0] > 1)
    if slopes is not None:
        slopes = slopes.contiguous()
    if cache is not None:
        key_at, key_stride = _scale(cache.key_scale)
        value_at, value_stride = _scale(cache.value_scale)
    packed = OPTIONAL_INPUTS.pack(
        mask_at, mask_stride, width, 0 if slopes is None else slopes.data_ptr(),
        key_at, value_at, key_stride, value_stride,
    )  # fmt: skip
    return packed, (mask, slopes)


def _scale(scale: torch.Tensor | None) -> tuple[int, int]:
    """Its address, and its stride, which is 0 if the KV heads share it."""
    if scale is None:
        return 0, 0
    return scale.data_ptr(), scale.stride()[0] if scale.numel() > 1 else 0
