"""After warm-up nothing compiles, by the count that the bridge itself keeps."""

import importlib
import random
from contextlib import contextmanager

import pytest
import torch

import accel
from tests.backends.helpers import assert_identical, copy_of, expected_for, first_rows, inputs_for
from tests.backends.test_device_plans import Engine
from tests.hpu.support import part_of
from tests.support import assert_same, random_cache

SMALL = {"num_heads": 2, "num_kv_heads": 1, "head_size": 4}
LIMITS = {"max_tokens": 256, "max_model_len": 256, "max_sequences": 4, "max_prompts": 4}
BLOCKS, BLOCK_SIZE = 64, 32


@contextmanager
def compilations():
    metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
    with metrics.metric_localcontext("graph_compilation") as metric:
        yield lambda: dict(metric.stats())["TotalNumber"]


def random_step(draws, most_sequences, is_cross=False):
    """Decodes, whole prompts, and chunks over a prefix of any length."""
    query_lens, kv_lens, tables = [], [], []
    free = draws.sample(range(BLOCKS), BLOCKS)
    for _ in range(draws.randint(1, most_sequences)):
        keys = draws.randint(1, draws.choice([60, 256]))
        query_lens.append(draws.choice([1, 1, keys, draws.randint(1, keys)]))
        kv_lens.append(keys)
        tables.append([free.pop() for _ in range(0, keys, BLOCK_SIZE)])
    new = [draws.choice([0, n]) for n in kv_lens] if is_cross else query_lens
    return accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables, new_kv_lens=new)


def serve(backend, batch, cache, pool, sinks=None):
    """As a runtime does: each group padded to its bucket. Gives what a check needs."""
    for group in backend.split(batch):
        part = part_of(batch, group)
        plan = backend.plan(part)
        q, (k, v) = pool[plan.num_tokens][0], pool[plan.num_kv_tokens][1:]
        assert len(plan.positions) == len(q) and len(plan.slots) == len(k)
        assert len(plan.last_token_indices) == 4 or max(part.query_lens) == 1
        yield part, (q, k, v), plan.run(q, k, v, cache, sinks=sinks)


def warmed(backend, cache=None):
    with compilations():  # outside it, the stand-in notes only the kernel's shapes
        backend.warm_up(cache)
    rows = (0, 1, 2, 4, 128, 256, 512, 1024)
    return {n: inputs_for(backend, [n], [n])[:3] for n in rows}


@pytest.mark.parametrize(
    ("kind", "is_merged", "steps"),
    [
        ({}, True, 300),
        ({}, False, 60),
        ({"window": 40}, True, 60),
        ({"softcap": 2.0, "has_sinks": True}, True, 60),
        ({"attn_type": "encoder_decoder"}, True, 60),
        ({"has_sinks": True, "return_lse": True, "chunk": 64}, False, 30),
        ({"latent": True, "kv_dtype": torch.float8_e4m3fn, "has_alibi": True}, True, 30),
    ],
    ids=["merged", "unmerged", "window", "unfused", "cross", "sinks_and_chunks", "latent_fp8"],
)
def test_random_steps_compile_no_new_shape(make, kind, is_merged, steps, caplog):
    backend = make("paged", block_size=BLOCK_SIZE, **SMALL, **kind)
    backend = backend.with_settings(merged_prefill=is_merged, **LIMITS)
    cache, draws = random_cache(backend, BLOCKS), random.Random(0)
    pool, sinks = warmed(backend, cache), inputs_for(backend, [], [])[3]
    for step in range(steps):
        batch = random_step(draws, 6, backend.spec.is_cross)
        with compilations() as count:
            served = list(serve(backend, batch, cache, pool, sinks))
        assert count() == 0, f"step {step}"
        for part, (q, _, _), out in served if step % 20 == 0 else ():
            rows, read_only = (
                sum(part.query_lens),
                accel.Batch(
                    query_lens=part.query_lens,
                    kv_lens=part.kv_lens,
                    block_tables=part.block_tables,
                    new_kv_lens=[0] * len(part.query_lens),
                ),
            )
            expected = expected_for(backend, read_only, q[:rows], None, None, cache, sinks)
            assert_same(first_rows(out, rows), expected)
    assert not caplog.records


