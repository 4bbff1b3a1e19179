"""What accel would run for one of vLLM's layers on this machine."""

from dataclasses import replace
from typing import Any

import torch

import accel
from accel.attn.host_planned import HostPlanned
from accel.attn.spec import Layout

CACHE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
FP8_CACHES = ("fp8", "fp8_e4m3")


def layer_spec(attn_type: str = "decoder", **fields: Any) -> accel.AttentionSpec:
    """`attn_type` is vLLM's. Fields that are not given are those of a common layer."""
    is_encoder = attn_type in ("encoder", "encoder_only")
    common: dict[str, Any] = {"num_heads": 8, "head_size": 128, "dtype": torch.float16}
    return accel.AttentionSpec(
        attn_type="encoder" if is_encoder else attn_type,
        layout="packed" if is_encoder else "paged",
        **common | fields,
    )


def kv_dtype(name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """The spec's field for vLLM's `--kv-cache-dtype`, in a model of this dtype."""
    if name in FP8_CACHES:
        return torch.float8_e4m3fn
    if name == "auto" or (name in CACHE_DTYPES and CACHE_DTYPES[name] is dtype):
        return None
    why = ", whose rows pack scales among their numbers" if name.endswith("_ds_mla") else ""
    raise accel.UnsupportedError(
        f"accel keeps vLLM's cache in the model's {dtype} or in fp8, not in {name}{why}; "
        "pass --kv-cache-dtype auto or fp8"
    )


def without_spans(spec: accel.AttentionSpec) -> accel.AttentionSpec:
    return replace(spec, has_spans=False, window_in_spans=False)


def why_not(spec: accel.AttentionSpec) -> str | None:
    """Only a backend that `ACCEL_ATTENTION_BACKEND` names can refuse a valid spec."""
    verdict = accel.current_platform.explain(spec, on_device=spec.layout is Layout.PAGED)
    if verdict.chosen:
        return None
    named = verdict.candidates[0]
    return f"{named.name}, named by {verdict.basis}, {'; '.join(named.reasons)}"


def supports_capture(spec: accel.AttentionSpec) -> bool:
    """A packed plan is made anew at each step, so no graph can hold it."""
    return spec.layout is Layout.PAGED and _chosen(spec).supports_capture


def plans_on_device(spec: accel.AttentionSpec) -> bool:
    if spec.layout is not Layout.PAGED:
        return False
    return _chosen(spec).capabilities_on(accel.current_platform.get_machine(), spec).plans_on_device


def refreshes_on_device(plan: accel.DevicePlan) -> bool:
    """A backend that plans on the device may still leave a plan to the host."""
    return not any(isinstance(impl, HostPlanned) for impl in plan._impls.values())


def _chosen(spec: accel.AttentionSpec) -> type[accel.AttentionBackend]:
    platform = accel.current_platform
    name = platform.explain(spec, on_device=True).chosen
    for backend in platform.attention_order(platform.get_machine(), spec):
        if backend.name == name:
            return backend
    raise accel.UnsupportedError(f"accel cannot serve {spec}: {why_not(spec)}")
