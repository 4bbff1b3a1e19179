"""Every adapter against REFERENCE, over the stand-ins. On a GPU, tests/backends does the same."""

import math

import pytest
import torch

import accel
from tests.backends.test_features import FORMS
from tests.cuda.extremes import check_gradients_of_low_scores, check_many_heads, each_many_heads
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
)

# The backend's name, its card and package, and the kernels that must be the ones to run.
ADAPTERS = {
    "flash-2": ("FLASH_ATTN", (8, 0), ["flash-attn-2"], {"flash 2"}),
    "flash-3": ("FLASH_ATTN", (9, 0), ["flash-attn-3"], {"flash 3"}),
    "flash-4": ("FLASH_ATTN", (10, 0), ["flash-attn-4"], {"flash 4"}),
    "flash-2-blackwell": ("FLASH_ATTN", (12, 0), ["flash-attn-2"], {"flash 2"}),
    "vllm-2": ("FLASH_ATTN", (8, 0), ["vllm-flash-attn-2"], {"vllm 2"}),
    "vllm-3": ("FLASH_ATTN", (9, 0), ["vllm-flash-attn-3"], {"vllm 3"}),
    "hub-2": ("FLASH_ATTN_HUB", (8, 6), ["kernels"], {"download", "flash 2"}),
    "hub-3": ("FLASH_ATTN_3_HUB", (9, 0), ["kernels"], {"download", "flash 3"}),
    "flashinfer": ("FLASHINFER_ATTN", (9, 0), ["flashinfer"], {"fa2", "fa3"}),
    "trtllm": (
        *("TRTLLM_ATTN", (10, 0), ["flashinfer"]),
        {"trtllm ragged", "trtllm context", "trtllm decode"},
    ),
    "sdpa": ("TORCH_SDPA", (8, 0), [], {"flash", "efficient"}),
    "sdpa-turing": ("TORCH_SDPA", (7, 5), [], {"efficient"}),
    "cudnn": ("CUDNN_ATTN", (9, 0), [], {"cudnn", "efficient"}),
    "cudnn-blackwell": ("CUDNN_ATTN", (10, 0), [], {"cudnn", "efficient"}),
    "sage": ("SAGE_ATTN", (8, 9), ["sageattention"], {"sage"}),
    "sage-3": ("SAGE_ATTN_3", (12, 0), ["sageattn3"], {"sage 3"}),
}
KINDS = {
    "decoder": {"scale": 0.2},
    "cross": {"attn_type": "encoder_decoder", "head_size": 128},
    "window": {"window": 20, "has_sinks": True, "return_lse": True},
    "softcap": {"softcap": 1.5, "return_lse": True},
    "two-sided": {"attn_type": "encoder", "window": 20, "return_lse": True},
}
FLASH = ["flash-2", "flash-3", "flash-4", "vllm-2", "vllm-3", "hub-2", "hub-3"]
TORCH = ["sdpa", "sdpa-turing", "cudnn", "cudnn-blackwell"]
VARLEN = [*FLASH, "flashinfer", "trtllm"]
RAGGED = [*VARLEN, "sdpa", "sdpa-turing"]
TAKERS = {
    "decoder": list(ADAPTERS),
    "cross": list(ADAPTERS),
    "window": [*VARLEN, *TORCH],
    "softcap": [*FLASH, "flashinfer"],
    "two-sided": [*FLASH, *TORCH],
}
BATCHES = [
    ([1, 1, 1], [1, 17, 70]),
    ([120, 1], [140, 9]),
    ([1, 30, 0, 4, 1, 50, 0], [45, 90, 20, 0, 0, 3, 0]),  # empty, and more queries than keys
    ([2], [0]),
]


def each(names):
    return pytest.mark.parametrize("adapter", names)


def each_kind(names, is_paged=False):
    pairs = [(name, kind) for kind in KINDS for name in TAKERS[kind] if name in names]
    pairs = [pair for pair in pairs if is_paged or pair != ("trtllm", "window")]
    return pytest.mark.parametrize(("adapter", "kind"), pairs)


@pytest.fixture
def platform(nvidia, adapter):
    _, capability, packages, kernels = ADAPTERS[adapter]
    platform = nvidia(capability, *packages)
    yield platform
    assert platform.runtime.calls and set(platform.runtime.calls) <= kernels


@pytest.fixture
def make(platform, adapter):
    def backend(layout, **fields):
        spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
        return platform.get_attn_backend(spec, ADAPTERS[adapter][0])

    return backend


@each_kind(ADAPTERS)
def test_dense(make, kind):
    backend = make("dense", **KINDS[kind])
    for sizes in ((2, 1, 40), (2, 70, 70), (1, 9, 50), (2, 50, 7), (2, 3, 1)):
        check_dense(backend, *sizes)


@each_kind(RAGGED)
def test_packed(make, kind):
    backend = make("packed", **KINDS[kind])
    for lengths in BATCHES:
        check_packed(backend, *lengths)


