"""FlashInfer's prefill wrappers and its TensorRT-LLM entry points."""

import math

import torch

from tests.cuda.standins.arithmetic import (
    attend_each,
    check_indices,
    check_no_empty_sequence,
    check_rows,
    packed_keys,
    paged_keys,
    split,
)
from tests.cuda.standins.signatures import as_published

FP8, MULTIPROCESSORS = torch.float8_e4m3fn, 188


def modules(runtime):
    def published(module, function, name=None):
        return as_published("flashinfer", f"{module}.{name or function.__name__}", function)

    class Wrapper:
        made = 0

        def start(self, float_workspace_buffer, kv_layout, use_cuda_graph, backend, **buffers):
            assert kv_layout == "NHD" and use_cuda_graph == bool(buffers)
            assert backend == "fa2" or (backend == "fa3" and runtime.capability == (9, 0))
            self._float_workspace_buffer, self.index_bytes = float_workspace_buffer, 8 << 20
            self.family, self.buffers, self.rows = backend, buffers, None
            Wrapper.made += 1

        def reset(self, float_workspace_buffer, int_workspace_buffer):
            self._float_workspace_buffer = float_workspace_buffer
            self.index_bytes = int_workspace_buffer.nbytes

        def plan(self, num_qo_heads, num_kv_heads, head_dim_qk, q_data_type, **given):
            runtime.compile()
            assert not runtime.is_capturing and head_dim_qk in (64, 128, 256)
            assert q_data_type is torch.float16 or runtime.capability >= (8, 0)
            assert given["causal"] or given["window_left"] < 0, "a window has no right edge"
            self.arrays = {name: x for name, x in given.items() if torch.is_tensor(x)}
            check_indices(*self.arrays.values())
            self.given, self.form = given, (num_qo_heads, head_dim_qk, q_data_type)
            lens = given["qo_indptr"].diff()
            if self.buffers:
                self.rows = self.rows or int(lens.sum())
                assert lens.sum() <= self.rows and self.family == "fa2"
                for name, x in self.arrays.items():
                    buffer = self.buffers[f"{name}_buf"]
                    assert len(x) == len(buffer) or name == "paged_kv_indices"
                    self.arrays[name] = buffer[: len(x)].copy_(x)
            index_bytes, self.scratch_bytes = self.needs(lens, num_qo_heads, num_kv_heads)
            assert index_bytes <= self.index_bytes
            assert self.scratch_bytes <= self._float_workspace_buffer.nbytes

        def needs(self, lens, heads, kv_heads):
            """The most that the planner takes of its two buffers."""
            count, rows, group = len(lens), int(lens.sum()), heads // kv_heads
            if self.family == "fa3":
                return 28 * heads * int((-(-lens // 128)).sum()) + 4 * MULTIPROCESSORS, 0
            typical = (rows - count + 1) % 2**32 * group if self.buffers else rows * group // count
            tile = 128 if typical > 64 else 64
            tiles = -(-rows * group // tile) + count - 1
            split_tiles = max(2 * MULTIPROCESSORS // kv_heads, tiles * bool(self.buffers))
            scratch = split_tiles * tile * kv_heads * (self.form[1] + 1) * 4
            return 13 * max(tiles, split_tiles) + 4 * (count + rows), scratch

        def attend(self, q, keys, out, return_lse):
            runtime.calls.append(self.family)
            given, starts = self.given, self.arrays["qo_indptr"]
            assert (*q.shape[1:], q.dtype) == self.form and out.shape == q.shape
            assert self.scratch_bytes <= self._float_workspace_buffer.nbytes
            assert starts[0] == 0 and starts[-1] == len(q), "some rows belong to no sequence"
            options = {"scale": given["sm_scale"], "softcap": given["logits_soft_cap"]}
            result = attend_each(q, starts, keys, **options, **edges(given["causal"], **given))
            for (k, _), rows in zip(keys, split(q, starts), strict=True):
                assert len(k) >= len(rows) or not (given["causal"] and len(k)), "it underflows"
            return deliver(result, out, return_lse)

        def run_ragged(self, q, k, v, out, return_lse):
            check_rows(q, k, v, out)
            starts = self.arrays["kv_indptr"]
            assert self.family == "fa2" or v[starts[-1] :].isfinite().all(), "fa3 reads ahead"
            return self.attend(q, packed_keys(k, v, starts), out, return_lse)

        def run_paged(self, q, paged_kv_cache, out, return_lse):
            k, v = paged_kv_cache
            check_rows(q, out)
            check_rows(k, v, dtypes=[self.given["kv_data_type"]])
            assert k.dtype is q.dtype or (k.dtype is FP8 and self.family == "fa2")
            assert k.shape[1] == self.given["page_size"]
            assert self.family == "fa2" or k.stride() == v.stride()
            starts, last = self.arrays["paged_kv_indptr"], self.arrays["paged_kv_last_page_len"]
            assert ((last > 0) == (starts.diff() > 0)).all() and (last <= k.shape[1]).all()
            lens = (starts.diff() - 1).clamp(min=0) * k.shape[1] + last
            tables = split(self.arrays["paged_kv_indices"], starts)
            return self.attend(q, paged_keys(k, v, tables, lens), out, return_lse)

    def wrapper(name, run):
        methods = {
            "__init__": Wrapper.start,
            "reset_workspace_buffer": Wrapper.reset,
            "plan": Wrapper.plan,
            "run": run,
        }
        bound = {key: published("prefill", f, f"{name}.{key}") for key, f in methods.items()}
        return type(name, (Wrapper,), bound)

    def trtllm(kind, query, starts, keys, causal, workspace_buffer, out=None, **given):
        runtime.compile()
        runtime.calls.append(f"trtllm {kind}")
        assert runtime.capability[0] == 10 and given.pop("bmm2_scale") == 1
        assert query.is_contiguous() and (out is None or out.is_contiguous())
        assert workspace_buffer.nbytes >= 128 << 20 and all(len(k) for k, _ in keys)
        check_no_empty_sequence(starts)
        assert starts[0] == 0
        for (k, _), count in zip(keys, starts.diff(), strict=True):
            assert len(k) >= count or not causal, "a fully masked row"
        sinks = given.get("sinks")
        assert sinks is None or (sinks.dtype is torch.float32 and sinks.is_contiguous())
        runtime.sinks_given += sinks is not None
        assert all(k.dtype is query.dtype for k, _ in keys), "Missing TRTLLM-GEN kernel"
        if torch.is_tensor(scale := given["bmm1_scale"]):
            assert scale.dtype is torch.float32 and scale.shape == (1,)
        query = query.to(given.get("out_dtype", query.dtype))
        options = {"scale": scale, "sinks": sinks, **edges(causal, **given)}
        result = attend_each(query, starts, keys, **options)
        return deliver(result, out, given["return_lse"])

    def cached(kv_cache, kv_layout, block_tables, seq_lens, longest):
        k, v = kv_cache
        check_rows(k, v, dtypes=[torch.float16, torch.bfloat16, FP8])
        check_indices(block_tables, seq_lens)
        assert kv_layout == "NHD" and k.shape[1] in (16, 32, 64) and k.stride() == v.stride()
        assert seq_lens.max() <= longest
        return paged_keys(k, v, block_tables, seq_lens, reads_tails=True)

    def trtllm_ragged_attention_deepseek(query, key, value, is_causal, **given):
        check_rows(query, key, value)
        assert query.shape[-1] in (128, 256) and key.is_contiguous() and value.is_contiguous()
        is_windowed = 0 <= given["window_left"] < given["max_kv_len"] - 1
        has_dtype = query.dtype is torch.bfloat16 or (query.shape[-1] == 128 and not is_causal)
        if is_windowed or not has_dtype:
            raise RuntimeError("Missing TRTLLM-GEN kernel ragged attention")
        starts, key_starts = given["cum_seq_lens_q"], given["cum_seq_lens_kv"]
        assert torch.equal(given["seq_lens"], key_starts.diff())
        assert given["batch_size"] == len(starts) - 1 and starts.diff().max() <= given["max_q_len"]
        keys = packed_keys(key, value, key_starts, reads_ahead=True)
        return trtllm("ragged", query, starts, keys, is_causal, **given)

    def trtllm_batch_context_with_kv_cache(
        query, kv_cache, kv_layout, block_tables, seq_lens, max_kv_len, causal, **given
    ):
        starts = given["cum_seq_lens_q"]
        assert given["batch_size"] == len(starts) - 1 and starts.diff().max() <= given["max_q_len"]
        keys = cached(kv_cache, kv_layout, block_tables, seq_lens, max_kv_len)
        return trtllm("context", query, starts, keys, causal, **given)

    def trtllm_batch_decode_with_kv_cache(
        query, kv_cache, kv_layout, block_tables, seq_lens, max_seq_len, **given
    ):
        keys = cached(kv_cache, kv_layout, block_tables, seq_lens, max_seq_len)
        starts = torch.arange(len(query) + 1, dtype=torch.int32)
        return trtllm("decode", query, starts, keys, True, **given)

    classes = (
        wrapper("BatchPrefillWithPagedKVCacheWrapper", Wrapper.run_paged),
        wrapper("BatchPrefillWithRaggedKVCacheWrapper", Wrapper.run_ragged),
    )
    prefill = trtllm_ragged_attention_deepseek, trtllm_batch_context_with_kv_cache
    decode = trtllm_batch_decode_with_kv_cache
    return {
        "flashinfer": {"__version__": "0.7.8", **{cls.__name__: cls for cls in classes}},
        "flashinfer.prefill": {f.__name__: published("prefill", f) for f in prefill},
        "flashinfer.decode": {decode.__name__: published("decode", decode)},
    }


def edges(is_causal, /, window_left, **_):
    return {"left": window_left, "right": 0 if is_causal else None}


def deliver(result, out, return_lse):
    computed, lse = result
    with torch.inference_mode():
        out = computed if out is None else out.copy_(computed)
    return (out, lse / math.log(2)) if return_lse else out
