"""SGLang's real pools, batches and layers, with a few lines in its scheduler's place."""

import itertools
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from accel.integrations.sglang import register

HEADS, KV_HEADS, SIZE, DRAFTS = 4, 2, 16, 4
SLOTS, CONTEXT = 8192, 6001


def layer(layer_id=0, **options):
    return RadixAttention(HEADS, SIZE, 0.3, KV_HEADS, layer_id, **options)


def runner(layers, page_size=1, window_layers=(), pool_options=(), **fields):
    """What a backend reads of a `ModelRunner`."""
    sizes = {"page_size": page_size, "dtype": torch.float32, "head_num": KV_HEADS, "head_dim": SIZE}
    sizes |= {"device": "cpu", "enable_memory_saver": False, **dict(pool_options)}
    ids, allocator = sorted({each.layer_id for each in layers}), None
    if window_layers:
        pool = SWAKVPool(
            SLOTS,
            SLOTS,
            swa_attention_layer_ids=list(window_layers),
            full_attention_layer_ids=[i for i in ids if i not in window_layers],
            **sizes,
        )
        allocator = SWATokenToKVPoolAllocator(
            SLOTS, SLOTS, page_size, sizes["dtype"], "cpu", pool, need_sort=False
        )
        pool.full_to_swa_index_mapping[page_size:-1] = shuffled_slots(page_size)
    else:
        pool = MHATokenToKVPool(SLOTS, layer_num=len(ids), **sizes)
    rows = ReqToTokenPool(8, CONTEXT, "cpu", False)
    usual = {
        "model": torch.nn.ModuleList(layers),
        "model_config": SimpleNamespace(
            is_encoder_decoder=any(each.is_cross_attention for each in layers)
        ),
        "token_to_kv_pool": pool,
        "req_to_token_pool": rows,
        "runner_ids": RunnerIds(
            req_to_token=rows.req_to_token,
            token_to_kv_pool_allocator=allocator,
            token_to_kv_pool=pool,
            page_size=page_size,
            device="cpu",
        ),
        "page_size": page_size,
        "device": "cpu",
        "dtype": torch.float32,
        "attention_chunk_size": None,
        "use_mla_backend": False,
        "is_draft_worker": False,
        "spec_algorithm": SpeculativeAlgorithm.NONE,
        "decode_num_tokens_per_req": lambda: DRAFTS,
    }
    return SimpleNamespace(**usual | fields)


def shuffled_slots(page_size):
    """Whole pages, without the first, which is for padding."""
    pages = torch.randperm(SLOTS // page_size) + 1
    return (pages[:, None] * page_size + torch.arange(page_size)).flatten()


def backend_of(runner, name="accel"):
    register()
    return ATTENTION_BACKENDS[name](runner)


class Requests:
    """Gives each request the slots for `totals` tokens, and makes the batches that fill them."""

    def __init__(self, runner, totals, encoder_lens=None):
        self.rows, self.encoder_lens = runner.req_to_token_pool.req_to_token, encoder_lens
        self.indices = (torch.randperm(8) + 1)[: len(totals)]
        self.lens = [0] * len(totals)
        free, page = shuffled_slots(runner.page_size), runner.page_size
        for index, total in zip(self.indices, totals, strict=True):
            self.rows[index, :total], free = free[:total], free[-(-total // page) * page :]

    def batch(self, mode, queries, **fields):
        """The first requests each get `queries` more tokens. Drafts are not kept."""
        count, mode = len(queries), ForwardMode[mode]
        before, indices = self.lens[:count], self.indices[:count]
        after = [a + b for a, b in zip(before, queries, strict=True)]
        offsets = (self.encoder_lens or [0] * count)[:count]
        rows = list(zip(self.rows[indices].long(), offsets, before, after, strict=True))
        if not mode.is_target_verify():
            self.lens[:count] = after
        if mode.is_extend_without_speculative():
            fields |= {
                "extend_seq_lens": torch.tensor(queries, dtype=torch.int32),
                "extend_seq_lens_cpu": queries,
                "extend_prefix_lens": torch.tensor(before, dtype=torch.int32),
            }
        if self.encoder_lens:
            fields |= {
                "encoder_lens": torch.tensor(offsets),
                "encoder_lens_cpu": offsets,
                "encoder_out_cache_loc": torch.cat([row[:n] for row, n, _, _ in rows]),
            }
        lens = torch.tensor(self.lens[:count])
        return ForwardBatch(
            forward_mode=mode,
            batch_size=count,
            input_ids=torch.zeros(sum(queries), dtype=torch.int64),
            req_pool_indices=indices,
            seq_lens=lens,
            seq_lens_cpu=lens,
            seq_lens_sum=int(lens.sum()),
            out_cache_loc=torch.cat([row[n + a : n + b] for row, n, a, b in rows]),
            **fields,
        )


def qkv(tokens, keys=None):
    """As models give them: flat views of one projection."""
    sizes = [HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE]
    q, k, v = torch.randn(max(tokens, keys or 0), sum(sizes)).split(sizes, dim=1)
    return q[:tokens].contiguous(), k[: keys or tokens], v[: keys or tokens]


def call(backend, layer, batch, *tensors, **options):
    with forward_context(ForwardContext(backend)):
        return layer(*tensors, batch, **options)


class Judge:
    """One layer's attention in float64, over keys that it keeps by request and not in a pool."""

    def __init__(self, layer, chunk=None):
        self.layer, self.chunk, self.kept = layer, chunk, {}

    def __call__(self, queries, q, k, v, sinks=None, trees=None):
        """With `trees`, one square mask for each request, the keys are drafts and are not kept."""
        layer, outputs = self.layer, []
        for i, rows in enumerate(itertools.pairwise([0, *itertools.accumulate(queries)])):
            own = torch.stack([k, v])[:, slice(*rows)].unflatten(2, (KV_HEADS, -1)).double()
            both = torch.cat([self.kept.get(i, own[:, :0]), own], dim=1)
            if trees is None:
                self.kept[i] = both
            keys, values = both.repeat_interleave(HEADS // KV_HEADS, dim=2)
            query = q[slice(*rows)].unflatten(1, (HEADS, -1)).double()
            scores = torch.einsum("qhd,khd->hqk", query, keys) * layer.scaling
            if layer.logit_cap:
                scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
            j = torch.arange(len(keys))
            p = j[-len(query) :, None]
            seen = (j <= p) | (layer.attn_type.value != "decoder")
            if layer.sliding_window_size > -1:
                seen &= (p - j).abs() <= layer.sliding_window_size
            if self.chunk:
                seen &= j // self.chunk == p // self.chunk
            if trees is not None:
                seen[:, -len(query) :] &= trees[i]
            scores = scores.masked_fill(~seen, -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = torch.logaddexp(total, sinks.double()[:, None, None])
            outputs.append(torch.einsum("hqk,khd->qhd", (scores - total).exp(), values).flatten(1))
        return torch.cat(outputs).float()
