"""Batches, and what a plan works out from them."""

import dataclasses
import random

import numpy as np
import pytest
import torch

import accel
from accel.attn.metadata import AttentionMetadata
from tests.support import make_spec

PAGED = {"query_lens": [5, 1], "kv_lens": [6, 3], "block_tables": [[3, 9], [4]]}


def plan_of(fields, capacity=None, layout="paged", **options):
    size = {"block_size": 4} if layout == "paged" else {}
    backend = accel.get_platform("cpu").get_attn_backend(make_spec(layout, **size, **options))
    return backend.plan(accel.Batch(**fields), capacity)


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        lambda values: np.array(values, np.uint8),
        lambda values: np.array(values, ">i4"),
        lambda values: np.array(values, order="F"),
        lambda values: torch.tensor(values, dtype=torch.int16),
        lambda values: list(np.array(values)),
        lambda values: list(torch.tensor(values)),
    ],
)
def test_host_values_in_any_form(form):
    fields = PAGED | {"block_tables": [[3, 9], [4, 0]]}
    plan = plan_of({name: form(values) for name, values in fields.items()})
    assert plan.positions.tolist() == [1, 2, 3, 4, 5, 2]
    assert plan.slots.tolist() == [13, 14, 15, 36, 37, 18]
    assert (plan.num_tokens, plan.num_kv_tokens, plan.backend_name) == (6, 6, "CPU_ATTN")


@pytest.mark.parametrize("form", [list, np.int32, torch.IntTensor])
def test_a_batch_copies_host_values(form):
    lens, tables = form([2, 1]), form([[7], [8]])
    batch = accel.Batch(query_lens=lens, kv_lens=lens, block_tables=tables)
    lens[0] = tables[0][0] = 0
    assert (batch.query_lens, batch.kv_lens) == ((2, 1), (2, 1))
    assert list(batch.block_tables) == [[7], [8]]
    assert dataclasses.replace(batch, kv_lens=[3, 4]).kv_lens == (3, 4)


def test_a_batch_takes_only_keywords():
    with pytest.raises(TypeError):
        accel.Batch([1], [2])


@pytest.mark.parametrize("empty", [[], np.zeros(0), torch.zeros(0)])
def test_an_empty_batch(empty):
    plan = plan_of({"query_lens": empty, "kv_lens": empty, "block_tables": empty})
    assert (plan.num_tokens, plan.positions.tolist(), plan.slots.tolist()) == (0, [], [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_lens": [5, -1]}, r"query_lens\[1\] is -1"),
        ({"query_lens": [5, 1.0]}, "query_lens must hold integers"),
        ({"query_lens": [5, True]}, "query_lens must hold integers"),
        ({"query_lens": torch.ones(2)}, "query_lens must hold integers"),
        ({"query_lens": [[5, 1]]}, "query_lens must hold integers"),
        ({"query_lens": 5}, "query_lens must be a list"),
        ({"query_lens": "51"}, "query_lens must be a list"),
        ({"query_lens": None}, "query_lens must be a list"),
        ({"query_lens": torch.tensor(5)}, "query_lens must be a list"),
        ({"query_lens": torch.ones(2, device="meta")}, "give host values"),
        ({"query_lens": [2**27, 1]}, "past the limit"),
        ({"kv_lens": [6, 2**27 + 1]}, r"kv_lens\[1\]"),
        ({"kv_lens": [6, 2**32 + 3]}, r"kv_lens\[1\]"),
        ({"kv_lens": [6, 2**70]}, r"kv_lens\[1\]"),
        ({"kv_lens": [6]}, "kv_lens has 1 entries but query_lens has 2"),
        ({"kv_lens": None}, "needs kv_lens"),
        ({"kv_lens": [6, 5]}, r"block_tables\[1\] has 1 blocks.* needs 2"),
        ({"new_kv_lens": [5, 4]}, r"new_kv_lens\[1\] is 4"),
        ({"block_tables": None}, "needs block_tables"),
        ({"block_tables": [[3, 9]]}, "block_tables has 1 entries"),
        ({"block_tables": [3, 4]}, r"block_tables\[0\] must be a list"),
        ({"block_tables": [[3, 9.0], [4]]}, "must hold integers"),
        ({"block_tables": [[3, None], [4]]}, "must hold integers"),
        ({"block_tables": [[True, False], [4]]}, "must hold integers"),
        ({"block_tables": torch.ones(2, 2)}, "must hold integers"),
        ({"block_tables": np.ones((2, 2), bool)}, "must be integers"),
        ({"block_tables": np.ones((2, 2, 1), int)}, "must be integers shaped"),
        ({"block_tables": {0: [3, 9], 1: [4]}}, "list of lists"),
        ({"block_tables": [[3, -1], [4]]}, r"block_tables\[0\]\[1\] is -1"),
        ({"block_tables": np.array([[3, 9], [-1, 4]])}, r"block_tables\[1\]\[0\] is -1"),
        ({"block_tables": [[3, 9], [3]]}, "write to 14 twice"),
        ({"block_tables": [[3, 3], [4]]}, "write to 13 twice"),
        ({"query_lens": [1, 1], "kv_lens": [6, 2], "block_tables": [[3, 9], [9]]}, "37 twice"),
        ({"device_kv_lens": [6, 3]}, "device_kv_lens must be"),
        ({"device_kv_lens": torch.tensor([7, 3])}, r"device_kv_lens\[0\] is 7"),
        ({"device_kv_lens": torch.tensor([6, 3], device="meta")}, "move it to cpu"),
    ],
)
def test_a_malformed_batch(changes, message):
    with pytest.raises(accel.InvalidInputError, match=message):
        plan_of(PAGED | changes)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (PAGED, {"attn_type": "encoder_decoder"}, "needs new_kv_lens"),
        (PAGED, {"layout": "packed"}, "block_tables needs layout='paged'"),
        (PAGED, {"layout": "dense"}, "backend.run"),
        ({"query_lens": [2]}, {"layout": "packed", "attn_type": "encoder_decoder"}, "kv_lens"),
        ({"query_lens": [2], "new_kv_lens": [1]}, {"layout": "packed"}, "no cache"),
        (PAGED, {"capacity": (2, 6, 5, 6)}, "accel.Capacity"),
    ],
)
def test_a_batch_that_does_not_fit_its_spec(fields, options, message):
    with pytest.raises(accel.InvalidInputError, match=message):
        plan_of(fields, **options)


