"""FlashAttention and TRT-LLM on hardware, with lengths on the device and under graphs.

`FLASH_ATTN` runs the best build that is installed, so run this once with each.
"""

import subprocess
import sys

import pytest
import torch

import accel
from accel_cuda.backends import flash_vllm
from tests.backends.refusals import backend_or_skip
from tests.cuda.device_tables import (
    KINDS,
    Engine,
    check_device_values,
    check_steps,
    check_wild_steps,
)
from tests.cuda.standins.vllm import BUILDS
from tests.support import assert_same, check_dense, check_packed, check_paged, make_spec

pytestmark = pytest.mark.gpu
each = pytest.mark.parametrize("name", ["FLASH_ATTN", "TRTLLM_ATTN"])
each_phase = pytest.mark.parametrize("max_query_len", [1, 9, 150])


def backend_for(name, layout="paged", **fields):
    usual = {"num_heads": 8, "head_size": 128, "dtype": torch.bfloat16}
    spec = make_spec(layout, **usual | fields)
    return backend_or_skip(accel.get_platform("cuda"), spec, name, may_be_absent=True)


@each
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout(name, kind):
    lengths = [1, 300, 0, 4, 50], [450, 900, 20, 0, 3]
    room = accel.Capacity(sequences=7, tokens=400, max_query_len=300, max_kv_len=1000)
    for capacity in (None, room):
        check_paged(backend_for(name, **KINDS[kind]), *lengths, capacity=capacity)
        check_packed(backend_for(name, "packed", **KINDS[kind]), *lengths, capacity)
    check_dense(backend_for(name, "dense", **KINDS[kind]), 2, 200, 150)


@each
@each_phase
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_follows_an_engines_tensors(name, kind, max_query_len):
    engine = Engine(backend_for(name, **KINDS[kind]), max_query_len, heads_first=kind != "sinks")
    check_steps(engine)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine.plan.refresh()
        result = engine.run()
    for seed in range(10, 16):
        engine.draw(seed)
        graph.replay()
        assert_same(result, engine.expected())


@each
@pytest.mark.parametrize("block_size", [16, 256])
def test_a_batch_may_hold_device_values(name, block_size):
    check_device_values(backend_for(name, block_size=block_size, **KINDS["window"]))


@pytest.mark.parametrize("version", [2, 3])
def test_vllms_build_has_the_recorded_schema_and_needs_no_import(version):
    if flash_vllm.library(version) is None:
        pytest.skip("vLLM is not installed with this library")
    program = (
        "import sys; from accel_cuda.backends.flash_vllm import operator; "
        f"print(operator({version})[0]._schema); sys.exit('vllm' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    recorded = torch._C.parse_schema(BUILDS[f"vllm-flash-attn-{version}"])
    assert printed.strip().endswith(str(recorded))


@each
@each_phase
def test_wild_values_do_no_harm(name, max_query_len):
    check_wild_steps(Engine(backend_for(name, window=20), max_query_len), steps=50)
