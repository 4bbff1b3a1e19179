"""Caches, masks and biases through choice, copies, `torch.compile` and the fallback's shortcuts."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch
from accel.attn.limits import Limits
from accel.attn.portable import PortableBackend

import accel
from accel.attn import cache as cache_module
from accel.attn.backends.sdpa import SdpaBackend, placed
from accel.attn.capabilities import Capabilities, Feature
from accel.cpu.platform import CpuPlatform
from accel.cpu.sdpa import CpuSdpaBackend
from tests.attn.fakes import fake_platform
from tests.attn.test_sdpa import LargestTensor
from tests.support import (
    assert_same,
    assert_same_rows,
    check_dense,
    check_paged,
    keywords_for,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
    stores_of,
)

FP8, CPU = torch.float8_e4m3fn, accel.get_platform("cpu")
FIELDS = [
    ("paged", {"kv_dtype": FP8}, "kv_dtype=float8_e4m3fn"),
    ("paged", {"kv_dtype": torch.int8}, "kv_dtype=int8"),
    ("dense", {"matmul_dtype": FP8}, "matmul_dtype=float8_e4m3fn"),
    ("paged", {"latent": True}, "latent"),
    ("paged", {"has_key_indices": True}, "has_key_indices"),
    ("paged", {"has_mask": True}, "has_mask"),
    ("paged", {"has_spans": True}, "has_spans"),
    ("paged", {"has_spans": True, "window_in_spans": True}, "has_spans window_in_spans"),
    ("dense", {"chunk": 8}, "chunk=8"),
    ("dense", {"has_alibi": True}, "has_alibi"),
    ("dense", {"sparse_block": 64}, "sparse_block=64"),
]
each_field = pytest.mark.parametrize(("layout", "fields", "words"), FIELDS, ids=str)
LATENT = {"latent": True, "value_head_size": 48}
PLANNED = {"has_mask": True, "has_spans": True, "has_alibi": True, "chunk": 24, "window": 20}
DENSE = {"has_key_indices": True, "has_alibi": True, "chunk": 70, "sparse_block": 64}


def backend_of(layout, *args, **fields):
    return CPU.get_attn_backend(make_spec(layout, *args, **fields), "TORCH_SDPA")


def check(backend):
    if backend.spec.layout == "dense":
        check_dense(backend, 2, 70, 90)
    else:
        check_paged(backend, [1, 9], [40, 30])


@each_field
def test_a_field_shows_in_the_tuning_key_and_survives_copies(layout, fields, words):
    spec, plain = make_spec(layout, **fields), make_spec(layout)
    assert str(plain) == f"{layout} decoder float32 heads=4/2 head_size=64"
    assert str(spec) == f"{plain} {words}" and spec != plain
    assert spec == dataclasses.replace(plain, **fields) == pickle.loads(pickle.dumps(spec))


def test_a_spec_that_was_pickled_before_the_fields_existed_equals_a_new_one():
    spec, old = make_spec("paged"), make_spec("paged")
    for name in {name for _, fields, _ in FIELDS for name in fields} - {"has_mask"}:
        del vars(old)[name]
    old = pickle.loads(pickle.dumps(old))
    assert (old, hash(old), str(old)) == (spec, hash(spec), str(spec))
    assert dataclasses.replace(old, chunk=4).chunk == 4


@each_field
def test_a_backend_refuses_what_it_has_not_declared(layout, fields, words):
    class Plain(SdpaBackend):
        name, capabilities = "PLAIN", Capabilities(features=(Feature.MASK, Feature.GENERAL_MASK))

    class Released(PortableBackend):
        name, limits = "RELEASED", Limits()

    platform, spec = fake_platform(Released, Plain), make_spec(layout, **fields)
    only_permits = "matmul_dtype" in fields
    for name in ["RELEASED"] + ["PLAIN"] * (not only_permits):
        with pytest.raises(accel.UnsupportedError, match="does not support"):
            platform.get_attn_backend(spec, name)
    backend = platform.get_attn_backend(spec)
    assert backend.name == ("PLAIN" if only_permits else "TORCH_SDPA")
    check(backend)


@each_field
def test_a_platform_whose_own_fallback_predates_a_feature_still_serves_it(layout, fields, words):
    class Released(PortableBackend):
        def _can_fuse(self, mask):
            raise AssertionError("it knows of no such spec")

    class Platform(CpuPlatform):
        @classmethod
        def attention_order(cls, machine, spec=None, shape=None):
            return [Released]

    spec = make_spec(layout, **fields)
    check(Platform().get_attn_backend(spec))
    assert Platform().explain(spec).chosen == "TORCH_SDPA"
    assert Platform().get_block_size([spec]) == 16


@pytest.mark.parametrize("fields", [{"kv_dtype": FP8}, {"kv_dtype": torch.int8}, LATENT], ids=str)
def test_a_writer_gets_only_the_formats_that_it_declares(monkeypatch, fields):
    backend, calls = backend_of("paged", **fields), []
    _, k, v, _ = random_inputs(backend, (0,), (2,))

    def writer(*arguments):
        calls.append(arguments)

    monkeypatch.setattr(cache_module, "_writers", {})
    cache_module.register_cache_writer("cpu", lambda _: writer)
    cache = backend.new_cache(1)
    cache.write(k, v, [0, 1])
    cache.store(k, v, torch.tensor([2, 3]), writer)
    assert not calls and cache.key[0, :4].float().flatten(1).any(1).all()
    cache.store(k, v, torch.tensor([2, 3]), writer, tuple(Feature))
    cache_module.register_cache_writer("cpu", lambda _: writer, tuple(Feature))
    backend.new_cache(1).write(k, v, [0, 1])
    assert len(calls) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("fields", [{"kv_dtype": FP8}, {"kv_dtype": torch.int8, **LATENT}], ids=str)
def test_copies_keep_scales_and_spans(duplicate, fields):
    backend = backend_of("paged", has_spans=True, **fields)
    batch = accel.Batch(query_lens=[5], kv_lens=[9], block_tables=[[1]], spans=[[(2, 8)]])
    plan, cache = backend.plan(batch), random_cache(backend, 2)
    inputs = random_inputs(backend, (5,), (5,))[:3]
    twin_plan, twin = duplicate((plan, cache))
    assert twin.key_scale is not cache.key_scale
    assert torch.equal(twin_plan.run(*inputs, twin), plan.run(*inputs, cache))


@pytest.mark.parametrize(
    ("layout", "fields"),
    [
        ("dense", DENSE | LATENT),
        ("packed", PLANNED | LATENT),
        ("paged", PLANNED | {"kv_dtype": FP8, "has_key_indices": True}),
    ],
)
def test_warm_up_makes_a_call_with_each_input(monkeypatch, layout, fields):
    spec = make_spec(layout, num_heads=1, num_kv_heads=1, **fields)
    backend, seen = CPU.get_attn_backend(spec, "TORCH_SDPA"), set()
    attend = CpuSdpaBackend.attend_dense

    def spy(self, inputs, *others):
        seen.update(name for name in wanted if getattr(inputs, name) is not None)
        return attend(self, inputs, *others)

    wanted = keywords_for(backend, [1], [1]).keys() - {"sinks"}
    monkeypatch.setattr(CpuSdpaBackend, "attend_dense", spy)
    backend.warm_up()
    assert seen == wanted


@pytest.mark.parametrize(
    "fields",
    [PLANNED | {"kv_dtype": FP8}, {"kv_dtype": torch.int8, "has_key_indices": True, **LATENT}],
)
def test_a_compiled_plan_reads_the_scales_at_each_run(fields):
    torch.compiler.reset()
    backend, tables = backend_of("paged", **fields), [[2, 0], [1]]
    spans = [[(15, 19)], []] if "has_spans" in fields else None
    batch = accel.Batch(query_lens=[6, 1], kv_lens=[20, 9], block_tables=tables, spans=spans)
    plan, cache = backend.plan(batch), random_cache(backend, 3)
    twin, given = copy.deepcopy(cache), keywords_for(backend, [6, 1], [20, 9])

    def layer(q, k, v, cache):
        return plan.run(q + 1, k, v, cache, **given)

    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        inputs = random_inputs(backend, (7,), (7,))[:3]
        assert torch.equal(fast(*inputs, cache), layer(*inputs, twin))
        assert_same_rows(cache, twin, tables, [20, 9])
        cache.key_scale.mul_(2), twin.key_scale.mul_(2)


@pytest.mark.parametrize("way", ["eager", "compiled", "compiled backend"])
def test_attention_takes_each_dense_form_with_its_gradients(way):
    torch.compiler.reset()
    backend = backend_of("dense", requires_grad=True, **DENSE, **LATENT)
    q, k = (x.requires_grad_() for x in random_inputs(backend, (2, 80), (2, 100))[:2])
    given = keywords_for(backend, [80] * 2, [100] * 2)
    slopes = given["alibi_slopes"].requires_grad_()
    options = {"chunk": 70, "sparse_block": 64, "matmul_dtype": FP8, **LATENT}

    def layer(q, k):
        if way == "compiled backend":
            return backend.run(q, k, None, **given)
        return accel.attention(q, k, None, causal=True, **options, **given)

    if way != "eager":
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    outs = layer(q, k), reference_for(backend).run(q, k, None, **given)
    assert_same(*outs)
    grads = (torch.autograd.grad(out.square().mean(), (q, k, slopes)) for out in outs)
    torch.testing.assert_close(*grads, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("fields", [{}, {"has_key_indices": True}, {"sparse_block": 64}], ids=str)
def test_gradients_pass_through_chunks_of_queries(monkeypatch, fields):
    monkeypatch.setattr(placed, "TILE_ELEMENTS", 2**18)
    backend = backend_of("dense", requires_grad=True, chunk=100, **fields)
    inputs = [x.requires_grad_() for x in random_inputs(backend, (1, 300), (1, 280))[:3]]
    given = keywords_for(backend, [300], [280])
    outs = (each.run(*inputs, **given) for each in (backend, reference_for(backend)))
    assert_same(*(torch.autograd.grad(out.sum(), inputs) for out in outs))


def test_many_queries_that_pick_most_keys_share_one_product():
    backend = backend_of("dense", has_key_indices=True, has_mask=True, return_lse=True)
    check_dense(backend, 2, 140, 150, torch.randn(140, 150))


class LeavesValuesOnTheDevice(CpuSdpaBackend):
    """Treats the CPU as it would an accelerator, whose `device_kv_lens` it must not read."""

    def __init__(self, spec):
        machine = dataclasses.replace(CPU.get_machine(), platform="other")
        super().__init__(spec, torch.device("cpu"), machine)


@pytest.mark.parametrize(
    "fields",
    [PLANNED, PLANNED | {"has_key_indices": True}, {"chunk": 32, "kv_dtype": FP8, **LATENT}],
    ids=str,
)
def test_lengths_on_the_device_and_poison_in_every_unused_slot(fields):
    backend = LeavesValuesOnTheDevice(make_spec("paged", **fields))
    query_lens, kv_lens, bounds = [1, 7, 7, 2], [70, 33, 100, 0], [75, 48, 100, 3]
    tables, blocks = shuffled_tables(bounds, 16)
    spans = [[(60, 70)], [(3, 29)], [(90, 96)], []] if backend.spec.has_spans else None
    step = {"query_lens": query_lens, "block_tables": tables, "spans": spans}
    step["new_kv_lens"] = [0] * 4
    exact, cache = accel.Batch(kv_lens=kv_lens, **step), random_cache(backend, blocks)
    q, given = random_inputs(backend, (17,), (0,))[0], keywords_for(backend, query_lens, kv_lens)
    plan = reference_for(backend).plan(exact)
    expected = plan.run(q, None, None, cache, **given)
    for table, first, end in zip(tables, plan.metadata.first_keys, kv_lens, strict=True):
        for j in (*range(first), *range(end, 16 * len(table))):
            for store in stores_of(cache):
                store[table[j // 16], j % 16] = math.nan
    loose = accel.Batch(kv_lens=bounds, device_kv_lens=torch.tensor(kv_lens), **step)
    for batch in (exact, loose):
        assert_same(backend.plan(batch).run(q, None, None, cache, **given), expected)


@pytest.mark.parametrize("fields", [PLANNED | {"has_key_indices": True}, PLANNED, DENSE], ids=str)
def test_the_fallback_reads_nothing_back(monkeypatch, fields):
    """A tensor on the meta device has no values, so whatever would wait for one fails."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    is_dense = fields is DENSE
    spec = make_spec("dense", **DENSE) if is_dense else make_spec("paged", kv_dtype=FP8, **fields)
    backend = SdpaBackend(
        spec, torch.device("meta"), dataclasses.replace(CPU.get_machine(), platform="other")
    )
    given = keywords_for(backend, [5], [20])
    if is_dense:
        del given["key_indices"]
        out = backend.run(*random_inputs(backend, (1, 5), (1, 20))[:3], **given)[0]
    else:
        on_device = torch.zeros(1, 2, dtype=torch.int32, device="meta")
        batch = accel.Batch(
            query_lens=[5],
            kv_lens=[20],
            block_tables=on_device,
            device_kv_lens=on_device[:, 0],
            spans=[[(3, 18)]],
        )
        inputs = random_inputs(backend, (5,), (5,))[:3]
        out = backend.plan(batch).run(*inputs, backend.new_cache(2), **given)
    assert out.shape == (5, 4, 64) and out.is_meta


