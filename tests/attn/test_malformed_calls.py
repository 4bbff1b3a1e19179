"""Bad tensors are refused before any kernel starts, also right after a good call."""

import numpy as np
import pytest
import torch

import accel
from tests.attn.fakes import fake_backend, fake_platform
from tests.support import make_spec, random_cache, random_inputs

FAULTS = {
    "array": lambda x: x.numpy(),
    "list": lambda x: x.tolist(),
    "integers": lambda x: x.long(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "other_device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "one_more_axis": lambda x: x[None],
    "longer": lambda x: torch.cat([x, x]),
    "narrower": lambda x: x[..., :-1],
    "needs_grad": lambda x: x.clone().requires_grad_(),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


@each_fault
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks", "out"])
def test_dense(name, fault):
    kernel = fake_backend("FAKE")
    spec = make_spec("dense", has_mask=True, has_sinks=True)
    backend = fake_platform(kernel).get_attn_backend(spec)
    q, k, v, sinks = random_inputs(backend, (2, 3), (2, 5))
    good = {"q": q, "k": k, "v": v, "mask": torch.ones(2, 1, 3, 5), "sinks": sinks, "out": -q}
    backend.run(**good)
    for _ in range(2):
        with pytest.raises(accel.InvalidInputError, match=rf"\b({name}|grad|batch)\b"):
            backend.run(**good | {name: fault(good[name])})
    assert len(kernel.calls) == 1


class Paged:
    """A plan that has run once, and new inputs that a wrongly accepted call would write."""

    def __init__(self, tables=((3, 0), (1,)), capacity=None, **options):
        self.backend = accel.get_platform("cpu").get_attn_backend(make_spec("paged", **options))
        self.batch = accel.Batch(
            query_lens=[2, 1], kv_lens=[20, 3], new_kv_lens=[2, 1], block_tables=tables
        )
        self.plan, self.cache = (
            self.backend.plan(self.batch, capacity),
            random_cache(self.backend, 4),
        )
        q, k, v, sinks = random_inputs(self.backend, (3,), (3,))
        self.good = {"q": q, "k": k, "v": v, "cache": self.cache, "sinks": sinks, "out": -q}

    def assert_refused(self, message, warm=True, **changes):
        if warm:
            self.plan.run(**self.good)
        cache = (
            changes.get("cache") if isinstance(changes.get("cache"), accel.KVCache) else self.cache
        )
        self.cache.key.normal_(), self.cache.value.normal_()
        before = cache.key.clone(), cache.value.clone()
        for _ in range(2):
            with pytest.raises(accel.InvalidInputError, match=message):
                self.plan.run(**self.good | changes)
        assert torch.equal(cache.key, before[0]) and torch.equal(cache.value, before[1])


@each_fault
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "out"])
def test_paged(name, fault):
    call = Paged(has_sinks=True)
    call.assert_refused(rf"\b({name}|grad)\b", **{name: fault(call.good[name])})


def cache_of(*shape, **options):
    return accel.KVCache(torch.ones(shape, **options), torch.ones(shape, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": None}, "both k and v"),
        ({"v": None}, "both k and v"),
        ({"q": None}, "q must be a tensor"),
        ({"cache": None}, "accel.KVCache"),
        ({"cache": (torch.ones(4, 16, 2, 64),) * 2}, "accel.KVCache"),
        ({"cache": cache_of(3, 16, 2, 64)}, "names block 3, but the cache has 3"),
        ({"cache": cache_of(4, 32, 2, 64)}, "cache.key is shaped"),
        ({"cache": cache_of(4, 16, 2, 64, dtype=torch.half)}, "cache.key is torch.float16"),
        ({"cache": cache_of(4, 16, 2, 64, requires_grad=True)}, "requires grad"),
        ({"sinks": torch.ones(4)}, "has_sinks=True"),
        ({"out": torch.ones(64).expand(3, 4, 64)}, "expanded"),
    ],
)
def test_other_faults_of_a_paged_call(changes, message):
    Paged().assert_refused(message, **changes)


@pytest.mark.parametrize("form", [list, np.int64, np.uint64, np.uint32])
@pytest.mark.parametrize("block", [4, 2**31 + 1, 2**32 + 1])
def test_a_block_id_never_wraps_around_into_the_cache(form, block):
    block = min(block, 2**32 - 1) if form is np.uint32 else block
    Paged(form([[3, 0], [block, 0]])).assert_refused("names block", warm=False)


def test_cross_attention_needs_the_keys_that_it_announced():
    Paged(attn_type="encoder_decoder").assert_refused("announces 3", k=None, v=None)


def test_an_update_is_checked_against_the_cache_and_then_the_rows_against_the_update():
    call = Paged(capacity=accel.Capacity(sequences=2, tokens=8, max_query_len=4, max_kv_len=40))
    call.plan.run(**call.good)
    with pytest.raises(accel.InvalidInputError, match="names block 4"):
        call.plan.update(accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[4]]))
    call.plan.update(accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[2]]))
    call.assert_refused("q is shaped", warm=False)


def test_a_call_that_passed_without_gradients_is_refused_with_them():
    call = Paged()
    call.good["q"].requires_grad_()
    with torch.no_grad():
        call.plan.run(**call.good)
    call.assert_refused("requires_grad=True", warm=False)


def test_the_wrong_call_for_the_layout_or_an_undeclared_option():
    dense, packed = map(
        accel.get_platform("cpu").get_attn_backend, (make_spec("dense"), make_spec("packed"))
    )
    q, k, v, _ = random_inputs(dense, (1, 3), (1, 3))
    plan = packed.plan(accel.Batch(query_lens=[3]))
    for call, message in (
        (lambda: packed.run(q, k, v), r"plan\(batch\)"),
        (lambda: packed.plan({"query_lens": [3]}), "accel.Batch"),
        (lambda: plan.run(q[0]), "both k and v"),
        (lambda: plan.run(q[0], k[0], v[0], cache_of(1, 16, 2, 64)), "layout='paged'"),
        (lambda: dense.run(q, None, None), "k must be a tensor"),
        (lambda: dense.run(q, k, v, torch.ones(3, 3)), "has_mask=True"),
        (lambda: dense.run(q, k, v, sinks=torch.ones(4)), "has_sinks=True"),
    ):
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert isinstance(caught.value, accel.AccelError)
