"""What SGLang's layers, calls and batches ask for: as a spec, or as a refusal."""

from collections.abc import Mapping
from typing import Any

import torch

from accel.attn.spec import AttentionSpec, AttentionType, Layout
from accel.errors import UnsupportedError

UNSERVED_BATCH_FIELDS = {
    "bidir_blocks": "bidirectional blocks in a prompt",
    "cross_attention_custom_mask": "a mask on cross-attention",
    "multi_item_delimiter_indices": "multi-item scoring",
    "decision_layouts": "decision layouts",
    "ragged_verify_layout": "drafts of unequal lengths",
}


def refuse(unserved: Mapping[str, object]) -> None:
    """Raises with the name of each entry that is true."""
    if reasons := [name for name, is_asked in unserved.items() if is_asked]:
        raise UnsupportedError(
            f"accel's SGLang backend does not support {'; '.join(reasons)}. "
            "Choose another --attention-backend."
        )


def layer_spec(
    layer: Any,
    *,
    dtype: torch.dtype,
    block_size: int,
    chunk: int | None = None,
    kv_dtype: torch.dtype | None = None,
    has_sinks: bool = False,
    has_tree: bool = False,
) -> AttentionSpec:
    """Of a `RadixAttention`. `chunk` is the model's `attention_chunk_size`."""
    has_cap, method = layer.logit_cap > 0, layer.logit_capping_method
    earlier_keys = layer.sliding_window_size  # accel's window counts the query's own key too
    window = None if earlier_keys is None or earlier_keys < 0 else earlier_keys + 1
    chunk = chunk if layer.use_irope else None
    refuse(
        {
            f"logit_capping_method={method!r}": has_cap and method != "tanh",
            f"pos_encoding_mode={layer.pos_encoding_mode!r}": layer.pos_encoding_mode != "NONE",
            "a temperature by position (xai_temperature_len)": layer.xai_temperature_len > 0,
            # A draft's position is its depth in the tree, and accel counts its row.
            "trees of drafts with a window or local chunks": has_tree and (window or chunk),
            "window_anchor_at_start": layer.window_anchor_at_start,
            f"{layer.rope_output_dtype} queries in a {dtype} model": layer.rope_output_dtype
            not in (None, dtype),
        }
    )
    if layer.is_cross_attention:
        attn_type = AttentionType.ENCODER_DECODER
    elif layer.attn_type.value == "decoder":
        attn_type = AttentionType.DECODER
    else:
        is_known = layer.attn_type.value in ("encoder_only", "decoder_bidirectional")
        refuse({f"attn_type={layer.attn_type.value!r}": not is_known})
        attn_type = AttentionType.ENCODER
    return AttentionSpec(
        attn_type=attn_type,
        layout=Layout.PAGED,
        num_heads=layer.tp_q_head_num,
        num_kv_heads=layer.tp_k_head_num,
        head_size=layer.qk_head_dim,
        value_head_size=layer.v_head_dim,
        dtype=dtype,
        scale=layer.scaling,
        kv_dtype=kv_dtype,
        window=window,
        chunk=chunk,
        has_mask=has_tree and not layer.is_cross_attention,
        softcap=layer.logit_cap if has_cap else None,
        has_sinks=has_sinks,
        block_size=block_size,
    )


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Those of a layer's call that accel has no name for."""
    refuse(
        {f"the argument {name}": x is not None and x is not False for name, x in arguments.items()}
    )


def check_batch(batch: Any) -> None:
    """Before a replay SGLang gives a view with only some of a `ForwardBatch`'s fields."""
    for name, meaning in UNSERVED_BATCH_FIELDS.items():
        if getattr(batch, name, None) is not None:
            refuse({f"{meaning} ({name})": True})
