"""The stand-in bites: each planted fault gives a wrong result or is rejected."""

import dataclasses

import pytest
import torch

from accel_npu import masks, standin
from accel_npu.backends import pages
from accel_npu.backends.fia import graph
from accel_npu.backends.fia.call import FiaCall
from accel_npu.backends.fusion import dense
from accel_npu.device import vendor
from tests.backends.test_capacity import DECODE, batch_of
from tests.npu.machines import backend_on
from tests.npu.test_graphs import captured, captured_layer
from tests.support import check_dense, check_paged

WRONG = AssertionError, "not close"


def rejected(rule):
    return RuntimeError, rule


def ends_to_lengths(ends):
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


# An argument of FIA, its faulty value given the right ones, and how the fault shows.
FAULTS = {
    "query lengths as key lengths": (
        "actual_seq_lengths_kv",
        lambda right: ends_to_lengths(right["actual_seq_lengths"]),
        WRONG,
    ),
    "cumulative query lengths as key lengths": (
        "actual_seq_lengths_kv",
        lambda right: right["actual_seq_lengths"],
        WRONG,
    ),
    "flipped mask": ("atten_mask", lambda right: 1 - right["atten_mask"], WRONG),
    "128 mask": (
        "atten_mask",
        lambda right: right["atten_mask"][:128, :128].contiguous(),
        rejected(r"must be \(2048, 2048\)"),
    ),
    "window one key too wide": ("pre_tokens", lambda right: right["pre_tokens"] + 1, WRONG),
    "causal for a window": ("sparse_mode", lambda right: 3, WRONG),
    "default scale": ("scale", lambda right: 1.0, WRONG),
    "plain query lengths": (
        "actual_seq_lengths",
        lambda right: ends_to_lengths(right["actual_seq_lengths"]),
        rejected("cumulative|must end"),
    ),
    "cumulative key lengths": (
        "actual_seq_lengths_kv",
        lambda right: torch.tensor(right["actual_seq_lengths_kv"]).cumsum(0).tolist(),
        rejected("too narrow"),
    ),
    "a missing table row": ("block_table", lambda r: r["block_table"][1:], rejected("one row")),
    "int64 table": ("block_table", lambda right: right["block_table"].long(), rejected("int32")),
    "block -1": ("block_table", lambda right: right["block_table"] * 0 - 1, rejected("outside")),
    "block size 7": ("block_size", lambda right: 7, rejected("block_size 128")),
    "a custom mask": ("sparse_mode", lambda right: 0, rejected("no mask in sparse_mode 0")),
    "top-left causal": ("sparse_mode", lambda right: 2, rejected("sparse_mode 0, 3 or 4")),
    "no key heads": ("num_key_value_heads", lambda right: 0, rejected("multiple")),
    "softcap": ("softcap", lambda right: 30.0, rejected("does not know")),
}


@pytest.mark.parametrize(("argument", "faulty", "sign"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_fia_argument_fails(simulate, monkeypatch, argument, faulty, sign):
    backend = backend_on(simulate(), "ASCEND_FIA", window=12)
    lengths = [9, 20, 1], [30, 100, 127]
    check_paged(backend, *lengths)
    options = FiaCall.options

    def with_fault(call, lens):
        right = options(call, lens)
        return right | {argument: faulty(right)}

    monkeypatch.setattr(FiaCall, "options", with_fault)
    with pytest.raises(sign[0], match=sign[1]):
        check_paged(backend, *lengths)


def test_a_four_axis_cache_is_rejected(simulate, monkeypatch):
    monkeypatch.setattr("accel_npu.backends.fia.eager.as_fia_cache", pages.as_pages)
    with pytest.raises(RuntimeError, match="3-D"):
        check_paged(backend_on(simulate(), None), [1], [9])


def test_old_cann_rejects_fia(simulate):
    backend = backend_on(simulate("8.3.RC1"), "ASCEND_FIA")
    standin.install("8.2.RC1")
    with pytest.raises(RuntimeError, match=r"needs CANN 8\.3"):
        check_paged(backend, [1], [9])


@pytest.mark.parametrize(
    ("operator", "value", "lengths"),
    [("ATB_FLASH", -10000, ([9], [9])), ("ATB_SPLITFUSE", 1, ([9], [20]))],
)
def test_another_atb_operators_mask_is_rejected(simulate, monkeypatch, operator, value, lengths):
    monkeypatch.setitem(masks.HIDDEN, (masks.Operator[operator], torch.bfloat16), value)
    with pytest.raises(RuntimeError, match="mask holds 0 and"):
        check_paged(backend_on(simulate("8.2.RC1"), None), *lengths)


def test_fusion_ignores_its_mode_without_a_mask(simulate, monkeypatch):
    monkeypatch.setattr(dense, "window_options", lambda spec, device: {"sparse_mode": 3})
    with pytest.raises(AssertionError, match="not close"):
        check_dense(backend_on(simulate(), "ASCEND_FUSION", "dense"), 1, 9, 9)


def test_a_strided_input_is_rejected(simulate):
    simulate()
    x = torch.zeros(1, 2, 4, 64).transpose(1, 2)
    with pytest.raises(RuntimeError, match="query must be contiguous"):
        vendor.torch_npu().npu_fusion_attention(x, x, x, 2, "BSND")


def test_a_graph_that_is_not_updated_is_wrong(simulate, monkeypatch):
    backend = backend_on(simulate(), None)
    layer = captured_layer(backend, DECODE, batch_of(backend, [1], [1]))
    monkeypatch.setattr(graph.GraphTasks, "update", lambda self: None)
    with pytest.warns(RuntimeWarning), pytest.raises(AssertionError, match="not close"):
        layer.check_step(batch_of(backend, [1], [40]))


def test_an_update_may_not_rebind_the_table(simulate, monkeypatch):
    backend = backend_on(simulate(), None)
    layer = captured_layer(backend, DECODE, batch_of(backend, [1], [1]))
    options = FiaCall.options

    def rebinding(call, lens):
        return options(call, dataclasses.replace(lens, table=lens.table.clone()))

    monkeypatch.setattr(FiaCall, "options", rebinding)
    with pytest.raises(RuntimeError, match="on the same tensors"):
        layer.check_step(batch_of(backend, [1], [40]))


def test_an_update_may_not_overtake_a_replay(simulate, monkeypatch):
    backend = backend_on(simulate(), None)
    batch = batch_of(backend, [1], [40])
    layer = captured_layer(backend, DECODE, batch)
    layer.check_step(batch)
    monkeypatch.setattr(torch.npu, "synchronize", lambda device: None)
    with pytest.raises(RuntimeError, match="overtake"):
        layer.check_step(batch)


def test_a_capture_changes_nothing_and_a_replay_reads_its_inputs_again(simulate):
    simulate()
    x, total = torch.ones(3), torch.zeros(3)
    replay = captured(lambda: total.add_(x * 2).sum())
    assert not total.any()
    assert replay() == 6
    x.fill_(5)
    assert replay() == 36
    with pytest.raises(RuntimeError, match="cannot wait"):
        captured(lambda: x.sum().item())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_meter_counts_reads_and_copies(mode):
    cache = torch.zeros(4, 2)
    with mode(), standin.watch(cache) as usage:
        cache.view(-1)[:2].add_(1)
        assert (usage.host_reads, usage.cache_copies) == (0, 0)
        cache.T.contiguous(), cache[torch.arange(2)]
        x = torch.ones(1)
        x.item(), x.tolist(), bool(x), x.cpu()
    assert (usage.host_reads, usage.cache_copies) == (4, 2)