@each_kind(RAGGED, is_paged=True)
def test_paged(make, kind):
    backend = make("paged", **KINDS[kind])
    for lengths in BATCHES:
        check_paged(backend, *lengths)


@each(ADAPTERS)
def test_inputs_may_have_any_strides_and_are_left_alone(make):
    backend = make("dense")
    inputs = random_inputs(backend, (2, 30), (2, 30))[:3]
    expected = reference_for(backend).run(*inputs)
    for view in (
        torch.clone,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    ):
        views, out = [view(x) for x in inputs], torch.empty_like(expected)
        assert backend.run(*views, out=out) is out
        assert_same(out, expected)
        assert all(map(torch.equal, views, inputs))


@each(RAGGED)
def test_encoder_keys_arrive_once(make):
    backend = make("paged", attn_type="encoder_decoder")
    tables, blocks = shuffled_tables([70, 33], backend.block_size)
    cache, twin = backend.new_cache(blocks), backend.new_cache(blocks)
    for kv_lens, new in (([70, 0], [70, 0]), ([70, 33], [0, 33]), ([70, 33], [0, 0])):
        batch = accel.Batch(
            query_lens=[1, 1], kv_lens=kv_lens, new_kv_lens=new, block_tables=tables
        )
        q, k, v, _ = random_inputs(backend, (2,), (sum(new),))
        k, v = (k, v) if sum(new) else (None, None)
        expected = reference_for(backend).plan(batch).run(q, k, v, twin)
        assert_same(backend.plan(batch).run(q, k, v, cache), expected)


@each(RAGGED)
def test_unused_slots_and_blocks_behind_the_window_are_never_seen(make):
    backend = make("paged", window=20)
    size = backend.block_size
    dirty, clean = backend.new_cache(3), backend.new_cache(3)
    dirty.key.fill_(math.nan), dirty.value.fill_(math.nan)
    for queries, new in (([5, 3], [5, 2 * size + 30]), ([1, 1], [1, 1])):
        lens = [5 + (queries[0] == 1), 2 * size + 30 + (queries[0] == 1)]
        tables = [[1, -1], [-1, -1, 2, 0]]
        batch = accel.Batch(query_lens=queries, kv_lens=lens, new_kv_lens=new, block_tables=tables)
        q, k, v, _ = random_inputs(backend, (sum(queries),), (sum(new),))
        expected = reference_for(backend).plan(batch).run(q, k, v, clean)
        assert_same(backend.plan(batch).run(q, k, v, dirty), expected)


@each(VARLEN)
@pytest.mark.parametrize("block_size", [256, 768])
def test_a_cache_may_have_any_aligned_strides(make, block_size):
    backend = make("paged", block_size=block_size)
    tables, blocks = shuffled_tables([300, 20], block_size)
    batch = accel.Batch(query_lens=[200, 1], kv_lens=[300, 20], block_tables=tables)
    cache, plan = random_cache(backend, blocks + 1), backend.plan(batch)
    inputs = random_inputs(backend, (201,), (201,))[:3]
    expected = reference_for(backend).plan(batch).run(*inputs, cache)
    for tensors in (
        (cache.key, cache.value),
        torch.stack([cache.key, cache.value], 1).unbind(1),
        (cache.key, cache.value.transpose(1, 2).contiguous().transpose(1, 2)),
    ):
        assert_same(plan.run(*inputs, accel.KVCache(*tensors)), expected)


CAPACITY = accel.Capacity(sequences=7, tokens=130, max_query_len=120, max_kv_len=140)


@each(RAGGED)
@pytest.mark.parametrize("kind", ["decoder", "window"])
def test_a_plan_follows_updates(make, adapter, kind):
    backend = make("paged", **KINDS[kind])
    cache = random_cache(backend, 20)
    plan = backend.plan(accel.Batch(query_lens=[]), CAPACITY)
    for query_lens, kv_lens in BATCHES:
        tables, _ = shuffled_tables(kv_lens, backend.block_size)
        batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables)
        reference = reference_for(backend).plan(batch, CAPACITY)
        q, k, v, sinks = random_inputs(backend, (plan.num_tokens,), (plan.num_kv_tokens,))
        twin = accel.KVCache(cache.key.clone(), cache.value.clone())
        plan.update(batch)
        assert_same(
            plan.run(q, k, v, cache, sinks=sinks), reference.run(q, k, v, twin, sinks=sinks)
        )
    if (adapter, kind) != ("trtllm", "window"):
        check_packed(make("packed", **KINDS[kind]), [50, 0, 9], [3, 5, 20], CAPACITY)


@each(["sdpa", "sdpa-turing"])
def test_a_plan_that_could_go_stale_refuses_capture(make, platform):
    backend = make("paged")
    batch = accel.Batch(query_lens=[2], kv_lens=[5], block_tables=[[0]])
    fixed, updatable = backend.plan(batch), backend.plan(batch, CAPACITY)
    cache, (q, k, v, _) = backend.new_cache(1), random_inputs(backend, (2,), (2,))
    platform.runtime.is_capturing = True
    assert not backend.supports_capture
    for keys in ((k, v), (None, None)):
        with pytest.raises(accel.UnsupportedError, match="cannot be captured"):
            updatable.run(q, *keys, cache)
    assert not cache.key.any()
    assert fixed.run(q, k, v, cache).any()


