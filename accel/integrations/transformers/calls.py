"""The two functions that transformers calls, translated to accel's one meaning."""

import math
from functools import lru_cache, reduce
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import masking_utils
from transformers.utils.output_capturing import _active_collector

from accel import settings
from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch
from accel.attn.spec import AttentionSpec
from accel.errors import InvalidInputError
from accel.functional import attention
from accel.integrations.transformers import records
from accel.integrations.transformers.guards import WEIGHTS, lack_of, needs_eager_masks
from accel.platform.detection import platform_of
from accel.utils.tensors import wants_grad

REFUSED_KEYWORDS = {
    "block_indices": "sparse attention by blocks",
    "head_mask": "head masks",
    "block_table": "transformers' own paged cache",
}


def make_mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    is_additive = needs_eager_masks(kwargs.get("config"))
    return (masking_utils.eager_mask if is_additive else masking_utils.sdpa_mask)(*args, **kwargs)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[batch, heads, tokens, size]`, and gives `[batch, tokens, heads, size]`."""
    q, k, v = _alike(query, key, value)
    config, sinks = getattr(module, "config", None), sinks if s_aux is None else s_aux
    has_token_sinks = sinks is not None and sinks.numel() > q.shape[2]
    _refuse_what_we_lack(module, config, dropout, has_token_sinks, others)
    sinks = None if sinks is None else sinks.flatten()
    if indices is not None:
        if indices.shape[:-1] != q.shape[:2] or indices.is_floating_point():
            raise lack_of(module, ["`indices` other than integers shaped [batch, queries, k]"])
        indices = indices.int()
    mask, window, softcap = attention_mask, sliding_window, softcap or None
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True) and not needs_eager_masks(config)
    causal = bool(is_causal)
    if mask is not None:  # it is the whole pattern: image and prefix tokens may look ahead
        causal, window = False, None
        mask = mask[..., : k.shape[1]]

    packing = None
    if cu_seq_lens_q is not None:
        key_starts = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        packing = _starts("q", cu_seq_lens_q, q), _starts("k", key_starts, k)
    elif causal and 1 < q.shape[1] < k.shape[1]:  # the first prefill of a static cache
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        position_bias = None if position_bias is None else position_bias[..., : q.shape[1]]
    if packing or isinstance(window, tuple | list) or (causal and q.shape[1] > k.shape[1]):
        is_plain = mask is None and position_bias is None and indices is None
        is_plain = is_plain and not isinstance(window, tuple | list)
        # A plan is made on the host, which a compiled graph cannot do.
        if packing and is_plain and not wants_grad(q, k, v, sinks) and not is_dynamo_compiling():
            options = causal, scaling, window, softcap
            return _attend_packed(module, q, k, v, sinks, packing, options), None
        mask = _both(mask, _pattern(q, k, causal, window, packing))
        causal, window = False, None
    assert not isinstance(window, tuple)
    mask = _both(position_bias, mask)

    out = attention(
        q,
        k,
        v,
        causal=causal,
        mask=mask,
        scale=scaling,
        window=window,
        softcap=softcap,
        sinks=sinks,
        key_indices=indices,
    )
    records.count_dense(module, q, k, v, mask, indices, sinks, causal, scaling, window, softcap)
    return out, None


def _refuse_what_we_lack(
    module: torch.nn.Module,
    config: object,
    dropout: float,
    has_token_sinks: bool,
    others: dict[str, Any],
) -> None:
    lacking = [
        f"{meaning} (`{keyword}`)"
        for keyword, meaning in REFUSED_KEYWORDS.items()
        if others.get(keyword) is not None
    ]
    if dropout and getattr(module, "training", True):
        lacking.append(f"attention dropout ({dropout}; call model.eval(), or set it to 0)")
    if has_token_sinks:
        lacking.append("a sink for each token")
    if _wants_weights(config, others.get("output_attentions")):
        lacking.append(WEIGHTS)
    if lacking:
        raise lack_of(module, lacking)


def _wants_weights(config: object, keyword: bool | None) -> bool:
    # Most models gather the weights with hooks, and not all of those pass the keyword down.
    gathered = None if is_dynamo_compiling() else _active_collector.get()
    if gathered is not None:
        return bool(keyword) or any(name.endswith("attentions") for name in gathered)
    return bool(getattr(config, "output_attentions", False) if keyword is None else keyword)


def _alike(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """In our layout, and of one dtype and batch size, as torch's own attention would make them."""
    device, batch = tensors[0].device.type, max(x.shape[0] for x in tensors)
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
    turned = (x.transpose(1, 2).to(dtype) for x in tensors)
    return [x.expand(batch, -1, -1, -1) if x.shape[0] == 1 < batch else x for x in turned]


def _starts(name: str, starts: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    starts, tokens = starts.flatten(), rows.shape[0] * rows.shape[1]
    is_valid = (starts[:1] == 0).all() & (starts.diff() >= 0).all() & (starts[-1:] == tokens).any()
    message = f"cu_seq_lens_{name} must rise from 0 to the number of tokens"
    if is_dynamo_compiling():
        torch._assert_async(is_valid, message)
    elif not is_valid:
        raise InvalidInputError(f"{message}, which is {tokens}; got {starts}")
    return starts


def _pattern(
    q: torch.Tensor,
    k: torch.Tensor,
    causal: bool,
    window: int | tuple[int, int] | None,
    packing: tuple[torch.Tensor, torch.Tensor] | None,
) -> torch.Tensor:
    """As a boolean mask, what accel's own options cannot say."""
    batch, device = len(q), q.device
    i, j = (torch.arange(x.shape[1], device=device)[None] for x in (q, k))
    visible = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
    if packing is None:
        i = i + max(k.shape[1] - q.shape[1], 0)
    else:  # counted from each sequence's end
        sides = []
        for starts, x in zip(packing, (q, k), strict=True):
            ends, tokens = starts[1:].to(device), torch.arange(batch * x.shape[1], device=device)
            owners = torch.bucketize(tokens, ends, right=True)
            places = tokens - ends[owners]
            sides.append((owners.view(batch, -1), places.view(batch, -1)))
        (query_owners, i), (key_owners, j) = sides
        visible = query_owners[:, :, None] == key_owners[:, None]
    ahead = j[:, None] - i[:, :, None]
    left, right = (window - 1, window - 1) if isinstance(window, int) else window or (-1, -1)
    if left >= 0:
        visible = visible & (ahead >= -left)
    if causal or right >= 0:
        visible = visible & (ahead <= (0 if causal else right))
    return visible[:, None]


def _both(first: torch.Tensor | None, visible: torch.Tensor | None) -> torch.Tensor | None:
    if first is None or visible is None:
        return visible if first is None else first
    if visible.dtype is not torch.bool:
        return first + visible
    return first & visible if first.dtype is torch.bool else torch.where(visible, first, -math.inf)


def _attend_packed(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    packing: tuple[torch.Tensor, torch.Tensor],
    options: tuple[bool, float | None, Any, float | None],
) -> torch.Tensor:
    causal, scale, window, softcap = options
    spec = AttentionSpec(
        attn_type="decoder" if causal else "encoder",
        layout="packed",
        num_heads=q.shape[2],
        num_kv_heads=k.shape[2],
        head_size=q.shape[3],
        value_head_size=v.shape[3],
        dtype=q.dtype,
        scale=scale,
        window=window,
        softcap=softcap,
        has_sinks=sinks is not None,
    )
    backend = _packed_backend(spec, q.device, settings.read(settings.ATTENTION_BACKEND))
    query_lens, kv_lens = (starts.diff().tolist() for starts in packing)
    plan = backend.plan(Batch(query_lens=query_lens, kv_lens=kv_lens))
    out: torch.Tensor = plan.run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks=sinks)
    records.count(module, plan.backend_name)
    return out.unflatten(0, q.shape[:2])


@lru_cache(256)
def _packed_backend(spec: AttentionSpec, device: torch.device, forced: object) -> AttentionBackend:
    """`forced` is only part of the key: the platform reads the variable itself."""
    return platform_of(device).get_attn_backend(spec, device=device)
