"""int8 and latent caches. Decode reads them in place; FIA's packed layout needs a plain copy."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch

from accel import AttentionSpec
from accel.plugin import (
    AttentionInputs,
    DenseKernel,
    Result,
    Segments,
    add_sinks,
    cdiv,
    padded_table,
    ragged_arange,
    to_device,
)
from accel_npu.backends import atb
from accel_npu.backends.fia.call import MAX_SEQUENCES, FiaCall, Lengths, split_latent
from accel_npu.backends.fia.eager import PagedImpl
from accel_npu.backends.pages import (
    PAGE_SIZE,
    as_pages,
    inside_cache,
    page_ids,
    page_table,
    paged_segments,
)
from accel_npu.device.machine import has_atb
from accel_npu.device.vendor import torch_npu

GATHER_ELEMENTS = 2**26  # of the keys of one call, unless one sequence has more
MAX_DECODE_QUERIES = 4  # up to here, reading the keys once for each query costs less than a copy
MAX_DECODE_KEYS = 2**18
INT8_HEAD_MULTIPLE = 32
# FIA's scales have the query's dtype, so it gets constants that round to themselves, and the
# float32 scales go into the query and the output. This one keeps a float16 query in range.
KEY_UNIT = 128


class CompressedImpl(PagedImpl):
    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        metadata, spec = self.metadata, self.metadata.spec
        segments = paged_segments(metadata)
        is_decode = (segments.query_lens <= MAX_DECODE_QUERIES) & self._decodes_in_place()
        is_decode &= segments.kv_lens <= MAX_DECODE_KEYS
        decodes = segments[is_decode].chunked(1, spec.is_causal)
        for group in decodes.groups(atb.MAX_SEQUENCES, atb.MAX_SEQUENCES, counts_keys=False):
            lengths = Lengths.paged(group, page_table(metadata, group))
            yield group, partial(self._decode_latent if spec.latent else self._decode_int8, lengths)
        most_keys = GATHER_ELEMENTS // (spec.num_kv_heads * spec.head_size)
        most_keys = min(most_keys, atb.MAX_TOKENS)
        most_segments = min(MAX_SEQUENCES, cdiv(most_keys, PAGE_SIZE))
        for group in segments[~is_decode].groups(most_segments, most_keys, counts_keys=True):
            counts = cdiv(group.kv_lens, PAGE_SIZE)
            table = to_device(padded_table(np.arange(counts.sum()), counts), metadata.device)
            yield group, partial(self._gathered, self.slots_of(group), Lengths.paged(group, table))

    def slots_of(self, segments: Segments) -> torch.Tensor:
        """`[pages, PAGE_SIZE]`: the cache slots of the segments' pages, end to end."""
        counts = cdiv(segments.kv_lens, PAGE_SIZE)
        columns = ragged_arange(segments.first_keys // PAGE_SIZE, counts)
        ids = page_ids(self.metadata, segments.sequences.repeat(counts), columns)
        return ids[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=ids.device)

    def _decodes_in_place(self) -> bool:
        """Neither decode operator has a window, and ATB's gives no log-sum-exp."""
        spec = self.metadata.spec
        if not spec.latent:
            return spec.window is None and spec.head_size % INT8_HEAD_MULTIPLE == 0
        is_plain = not (spec.window or spec.kv_dtype or spec.has_sinks or spec.return_lse)
        return is_plain and has_atb(self._machine)

    def _gathered(self, slots: torch.Tensor, lengths: Lengths, inputs: AttentionInputs) -> Result:
        assert inputs.cache is not None
        call = FiaCall(self.metadata.spec, self._mask, inputs.sinks)
        k, v = inputs.cache.gather(slots, inputs.q.dtype)
        if v is not None:
            return call(inputs.q.contiguous(), k.flatten(2), v.flatten(2), lengths)
        (q, query_rope), (k, key_rope) = split_latent(inputs.q), split_latent(k.flatten(2))
        return call(q, k, k, lengths, query_rope=query_rope, key_rope=key_rope)

    def _decode_latent(self, lengths: Lengths, inputs: AttentionInputs) -> Result:
        """FIA wants a key's two parts in two tensors. Only ATB's operator reads them from one."""
        assert lengths.table is not None
        spec, pages = self.metadata.spec, as_pages(inputs.k)
        return atb.call(
            "_npu_paged_attention_mla",
            spec,
            inputs.q,
            key_cache=pages,
            block_table=inside_cache(self.metadata, lengths.table, len(pages)),
            context_lens=atb.on_host(lengths.keys),
            mla_vheadsize=spec.value_head_size,
        )

    def _decode_int8(self, lengths: Lengths, inputs: AttentionInputs) -> Result:
        spec, stored, sinks = self.metadata.spec, inputs.cache, inputs.sinks
        assert stored and stored.key_scale is not None and stored.value_scale is not None
        q = _scaled(spec, inputs.q, stored.key_scale / KEY_UNIT)
        call = partial(_int8_call, spec, spec.return_lse or sinks is not None)
        out, lse = self._in_place(call, q, inputs, lengths)
        out = _scaled(spec, out, stored.value_scale)
        return (out, lse) if sinks is None or lse is None else add_sinks(out, lse, sinks)


def _scaled(spec: AttentionSpec, rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Each head times its KV head's float32 scale."""
    grouped = rows.unflatten(1, (spec.num_kv_heads, spec.group_size))
    scaled = grouped * scale.detach().reshape(-1, 1, 1)
    if rows.dtype is torch.float16:  # the largest stored value may have been rounded up, past it
        scaled.clamp_(torch.finfo(rows.dtype).min, torch.finfo(rows.dtype).max)
    return scaled.to(rows.dtype).flatten(1, 2)


def _int8_call(
    spec: AttentionSpec,
    needs_lse: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: Lengths,
) -> Result:
    """FIA takes a paged int8 cache only in a padded layout, with one query a sequence."""
    out, lse = torch_npu().npu_fused_infer_attention_score(
        q[:, None],
        k,
        v,
        input_layout="BSND",
        actual_seq_lengths_kv=lengths.keys,
        block_table=lengths.table,
        block_size=PAGE_SIZE,
        num_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        scale=spec.scale,
        key_antiquant_scale=_constant(KEY_UNIT, q.dtype, q.device),
        value_antiquant_scale=_constant(1, q.dtype, q.device),
        softmax_lse_flag=needs_lse,
    )
    return out[:, 0], lse.flatten(1) if needs_lse else None


@cache
def _constant(value: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((1,), value, dtype=dtype, device=device)