ROOM = {"sequences": 2, "tokens": 6, "max_query_len": 5, "max_kv_len": 6}


@pytest.mark.parametrize("name", ROOM)
def test_each_limit_of_a_capacity(name):
    plan_of(PAGED, accel.Capacity(**ROOM))
    with pytest.raises(accel.InvalidInputError, match=f"{name}={ROOM[name]}, over"):
        plan_of(PAGED, accel.Capacity(**ROOM | {name: ROOM[name] - 1}))
    with pytest.raises(accel.InvalidInputError, match=name):
        accel.Capacity(**ROOM | {name: 0})


def test_only_a_plan_with_a_capacity_is_updated():
    with pytest.raises(accel.InvalidInputError, match="capacity="):
        plan_of(PAGED).update(accel.Batch(**PAGED))


def step_of(spec, device_is_host=True, **fields):
    device = torch.device("cpu")
    return AttentionMetadata(
        spec, accel.Batch(**fields), block_size=4, device=device, device_is_host=device_is_host
    )


@pytest.mark.parametrize("window", [None, 5])
def test_slots_and_blocks_equal_those_counted_one_by_one(window):
    rng, spec = random.Random(0), make_spec("paged", window=window)
    for _ in range(200):
        count, most = rng.randrange(5), rng.choice([1, 1, 9])
        queries = [rng.choice([1, rng.randint(0, most)]) for _ in range(count)]
        keys = [rng.choice([0, *range(30)]) for _ in range(count)]
        new = [
            rng.choice([min(q, k), rng.randint(0, k)]) for q, k in zip(queries, keys, strict=True)
        ]
        ids = iter(rng.sample(range(99), 99))
        tables = [[next(ids) for _ in range((k + 3) // 4)] + [-1] * rng.randrange(2) for k in keys]
        slots, used = [], [-1]
        for table, q, k, n in zip(tables, queries, keys, new, strict=True):
            slots += [table[j // 4] * 4 + j % 4 for j in range(k - n, k)]
            first = max(0, k - q - window + 1) if window else 0
            used += table[min(first, k - n if n else first) // 4 : (k + 3) // 4]
        step = step_of(spec, query_lens=queries, kv_lens=keys, new_kv_lens=new, block_tables=tables)
        assert (step.slots.tolist(), step.last_block) == (slots, max(used))


def test_lengths_below_their_bounds_may_reach_blocks_behind_the_bounds_window():
    fields = {"query_lens": [1], "kv_lens": [16], "device_kv_lens": torch.tensor([7])}
    step = step_of(make_spec("paged", window=3), False, block_tables=[[-1, 50, 2, 3]], **fields)
    assert (step.first_blocks.tolist(), step.last_block) == ([0], 50)
    assert (step.positions.tolist(), step.slots.tolist()) == ([6], [202])
