"""FlashAttention and TRT-LLM with lengths on the device, over the stand-ins."""

import math
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.attn.backends.varlen.tables import TableBuilder
from tests.cuda.device_tables import (
    KINDS,
    Engine,
    check_device_values,
    check_steps,
    check_wild_steps,
)
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    random_inputs,
    reference_for,
)

ADAPTERS = {
    "flash-2": ("FLASH_ATTN", (8, 0), "flash-attn-2"),
    "flash-3": ("FLASH_ATTN", (9, 0), "flash-attn-3"),
    "flash-4": ("FLASH_ATTN", (10, 0), "flash-attn-4"),
    "vllm-2": ("FLASH_ATTN", (8, 0), "vllm-flash-attn-2"),
    "vllm-3": ("FLASH_ATTN", (9, 0), "vllm-flash-attn-3"),
    "trtllm": ("TRTLLM_ATTN", (10, 0), "flashinfer"),
}
each = pytest.mark.parametrize("adapter", ADAPTERS)
each_phase = pytest.mark.parametrize("max_query_len", [1, 9])


@pytest.fixture
def platform(nvidia, adapter):
    return nvidia(*ADAPTERS[adapter][1:])


@pytest.fixture
def make(platform, adapter):
    def backend(layout="paged", **fields):
        spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
        made = platform.get_attn_backend(spec, ADAPTERS[adapter][0])
        made.builds_in_first_call = False  # test_trials.py has those
        return made

    return backend


@each
@each_phase
@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_follows_an_engines_tensors(make, kind, max_query_len, caplog):
    check_steps(Engine(make(**KINDS[kind]), max_query_len, heads_first=kind != "sinks"), steps=3)
    assert not caplog.messages  # of a wait, or of a copy


@each
@each_phase
def test_wild_values_lead_outside_no_tensor(make, max_query_len):
    check_wild_steps(Engine(make(window=20), max_query_len))


@pytest.mark.parametrize("adapter", ["flash-3", "trtllm"])
@each_phase
def test_refresh_reads_nothing_back_and_keeps_its_addresses(make, max_query_len, monkeypatch):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in operator.tags, operator
            assert "nonzero" not in str(operator)
            return operator(*args, **kwargs or {})

    def addresses():
        return {name: x.data_ptr() for name, x in vars(builders[0]).items() if torch.is_tensor(x)}

    builders, fill = [], TableBuilder.fill
    monkeypatch.setattr(TableBuilder, "fill", lambda *x: builders.append(x[0]) or fill(*x))
    engine = Engine(make(window=20), max_query_len)
    before = addresses()
    engine.draw(0)
    with NoReading(), monkeypatch.context() as patch:
        for name in ("numpy", "tolist", "cpu"):
            patch.setattr(torch.Tensor, name, None)
        engine.plan.refresh()
    assert len(before) >= 5 and addresses() == before
    assert_same(engine.run(), engine.expected())


@each
@pytest.mark.parametrize("block_size", [None, 256])
def test_a_batch_may_hold_device_values(make, block_size):
    check_device_values(make(block_size=block_size, **KINDS["window"]))


@each
def test_a_packed_plan_with_a_capacity_never_sees_its_padding(make, platform):
    backend, room = make("packed", return_lse=True), Engine(make(), 9).room
    empty = accel.Batch(query_lens=[])
    plan, twin = (each.plan(empty, room) for each in (backend, reference_for(backend)))
    platform.runtime.is_capturing = True
    for query_lens, kv_lens in (([9, 0, 3, 2], [4, 7, 0, 30]), ([1], [1]), ([2, 0], [0, 0])):
        batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens)
        plan.update(batch), twin.update(batch)
        q, k, v, _ = random_inputs(backend, (plan.num_tokens,), (plan.num_kv_tokens,))
        expected = twin.run(q, k, v)
        k[sum(kv_lens) :] = v[sum(kv_lens) :] = math.nan
        assert_same(plan.run(q, k, v), expected)


@pytest.mark.parametrize("adapter", ["trtllm"])
def test_trtllm_takes_the_sinks_itself(make, platform):
    for query_lens in ([1, 1], [5, 1]):
        check_paged(make(has_sinks=True), query_lens, [9, 30])
    assert platform.runtime.sinks_given == 2


@pytest.mark.parametrize("adapter", ["trtllm"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_trtllm_cuts_large_blocks_into_pages_or_says_that_it_copies(make, heads_first, caplog):
    check_steps(Engine(make(block_size=96, window=20), 9, heads_first))
    assert ["copies the whole cache" in text for text in caplog.messages] == [True] * heads_first


@pytest.mark.parametrize(
    ("capability", "package", "chosen"),
    [
        ((10, 0), "flashinfer", "TRTLLM_ATTN"),
        ((8, 0), "vllm-flash-attn-2", "FLASH_ATTN"),
        ((9, 0), "vllm-flash-attn-3", "FLASH_ATTN"),
    ],
)
def test_they_are_chosen_for_an_engine(nvidia, capability, package, chosen):
    platform, spec = nvidia(capability, package), make_spec("paged", dtype=torch.bfloat16)
    assert platform.explain(spec, on_device=True).chosen == chosen
    engine = Engine(platform.get_attn_backend(spec), 1)
    check_steps(engine, steps=1)
    assert engine.plan.backend_name == chosen and engine.backend.block_size == 16
    assert sys.modules.get("vllm") is None


def test_a_vllm_library_that_cannot_load_is_skipped_with_its_cause(nvidia, caplog):
    def load():
        raise OSError("libcudart.so.13: cannot open shared object file")

    platform = nvidia((8, 0), "vllm-flash-attn-2")
    platform.runtime.compile = load
    assert platform.has_flash_attn_package()
    backend = platform.get_attn_backend(make_spec("packed", dtype=torch.float16))
    check_packed(backend, [3], [5])
    assert backend.name == "TORCH_SDPA" and "libcudart.so.13" in caplog.text


def test_fa3_fwd_serves_what_it_was_built_with(nvidia):
    platform = nvidia((9, 0), "fa3-fwd")

    def make(layout, **fields):
        spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
        return platform.get_attn_backend(spec, "FLASH_ATTN")

    check_dense(make("dense", softcap=2.0, has_sinks=True), 2, 9, 30)
    check_packed(make("packed", return_lse=True), [9, 1], [5, 30])
    assert set(platform.runtime.calls) == {"flash 3"}
    for layout, fields, reason in (
        ("dense", {"window": 8}, "windows"),
        ("dense", {"dtype": torch.float16}, "not fp16|not float16"),
        ("paged", {}, "flash-attn-3 is absent"),
    ):
        with pytest.raises(accel.UnsupportedError, match=reason):
            make(layout, **fields)
