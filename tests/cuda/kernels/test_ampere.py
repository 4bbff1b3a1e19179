"""`AMPERE_ATTN`: that it builds for each card, when it is chosen, and its own paths on a GPU."""

import dataclasses
from itertools import product

import pytest
import torch

import accel
from accel.plugin import BatchDescriptor, BuildError
from accel_cuda.backends import ampere
from accel_cuda.jit import nvrtc
from accel_cuda.kernels.sm80.launch import AmpereLauncher
from accel_cuda.kernels.sm80.traits import AmpereTraits
from accel_cuda.kernels.sm80.work import AmperePlanner
from tests.backends.test_device_plans import Engine
from tests.cuda.kernels.test_decode import FP8, INT8, check_every_byte
from tests.cuda.test_choice import verdict_on
from tests.kernels.coverage import RUNTIME
from tests.kernels.test_schedule import metadata_of
from tests.support import check_paged, make_spec, shuffled_tables

pytest.importorskip("cuda.bindings.nvrtc")
MASKS = {"has_mask": True, "has_spans": True, "has_alibi": True, "chunk": 700}
ALL = MASKS | {"softcap": 5.0, "has_sinks": True, "window": 9}
SHARED_LIMIT = 99 << 10  # of a CTA on 8.6, 8.9 and 12.0; an SM has 1 KiB more


def spec_of(**fields):
    usual = {"dtype": torch.bfloat16, "head_size": 128, "num_heads": 8, "return_lse": True}
    return make_spec("paged", **usual | {"block_size": 16} | fields)


def check_build(architecture, **fields):
    spec = spec_of(**fields)
    _, log = nvrtc.compile_cubin(AmpereTraits.of(spec, spec.block_size, architecture).program())
    assert f"for 'sm_{architecture}'" in log and " 0 bytes stack frame, 0 bytes spill" in log


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [(80, FP8), (86, ALL), (89, FP8), (100, {"head_size": 512}), (120, {"head_size": 256})],
)
def test_it_builds_for_each_card_and_spills_nothing(architecture, fields):
    check_build(architecture, **fields)


@pytest.mark.parametrize("fields", [{}, FP8])
def test_every_head_size_fits_the_smallest_shared_memory(fields):
    for sizes in product([*range(16, 513, 16), 8, 72], repeat=2):
        spec = spec_of(head_size=sizes[0], value_head_size=sizes[1], **fields)
        traits = AmpereTraits.of(spec, 16, 86)
        for ctas in (1, traits.most_ctas):
            assert ctas * (traits.shared_bytes(ctas) + 1024) <= SHARED_LIMIT + 1024


@pytest.mark.parametrize(
    ("fields", "queries", "reason"),
    [
        ({}, 4, None),
        ({}, 8, "runs only by name past 4 queries a sequence"),
        ({"head_size": 512}, 2, None),
        ({"head_size": 512}, 4, "runs only by name past 2 queries a sequence"),
        ({"num_heads": 64}, 1, "runs only by name past 0 queries a sequence"),
        (INT8 | {"head_size": 72}, 1, "takes a head size of 16 to 512 in steps of 16, not 72"),
    ],
)
def test_choice_gives_it_the_steps_whose_keys_it_reads_once(fields, queries, reason):
    verdict = verdict_on("a100", spec_of(**fields), ["nvrtc"], BatchDescriptor(8, queries, 4096))
    (reasons,) = (each.reasons for each in verdict.candidates if each.name == "AMPERE_ATTN")
    assert reasons == ((reason,) if reason else ())
    assert (verdict.chosen == "AMPERE_ATTN") == (reason is None)


