"""Hopper's latent kernel: that it compiles well anywhere, and its results on a GPU."""

import math
import random

import pytest
import torch

import accel
from accel.kernels import InterpreterRuntime
from accel_cuda.jit import nvrtc
from accel_cuda.kernels.device_runtime import described_target
from accel_cuda.kernels.sm90.latent.traits import LatentTraits
from accel_cuda.kernels.sm90.latent.work import LatentPlanner
from tests.backends.test_device_plans import Engine
from tests.cuda.test_choice import able, verdict_on
from tests.kernels.coverage import padded_tables
from tests.kernels.test_schedule import metadata_of
from tests.support import assert_same, check_paged, make_spec, random_inputs, reference_for

pytest.importorskip("cuda.bindings.nvrtc")
FP8 = torch.float8_e4m3fn
EXTRAS = {"has_sinks": True, "return_lse": True}
APART = {"latent": False, "head_size": 512, "num_kv_heads": 2, "block_size": 16}
DENSE_FORMS = {
    "16": {},
    "128": {"num_heads": 128, "return_lse": True},
    "5-half": {"num_heads": 5, "block_size": 1, "head_size": 512, "dtype": torch.float16, **EXTRAS},
    "80-two": {"num_heads": 160, "num_kv_heads": 2, "block_size": 24, **EXTRAS},
    "1-cross": {"num_heads": 1, "block_size": 16, "head_size": 512, "attn_type": "encoder_decoder"},
    "32-fp8": {"num_heads": 32, "kv_dtype": FP8, "softcap": 3.0, **EXTRAS},
    "3-int8": {"num_heads": 6, "num_kv_heads": 2, "block_size": 12, "kv_dtype": torch.int8},
    "apart": APART | EXTRAS,
    "apart-fp8": APART | {"kv_dtype": FP8},
}
TOP_K_FORMS = {
    "top-128": {"num_heads": 128, "has_key_indices": True},
    "top-20": {"num_heads": 20, "block_size": 3, "has_key_indices": True, **EXTRAS},
    "top-fp8": {"head_size": 512, "has_key_indices": True, "kv_dtype": FP8, "dtype": torch.float16},
    "top-apart": APART | {"has_key_indices": True},
}
FORMS = DENSE_FORMS | TOP_K_FORMS
STEPS = {
    "decode": ([1, 1, 0, 1, 1, 1], [3003, 1, 9, 0, 64, 130]),
    "speculative": ([3, 2, 4, 1], [1025, 1, 66, 700]),
    "mixed": ([150, 1, 3, 70], [1003, 1, 130, 2049]),
}


def each(name, values):
    return pytest.mark.parametrize(name, values.values(), ids=values)


def latent_spec(**fields):
    usual = {"num_heads": 16, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512}
    usual |= {"latent": True, "block_size": 64, "dtype": torch.bfloat16}
    return make_spec("paged", **usual | fields)


def hopper(fields):
    platform = accel.get_platform("cuda")
    if platform.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    return platform.get_attn_backend(latent_spec(**fields), "HOPPER_ATTN")


def room_for(query_lens, kv_lens):
    return accel.Capacity(
        sequences=len(kv_lens) + 2,
        tokens=sum(query_lens) + 3,
        max_query_len=max(query_lens),
        max_kv_len=max(kv_lens),
    )


def stepped(fields, query_lens, kv_lens, shared_blocks=0):
    engine = Engine(hopper(fields), room_for(query_lens, kv_lens))
    batch = engine.fill(query_lens, kv_lens, shared_blocks)
    engine.plan.refresh()
    return engine, batch


def picks(query_lens, kv_lens, k):
    """Most are in the sequence, some of them past the query. The rest are anything."""
    wild = torch.tensor([-1, -(2**31), 2**31 - 1, 1 << 20])
    rows = []
    for queries, keys in zip(query_lens, kv_lens, strict=True):
        pool = torch.cat([torch.arange(max(keys + 2, k)), wild])
        rows.append(pool[torch.rand(queries, len(pool)).topk(k).indices])
    return torch.cat(rows).int().cuda()


def check_top_k(engine, batch, k):
    indices = picks(batch.query_lens, batch.kv_lens, k)
    q, _, _, sinks = random_inputs(engine.backend, (len(indices),), (0,))
    inputs, given = (q, None, None, engine.cache), {"sinks": sinks, "key_indices": indices}
    expected = reference_for(engine.backend).plan(batch).run(*inputs, **given)
    assert_same(engine.plan.run(*inputs, **given), expected)
    assert_same(engine.backend.plan(batch).run(*inputs, **given), expected)


