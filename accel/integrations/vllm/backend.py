"""vLLM's questions of a backend, answered from accel's capabilities. The rest stay at "no"."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

import accel
from accel.integrations.vllm import support
from accel.integrations.vllm.builder import AccelBuilder
from accel.integrations.vllm.impl import AccelImpl
from accel.integrations.vllm.mla import AccelMLABuilder, AccelMLAImpl
from accel.integrations.vllm.sparse_mla import AccelSparseBuilder, AccelSparseImpl


class AnyImpl(AccelImpl):
    """vLLM has a backend for each kind of layer, and one name for a plugin's. These two choose."""

    def __new__(cls, *args: Any, **arguments: Any) -> Any:
        if cls is not AnyImpl:  # one of vLLM's subclasses, as for cross-attention
            return super().__new__(cls)
        if "topk_indices_buffer" in arguments:
            return AccelSparseImpl(*args, **arguments)
        return (AccelMLAImpl if "kv_lora_rank" in arguments else AccelImpl)(*args, **arguments)


class AnyBuilder(AccelBuilder):
    def __new__(
        cls, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> Any:
        spec = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.spec
        if not spec.latent:
            return super().__new__(cls)  # which may be one of vLLM's subclasses
        builder = AccelSparseBuilder if spec.has_key_indices else AccelMLABuilder
        return builder(kv_cache_spec, layer_names, vllm_config, device)


class AccelBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    layer: ClassVar[dict[str, Any]] = {}  # what sets its kind of layer apart

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AnyImpl]:
        return AnyImpl

    @staticmethod
    def get_builder_cls() -> type[AnyBuilder]:
        return AnyBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(accel.current_platform.get_block_size([support.layer_spec()]))]

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        if layer["use_mla"] and not cls.is_mla():
            return (_SparseMLA if layer["use_sparse"] else _MLA).validate_configuration(**layer)
        return super().validate_configuration(**layer)

    @classmethod
    def is_mla(cls) -> bool:
        return "latent" in cls.layer

    @classmethod
    def is_sparse(cls) -> bool:
        return "has_key_indices" in cls.layer

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return not cls._why_not(head_size=head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return not cls._why_not(head_size=head_size, value_head_size=head_size_v)

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return not cls._why_not(dtype=dtype)

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        dtype = support.CACHE_DTYPES.get(kv_cache_dtype or "auto", torch.float16)
        return not cls._why_not(kv_cache_dtype, dtype=dtype)

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return cls.supports_kv_cache_dtype("fp8")

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return not cls._why_not(attn_type=attn_type)

    @classmethod
    def supports_sink(cls) -> bool:
        return not (cls.is_mla() or cls._why_not(has_sinks=True))

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return not (cls.is_mla() or cls._why_not(window=1024))

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return not (cls.is_mla() or cls._why_not(has_spans=True))

    @classmethod
    def supports_non_causal(cls) -> bool:
        return not cls._why_not(attn_type="encoder_decoder")  # which is paged, and sees every key

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return not cls._why_not() and support.plans_on_device(support.layer_spec(**cls.layer))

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
        features = {"has_sinks": has_sink, "has_spans": use_mm_prefix}
        return cls._why_not(kv_cache_dtype, head_size=head_size, dtype=dtype, **features)

    @classmethod
    def _why_not(cls, kv_cache_dtype: str | None = None, **fields: Any) -> str | None:
        fields = cls.layer | fields
        if cls.is_mla():  # vLLM does not say how much of a key is its rotary part
            fields["value_head_size"] = 1 << fields["head_size"].bit_length() - 1
        try:
            kv_dtype = support.kv_dtype(kv_cache_dtype or "auto", fields.get("dtype"))
            return support.why_not(support.layer_spec(kv_dtype=kv_dtype, **fields))
        except (accel.InvalidInputError, accel.UnsupportedError) as error:
            return str(error)


class _MLA(AccelBackend):
    layer: ClassVar = {"latent": True, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512}


class _SparseMLA(AccelBackend):
    layer: ClassVar = _MLA.layer | {"has_key_indices": True}