@each(["flash-2", "flash-3", "hub-2", "hub-3", *TORCH])
@pytest.mark.parametrize(
    "kind", [{}, {"attn_type": "encoder", "window": 8}], ids=["causal", "band"]
)
def test_gradients(make, kind):
    backend = make("dense", requires_grad=True, **kind)
    for queries, keys in ((20, 20), (1, 30), (12, 7), (12, 128)):
        leaves = [x.requires_grad_() for x in random_inputs(backend, (2, queries), (2, keys))[:3]]
        weights = torch.randn_like(leaves[0]) / 4
        actual, expected = (
            torch.autograd.grad((each.run(*leaves) * weights).sum(), leaves)
            for each in (backend, reference_for(backend))
        )
        assert_same(actual, expected)


@each(TORCH)
@pytest.mark.parametrize("queries", [1, 9])
def test_masks(make, queries):
    backend = make("dense", has_mask=True, return_lse=True)
    bias = torch.randn(2, 4, queries, 21)
    for mask in (
        bias[:, :1, :1] > 0,
        bias > 1,
        bias.masked_fill(bias < 0, -math.inf).bfloat16(),
        bias[0, 0].half(),
        bias + 1000,  # bfloat16 would round it to fours
        bias.double(),
    ):
        check_dense(backend, 2, queries, 21, mask)


@pytest.mark.parametrize("form", FORMS)
def test_the_fallback_serves_every_feature_and_keeps_flash_from_them(nvidia, form):
    platform, (layout, fields) = nvidia((8, 0)), FORMS[form]
    spec = make_spec(layout, dtype=torch.bfloat16, **fields)
    backend = platform.get_attn_backend(spec, "TORCH_SDPA")
    if layout == "dense":
        check_dense(backend, 2, 70, 150)
    else:
        (check_paged if layout == "paged" else check_packed)(backend, [1, 30, 5], [45, 90, 5])
    assert "flash" not in platform.runtime.calls


@each(["cudnn"])
def test_masked_calls_stay_on_cudnn(make, platform):
    backend = make("dense", has_mask=True, return_lse=True, dtype=torch.float16)
    check_dense(backend, 2, 9, 21, torch.rand(2, 1, 1, 21) > 0.5)
    # Causality hides with -inf, which has to stay below a row of the lowest float.
    check_dense(backend, 2, 9, 21, torch.full((21,), torch.finfo(torch.float16).min).half())
    assert set(platform.runtime.calls) == {"cudnn"}


@each([*TORCH, "sage"])
def test_head_sizes_that_need_padding(make, adapter):
    sizes = {"cudnn": (192, 128), "cudnn-blackwell": (72, 40), "sage": (72, 72)}.get(
        adapter, (20, 35)
    )
    check_dense(make("dense", head_size=sizes[0], value_head_size=sizes[1]), 2, 9, 21)


@each(["sdpa"])
def test_a_batch_may_be_longer_than_a_grid(make):
    backend = make("dense", num_heads=1, num_kv_heads=1, head_size=8, return_lse=True)
    q, k, v, _ = random_inputs(backend, (65540, 1), (65540, 2))
    out, lse = backend.run(q, k, v)
    assert_same((out[-9:], lse[-9:]), reference_for(backend).run(q[-9:], k[-9:], v[-9:]))


@each(["sdpa", "cudnn"])
@each_many_heads
def test_heads_may_be_more_than_a_grid_holds(make, kv_heads, queries, has_mask):
    check_many_heads(make, kv_heads, queries, has_mask)


@each(["sdpa"])
def test_so_may_the_heads_of_a_plan(make):
    heads = {"num_heads": 66_000, "num_kv_heads": 2, "head_size": 8}
    check_packed(make("packed", **heads), [2, 1], [2, 3])
    check_paged(make("paged", **heads), [2, 1], [2, 3])


@each(["sdpa", "cudnn"])
@pytest.mark.parametrize("attn_type", ["encoder", "decoder"])
def test_gradients_of_low_scores(make, attn_type):
    check_gradients_of_low_scores(make, attn_type, 192)


@each(["trtllm"])
def test_trtllm_has_an_entry_point_for_each_phase(make, platform):
    backend = make("paged")
    for query_lens, kind in (([1, 1], "decode"), ([2, 1], "context")):
        check_paged(backend, query_lens, [9, 30])
        assert platform.runtime.calls[-1] == f"trtllm {kind}"


@each(["vllm-3"])
def test_vllms_build_out_of_memory_raises_what_torch_does(make, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError('torch_call_dispatcher( "aten::new_empty", "") API call failed')

    check_dense(backend := make("dense"), 1, 2, 3)
    monkeypatch.setattr("tests.cuda.standins.vllm.newer", fail)
    with pytest.raises(torch.OutOfMemoryError):
        check_dense(backend, 1, 2, 3)