@pytest.mark.parametrize("queries", [1, 5, 900])
@pytest.mark.parametrize("has_capacity", [False, True])
def test_every_step_is_divided_by_stream_k_within_the_counters(queries, has_capacity):
    spec, kv_lens = spec_of(), [9000] * 40
    room = accel.Capacity(sequences=40, tokens=999, max_query_len=queries, max_kv_len=9000)
    tables, _ = shuffled_tables(kv_lens, 16, shared_blocks=500)
    step = metadata_of(spec, [queries] + [1] * 39, kv_lens, tables, room if has_capacity else None)
    work = AmperePlanner(spec, AmpereTraits.of(spec, 16, 80), RUNTIME).on_host(step)
    assert work.work_list.schedule.range_tiles and not (work.num_jobs or work.num_partials)
    assert work.row_tiles == -(-queries // 4)
    ctas = work.cta_groups * work.row_tiles * work.kv_heads
    assert work.cta_groups == 1 or ctas <= work.ctas_per_sm * RUNTIME.target.sms


def named(**fields):
    platform = accel.get_platform("cuda")
    if not platform.has_device_capability(80):
        pytest.skip("needs compute capability 8.0")
    return platform.get_attn_backend(spec_of(**fields), "AMPERE_ATTN")


FORMS = {
    "usual": {},
    "masks": MASKS,
    "tree-7-to-1": {"has_mask": True, "num_heads": 14, "head_size": 64},
    "large-group": {"num_heads": 71, "num_kv_heads": 1, "head_size": 64, "has_sinks": True},
    "512": {"head_size": 512, "num_heads": 16},
    "512-masks": MASKS | {"head_size": 512, "has_sinks": True, "softcap": 30.0},
    "folded-odd": {"head_size": 296, "value_head_size": 264, "window": 500, "block_size": 5},
    "folded-keys": {"head_size": 320, "value_head_size": 8, "dtype": torch.float16},
    "folded-fp8": FP8 | {"head_size": 512, "value_head_size": 272},
    "folded-int8": INT8 | {"head_size": 16, "value_head_size": 512},
}


@pytest.mark.gpu
@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
def test_steps_of_any_number_of_rows(fields):
    backend = named(**fields)
    check_paged(backend, [1, 1, 0, 1], [9001, 2, 2000, 1001])
    check_paged(backend, [2, 9, 1, 5, 3], [4762, 1010, 3000, 5, 2000])
    check_paged(backend, [1, 300, 3], [2000, 745, 77])
    room = accel.Capacity(sequences=5, tokens=20, max_query_len=7, max_kv_len=5000)
    check_paged(backend, [1, 6, 1], [5000, 3000, 900], capacity=room)


@pytest.mark.gpu
@pytest.mark.parametrize("most", [1, 9, 600])
def test_a_device_plan_takes_any_step_within_its_capacity(most):
    room = accel.Capacity(sequences=20, tokens=700, max_query_len=most, max_kv_len=3000)
    engine = Engine(named(), room)
    for queries, shared_blocks in (([1] * 20, 0), ([1, most, 0, 1], 0), ([1] * 20, 64)):
        batch = engine.fill(queries, [3000 - 97 * i for i in range(len(queries))], shared_blocks)
        engine.plan.refresh()
        engine.check(batch, 700)


@pytest.mark.gpu
def test_fp8_is_widened_exactly_with_no_fp8_instruction():
    backend = named(**FP8)
    major, minor = backend.machine.capability
    traits = AmpereTraits.of(backend.spec, backend.block_size, 10 * major + minor)
    traits = dataclasses.replace(traits, converts_fp8=False)
    backend._step_launcher = AmpereLauncher(backend.spec, traits, backend.device)
    check_every_byte(backend)
    check_paged(backend, [1, 4, 1], [9001, 7, 1001])


@pytest.mark.gpu
def test_a_kernel_that_fails_its_trial_is_never_used(monkeypatch):
    backend, attend = named(scale=0.123), AmpereLauncher.attend
    monkeypatch.setattr(AmpereLauncher, "attend", lambda *a: [x.flip(0) for x in attend(*a)])
    ampere._tried_launcher.cache_clear()
    for _ in range(2):
        with pytest.raises(BuildError, match="wrong result in its trial"):
            check_paged(backend, [1], [5])
