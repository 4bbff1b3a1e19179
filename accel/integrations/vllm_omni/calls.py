"""vLLM-Omni's masks and padding, as arguments of `accel.attention`.

The metadata's `joint_*` fields are not read: sequence parallelism has already joined them to the
tensors and the mask, and leaves them in the metadata afterwards.
"""

from typing import Any

import torch

from accel.attn.mask import restrict
from accel.errors import InvalidInputError, UnsupportedError
from accel.functional import attention


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, metadata: Any, causal: bool, scale: float
) -> torch.Tensor:
    """`metadata` is vLLM-Omni's `AttentionMetadata`."""
    mask, keys = metadata.attn_mask, k.shape[1]
    if mask is not None and mask.shape == (q.shape[0], keys):
        mask = mask.bool()[:, None, None]  # of padding, whatever its dtype
    valid = _valid_keys(metadata, keys)
    block_mask, block = metadata.extra.get("block_mask"), metadata.extra.get("sparse_block")
    if mask is None:
        _check_one_document(metadata, valid)
    if valid is not None and valid < keys:
        if causal or block_mask is not None:  # which are laid out over all the keys
            mask = restrict(mask, torch.arange(keys, device=k.device) < valid)
        else:
            k, v, mask = k[:, :valid], v[:, :valid], None if mask is None else mask[..., :valid]
    return attention(
        q, k, v, causal=causal, mask=mask, scale=scale, block_mask=block_mask, sparse_block=block
    )


def hides_keys(metadata: Any) -> bool:
    """Whether anything but spans and causality says which keys a query sees."""
    extra = (metadata.extra.get(name) for name in ("valid_kv_length", "cu_seqlens_k", "block_mask"))
    return any(x is not None for x in (metadata.attn_mask, metadata.packed_padding, *extra))


def _valid_keys(metadata: Any, keys: int) -> int | None:
    padding = metadata.packed_padding
    valid = metadata.extra.get("valid_kv_length") if padding is None else padding.kv_length
    if valid is not None and not (isinstance(valid, int) and 0 < valid <= keys):
        raise InvalidInputError(f"valid_kv_length must be an int from 1 to {keys}, got {valid!r}")
    return valid


def _check_one_document(metadata: Any, valid: int | None) -> None:
    """Packed lengths stay on the device. With a count of valid keys they are [real, padding]."""
    starts = metadata.extra.get("cu_seqlens_k")
    if starts is not None and (valid is None or len(starts) > 3):
        raise UnsupportedError(
            "accel does not keep packed documents apart by cu_seqlens; "
            "give an attn_mask as well, or run one document a call"
        )
