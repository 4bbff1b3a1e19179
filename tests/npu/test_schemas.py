"""Every call that accel makes, against the schemas and shape functions of the real torch-npu."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import accel_npu
from accel import ops
from accel_npu import standin
from accel_npu.device import vendor
from accel_npu.platform import NpuPlatform
from accel_npu.standin.operator import Operator
from tests.backends.helpers import cached_batch, inputs_for
from tests.backends.test_capacity import MIXED
from tests.npu import wheel
from tests.npu.machines import backend_on, simulated
from tests.npu.test_graphs import captured
from tests.npu.test_operators import STEPS
from tests.support import check_dense, check_packed, check_paged

pytestmark = pytest.mark.filterwarnings("ignore:.*npu_fusion_attention")
RUNTIME_CALL = r"\b_?npu\.(\w+)\("
NAMESPACE = "torch_npu_wheel"
LAYERS = {}, {"window": 9}, {"return_lse": True}, {"dtype": torch.float16}, {"head_size": 72}


class Dispatched(Exception):
    """The arguments fit the schema."""


def attend_in_every_way(platform):
    for attn_type, fields in [("decoder", each) for each in LAYERS] + [("encoder_decoder", {})]:
        for lengths in STEPS.values():
            check_paged(backend_on(platform, None, "paged", attn_type, **fields), *lengths)
        check_packed(backend_on(platform, None, "packed", attn_type, **fields), [5, 9], [5, 20])
        check_dense(backend_on(platform, None, "dense", attn_type, **fields), 2, 5, 9)
    masked = backend_on(platform, None, "dense", has_mask=True, return_lse=True)
    for mask in (torch.ones(9, dtype=torch.bool), torch.randn(4, 5, 9)):
        check_dense(masked, 2, 5, 9, mask)
    backend = backend_on(platform, None, has_sinks=True)
    batch, cache = cached_batch(backend, [5, 1], [140, 9])
    *inputs, sinks = inputs_for(backend, [6], [6])
    for given in (None, sinks, sinks.bfloat16()):
        plan = backend.plan(batch, MIXED)
        plan.run(*inputs, cache, sinks=given)
        if backend.supports_capture:
            captured(lambda plan=plan, given=given: plan.run(*inputs, cache, sinks=given))
            plan.update(batch)


def use_every_layer_operator():
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        x = torch.randn(5, 3, 16).to(dtype)
        ops.rms_norm(x, x[0, 0]), ops.fused_add_rms_norm(x, x, x[0, 0]), ops.silu_and_mul(x)
        for width in (8, 16):
            ops.rotary_embedding(x, x[:, :1], x[:, 0, :width], x[:, 1, :width])


def decode_in_a_graph(platform):
    pytest.importorskip("transformers")
    from tests.npu.test_worker import llama, worker_on

    worker = worker_on(platform, llama())
    worker.submit([3], max_tokens=2)
    worker.run()


def ask_everything(platform):
    NpuPlatform.__init__(platform)
    torch.version.cann = None
    vendor.cann_version()
    platform.set_device(1), platform.is_fully_connected(), platform.get_device_memory()
    platform.empty_cache(), platform.synchronize()
    event = platform.record_device_event()
    event.query(), event.synchronize()


@pytest.fixture(scope="module")
def made():
    """The calls on all three releases, and the operators that the stand-in offers."""
    calls = []
    for cann in ("8.2.RC1", "8.3.RC1", "9.0.0"):
        with simulated(cann, devices=2) as platform, standin.watch() as usage:
            attend_in_every_way(platform)
            use_every_layer_operator()
            decode_in_a_graph(platform)
            ask_everything(platform)
            offered = [x for x in vars(vendor.torch_npu()).values() if isinstance(x, Operator)]
        calls += usage.calls
    offered += [operator.out for operator in offered if hasattr(operator, "out")]
    return calls, {operator.__name__ for operator in offered}


@pytest.fixture(scope="module")
def real():
    with wheel.download() as archive:
        yield archive


@pytest.fixture(scope="module")
def call_real(real, made):
    """Calls the real schema through torch's dispatcher. `None` if it has no shape function."""
    schemas, functions = wheel.schemas(real), wheel.shape_functions(real)
    library, shapes = torch.library.Library(NAMESPACE, "DEF"), []
    for name in made[1]:

        def kernel(*args, name=name, **kwargs):
            # An `.out` call must be given the outputs that the plain one would make.
            function = functions.get(name.removesuffix(".out"))
            plain = {key: x for key, x in kwargs.items() if key not in ("out", "workspace")}
            shapes.append(function and function(*args, **plain))
            raise Dispatched

        library.define(schemas[name])
        library.impl(name, kernel, "Meta")

    def call(name, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(getattr(torch.ops, NAMESPACE), packet), overload or "default")
        with pytest.raises(Dispatched):
            operator(*args, **kwargs)
        return shapes.pop()

    yield call
    library._destroy()


def forms(result):
    return [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in tree_leaves(result)]


def test_every_operator_call_fits_its_schema_and_shape_function(made, call_real):
    calls, offered = made
    with_shapes = set()
    for name, args, kwargs, result in (call for call in calls if call.name in offered):
        if (expected := call_real(name, args, kwargs)) is not None:
            assert forms(result) == forms(expected), name
            with_shapes.add(name)
    assert offered <= {call.name for call in calls} and len(offered) == 17
    fia = "npu_fused_infer_attention_score"
    attention = {fia, f"{fia}.out", f"{fia}_v2", f"{fia}_v2.out", "npu_fusion_attention"}
    layers = {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_rotary_mul"}
    assert with_shapes == attention | layers


@pytest.mark.parametrize(
    "fault",
    [{"pre_tockens": 1}, {"actual_seq_lengths": [0.5]}, {"input_layout": "THD"}],
    ids=str,
)
def test_the_real_schema_rejects_a_faulty_call(made, call_real, fault):
    name, args, kwargs, _ = next(c for c in made[0] if c.name == "npu_fused_infer_attention_score")
    with pytest.raises(RuntimeError):
        call_real(name, args, kwargs | fault)


def test_every_runtime_call_fits_its_signature(made, real):
    calls, offered = made
    signatures = wheel.runtime_signatures(real)
    runtime = [call for call in calls if call.name not in offered]
    for name, args, kwargs, _ in runtime:
        if name == "graph":  # a class in the real library
            name, args = "graph.__init__", (None, *args)
        signatures[name].bind(*args, **kwargs)
    # So that a call added to the package cannot escape this test.
    folder = Path(accel_npu.__file__).parent
    sources = [path for path in folder.rglob("*.py") if path.parent.name != "standin"]
    written = {name for path in sources for name in re.findall(RUNTIME_CALL, path.read_text())}
    assert len(written) > 15 and written <= {call.name.partition(".")[0] for call in runtime}
