"""The classes that vLLM-Omni asks of a diffusion attention backend."""

from typing import Any

import torch
from vllm_omni.diffusion.attention.backends.abstract import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadata,
)
from vllm_omni.diffusion.attention.backends.utils.piecewise_attn import piecewise_attn
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none

from accel.errors import UnsupportedError
from accel.functional import attention
from accel.integrations.vllm_omni import NAME
from accel.integrations.vllm_omni.calls import attend, hides_keys


class AccelBackend(AttentionBackend):
    supports_piecewise_spans = True
    supports_prefix_kv_slicing = True

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["AccelImpl"]:
        return AccelImpl

    @staticmethod
    def get_metadata_cls() -> type[AttentionMetadata]:
        return AttentionMetadata

    @staticmethod
    def get_builder_cls() -> None:
        """Models make their own metadata."""

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return []  # which means all

    @classmethod
    def supports_attention_mask(cls, attention_spec: object | None = None) -> bool:
        return True


class AccelImpl(AttentionImpl):
    """Counts of heads come from each call, as sequence parallelism changes them."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        qkv_layout: str | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        role: str = "self",
        backend_explicit: bool = False,
        **others: Any,
    ) -> None:
        if unknown := [*(backend_kwargs or ()), *others]:
            raise UnsupportedError(f"{NAME} does not take {', '.join(unknown)}")
        if qkv_layout not in (None, "BSND"):
            raise UnsupportedError(f"{NAME} takes qkv_layout='BSND', got {qkv_layout!r}")
        config = get_current_diffusion_config_or_none()
        if config is not None and config.parallel_config.ring_degree > 1:
            raise UnsupportedError(
                f"vLLM-Omni's ring attention runs its own kernels in place of {NAME}; "
                "use Ulysses, or another backend"
            )
        self.causal, self.softmax_scale = causal, softmax_scale

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_metadata: AttentionMetadata | None = None,
    ) -> torch.Tensor:
        metadata, scale = attn_metadata, self.softmax_scale
        if metadata is None:
            return attention(query, key, value, causal=self.causal, scale=scale)
        spans, ranges = metadata.full_attn_spans, metadata.query_ranges
        if spans is None and ranges is not None and self.causal:
            spans = [[]]
        if spans is None:
            return attend(query, key, value, metadata, self.causal, scale)
        mask = metadata.attn_mask
        if metadata.full_attn_spans is not None and mask is not None and mask.ndim == 4:
            return attend(query, key, value, metadata, False, scale)  # it spells out the spans
        if hides_keys(metadata):
            raise UnsupportedError(
                f"{NAME} cannot join full_attn_spans or causal query_ranges with padding or a "
                "block_mask; give the spans with an attn_mask of four axes that holds them"
            )
        return piecewise_attn(query, key, value, spans, scale, _attend_piece, ranges)


def _attend_piece(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, softmax_scale: float
) -> torch.Tensor:
    return attention(q, k, v, causal=causal, scale=softmax_scale)
