"""Finding a platform among made-up plugins."""

import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

import accel
from accel.machine import Package, probe_package
from accel.platform import detection

LIGHT_MODULE = """
HAS_STAND_IN = True


def detect():
    {detect}

def why_absent():
    return "no {name} card is plugged in"
"""
PLATFORM_MODULE = """
import torch
from accel.cpu.platform import CpuPlatform

class Platform(CpuPlatform):
    name = "{name}"

    def get_torch_device(self, device=None):
        return torch.device("{device}")
"""


def forget():
    for remembering in (detection.find, detection._detect, detection._load):
        remembering.cache_clear()


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs plugins in place of the real ones."""
    points = {}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(detection.plugins, "installed", lambda: points)

    def plugin(name, detect=None, platform=PLATFORM_MODULE, device="cpu"):
        detect = detect or f"return 'made_up_{name}_platform.Platform'"
        (tmp_path / f"made_up_{name}.py").write_text(LIGHT_MODULE.format(name=name, detect=detect))
        (tmp_path / f"made_up_{name}_platform.py").write_text(
            platform.format(name=name, device=device)
        )
        points[name] = EntryPoint(name, f"made_up_{name}:detect", detection.plugins.GROUP)

    forget()
    yield plugin
    forget()
    for module in [module for module in sys.modules if module.startswith("made_up_")]:
        del sys.modules[module]


def test_without_a_device_it_is_the_cpu_and_a_name_says_why(install):
    install("acme", "return None")
    assert accel.current_platform is accel.get_platform("cpu")
    with pytest.raises(accel.PlatformError, match="no acme card is plugged in"):
        accel.get_platform("acme")


def test_only_the_winner_is_imported(install):
    install("acme"), install("other", "return None")
    assert accel.current_platform is accel.get_platform(" ACME ")
    assert accel.current_platform.name == "acme"
    assert "made_up_other_platform" not in sys.modules


def test_two_platforms_need_the_variable(install, monkeypatch):
    install("acme"), install("other")
    monkeypatch.setenv("ACCEL_PLATFORM", " ")
    with pytest.raises(accel.PlatformError, match="acme, other; set ACCEL_PLATFORM"):
        accel.get_platform()
    monkeypatch.setenv("ACCEL_PLATFORM", "Other")
    assert (accel.current_platform.name, accel.get_platform("acme").name) == ("other", "acme")


def test_a_plugin_that_cannot_look_is_skipped_with_its_cause(install, caplog):
    install("acme", "raise OSError('libacme.so is missing')")
    assert accel.current_platform.is_cpu() and accel.get_platform().is_cpu()
    [warning] = caplog.messages
    assert "libacme.so" in warning
    with pytest.raises(accel.PlatformError, match=r"installed but broken.*libacme"):
        accel.get_platform("acme")


@pytest.mark.parametrize(
    ("module", "message"),
    [("raise OSError('no libacme')", "OSError: no libacme"), ("Platform = dict", "OmniPlatform")],
)
def test_a_device_whose_platform_is_broken_is_an_error(install, monkeypatch, module, message):
    install("acme", platform=module)
    with pytest.raises(accel.PlatformError, match=message):
        accel.get_platform()
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")
    assert accel.current_platform.is_cpu()


def test_unknown_names(install, monkeypatch):
    install("acme")
    for name, message in (("acne", "did you mean acme"), (0, "must be a string")):
        with pytest.raises(accel.InvalidInputError, match=message):
            accel.get_platform(name)
    monkeypatch.setenv("ACCEL_PLATFORM", "gpu")
    with pytest.raises(accel.InvalidInputError, match="ACCEL_PLATFORM 'gpu'"):
        accel.get_platform()
    with pytest.raises(AttributeError):
        _ = accel.curent_platform


def test_a_stand_in_beats_real_devices_and_serves_cpu_tensors(install, monkeypatch):
    install("acme"), install("npu")
    monkeypatch.setenv("ACCEL_SIMULATE", "npu_")
    with pytest.raises(accel.InvalidInputError, match="ACCEL_SIMULATE='npu_'"):
        accel.get_platform()
    monkeypatch.setenv("ACCEL_SIMULATE", "NPU:8.2.RC1")
    assert accel.current_platform.is_npu()
    assert detection.platform_of(torch.device("cpu")).is_npu()


def test_tensors_find_their_platform_whatever_it_is_called(install):
    install("acme", device="xpu")
    assert detection.platform_of(torch.device("xpu")).name == "acme"
    assert detection.platform_of(torch.device("cpu")).is_cpu()
    with pytest.raises(accel.InvalidInputError, match="no platform serves tensors on 'meta'"):
        detection.platform_of(torch.device("meta"))


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("version = '1.2'", None),
        ("import made_up_absent", "ModuleNotFoundError: No module named 'made_up_absent'"),
        ("raise OSError('bad\\n  symbol')", "OSError: bad symbol"),
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
        ("", "AttributeError: module 'made_up_kernels' has no attribute 'version'"),
    ],
)
def test_a_kernel_package_is_sound_broken_or_absent(install, tmp_path, source, fault):
    (tmp_path / "made_up_kernels.py").write_text(source)
    found = probe_package("kernels", "made_up_kernels", lambda module: module.version)
    assert found == Package("kernels", "unknown" if fault else "1.2", fault)
    assert probe_package("absent", "made_up_absent.inner", str) is None


@pytest.mark.parametrize("source", ["raise OSError('made_up_absent')", "import made_up_absent"])
def test_a_package_whose_parent_is_broken_is_broken(install, tmp_path, source):
    (tmp_path / "made_up_kernels").mkdir()
    (tmp_path / "made_up_kernels/__init__.py").write_text(source)
    assert "made_up_absent" in probe_package("kernels", "made_up_kernels.inner", str).fault


def test_an_installed_plugin_is_found_and_importing_accel_loads_none(tmp_path):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[accel.platforms]\nacme = acme:detect\n")
    (tmp_path / "acme.py").write_text(
        PLATFORM_MODULE.format(name="acme", device="cpu") + "detect = lambda: 'acme.Platform'"
    )
    program = f"""
import sys
sys.path.append({str(tmp_path)!r})
import accel
vendors = "acme", "accel_cuda", "accel_npu", "accel_hpu", "triton", "transformers"
print([name for name in vendors if name in sys.modules], accel.get_platform("acme"))
"""
    root = Path(accel.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert printed.strip() == "[] <acme platform>"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ACCEL_PLATFROM", "PLATFORM"),
        ("accel_simulate", "SIMULATE"),
        ("ACCEL_BACKEND", "ATTENTION"),
    ],
)
def test_a_misspelt_variable_is_named_with_the_nearest(monkeypatch, caplog, typed, meant):
    monkeypatch.setenv(typed, "x")
    accel.settings.warn_of_misspellings.__wrapped__(detection._vendor_variables)
    assert f"{typed!r}; did you mean ACCEL_{meant}" in caplog.text
