"""The fallback's decode, which reads the cache in place. The suite for all covers its results."""

import pytest
import torch

import accel
from accel.attn.backends.sdpa.varlen import PagedImpl
from accel.cpu import split_kv
from accel.cpu.sdpa import CpuSdpaBackend
from tests.backends.helpers import expected_for
from tests.support import assert_same, check_paged, make_spec, random_cache, random_inputs


def fallback(spec):
    return accel.get_platform("cpu").get_attn_backend(spec, "TORCH_SDPA")


@pytest.fixture
def backend():
    return fallback(make_spec("paged", num_kv_heads=1))


def test_it_gathers_nothing(backend, monkeypatch):
    monkeypatch.delattr(PagedImpl, "gatherer")
    check_paged(backend, [1, 1, 1], [100, 90, 3])


def test_a_table_that_repeats_a_block_more_often_than_the_cache_has_slots(backend):
    batch = accel.Batch(query_lens=[1], kv_lens=[70], block_tables=[[0] * 5])
    inputs = random_inputs(backend, (1,), (0,))[0], None, None, random_cache(backend, 1)
    assert_same(backend.plan(batch).run(*inputs), expected_for(backend, batch, *inputs))


def test_a_program_that_checks_its_own_sparse_tensors(backend):
    with torch.sparse.check_sparse_tensor_invariants():
        check_paged(backend, [1, 1], [100, 90])


@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_cache_is_gathered_in_splits(monkeypatch, attn_type, window, dtype):
    monkeypatch.setattr(CpuSdpaBackend, "gather_bytes", 1 << 14)
    cut, attend = [], split_kv.attend_in_splits
    monkeypatch.setattr(split_kv, "attend_in_splits", lambda *a: cut.append(1) or attend(*a))
    options = {"window": window, "dtype": dtype, "has_sinks": True, "return_lse": True}
    spec = make_spec("paged", attn_type, num_heads=10, **options)
    check_paged(fallback(spec), [1, 16, 3, 40], [200, 65, 97, 99])
    assert len(cut) == (1 if window else 3)