@pytest.mark.parametrize("form", ["128", "top-128"])
def test_it_compiles_with_no_spills_and_no_serialized_products(form):
    spec = latent_spec(**FORMS[form])
    _, log = nvrtc.compile_cubin(LatentTraits.of(spec, spec.block_size).program())
    assert log.count(" 0 bytes spill stores") == 2
    assert "Performance Loss" not in log


@each("fields", FORMS)
def test_it_is_chosen_on_an_h100(fields):
    assert able(verdict_on("h100", latent_spec(**fields))).startswith("HOPPER ")


@pytest.mark.parametrize(
    "fields",
    [{"window": 9}, {"chunk": 64}, {"has_mask": True}, {"has_alibi": True}, {"head_size": 640}],
    ids=str,
)
def test_what_it_cannot_do_goes_elsewhere(fields):
    assert "HOPPER" not in able(verdict_on("h100", latent_spec(**fields)))


@pytest.mark.parametrize(("group", "kv_heads"), [(1, 1), (16, 1), (80, 2), (128, 1), (8, 200)])
def test_every_step_within_a_capacity_has_ctas_and_room_for_its_partials(group, kv_heads):
    """The kernel makes its groups as this does."""
    spec = latent_spec(num_heads=group * kv_heads, num_kv_heads=kv_heads)
    card = InterpreterRuntime(torch.device("cpu"), described_target((9, 0))._replace(sms=132))
    planner = LatentPlanner(spec, card)
    room = accel.Capacity(
        sequences=1, tokens=16, max_query_len=planner.stream_tokens, max_kv_len=99
    )
    work = planner.on_host(metadata_of(spec, [1], [99], padded_tables([99], 64), room))
    for tokens in range(1, planner.stream_tokens + 1):
        groups = planner.ctas // (-(-tokens * group // 64) * kv_heads)
        assert 1 <= groups <= work.cta_groups
        assert 2 * groups * tokens <= work.num_partials


@pytest.mark.gpu
@each("fields", FORMS)
@each("step", STEPS)
def test_plans_on_the_host_and_on_the_device(fields, step):
    engine, batch = stepped(fields, *step)
    check_paged(engine.backend, *step)
    check_paged(engine.backend, *step, capacity=engine.room)
    engine.check(batch, engine.room.tokens)


@pytest.mark.gpu
@each("fields", FORMS)
def test_more_jobs_than_a_cta_lists_at_once(fields):
    rng = random.Random(0)
    count = 1300 // -(-latent_spec(**fields).group_size // 64)
    engine, batch = stepped(fields, [1] * count, [rng.choice([1, 30, 70]) for _ in range(count)])
    q, _, _, sinks = random_inputs(engine.backend, (count,), (0,))
    fallback = accel.get_platform("cuda").get_attn_backend(engine.backend.spec, "TORCH_SDPA")
    plans = engine.plan, fallback.plan(batch)
    assert_same(*(plan.run(q, None, None, engine.cache, sinks=sinks) for plan in plans))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16", "128"])
def test_a_long_prefill_and_a_long_decode(form):
    check_paged(hopper(FORMS[form]), [700, 300], [700, 1000])
    check_paged(hopper(FORMS[form]), [1, 1], [40_000, 5])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16", "5-half", "32-fp8"])
def test_a_shared_prefix(form):
    query_lens, kv_lens = [1, 1, 1, 2] * 8, [2200 + 3 * i for i in range(32)]
    shared_blocks = 2117 // latent_spec(**FORMS[form]).block_size
    engine, batch = stepped(FORMS[form], query_lens, kv_lens, shared_blocks)
    check_paged(engine.backend, query_lens, kv_lens, shared_blocks=shared_blocks)
    engine.check(batch, sum(query_lens))


@pytest.mark.gpu
@each("fields", TOP_K_FORMS)
@pytest.mark.parametrize(("step", "k"), [("decode", 1), ("speculative", 1000), ("mixed", 2048)])
def test_key_indices(fields, step, k):
    check_top_k(*stepped(fields, *STEPS[step]), k)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16", "5-half", "32-fp8", "top-20"])
