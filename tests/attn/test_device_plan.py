"""What `plan_on_device` refuses, and when it waits."""

import copy
import dataclasses

import pytest
import torch

import accel
from accel.attn import host_planned
from tests.attn.fakes import fake_backend, fake_platform
from tests.backends.test_device_plans import DECODE, Engine
from tests.support import make_spec, random_inputs

CPU = accel.get_platform("cpu")


@pytest.fixture
def engine():
    return Engine(CPU.get_attn_backend(make_spec("paged")), DECODE)


@pytest.mark.parametrize("name", ["query_start_loc", "kv_lens", "block_tables"])
@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.long,
        torch.Tensor.tolist,
        lambda x: x[1:],
        lambda x: x[..., 1:],
        lambda x: x[None],
        lambda x: x.to("meta"),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ],
)
def test_a_wrong_tensor_is_refused_by_name(engine, name, spoil):
    tensors = engine.tensors | {name: spoil(engine.tensors[name])}
    with pytest.raises(accel.InvalidInputError, match=name):
        engine.backend.plan_on_device(DECODE, **tensors)


def test_other_mistakes(engine):
    q, k, v, _ = random_inputs(engine.backend, (9,), (1,))
    plan, cache, before = engine.plan, engine.cache, engine.cache.key.clone()
    packed = CPU.get_attn_backend(make_spec("packed"))
    for message, call in {
        "k = v = None": lambda: plan.run(q[:1], k, v, cache),
        "9 rows": lambda: plan.run(q, None, None, cache),
        "refresh": lambda: plan.update(engine.fill([1], [1])),
        "accel.Batch": lambda: plan.refresh([1]),
        "sequences=7": lambda: plan.refresh(accel.Batch(query_lens=[1] * 7, kv_lens=[1] * 7)),
        "accel.Capacity": lambda: engine.backend.plan_on_device(None, **engine.tensors),
        "layout='paged'": lambda: packed.plan_on_device(DECODE, **engine.tensors),
    }.items():
        with pytest.raises(accel.InvalidInputError, match=message):
            call()
    assert torch.equal(cache.key, before)


def test_a_wait_is_announced_once_and_a_batch_avoids_it(caplog):
    host_planned._announce_wait.cache_clear()
    engine = Engine(fake_platform().get_attn_backend(make_spec("paged")), DECODE)
    batch = engine.fill([1], [20])
    engine.plan.refresh(batch)
    assert not caplog.records
    engine.plan.refresh(), engine.plan.refresh()
    assert ["waits for the device" in record.message for record in caplog.records] == [True]
    engine.check(batch, 1)


def test_a_backend_that_plans_on_the_device_comes_first():
    first, second = fake_backend("FIRST", capture=True), fake_backend("SECOND")
    second.capabilities = dataclasses.replace(second.capabilities, plans_on_device=True)
    platform, spec = fake_platform(first, second), make_spec("paged")
    assert platform.explain(spec).chosen == "FIRST"
    assert platform.explain(spec, on_device=True).chosen == "SECOND"
    assert Engine(platform.get_attn_backend(spec), DECODE).plan.backend_name == "SECOND"


def test_a_copy_and_a_compiled_call(engine):
    batch, q = engine.fill([1, 1], [20, 7]), random_inputs(engine.backend, (2,), (0,))[0]
    plan = copy.copy(engine.plan)
    run = torch.compile(
        lambda: plan.run(q, None, None, engine.cache), backend="eager", fullgraph=True
    )
    torch.testing.assert_close(run(), engine.expected(batch, q))