@pytest.mark.parametrize("attn_type", ["encoder", "decoder", "encoder_decoder"])
@pytest.mark.parametrize("contexts", ["[0, 2]", "2"])
def test_packed_steps_compile_no_new_shape(make, use_buckets, attn_type, contexts):
    use_buckets(f"(1, [128, 256], {contexts})")
    backend = make("packed", attn_type, **SMALL).with_settings(**LIMITS)
    pool, draws = warmed(backend), random.Random(0)
    pool[384] = inputs_for(backend, [384], [384])[:3]
    with compilations() as count:
        for _ in range(30):
            lengths = [draws.randint(1, 150) for _ in range(5)]
            keys = [draws.randint(1, 256) for _ in range(5)] if attn_type != "encoder" else lengths
            batch = accel.Batch(query_lens=lengths, kv_lens=keys)
            for group in backend.split(batch):
                plan = backend.plan(part_of(batch, group))
                assert attn_type != "encoder" or plan.num_kv_tokens == plan.num_tokens
                plan.run(pool[plan.num_tokens][0], *pool[plan.num_kv_tokens][1:])
    assert count() == 0


@pytest.mark.parametrize("lengths", [([300], [300]), ([1], [900])], ids=["prefill", "decode"])
def test_the_count_sees_a_shape_that_was_not_warmed(make, lengths):
    backend = make("paged", block_size=BLOCK_SIZE, **SMALL).with_settings(**LIMITS)
    backend, cache = backend.with_settings(max_sequences=1), backend.new_cache(BLOCKS)
    warmed(backend, cache)
    batch = accel.Batch(query_lens=lengths[0], kv_lens=lengths[1], block_tables=[range(BLOCKS)])
    plan = backend.plan(batch)
    inputs = inputs_for(backend, [plan.num_tokens], [plan.num_kv_tokens])[:3]
    with compilations() as count:
        plan.run(*inputs, cache)
    assert count() > 0


@pytest.mark.parametrize("attn_type", ["decoder", "encoder_decoder"])
def test_warm_up_changes_neither_the_cache_nor_the_settings(make, attn_type):
    backend = make("paged", attn_type, **SMALL).with_settings(**LIMITS)
    cache = random_cache(backend, 3)
    before, settings, buckets = copy_of(cache), backend.settings, backend.buckets
    backend.warm_up(cache)
    assert_identical((cache.key, cache.value), (before.key, before.value))
    assert backend.settings is settings and backend.buckets is buckets
    with pytest.raises(AttributeError):
        settings.merged_prefill = False


def test_warm_up_refuses_a_cache_that_does_not_fit(make):
    with pytest.raises(accel.InvalidInputError, match="layout='paged'"):
        make("packed").warm_up(make("paged").new_cache(1))
    with pytest.raises(accel.InvalidInputError, match=r"cache\.key is"):
        make("paged").warm_up(make("paged", dtype=torch.bfloat16).new_cache(1))


def test_a_device_plan_that_is_told_its_steps_compiles_nothing(make, caplog):
    backend = make("paged", block_size=BLOCK_SIZE, **SMALL).with_settings(**LIMITS)
    engine = Engine(
        backend, accel.Capacity(sequences=6, tokens=300, max_query_len=256, max_kv_len=256)
    )
    pool, draws = warmed(backend, engine.cache), random.Random(0)
    for _ in range(20):
        batch = random_step(draws, 6)
        for part in (part_of(batch, group) for group in backend.split(batch)):
            step = engine.fill(list(part.query_lens), list(part.kv_lens))
            q = pool[backend.plan(step).num_tokens][0]
            with compilations() as count:
                engine.plan.refresh(step)
                out = engine.plan.run(q, None, None, engine.cache)
            assert count() == 0
            assert_same(out[: sum(step.query_lens)], engine.expected(step, q))
    assert not caplog.records
