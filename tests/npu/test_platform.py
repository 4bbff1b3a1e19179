"""The platform's facts, and which backend it chooses."""

import pkgutil

import pytest
import torch

import accel
from accel.attn.dispatch.select import choose
from accel_npu.device import vendor
from accel_npu.device.machine import cann_release, chip_family
from accel_npu.platform import NpuPlatform
from tests.npu.machines import backend_on
from tests.support import check_dense, check_paged, make_spec

BF16 = {"dtype": torch.bfloat16}


def reasons(verdict, name):
    return "; ".join(next(c.reasons for c in verdict.candidates if c.name == name))


def test_identity_and_capabilities(npu):
    assert (npu.name, npu.dist_backend, npu.is_npu(), npu.is_cuda()) == ("npu", "hccl", True, False)
    assert npu.get_device_name().startswith("Ascend") and npu.get_device_capability() is None
    assert not (npu.supports_float64() or npu.supports_torch_inductor())
    assert not (npu.has_flash_attn_package() or npu.has_flash_attn_4())


def test_memory_and_order(npu):
    free, total = npu.get_device_memory()
    assert 0 < free <= total == npu.get_device_total_memory(0)
    torch.ones(8, device=npu.get_torch_device()).sum()
    event = npu.record_device_event()
    npu.synchronize(), npu.empty_cache()
    assert event.query()


@pytest.mark.parametrize(
    "method", ["get_device_name", "get_device_version", "get_torch_device", "set_device"]
)
def test_a_device_that_is_not_there_is_refused(npu, method):
    with pytest.raises(accel.InvalidInputError, match="does not exist"):
        getattr(npu, method)(npu.get_device_count())


def test_facts_and_choice_start_no_runtime(simulate):
    platform = simulate()
    platform.get_device_count(), platform.get_device_name(), platform.get_chip_family()
    platform.get_device_capability(), platform.get_device_version()
    platform.explain(make_spec("paged", **BF16))
    assert not torch.npu.is_initialized()
    platform.get_free_memory()
    assert torch.npu.is_initialized()


def test_several_devices(simulate, monkeypatch):
    platform = simulate(devices=4)
    platform.set_device(2)
    assert (platform.get_device_count(), torch.npu.current_device()) == (4, 2)
    assert platform.is_fully_connected()
    monkeypatch.setattr(torch.npu, "can_device_access_peer", lambda a, b: a // 2 == b // 2)
    assert platform.is_fully_connected([2, 3]) and not platform.is_fully_connected()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Ascend910B", None),
        ("Ascend910PremiumA", None),
        ("Ascend910B2C", "A2"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9362", "A3"),
        ("Ascend950", "A5"),
        ("Ascend310P3", "310P"),
        ("Ascend310B4", None),
    ],
)
def test_chip_families(name, family):
    assert chip_family(name) == family


@pytest.mark.parametrize(
    ("version", "release", "chosen"),
    [
        ("7.9.0", (7, 9), "ASCEND_ATB"),
        ("8.2.RC1", (8, 2), "ASCEND_ATB"),
        ("8.3.RC1", (8, 3), "ASCEND_FIA"),
        ("8.5.0.alpha003", (8, 5), "ASCEND_FIA"),
        ("8.10.0", (8, 10), "ASCEND_FIA"),
        ("9.2.0-beta", (9, 2), "ASCEND_FIA"),
        ("10.0.0", (10, 0), "ASCEND_FIA"),
        ("not known", None, "ASCEND_ATB"),
    ],
)
def test_cann_versions_are_compared_as_numbers(simulate, caplog, version, release, chosen):
    backend = backend_on(simulate(version), None)
    assert (cann_release(version), backend.name) == (release, chosen)
    assert ("CANN version is not known" in caplog.text) == (release is None)
    check_paged(backend, [5, 1], [140, 9])


def test_without_the_installers_record_cann_itself_is_asked(simulate):
    simulate("8.5.0")
    torch.version.cann = "not known"
    assert vendor.cann_version() == "8.5.0"


@pytest.mark.parametrize(
    ("cann", "chosen"), [("8.2.RC1", "ASCEND_FUSION"), ("8.3.RC1", "ASCEND_FIA")]
)
def test_a_missing_nnal_says_what_to_install_and_stops_nothing(simulate, cann, chosen):
    platform = simulate(cann, has_nnal=False)
    with pytest.raises(accel.UnsupportedError, match=r"install Ascend-cann-nnal.*libatb\.so"):
        backend_on(platform, "ASCEND_ATB")
    backend = backend_on(platform, None)
    assert backend.name == chosen
    check_paged(backend, [5, 1], [140, 9])


@pytest.mark.parametrize(
    ("chip", "usable"),
    [
        ("Ascend910_9391", ["ASCEND_FIA", "ASCEND_ATB", "ASCEND_FUSION", "TORCH_SDPA"]),
        ("Ascend950", ["ASCEND_FIA", "ASCEND_FUSION", "TORCH_SDPA"]),
        ("Ascend310P3", ["TORCH_SDPA"]),
    ],
)
def test_the_chip_rules_operators_out(simulate, chip, usable):
    platform = simulate(chip=chip)
    verdict = platform.explain(make_spec("paged", **BF16))
    assert [c.name for c in verdict.candidates if not c.reasons] == usable
    backend = backend_on(platform, None)
    assert backend.block_size == 128
    check_paged(backend, [5, 1], [140, 9])


