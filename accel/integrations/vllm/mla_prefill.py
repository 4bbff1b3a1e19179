"""MLA's long queries. vLLM expands their keys, a chunk of the context at a time, and merges."""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import accel
from accel.integrations.vllm import groups


class AccelPrefill(MLAPrefillBackend):
    def __init__(self, layer: Any, vllm_config: Any, device: torch.device) -> None:
        sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
        super().__init__(layer.num_heads, layer.scale, *sizes, vllm_config)
        spec = accel.AttentionSpec(
            attn_type="decoder",
            layout="packed",
            num_heads=layer.num_heads,
            head_size=layer.qk_nope_head_dim + layer.qk_rope_head_dim,
            value_head_size=layer.v_head_dim,
            dtype=layer.impl.spec.dtype,
            scale=layer.scale,
            return_lse=True,
        )
        specs = spec, replace(spec, attn_type=accel.AttentionType.ENCODER_DECODER)
        groups.announce(specs)
        self._new_tokens, self._context = (
            accel.current_platform.get_attn_backend(each, device=device) for each in specs
        )

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        queries, context = prefill_metadata.query_lens_cpu, prefill_metadata.chunked_context
        self._new_tokens_plan = self._new_tokens.plan(accel.Batch(query_lens=queries))
        self._chunk_plans = [
            self._context.plan(
                accel.Batch(query_lens=queries[chunk.request_slice], kv_lens=chunk.seq_lens)
            )
            for chunk in (context.chunks if context else ())
        ]

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise accel.UnsupportedError("accel's vLLM backend does not quantise its output")
        result, lse = self._new_tokens_plan.run(q, k, v, out=out)
        return (result, lse.T.contiguous()) if return_softmax_lse else result

    def run_prefill_context_chunk(
        self,
        chunk: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        result, lse = self._chunk_plans[chunk.index].run(q, k, v, out=out)
        return result, lse.T.contiguous()
