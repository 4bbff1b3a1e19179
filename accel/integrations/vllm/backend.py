"""vLLM's questions of a backend, answered from accel's capabilities. The rest stay at "no"."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

import accel
from accel.integrations.vllm import support
from accel.integrations.vllm.builder import AccelBuilder
from accel.integrations.vllm.impl import AccelImpl


def _can_serve(attn_type: str = "decoder", **fields: Any) -> bool:
    try:
        return support.why_not(support.layer_spec(attn_type, **fields)) is None
    except accel.InvalidInputError:  # no spec can describe such a layer
        return False


class AccelBackend(AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AccelImpl]:
        return AccelImpl

    @staticmethod
    def get_builder_cls() -> type[AccelBuilder]:
        return AccelBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(accel.current_platform.get_block_size([support.layer_spec()]))]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return _can_serve(head_size=head_size)

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return _can_serve(dtype=dtype)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return _can_serve(attn_type)

    @classmethod
    def supports_sink(cls) -> bool:
        return _can_serve(has_sinks=True)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return _can_serve(window=1024)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return _can_serve("encoder_decoder")  # which is paged, and sees every key

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return _can_serve() and support.plans_on_device(support.layer_spec())

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """Adds accel's own words to the answers above, which vLLM checks too."""
        try:
            spec = support.layer_spec(head_size=head_size, dtype=dtype, has_sinks=has_sink)
            return support.why_not(spec)
        except accel.InvalidInputError as error:
            return str(error)