@each("step", STEPS)
def test_slots_past_a_sequences_end_may_hold_nan(form, step):
    engine, batch = stepped(FORMS[form], *step)
    q, _, _, sinks = random_inputs(engine.backend, (sum(step[0]),), (0,))
    expected, size = engine.expected(batch, q, sinks), engine.backend.block_size
    is_unused = torch.ones(engine.cache.key.shape[:2], dtype=torch.bool)
    for table, keys in zip(engine.tensors["block_tables"].cpu().long(), step[1], strict=False):
        is_unused[table[torch.arange(keys) // size], torch.arange(keys) % size] = False
    nan = torch.full((512 + 64,), math.nan).to(engine.cache.key.dtype).cuda()
    engine.cache.key.view(torch.uint8)[is_unused] = nan[: q.shape[-1]].view(torch.uint8)
    assert_same(engine.plan.run(q, None, None, engine.cache, sinks=sinks), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["128", "5-half"])
@pytest.mark.parametrize(("size", "others"), [(30.0, 1.0), (3e6, 0.0)])
def test_scores_that_keep_rising(form, size, others):
    """Each KV tile raises the maximum. A huge score leaves float32 no digits for other terms."""
    engine, batch = stepped(FORMS[form], [1] * 4, [15_000] * 4)
    q, _, _, sinks = random_inputs(engine.backend, (4,), (0,))
    q *= others
    q[..., 0], block = min(size, torch.finfo(q.dtype).max), engine.backend.block_size
    tables, at = engine.tensors["block_tables"][:4].long(), torch.arange(15_000, device="cuda")
    engine.cache.key[tables[:, at // block], at % block, 0, 0] = (at // 64 * 16).to(q.dtype)
    actual = engine.plan.run(q, None, None, engine.cache, sinks=sinks)
    assert_same(actual, engine.expected(batch, q, sinks))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16", "top-20"])
def test_a_graph_follows_the_engines_tensors(form):
    engine, _ = stepped(FORMS[form], [9, 9, 9, 9], [2000] * 4)
    q, _, _, sinks = random_inputs(engine.backend, (engine.room.tokens,), (0,))
    engine.plan.run(q, None, None, engine.cache, sinks=sinks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        engine.plan.refresh()
        result = engine.plan.run(q, None, None, engine.cache, sinks=sinks)
    for query_lens, kv_lens in (([1, 1, 1], [1999, 3, 700]), ([9, 2], [9, 1500]), ([1], [64])):
        batch = engine.fill(query_lens, kv_lens)
        graph.replay()
        expected, owned = engine.expected(batch, q, sinks), sum(query_lens)
        out, wanted = (x[0] if isinstance(x, tuple) else x for x in (result, expected))
        assert_same(out[:owned], wanted)
        assert not out[owned:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["32-fp8", "top-fp8", "3-int8"])
def test_every_8_bit_number_is_widened_exactly(form):
    """With one key, the output is its value. The second sequence's has fp8's NaN too."""
    backend = hopper(FORMS[form] | {"has_sinks": False, "return_lse": False})
    cache, codes = backend.new_cache(2), torch.arange(backend.spec.head_size).byte().cuda()
    cache.key.view(torch.uint8)[0] = codes.masked_fill(codes % 128 == 127, 0)
    cache.key.view(torch.uint8)[1] = codes
    q = torch.zeros_like(random_inputs(backend, (2,), (0,))[0])
    batch = accel.Batch(
        query_lens=[1, 1], kv_lens=[1, 1], new_kv_lens=[0, 0], block_tables=[[0], [1]]
    )
    out = backend.plan(batch).run(q, None, None, cache)
    assert torch.equal(out[0, 0], cache.key[0, 0, 0, :512].to(out.dtype))
    assert out[1].isnan().any() == (backend.spec.kv_dtype is FP8)


@pytest.mark.gpu
def test_a_cache_with_heads_first_and_padded_rows_is_read_in_place():
    engine, batch = stepped(FORMS["80-two"], *STEPS["speculative"])
    padded = torch.nn.functional.pad(engine.cache.key, (0, 8), value=math.nan)
    key = padded.transpose(1, 2).contiguous().transpose(1, 2)[..., :576]
    engine.cache = accel.KVCache(key, None)
    engine.check(batch, engine.room.tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16", "top-20"])
@each("step", STEPS)
def test_lengths_of_which_the_host_knows_only_bounds(form, step):
    query_lens, kv_lens = step
    engine, batch = stepped(FORMS[form], query_lens, [keys + 200 for keys in kv_lens])
    fixed = {"query_lens": query_lens, "new_kv_lens": [0] * len(kv_lens)}
    fixed["block_tables"] = engine.tensors["block_tables"][: len(kv_lens)].tolist()
    exact = torch.tensor(kv_lens, dtype=torch.int32, device="cuda")
    plan = engine.backend.plan(accel.Batch(kv_lens=batch.kv_lens, device_kv_lens=exact, **fixed))
    q, _, _, sinks = random_inputs(engine.backend, (sum(query_lens),), (0,))
    expected = engine.expected(accel.Batch(kv_lens=kv_lens, **fixed), q, sinks)
    assert_same(plan.run(q, None, None, engine.cache, sinks=sinks), expected)
