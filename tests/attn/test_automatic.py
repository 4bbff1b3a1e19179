"""Choice for each plan or dense call, and what happens when a kernel cannot be had."""

import logging
import time

import pytest
import torch

import accel
from accel.attn.capabilities import Feature
from accel.errors import BuildError
from accel.utils import jit
from tests.attn.fakes import fake_backend, fake_platform
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
)

CHECKS = {
    "dense": lambda backend, keys=9: check_dense(backend, 1, 2, keys),
    "packed": lambda backend, keys=9: check_packed(backend, [2], [keys]),
    "paged": lambda backend, keys=9: check_paged(backend, [2], [keys]),
}
each_layout = pytest.mark.parametrize("layout", CHECKS)
each_failure = pytest.mark.parametrize("fails", ["building", "launching"])


def test_making_a_backend_and_explaining_it_build_nothing():
    slow = fake_backend("SLOW")
    platform, spec = fake_platform(slow), make_spec("packed")
    assert platform.get_attn_backend(spec).name == platform.get_attn_backend(spec, "slow").name
    assert platform.explain(spec, accel.Batch(query_lens=[3])).chosen == "SLOW"
    assert slow.builds == []


@each_layout
@each_failure
def test_an_unbuildable_backend_is_skipped_and_logged_once(layout, fails, caplog):
    broken = fake_backend("BROKEN", fails, capture=True)
    platform = fake_platform(broken)
    for _ in range(2):
        backend = platform.get_attn_backend(make_spec(layout))
        for keys in (9, 9, 300):
            CHECKS[layout](backend, keys)
        assert (backend.name, backend.supports_capture) == ("TORCH_SDPA", False)
    assert broken.builds == [9, 9]  # once for each backend
    [warning] = caplog.messages
    assert "BROKEN" in warning and "no compiler" in warning


@each_layout
@each_failure
def test_a_named_backend_is_never_swapped(layout, fails):
    backend = fake_platform(fake_backend("BROKEN", fails)).get_attn_backend(
        make_spec(layout), "BROKEN"
    )
    for _ in range(2):
        with pytest.raises(BuildError, match="no compiler"):
            CHECKS[layout](backend)


@each_layout
def test_a_backend_that_refuses_one_size_still_serves_others(layout, caplog):
    short = fake_backend("SHORT", "long")
    backend = fake_platform(short).get_attn_backend(make_spec(layout))
    CHECKS[layout](backend, 9)
    CHECKS[layout](backend, 8)
    assert (short.builds, backend.name, caplog.messages) == ([9, 8], "SHORT", [])


@pytest.mark.parametrize("lengths", [(100, 128, 64, 65), (65, 64, 128, 100)])
def test_a_choice_agrees_with_explain_whatever_came_before(lengths):
    platform = fake_platform(
        fake_backend("SHORT"),
        fake_backend("LONG"),
        order=lambda shape: "LONG" if shape.max_kv_len > 100 else "SHORT",
    )
    backend = platform.get_attn_backend(make_spec("packed"))
    for length in lengths:
        batch, wanted = accel.Batch(query_lens=[length]), "LONG" if length > 64 else "SHORT"
        assert backend.plan(batch).backend_name == wanted
        assert platform.explain(backend.spec, batch).chosen == wanted


def test_the_mask_decides_for_each_call():
    padding = fake_backend("PADDING", lacks=[Feature.GENERAL_MASK])
    platform, spec = fake_platform(padding), make_spec("dense", has_mask=True)
    keys = (torch.arange(5) > 0).expand(3, 5)
    backend, named = platform.get_attn_backend(spec), platform.get_attn_backend(spec, "PADDING")
    for mask in (keys, keys.tril(2), keys):  # the same shape, with other strides
        check_dense(backend, 1, 3, 5, mask)
    assert len(padding.calls) == 2
    with pytest.raises(accel.UnsupportedError, match=r"PADDING .* masks other than"):
        check_dense(named, 1, 3, 5, keys.tril(2))


def test_the_cache_decides_for_each_run():
    platform = fake_platform(fake_backend("ALIGNED", lacks=[Feature.UNALIGNED_CACHE]))
    backend = platform.get_attn_backend(make_spec("paged"))
    batch = accel.Batch(query_lens=[1], kv_lens=[5], block_tables=[[0]])
    usual, odd = random_cache(backend, 1), accel.KVCache(*torch.randn(2, 1, 16, 2, 65)[..., 1:])
    inputs, before = random_inputs(backend, (1,), (1,))[:3], odd.key.clone()
    with pytest.raises(accel.UnsupportedError, match="strided"):
        platform.get_attn_backend(backend.spec, "ALIGNED").plan(batch).run(*inputs, odd)
    assert torch.equal(odd.key, before)
    plan = backend.plan(batch)
    for cache, name in ((odd, "TORCH_SDPA"), (usual, "ALIGNED"), (odd, "TORCH_SDPA")):
        out = plan.run(*inputs, cache)
        assert_same(out, reference_for(backend).plan(batch).run(*inputs, cache))
        assert plan.backend_name == name


def test_the_first_choice_fixes_a_block_size_that_the_others_must_take():
    first = fake_backend("BIG_BLOCKS", "building", block_size_multiple=64, head_sizes=[64])
    other = fake_backend("OTHER_BLOCKS", block_size_multiple=48)
    platform = fake_platform(first, other)
    specs = make_spec("paged"), make_spec("paged", head_size=32)
    assert [platform.get_attn_backend(spec).block_size for spec in specs] == [64, 48]
    assert platform.get_block_size(specs) == 192
    backend = platform.get_attn_backend(specs[0])
    check_paged(backend, [1], [100])
    assert (backend.name, backend.block_size, other.builds) == ("TORCH_SDPA", 64, [])


def test_warm_up_calls_that_of_each_backend_that_could_be_picked():
    warmed = []
    names = "BROKEN", "USUAL", "WIDE", "IDLE"
    backends = [fake_backend(name, "building" if name == "BROKEN" else None) for name in names]
    for backend in backends[1:]:
        backend.warm_up = lambda self: warmed.append(self.name)
    platform = fake_platform(*backends, order=lambda shape: shape.sequences > 64 and "WIDE")
    platform.get_attn_backend(make_spec("paged")).warm_up()
    assert warmed == ["USUAL", "WIDE"]


def test_each_choice_is_logged_once_with_its_reasons(caplog):
    platform = fake_platform(fake_backend("ONLY_128", head_sizes=[128]))
    with caplog.at_level(logging.INFO, "accel"):
        for _ in range(2):
            platform.get_attn_backend(make_spec("dense", "encoder", head_size=72))
            platform.get_attn_backend(make_spec("dense", head_size=128))
    encoder, decoder = caplog.messages
    assert "TORCH_SDPA for dense encoder" in encoder and "128, not 72" in encoder
    assert "ONLY_128 for dense decoder" in decoder


def test_a_long_compile_is_announced_and_its_failure_keeps_the_cause(monkeypatch, caplog):
    with jit.compiling("a quick kernel"):
        pass
    monkeypatch.setattr(jit, "MOMENT_SECONDS", 0)
    failure = pytest.raises(BuildError, match="a slow kernel: OSError: no cc")
    with failure, jit.compiling("a slow kernel"):
        deadline = time.monotonic() + 30
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.001)
        raise OSError("no cc")
    [message] = caplog.messages
    assert "compiling a slow kernel" in message
