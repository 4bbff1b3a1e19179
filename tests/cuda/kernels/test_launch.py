"""What the Hopper launcher packs, on a mock driver. Packing is by position; these read by name."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from accel import InvalidInputError, KVCache
from accel.plugin import AttentionInputs
from accel_cuda.jit import driver, nvrtc, runtime
from accel_cuda.kernels import decode, strides
from accel_cuda.kernels import launch as base_launch
from accel_cuda.kernels.params import DENSE_SHAPE, LAYER, OPTIONAL_INPUTS, PAGED_CACHE, PROBLEM
from accel_cuda.kernels.sm90 import launch, tma
from accel_cuda.kernels.sm90.decode import DECODE_PARAMS
from accel_cuda.kernels.sm90.params import COMBINE_PARAMS, TILE_PARAMS
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import WorkPlanner
from accel_cuda.kernels.work import Work
from tests.kernels.coverage import RUNTIME, padded_tables
from tests.kernels.test_schedule import llama, metadata_of
from tests.support import make_spec

SCRATCH = 1 << 30


def fields(struct, packed):
    values = list(struct.unpack(packed))
    inherited = fields(struct.base, values.pop(0)) if struct.base else {}
    return inherited | dict(zip(struct.fields, values, strict=True))


def layout_of(out):
    return {"out_sizes": out.shape[1:], "out_strides": out.stride()}


@pytest.fixture
def mock_driver(monkeypatch):
    """Gives the parameters of each kernel's latest launch. A tensor map holds its arguments."""
    launched = {}

    def kernel(module, name, *_, **__):
        return SimpleNamespace(launch=lambda *arguments: launched.update({name: arguments[-1]}))

    card = SimpleNamespace(target=SimpleNamespace(sms=132))
    monkeypatch.setattr(launch, "_load", launch._load.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(nvrtc, "cached_cubin", nullcontext)
    monkeypatch.setattr(driver, "load_module", nullcontext)
    monkeypatch.setattr(driver, "address_of", lambda *_: 0)
    monkeypatch.setattr(driver, "Kernel", kernel)
    monkeypatch.setattr(driver, "keeping_dependencies", nullcontext)
    monkeypatch.setattr(decode, "counter_set", lambda _: 7)
    monkeypatch.setattr(launch, "counter_set", lambda _: 7)
    monkeypatch.setattr(base_launch, "runtime_for", lambda _: card)
    monkeypatch.setattr(driver, "encode_tensor_map", lambda *given: repr(given).encode())
    monkeypatch.setattr(runtime, "current_device", lambda: 0)
    monkeypatch.setattr(runtime, "current_stream", lambda _: 0)
    monkeypatch.setattr(runtime, "is_capturing", lambda: False)
    monkeypatch.setattr(runtime, "allocate", lambda *_: SCRATCH)
    monkeypatch.setattr(runtime, "free", nullcontext)
    monkeypatch.setattr(runtime, "tensor_factory", lambda: None)
    yield launched
    tma.tensor_map.cache_clear()
    tma.kv_sources.cache_clear()


def test_each_value_reaches_the_field_of_its_name(mock_driver):
    spec = make_spec("dense", dtype=torch.float16, value_head_size=32, return_lse=True)
    launcher = launch.Launcher(spec, KernelTraits.of(spec, 1, masked=True), torch.device("cuda", 0))
    q, k, v, out = (
        torch.zeros(3, *shape).half() for shape in ((5, 4, 64), (9, 2, 64), (9, 2, 32), (5, 4, 32))
    )
    mask, sinks = torch.ones(3, 1, 1, 9, dtype=torch.bool), torch.zeros(4)
    counts = {"num_jobs": 200, "num_combines": 1, "num_partials": 2}
    problem = PROBLEM.pack_named(DENSE_SHAPE.pack_named(LAYER.pack_named(), keys=9))
    work = Work(problem=problem, **layout_of(out), **counts)
    _, lse = launcher.attend(work, AttentionInputs(q, k, v, mask, sinks, out))

    tile = fields(TILE_PARAMS, mock_driver["attend"])
    tensors = {"q": q, "v": v, "out": out, "lse": lse, "sinks": sinks}
    expected = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    for name in "qv":
        for axis, stride in zip(("outer", "token", "head"), tensors[name].stride(), strict=False):
            expected[f"{name}_{axis}_stride"] = stride
    expected |= {"partial_out": SCRATCH, "partial_stats": SCRATCH + 2 * 4 * 32 * 4, "keys": 9}
    expected |= {"num_tokens": 3}
    expected |= {"sinks_are_float32": 1, "v_outer_size": 3, "counter_set": 7}
    assert {name: tile[name] for name in expected} == expected
    optional = fields(OPTIONAL_INPUTS, tile["optional"])
    given = {"mask": mask.data_ptr(), "mask_stride": 9, "mask_width": 9}
    assert optional == dict.fromkeys(optional, 0) | given
    for name in ("q", "k", "v", "out"):
        assert tile[f"{name}_map"].startswith(b"(%d," % tensors.get(name, k).data_ptr())


def test_the_decode_kernel_gets_the_maps_and_scales_of_an_8_bit_cache(mock_driver):
    spec = make_spec("paged", dtype=torch.float16, kv_dtype=torch.int8)
    launcher = launch.Launcher(spec, KernelTraits.of(spec, 16), torch.device("cuda", 0))
    k, v = torch.zeros(2, 5, 16, 2, 64, dtype=torch.int8)
    cache, q = KVCache(k, v, value_scale=torch.ones(2)), torch.zeros(1, 4, 64).half()
    counts = {"num_jobs": 0, "num_combines": 0, "num_partials": 0, "cta_groups": 2}
    work = Work(problem=b"", **layout_of(q), ctas_per_sm=1, **counts)
    launcher.attend(work, AttentionInputs(q, k, v, None, None, q, cache=cache))

    params = fields(DECODE_PARAMS, mock_driver["decode"])
    assert (params["cta_partials"], params["arrivals"]) == (SCRATCH, 7 * 4 * 2 * decode.MAX_SMS)
    for name, tensor in (("k_map", k), ("v_map", v)):
        start = b"(%d, [64, 16, 2, 5], [128, 64, 2048], " % tensor.data_ptr()
        assert params[name].startswith(start) and params[name].rstrip(b"\0").endswith(b", 1)")
    optional = fields(OPTIONAL_INPUTS, params["optional"])
    for name, stride in (("key_scale", 0), ("value_scale", 1)):
        given = getattr(cache, name).data_ptr(), stride
        assert (optional[name], optional[f"{name}_stride"]) == given


@pytest.mark.parametrize(
    ("is_capturing", "expects_decodes", "order"),
    [
        (False, True, ["attend", "decode"]),
        (True, False, ["attend", "combine", "decode"]),
        (True, True, ["decode", "attend", "combine"]),
    ],
)
def test_in_a_graph_the_likelier_kernel_goes_first(
    mock_driver, monkeypatch, is_capturing, expects_decodes, order
):
    monkeypatch.setattr(runtime, "is_capturing", lambda: is_capturing)
    spec = make_spec("paged", dtype=torch.float16)
    launcher = launch.Launcher(spec, KernelTraits.of(spec, 16), torch.device("cuda", 0))
    q, (k, v) = torch.zeros(1, 4, 64).half(), torch.zeros(2, 5, 16, 2, 64).half()
    counts = {"num_jobs": 9, "num_combines": 1, "num_partials": 2, "cta_groups": 1}
    work = Work(problem=b"", **layout_of(q), ctas_per_sm=1, **counts)
    work.expects_decodes = expects_decodes
    launcher.attend(work, AttentionInputs(q, k, v, None, None, q))
    assert list(mock_driver) == order
    assert fields(DECODE_PARAMS, mock_driver["decode"])["combines"] != is_capturing
    structs = {"decode": DECODE_PARAMS, "attend": TILE_PARAMS, "combine": COMBINE_PARAMS}
    for name, packed in mock_driver.items():
        is_unlikely = is_capturing and (name == "decode") != expects_decodes
        assert fields(structs[name], packed)["is_bypassed"] == is_unlikely


def test_both_kernels_get_the_strides_of_a_cache_of_small_blocks(mock_driver):
    spec = make_spec("paged", dtype=torch.float16, value_head_size=32)
    launcher = launch.Launcher(spec, KernelTraits.of(spec, 3), torch.device("cuda", 0))
    k, v = torch.zeros(5, 2, 3, 96).half().transpose(1, 2).split([64, 32], -1)
    q, out = torch.zeros(1, 4, 64).half(), torch.zeros(1, 4, 32).half()
    counts = {"num_jobs": 1, "num_combines": 0, "num_partials": 0, "cta_groups": 1}
    work = Work(problem=b"", **layout_of(out), ctas_per_sm=1, **counts)
    launcher.attend(work, AttentionInputs(q, k, v, None, None, out))

    expected = {"block_bytes": 1152, "token_bytes": 192, "head_bytes": 576, "blocks": 5}
    for struct, kernel in ((TILE_PARAMS, "attend"), (DECODE_PARAMS, "decode")):
        for name, tensor in (("k_cache", k), ("v_cache", v)):
            cache = fields(PAGED_CACHE, fields(struct, mock_driver[kernel])[name])
            assert cache == expected | {"data": tensor.data_ptr()}


@pytest.mark.parametrize("stride", [0, 3, 2**39, 2**40 + 8])
def test_a_tensor_map_gets_no_stride_that_the_driver_refuses(mock_driver, stride):
    encoded = tma.tensor_map((1024, (1, 16, 1, 64), (stride, 64, stride, 1)), 16)
    assert encoded == b"(1024, [64, 16, 1, 1], [128, 128, 128], [64, 16, 1, 1], 2)"
    assert not strides.can_read(1024, (stride, 64, 64, 1))
    with pytest.raises(InvalidInputError, match="cannot read a cache"):
        tma.tensor_map((1024, (2, 16, 1, 64), (stride, 64, 64, 1)), 16)


def test_a_plans_values_reach_the_fields_of_their_names():
    spec = llama(window=100, dtype=torch.float16)
    planner = WorkPlanner(spec, KernelTraits.of(spec, 16), RUNTIME)
    work = planner.on_host(metadata_of(spec, [70, 1], [900, 5], padded_tables([900, 5], 16)))
    listed, problem = work.work_list, fields(PROBLEM, work.problem)
    same = ("combines_at", "sequences_at", "max_combines", "max_sequences")
    expected = {name: getattr(listed, name) for name in same}
    expected |= {"work_list": listed.address, "work_list_ints": listed.size, "list_is_published": 0}
    expected |= {"block_table": listed.block_table_address, "num_work_tiles": listed.max_tiles}
    expected |= {"swizzle_heads": 8, "batch": 1, "kv_heads": 8, "window_left": 99}
    assert {name: problem[name] for name in expected} == expected
