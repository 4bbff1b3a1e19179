import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import accel
import accel_hpu
from accel.plugin import to_device
from accel_hpu import standin
from accel_hpu.device import cards
from accel_hpu.platform import HpuPlatform
from tests.support import check_dense, check_paged, make_spec


@pytest.fixture
def add_card(without_card):
    def add(number, device="0x1020", vendor="0x1da3", module=None, has_node=True):
        folder = cards.ROOT / f"sys/class/accel/accel{number}/device"
        folder.mkdir(parents=True)
        facts = {"vendor": vendor, "device": device, "pci_addr": f"0000:0{number}:00.0"}
        for name, value in (facts if module is None else facts | {"module_id": module}).items():
            (folder / name).write_text(f"{value}\n")
        (cards.ROOT / "dev/accel").mkdir(parents=True, exist_ok=True)
        if has_node:
            (cards.ROOT / f"dev/accel/accel{number}").touch()

    return add


@pytest.fixture
def add_bridge(without_card, tmp_path, monkeypatch):
    def add(code, built_for=torch.__version__):
        folder = tmp_path / "site/habana_frameworks/torch"
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text(code)
        (folder / "required_version.txt").write_text(f"{built_for}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield add
    sys.modules.pop("habana_frameworks", None)


def test_facts(platform):
    assert platform.is_hpu() and platform.dist_backend == "hccl"
    assert platform.get_device_name().startswith("GAUDI") and platform.get_device_count() >= 1
    assert platform.get_device_capability() is None
    assert platform.get_device_version().startswith("1.")
    free, total = platform.get_device_memory()
    assert 0 < free <= total == platform.get_device_total_memory()
    assert not (platform.supports_torch_inductor() or platform.supports_float64())
    assert not (platform.has_flash_attn_package() or platform.has_flash_attn_4())
    platform.set_device(platform.get_torch_device())
    platform.empty_cache()
    event = platform.record_device_event()
    event.synchronize()
    assert event.query()
    with pytest.raises(accel.InvalidInputError, match="device 99 does not exist"):
        platform.get_device_name(99)


def test_choice(platform):
    paged, half = make_spec("paged"), make_spec("paged", dtype=torch.float16)
    backends = [platform.get_attn_backend(spec) for spec in (paged, half)]
    assert [backend.name for backend in backends] == ["HPU_ATTN", "TORCH_SDPA"]
    assert backends[0].buckets and not backends[1].buckets
    assert (
        {b.block_size for b in backends} == {platform.get_block_size(iter([paged, half]))} == {128}
    )
    assert platform.get_block_size([paged, make_spec("paged", block_size=16)]) == 16
    for head_size, name in ((64, "HPU_ATTN"), (600, "TORCH_SDPA")):
        path = platform.get_diffusion_attn_backend_cls(None, head_size)
        assert pkgutil.resolve_name(path).name == name
    with pytest.raises(accel.UnsupportedError, match="not float16"):
        platform.get_attn_backend(half, "HPU_ATTN")


def test_the_reference_computes_on_the_host(platform):
    check_dense(platform.get_attn_backend(make_spec("dense"), "REFERENCE"), 2, 5, 9)
    check_paged(platform.get_attn_backend(make_spec("paged"), "REFERENCE"), [3, 1], [3, 200])


def test_described_machines_need_no_bridge(without_card):
    machines = pkgutil.resolve_name(accel_hpu.PLATFORM_CLASS).described_machines()
    assert {name: m.device_name for name, m in machines.items()} == {
        "gaudi2": "GAUDI2",
        "gaudi3": "GAUDI3",
    }


def test_detection_goes_by_pci_vendor_and_imports_no_bridge(add_card, add_bridge):
    add_bridge("raise SystemExit")
    add_card(0, vendor="0x8086")  # a laptop's NPU
    add_card(1, has_node=False)  # not given to this container
    assert accel_hpu.detect() is None and "no Gaudi card" in accel_hpu.why_absent()
    add_card(2, device="0x1060")
    assert accel_hpu.detect() == accel_hpu.PLATFORM_CLASS
    assert [card.name for card in cards.scan()] == ["GAUDI3"]


def test_a_card_without_its_driver(without_card):
    (cards.ROOT / "sys/bus/pci/devices/0000:19:00.0").mkdir(parents=True)
    (cards.ROOT / "sys/bus/pci/devices/0000:19:00.0/vendor").write_text("0x1da3\n")
    with pytest.raises(accel.PlatformError, match="load the habanalabs driver"):
        accel.get_platform("hpu")


@pytest.mark.parametrize("has_card", [False, True])
def test_a_missing_bridge(add_card, has_card):
    if has_card:
        add_card(0)
    with pytest.raises(
        accel.PlatformError, match=r"not installed.*Intel's installer.*not from pip"
    ):
        accel.get_platform("hpu")


@pytest.mark.parametrize(
    ("code", "built_for", "message"),
    [
        ("", "2.5.1", r"built for torch 2\.5, but this is torch.*Gaudi software 1\.24\.1 or later"),
        ("raise OSError('libSynapse.so: no such file')", torch.__version__, r"libSynapse\.so"),
        ("assert 0, 'Stock is not supported in Lazy mode.'", torch.__version__, "LAZY_MODE=0"),
    ],
    ids=["other_torch", "no_library", "lazy_on_stock_torch"],
)
@pytest.mark.parametrize("has_card", [False, True])
def test_a_broken_bridge(add_card, add_bridge, monkeypatch, code, built_for, message, has_card):
    add_bridge(code, built_for)
    if has_card:
        add_card(0)
    else:
        assert accel_hpu.detect() is None
    monkeypatch.setenv("ACCEL_PLATFORM", "hpu")
    with pytest.raises(accel.PlatformError, match=message):
        accel.get_platform()


def test_visible_modules_choose_and_order_the_cards(add_card, monkeypatch):
    for number, module in enumerate([6, 2, 3]):
        add_card(number, device="0x1060" if module == 6 else "0x1020", module=module)
    standin.install()
    assert HpuPlatform().get_device_count() == 3 and HpuPlatform().is_fully_connected()
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "6, 2")
    platform = HpuPlatform()
    assert [platform.get_device_name(i) for i in range(platform.get_device_count())] == [
        "GAUDI3",
        "GAUDI2",
    ]
    monkeypatch.setenv("HLS_MODULE_ID", "2")
    assert HpuPlatform().get_device_name() == "GAUDI2"


