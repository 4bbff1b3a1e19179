"""Seeded random steps on `ASCEND_FIA`, whose segments, fillers and splits depend on the lengths."""

import random

import pytest

import accel
from tests.backends.test_capacity import batch_of
from tests.npu.machines import backend_on
from tests.npu.test_features import LAYERS
from tests.npu.test_graphs import captured_layer
from tests.support import check_paged

ROOM = accel.Capacity(sequences=4, tokens=300, max_query_len=300, max_kv_len=700)
STEPS = 3


def lengths(rng):
    query_lens = [rng.choice([0, 1, 1, 4, 5, 30]) for _ in range(rng.randint(1, 4))]
    query_lens[0] = rng.choice([1, 129, 200])
    return query_lens, [rng.choice([0, 3, 128, 257, rng.randint(1, 700)]) for _ in query_lens]


@pytest.mark.parametrize("layer", LAYERS)
def test_steps(npu, layer):
    backend, rng = backend_on(npu, "ASCEND_FIA", **LAYERS[layer]), random.Random(layer)
    for _ in range(STEPS):
        check_paged(backend, *lengths(rng))


@pytest.mark.parametrize(
    "fields",
    [{"chunk": 128, "window": 100}, {"attn_type": "encoder", "window": 100}],
    ids=["chunks", "two-sided window"],
)
def test_replays(npu, fields):
    backend, rng = backend_on(npu, "ASCEND_FIA", **fields), random.Random(0)
    layer = captured_layer(backend, ROOM, batch_of(backend, [1], [1]))
    for _ in range(2 * STEPS):
        layer.check_step(batch_of(backend, *lengths(rng)))