# The layer; then the choice from CANN 8.3, the choice before it, and why the first loses.
CHOICES = {
    "paged decoder": ("paged", {}, "FIA", "ATB", ""),
    "paged cross": ("paged", {"attn_type": "encoder_decoder"}, "FIA", "ATB", ""),
    "packed decoder": ("packed", {}, "FIA", "ATB", ""),
    "dense decoder": ("dense", {}, "FIA", "FUSION", ""),
    "window": ("paged", {"window": 9}, "FIA", "FUSION", ""),
    "sinks": ("paged", {"has_sinks": True}, "FIA", "FUSION", ""),
    "lse": ("paged", {"return_lse": True}, "FIA", "FUSION", ""),
    "encoder": ("packed", {"attn_type": "encoder"}, "FUSION", "FUSION", ""),
    "dense cross": ("dense", {"attn_type": "encoder_decoder"}, "FUSION", "FUSION", ""),
    "mask": ("dense", {"has_mask": True}, "FUSION", "FUSION", "masks"),
    "float32": ("paged", {"dtype": torch.float32}, "FUSION", "FUSION", "not float32"),
    "head 256": ("paged", {"head_size": 256, "block_size": 64}, "FUSION", "FUSION", "not 256"),
    "block 16": ("paged", {"block_size": 16}, "FUSION", "FUSION", "multiple of 128, not 16"),
    "group 65": ("paged", {"num_heads": 130}, "ATB", "ATB", "64 heads per KV head"),
    "softcap": ("paged", {"softcap": 30}, "SDPA", "SDPA", "softcap"),
    "head 1024": ("dense", {"head_size": 1024}, "SDPA", "SDPA", "not 1024"),
    "264 heads": ("paged", {"num_heads": 264, "num_kv_heads": 8}, "SDPA", "SDPA", "256 heads"),
}


@pytest.mark.parametrize(("layout", "fields", "new", "old", "why"), CHOICES.values(), ids=CHOICES)
def test_choice_keeps_its_reasons(simulate, layout, fields, new, old, why):
    spec = make_spec(layout, **BF16 | fields)
    for cann, chosen in (("8.2.RC1", old), ("9.0.0", new)):
        platform = simulate(cann)
        verdict = platform.explain(spec)
        assert verdict.chosen.endswith(f"_{chosen}")
        assert platform.get_attn_backend(spec).name == verdict.chosen
        assert why in reasons(verdict, "ASCEND_FIA")
        for refusing in (c for c in verdict.candidates[:3] if c.reasons):
            with pytest.raises(accel.UnsupportedError) as refusal:
                platform.get_attn_backend(spec, refusing.name)
            assert refusing.reasons[0] in str(refusal.value)
    for machine in NpuPlatform.described_machines().values():
        described = choose(spec, machine, NpuPlatform.attention_order(machine, spec))
        assert described == verdict


def test_a_forced_backend_is_explained_as_it_is_refused(npu, monkeypatch):
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "ascend-atb")
    spec = make_spec("paged", window=9, **BF16)
    verdict = npu.explain(spec)
    assert verdict.chosen is None and "windows" in reasons(verdict, "ASCEND_ATB")
    with pytest.raises(accel.UnsupportedError, match=r"windows.*ACCEL_ATTENTION_BACKEND"):
        npu.get_attn_backend(spec)


def test_what_only_a_batch_shows_moves_the_choice(simulate):
    platform, spec, most = simulate(), make_spec("paged", **BF16), 2**20
    for keys, on_device, chosen in (
        (most, None, "ASCEND_FIA"),
        (most + 1, None, "TORCH_SDPA"),
        (200, torch.tensor([150]), "ASCEND_FUSION"),
    ):
        tables = [range(-(-keys // 128))]
        batch = accel.Batch(
            query_lens=[1], kv_lens=[keys], block_tables=tables, device_kv_lens=on_device
        )
        assert platform.explain(spec, batch).chosen == chosen
        assert platform.get_attn_backend(spec).plan(batch).backend_name == chosen
        if chosen != "ASCEND_FIA":
            with pytest.raises(accel.UnsupportedError, match="ASCEND_FIA"):
                platform.get_attn_backend(spec, "ASCEND_FIA").plan(batch)


def test_block_size(npu):
    free, fixed = make_spec("paged"), make_spec("paged", block_size=16)
    assert npu.get_block_size(iter([free, free])) == 128
    assert npu.get_block_size(iter([free, fixed])) == 16
    for name in (None, "ASCEND_FUSION", "TORCH_SDPA", "REFERENCE"):
        backend = npu.get_attn_backend(free, name)
        assert backend.spec == free and backend.new_cache(1).block_size == 128


def test_the_reference_computes_on_the_host(npu):
    check_paged(backend_on(npu, "REFERENCE"), [5, 1], [140, 9])
    check_dense(backend_on(npu, "REFERENCE", "dense", return_lse=True), 2, 3, 9)


def test_the_diffusion_backend(npu):
    for selected, name in ((None, "ASCEND_FUSION"), ("torch-sdpa", "TORCH_SDPA")):
        assert pkgutil.resolve_name(npu.get_diffusion_attn_backend_cls(selected, 72)).name == name
