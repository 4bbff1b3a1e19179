"""What only a real GPU shows. tests/backends holds every backend to REFERENCE there."""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch

import accel
from accel_cuda.device import cards
from tests.backends.refusals import backend_or_skip
from tests.cuda.extremes import check_gradients_of_low_scores, check_many_heads, each_many_heads
from tests.support import (
    assert_same,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
)

pytestmark = pytest.mark.gpu
CYCLES = 1_000_000_000  # about half a second

FACTS = """
    import json, os, sys, torch, accel
    platform = accel.get_platform()
    facts = [platform.name]
    if platform.is_cuda():
        facts += [platform.get_device_count(), platform.get_device_name()]
        facts += [list(platform.get_device_capability()), platform.get_device_total_memory()]
    print(json.dumps(facts), flush=True)
"""
FORK = """
    if os.fork() == 0:
        os._exit(int(torch.ones(3, device="cuda").sum().item() != 3))
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def facts_from(*parts, **variables):
    child = subprocess.run(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))],
        cwd=Path(accel.__file__).parents[1],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def assert_torch_agrees(facts, count):
    real = torch.cuda.get_device_properties(0)
    assert facts[:4] == ["cuda", count, real.name, [real.major, real.minor]]
    assert facts[4] == pytest.approx(real.total_memory, rel=0.01)


def backend_for(name, layout, **fields):
    usual = {"num_heads": 8, "head_size": 128, "dtype": torch.bfloat16}
    spec = make_spec(layout, **usual | fields)
    return backend_or_skip(accel.get_platform("cuda"), spec, name, may_be_absent=True)


def test_a_fork_after_asking_for_facts_can_use_the_gpu():
    pytest.importorskip("pynvml")
    assert_torch_agrees(facts_from(FACTS, FORK), torch.cuda.device_count())


def test_facts_come_from_torch_without_nvidia_ml_py():
    # torch asks for the package as it is imported.
    hide = "import sys, torch; sys.modules['pynvml'] = None"
    assert_torch_agrees(facts_from(hide, FACTS), torch.cuda.device_count())


def test_a_short_uuid_names_a_card_and_an_empty_variable_hides_all():
    pytest.importorskip("pynvml")
    short = cards.card(0).uuid[:12]
    assert_torch_agrees(facts_from(FACTS, FORK, CUDA_VISIBLE_DEVICES=short), 1)
    assert facts_from(FACTS, CUDA_VISIBLE_DEVICES="") == ["cpu"]


def test_the_driver_lists_devices_as_torch_does():
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert cards.uuids_from_driver() == [str(device.uuid) for device in devices]


def test_memory_and_events_follow_the_device():
    platform = accel.get_platform("cuda")
    platform.empty_cache()
    free, total = platform.get_device_memory()
    held = torch.empty(1 << 30, dtype=torch.uint8, device=platform.get_torch_device())
    assert platform.get_free_memory() <= free - len(held) // 2
    assert total == platform.get_device_total_memory()
    torch.cuda._sleep(CYCLES)
    event = platform.record_device_event()
    assert not event.query()
    platform.synchronize()
    assert event.query()


def decode_batch(length):
    tables = [range(-(-length // 16))]
    return accel.Batch(query_lens=[1], kv_lens=[length], new_kv_lens=[0], block_tables=tables)


def test_flashinfer_plans_ahead_of_a_busy_device():
    """Each plan is dropped before the device has copied it."""
    backend = backend_for("FLASHINFER_ATTN", "paged")
    cache, q = random_cache(backend, 256), random_inputs(backend, (1,), (0,))[0]
    batches = [decode_batch(length) for length in (4000, 17, 900, 1, 2500, 300)]
    for _ in range(2):  # the first round compiles and allocates
        torch.cuda.synchronize()
        torch.cuda._sleep(CYCLES)
        event = torch.cuda.current_stream().record_event()
        outs = [backend.plan(batch).run(q, None, None, cache) for batch in batches]
    assert not event.query(), "planning waited for the device"
    for batch, out in zip(batches, outs, strict=True):
        assert_same(out, reference_for(backend).plan(batch).run(q, None, None, cache))


def test_flashinfer_plans_run_side_by_side_on_two_streams():
    backend = backend_for("FLASHINFER_ATTN", "paged")
    batch, q = decode_batch(16000), random_inputs(backend, (1,), (0,))[0] * 4
    jobs = [(torch.cuda.Stream(), backend.plan(batch), random_cache(backend, 1000)) for _ in "ab"]
    torch.cuda.synchronize()
    outs = []
    for stream, plan, cache in jobs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES // 10)
            outs.append([plan.run(q, None, None, cache) for _ in range(20)])
    torch.cuda.synchronize()
    for (_, _, cache), results in zip(jobs, outs, strict=True):
        assert_same(results[0], reference_for(backend).plan(batch).run(q, None, None, cache))
        assert all(torch.equal(result, results[0]) for result in results)


def test_flashinfer_has_room_for_large_batches():
    backend = backend_for("FLASHINFER_ATTN", "paged", num_heads=32, num_kv_heads=8)
    wide = accel.Capacity(sequences=256, tokens=256, max_query_len=1, max_kv_len=4096)
    deep = accel.Capacity(sequences=64, tokens=4096, max_query_len=4096, max_kv_len=4096)
    check_paged(backend, [1, 1], [4096, 30], capacity=wide)
    check_paged(backend, [700, 1, 90], [900, 4096, 70], capacity=deep)
    check_paged(backend, [1] * 300, [20] * 300)


@pytest.mark.parametrize("name", ["FLASHINFER_ATTN", "CUDNN_ATTN", "TORCH_SDPA"])
def test_a_dense_call_can_be_captured_once_it_has_run(name):
    backend = backend_for(name, "dense")
    q, k, v, _ = random_inputs(backend, (2, 200), (2, 200))
    backend.run(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = backend.run(q, k, v)
    backend.run(q[:1, :7], k[:1], v[:1])
    q.normal_()
    graph.replay()
    assert_same(out, reference_for(backend).run(q, k, v))


@pytest.mark.parametrize("name", ["SAGE_ATTN", "SAGE_ATTN_3"])
@pytest.mark.parametrize(
    ("attn_type", "queries", "size"),
    [("encoder", 300, 128), ("decoder", 500, 128), ("decoder", 70, 128), ("encoder", 500, 72)],
)
def test_sage_is_within_its_rounding(name, attn_type, queries, size):
    backend = backend_for(name, "dense", attn_type=attn_type, head_size=size, scale=0.1)
    q, k, v, _ = random_inputs(backend, (2, queries), (2, 500))
    before, expected = k.clone(), reference_for(backend).run(q, k, v).float()
    error = (backend.run(q, k, v) - expected).norm() / expected.norm()
    assert error < (0.05 if name == "SAGE_ATTN" else 0.25)  # 8 bits, and 4
    assert torch.equal(k, before)


@pytest.mark.parametrize("name", ["TORCH_SDPA", "CUDNN_ATTN"])
@each_many_heads
def test_heads_may_be_more_than_a_grid_holds(name, kv_heads, queries, has_mask):
    check_many_heads(partial(backend_for, name), kv_heads, queries, has_mask)


@pytest.mark.parametrize("name", [None, "TORCH_SDPA", "CUDNN_ATTN", "FLASH_ATTN"])
@pytest.mark.parametrize("attn_type", ["encoder", "decoder"])
@pytest.mark.parametrize("tokens", [64, 192, 200, 256])
def test_gradients_of_low_scores(name, attn_type, tokens):
    check_gradients_of_low_scores(partial(backend_for, name), attn_type, tokens)
