"""Decode that reads the cache in place. The suite for all backends covers its results."""

import pytest
import torch

import accel
from accel.attn.portable.ragged import PagedLaunch
from tests.backends.helpers import expected_for
from tests.support import assert_same, check_paged, make_spec, random_cache, random_inputs


@pytest.fixture
def backend():
    return accel.get_platform("cpu").get_attn_backend(make_spec("paged", num_kv_heads=1))


def test_it_gathers_nothing(backend, monkeypatch):
    monkeypatch.delattr(PagedLaunch, "_gatherer")
    check_paged(backend, [1, 1, 1], [100, 90, 3])


def test_a_table_that_repeats_a_block_more_often_than_the_cache_has_slots(backend):
    batch = accel.Batch(query_lens=[1], kv_lens=[70], block_tables=[[0] * 5])
    inputs = random_inputs(backend, (1,), (0,))[0], None, None, random_cache(backend, 1)
    assert_same(backend.plan(batch).run(*inputs), expected_for(backend, batch, *inputs))


def test_a_program_that_checks_its_own_sparse_tensors(backend):
    with torch.sparse.check_sparse_tensor_invariants():
        check_paged(backend, [1, 1], [100, 90])
