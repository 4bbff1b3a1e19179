"""Bad scales, spans and block masks are refused by name, whichever backend would have served."""

import numpy as np
import pytest
import torch

import accel
from tests.support import make_spec

FP8, CPU = torch.float8_e4m3fn, accel.get_platform("cpu")


def backend_of(layout, **fields):
    return CPU.get_attn_backend(make_spec(layout, **fields))


@pytest.mark.parametrize("name", ["key_scale", "value_scale"])
@pytest.mark.parametrize(
    ("kv_dtype", "scale", "cause"),
    [
        (FP8, torch.ones(4), "is shaped"),
        (FP8, torch.ones(2, 1), "is shaped"),
        (FP8, torch.ones(2).half(), "is torch.float16"),
        (torch.int8, torch.ones(2, device="meta"), "is on meta"),
        (torch.int8, 0.5, "must be a tensor"),
        (None, torch.ones(2), "was given, but the cache is torch.float32"),
    ],
)
def test_a_bad_scale(name, kv_dtype, scale, cause):
    backend = backend_of("paged", kv_dtype=kv_dtype)
    cache = backend.new_cache(1)
    with pytest.raises(accel.InvalidInputError, match=f"{name} {cause}"):
        backend.new_cache(1, **{name: scale})
    with pytest.raises(accel.InvalidInputError, match=f"{name} {cause}"):
        accel.KVCache(cache.key, cache.value, **{name: scale})


def test_a_latent_cache_takes_no_values_and_no_scale_for_them():
    backend = backend_of("paged", kv_dtype=FP8, latent=True)
    cache, rows = backend.new_cache(2), torch.ones(1, 2, 64)
    with pytest.raises(accel.InvalidInputError, match="value_scale was given"):
        backend.new_cache(1, value_scale=torch.ones(()))
    with pytest.raises(accel.InvalidInputError, match="v was given"):
        cache.write(rows, rows, [0])
    assert not cache.key.float().any()
    cache.write(rows, None, [0])
    cache.copy_blocks([0], [1])
    assert cache.key.float().sum() == 2 * rows.numel()


@pytest.mark.parametrize("kv_dtype", [FP8, torch.int8], ids=str)
def test_rows_that_are_already_quantised_are_stored_as_they_are(kv_dtype):
    cache = backend_of("paged", kv_dtype=kv_dtype).new_cache(1, key_scale=torch.tensor(0.5))
    rows = torch.full((2, 2, 64), 3).to(kv_dtype)
    cache.write(rows, rows, [-1, 4])
    assert cache.key.float().sum() == cache.key[0, 4].float().sum() == 3 * 128


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([[(4, 8), (0, 5)]], r"spans\[0\] holds \(0, 5\) and \(4, 8\), which overlap"),
        ([[(2, 4), (2, 4)]], "overlap"),
        ([[(5, 2)]], r"spans\[0\]\[0\] is \(5, 2\)"),
        ([[(-1, 2)]], r"spans\[0\]\[0\] is \(-1, 2\)"),
        ([[(0, 2**70)]], r"spans\[0\]\[0\]"),
        ([[(0, 2.5)]], "must hold integers"),
        ([[(1,)]], r"a span is \(start, end\)"),
        ([[(1, 2, 3)]], r"spans\[0\]\[0\]"),
        ([(0, 4)], r"spans\[0\]\[0\] must be a list"),
        ([None], r"spans\[0\] must be a list"),
        ("04", "spans must be a list"),
        ([[], []], "spans has 2 entries"),
        (torch.ones(1, 1, 2, device="meta"), "spans is on meta"),
        (np.broadcast_to(0, (1, 10**13, 2)), "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_spans(spans, cause):
    with pytest.raises(accel.InvalidInputError, match=cause):
        accel.Batch(query_lens=[9], spans=spans)


def test_spans_may_touch_come_in_any_order_and_be_padded():
    spans = torch.tensor([[[4, 8], [1, 4]], [[0, 0], [0, 0]]])
    assert accel.Batch(query_lens=[9, 2], spans=spans).spans == (((1, 4), (4, 8)), ())


def test_spans_need_a_spec_that_declares_them():
    backend = backend_of("paged")
    batch = accel.Batch(query_lens=[9], kv_lens=[9], block_tables=[[0]], spans=[[(1, 4)]])
    with pytest.raises(accel.InvalidInputError, match="has_spans=True"):
        backend.plan(batch)
    tensors = {"query_start_loc": [0, 9], "kv_lens": [9], "block_tables": [[0]]}
    room = accel.Capacity(sequences=1, tokens=9, max_query_len=9, max_kv_len=9)
    plan = backend.plan_on_device(room, **{k: torch.tensor(x).int() for k, x in tensors.items()})
    with pytest.raises(accel.InvalidInputError, match="has_spans=True"):
        plan.refresh(batch)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block_mask": torch.ones(2, 2).bool()}, "sparse_block=64 or 128"),
        ({"block_mask": torch.ones(3, 2).bool(), "sparse_block": 64}, r"= \[1, 2, 2, 2\]"),
        ({"block_mask": torch.ones(2, 2), "sparse_block": 64}, "block_mask is torch.float32"),
        ({"key_indices": torch.ones(65, 3).int()}, "key_indices is shaped"),
        ({"alibi_slopes": [1.0, 2.0]}, "alibi_slopes must be a tensor"),
        ({"chunk": 8}, "causal=True"),
        ({"latent": True}, "v was given"),
        ({"value_head_size": 4}, "v was given"),
        ({"v": None}, "latent=True"),
        ({"v": None, "value_head_size": 9}, "value_head_size"),
        ({"matmul_dtype": "fp8"}, "matmul_dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dense_call(options, cause):
    tensors = dict.fromkeys("qkv", torch.ones(1, 65, 2, 8))
    with pytest.raises(accel.InvalidInputError, match=cause):
        accel.attention(**tensors | options)