def test_visible_modules_on_a_driver_that_tells_no_module(add_card, monkeypatch):
    add_card(0), add_card(1)
    standin.install()
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "5")
    assert HpuPlatform().get_device_count() == 1


@pytest.mark.parametrize("value", ["", "all", "0,0", "0,", "-1", "5"])
def test_unusable_visible_modules_are_named(add_card, monkeypatch, value):
    add_card(0, module=0)
    standin.install()
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", value)
    with pytest.raises(accel.PlatformError, match="HABANA_VISIBLE_MODULES"):
        accel.get_platform("hpu")


def test_hiding_every_card_gives_a_warning(add_card, monkeypatch, caplog):
    add_card(0, module=0)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "")
    monkeypatch.setattr("accel_cuda.detect", lambda: None)
    assert accel.get_platform().is_cpu() and "HABANA_VISIBLE_MODULES is empty" in caplog.text


def test_one_hidden_card_names_the_variable(add_card, monkeypatch):
    add_card(0, module=0), add_card(1, module=1)
    standin.install()
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "1")
    with pytest.raises(accel.InvalidInputError, match="HABANA_VISIBLE_MODULES='1'"):
        accel.get_platform("hpu").set_device(1)


def test_a_process_holds_one_card(add_card):
    add_card(0, module=0), add_card(1, module=1)
    runtime, platform = standin.install(count=2), HpuPlatform()
    platform.set_device(1)
    assert platform.get_torch_device() == platform.get_torch_device(1) == torch.device("hpu:0")
    platform.synchronize(platform.get_torch_device())
    for call in (platform.set_device, platform.get_torch_device, platform.synchronize):
        with pytest.raises(accel.InvalidInputError, match="holds one Gaudi card"):
            call(0)
    assert runtime.log == ["set_device 1", "open", "synchronize"]


@pytest.mark.parametrize("index", [0, 1])
def test_choosing_a_card_on_part_of_a_server(add_card, index):
    add_card(0, module=3), add_card(1, module=2)
    standin.install(count=2)
    HpuPlatform().set_device(index)
    assert os.environ["HLS_MODULE_ID"] == "23"[index]


def test_part_of_a_server_whose_modules_are_unknown_names_the_variable(add_card):
    add_card(0), add_card(1)
    standin.install(count=2)
    with pytest.raises(accel.PlatformError, match="HABANA_VISIBLE_MODULES"):
        HpuPlatform().set_device(1)


