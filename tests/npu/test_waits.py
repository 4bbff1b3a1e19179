"""The host never waits for a stream or the device in a step."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

import accel
from accel_npu import standin
from accel_npu.backends import writes
from tests.backends.helpers import cached_batch, inputs_for
from tests.backends.test_device_plans import DECODE, MIXED, Engine
from tests.npu.cann.library import counter, is_loaded
from tests.npu.machines import HAS_DEVICE, backend_on
from tests.npu.test_features import LAYERS
from tests.npu.test_graphs import captured
from tests.support import assert_same, keywords_for

pytestmark = pytest.mark.skipif(HAS_DEVICE and not is_loaded(), reason="a device counts no waits")
only_on_the_mock = pytest.mark.skipif(
    not is_loaded(), reason="the stand-in cannot tell the host's tensors from the device's"
)


@contextmanager
def no_waits():
    before = counter("waits").value if is_loaded() else 0
    with standin.watch() as usage:
        yield
    waits = counter("waits").value - before if is_loaded() else usage.host_waits
    assert not waits, f"the host waited {waits} times"


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: torch.npu.synchronize(),
        pytest.param(
            lambda x: torch.ones(3).to(x.device, non_blocking=True), marks=only_on_the_mock
        ),
    ],
    ids=["item", "tolist", "nonzero", "synchronize", "unpinned copy"],
)
def test_a_hidden_wait_is_caught(npu, wait):
    x = torch.ones(3, device=npu.get_torch_device())
    with pytest.raises(AssertionError, match="waited"), no_waits():
        wait(x)


@pytest.mark.parametrize("query_lens", [[1, 1], [40, 1]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "layer", [x if x != "int8 latent" else pytest.param(x, marks=only_on_the_mock) for x in LAYERS]
)
def test_planning_and_running_a_step(npu, layer, query_lens):
    backend = backend_on(npu, None, **LAYERS[layer])
    batch, cache = cached_batch(backend, query_lens, [300, 40], new_kv_lens=query_lens)
    q, k, v, sinks = inputs_for(backend, query_lens, query_lens)
    given = keywords_for(backend, query_lens, [300, 40], sinks)
    with no_waits():
        backend.plan(batch).run(q, k, v, cache, **given)


@pytest.mark.parametrize("name", [None, "ASCEND_ATB"])
@pytest.mark.parametrize("has_tables", [True, False], ids=["tables", "lengths alone"])
def test_a_plan_on_the_device_that_is_given_the_hosts_lengths(npu, name, has_tables):
    engine = Engine(backend_on(npu, name), MIXED)
    q = inputs_for(engine.backend, [21], [])[0]
    for kv_lens in ([300, 40], [129, 600]):
        batch = engine.fill([20, 1], kv_lens)
        with no_waits():
            engine.plan.refresh(
                batch if has_tables else accel.Batch(query_lens=[20, 1], kv_lens=kv_lens)
            )
            out = engine.plan.run(q, None, None, engine.cache)
        assert engine.plan.backend_name == (name or "ASCEND_FIA")
        assert_same(out, engine.expected(batch, q))


def test_an_engines_graph(npu):
    """It holds the write and the run, on fewer rows than the capacity."""
    engine = Engine(backend_on(npu, None), DECODE)
    q, k, v, _ = inputs_for(engine.backend, [4], [4])
    slots = torch.full((4,), -1, device=q.device)

    def step():
        engine.cache.store(k, v, slots, None if HAS_DEVICE else writes.scatter)
        return engine.plan.run(q, None, None, engine.cache)

    engine.plan.refresh(engine.fill([1], [1]))
    replay = captured(step)
    for kv_lens in ([300, 40, 1], [640], [129, 600]):
        count, batch = len(kv_lens), engine.fill([1] * len(kv_lens), kv_lens)
        slots[0] = batch.block_tables[0][0] * 128
        with no_waits():
            engine.plan.refresh(accel.Batch(query_lens=[1] * count, kv_lens=kv_lens))
        with no_waits() if is_loaded() else nullcontext():  # a stand-in replays on the host
            out = replay()
        assert torch.equal(engine.cache.key[batch.block_tables[0][0], 0], k[0])
        assert_same(out[:count], engine.expected(batch, q))
        assert not out[count:].any()


@only_on_the_mock
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_the_workers_steps(npu, temperature):
    from tests.npu.test_worker import llama, prompt, worker_on

    worker = worker_on(npu, llama())
    worker.warm_up()
    requests = [worker.submit(prompt(n), max_tokens=n, temperature=temperature) for n in (9, 4)]
    with no_waits():
        worker.run()
    assert [len(request.tokens) for request in requests] == [9, 4]


@only_on_the_mock
def test_the_vendors_operators_are_really_launched(npu):
    backend = backend_on(npu, None)
    batch, cache = cached_batch(backend, [1, 1], [300, 40])
    plan, inputs = backend.plan(batch), inputs_for(backend, [2], [2])[:3]
    before = counter("launches").value
    assert plan.run(*inputs, cache).device.type == "npu"
    assert counter("launches").value - before == 2  # the write, and FIA