@pytest.mark.parametrize("fields", [{"has_key_indices": True}, {"chunk": 64}], ids=str)
def test_top_k_and_a_chunked_decode_touch_no_more_of_a_long_context(fields):
    backend, keys = backend_of("paged", block_size=1024, **fields), 2**24
    cache, q = random_cache(backend, 1), random_inputs(backend, (1,), (0,))[0]
    batch = accel.Batch(query_lens=[1], kv_lens=[keys], block_tables=[[0] * (keys // 1024)])
    given = {"key_indices": torch.arange(64).int()[None] * 9999} if "chunk" not in fields else {}
    with LargestTensor() as largest:
        backend.plan(batch).run(q, None, None, cache, **given)
    assert 0 < largest.nbytes <= cache.key.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpus_decode_shortcuts_keep_to_the_chunk(monkeypatch, dtype):
    monkeypatch.setattr(CpuSdpaBackend, "gather_bytes", 1 << 14)
    check_paged(backend_of("paged", chunk=200, dtype=dtype), [1, 1, 4], [390, 401, 402])


def test_hidden_blocks_are_not_computed(monkeypatch):
    backend, keys = backend_of("dense", "encoder", sparse_block=64), []
    fused = CpuSdpaBackend.fused_kernel

    def spy(self, q, k, *others):
        keys.append(k.shape[2])
        return fused(self, q, k, *others)

    monkeypatch.setattr(CpuSdpaBackend, "fused_kernel", spy)
    blocks = torch.eye(8, dtype=torch.bool)
    blocks[:, 7] = True
    backend.run(*random_inputs(backend, (1, 512), (1, 512))[:3], block_mask=blocks)
    assert sorted(keys) == [64] + [128] * 7


@pytest.mark.parametrize(
    "fields", [PLANNED | {"window": None, "chunk": None}, {"has_key_indices": True}], ids=str
)
@pytest.mark.parametrize("name", ["", "TORCH_SDPA"])
def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch, fields, name):
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", name)
    monkeypatch.setattr(placed, "TILE_ELEMENTS", 2**16)
    backend, tokens = backend_of("packed", num_heads=1, num_kv_heads=1, head_size=4, **fields), 2048
    given = keywords_for(backend, [tokens], [tokens])
    if "mask" in given:
        given["mask"] = torch.ones(1, dtype=torch.bool).expand(tokens, tokens)
    spans = [[(5, 2000)]] if backend.spec.has_spans else None
    inputs = random_inputs(backend, (tokens,), (tokens,))[:3]
    with LargestTensor() as largest:
        backend.plan(accel.Batch(query_lens=[tokens], spans=spans)).run(*inputs, **given)
    assert 0 < largest.nbytes <= tokens**2 // 4  # a whole boolean mask is four times that