@pytest.mark.parametrize(
    ("modules", "listed"), [([2, 3, 6, 7], None), ([2, 3, 6, 7], "3,2,7,6"), (range(8), None)]
)
@pytest.mark.parametrize("rank", range(4))
def test_each_rank_of_torchrun_gets_its_own_card(add_card, monkeypatch, modules, listed, rank):
    for number, module in enumerate(modules):
        add_card(number, module=module)
    monkeypatch.setenv("WORLD_SIZE", "4"), monkeypatch.setenv("LOCAL_RANK", str(rank))
    if listed:
        monkeypatch.setenv("HABANA_VISIBLE_MODULES", listed)
    standin.install(count=len(modules))
    for platform in (HpuPlatform(), HpuPlatform()):
        platform.set_device(rank)
        assert platform.current_device_index() == rank
    assert os.environ["HLS_MODULE_ID"] == str((listed.split(",") if listed else modules)[rank])


def test_uploads_are_not_pinned(without_card, platform, monkeypatch):
    """The bridge drains its queue before it copies pinned memory."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pytest.fail("pinned"))
    monkeypatch.setattr(torch.Tensor, "to", lambda _, *target, **options: (target, options))
    card = torch.device("hpu:0")
    assert to_device(np.arange(3), card) == ((card,), {"non_blocking": True})


def test_facts_open_no_card(add_card):
    add_card(0)
    runtime, platform = standin.install(), HpuPlatform()
    assert platform.get_device_total_memory() == 3 << 30
    assert platform.get_machine().package("habana-torch-plugin").version == "1.24.1"
    assert platform.explain(make_spec("paged")).chosen == "HPU_ATTN"
    assert runtime.log == []


def test_without_the_monitor_memory_is_the_pools(add_card, monkeypatch):
    add_card(0), add_card(1)
    standin.install()
    monkeypatch.setattr(sys.modules["pyhlml"], "hlmlInit", lambda: open("libhlml.so"))  # noqa: SIM115
    assert HpuPlatform().get_device_total_memory() == 2 << 30
    with pytest.raises(accel.PlatformError, match="habana-pyhlml"):
        HpuPlatform().get_free_memory(1)


@pytest.mark.parametrize(
    ("release", "mode", "is_lazy"),
    [
        ("1.19.0", None, True),
        ("1.24.1", None, False),
        ("1.19.0", "0", False),
        ("1.24.1", "1", True),
    ],
)
def test_lazy_work_is_launched_before_a_wait(add_card, monkeypatch, release, mode, is_lazy):
    add_card(0)
    if mode:
        monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
    runtime, platform = standin.install(release), HpuPlatform(tensor_device="cpu")
    check_paged(platform.get_attn_backend(make_spec("paged")), [3, 9], [3, 20])
    platform.synchronize()
    platform.record_device_event()
    launch = ["mark_step"] * is_lazy
    assert runtime.log == ["open", *launch, "synchronize", *launch]


def test_nothing_is_written_into_the_environment(without_card, monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", " HPU:1.19.0 ")
    before = dict(os.environ)
    platform = accel.get_platform("hpu")
    platform.set_device(0)
    platform.get_attn_backend(make_spec("packed")).with_settings(max_tokens=8).warm_up()
    assert platform.get_device_version() == "1.19.0" and dict(os.environ) == before


def test_a_bad_release_is_refused(without_card, monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", "hpu:newest")
    with pytest.raises(accel.PlatformError, match="ACCEL_SIMULATE takes hpu or"):
        accel.get_platform("hpu")


def test_bucketing_needs_only_the_standard_library():
    code = "import accel_hpu.bucketing as b; print(b.make_buckets(b.Settings())[0].find(1, 200))"
    root = Path(accel_hpu.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root, text=True)
    assert printed == "Bucket(batch=1, query=256, context=0)\n"


@pytest.mark.parametrize(("layout", "wanted"), [("packed", "HPU_ATTN"), ("dense", "TORCH_SDPA")])
def test_explain_follows_measurements_only_where_choice_does(platform, monkeypatch, layout, wanted):
    timings = mock.Mock(get=lambda _: {"TORCH_SDPA": 1.0, "HPU_ATTN": 2.0})
    monkeypatch.setattr("accel.platform.attention.load_timings", lambda *_: timings)
    spec, batch = make_spec(layout), accel.Batch(query_lens=[4])
    assert platform.explain(spec, batch).chosen == wanted
    if layout == "packed":
        assert platform.get_attn_backend(spec).plan(batch).backend_name == wanted
