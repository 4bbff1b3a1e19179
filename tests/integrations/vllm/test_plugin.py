"""The entry point and the answers to vLLM's questions. None of this needs vLLM."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import accel
from accel.integrations import vllm as plugin
from accel.integrations.vllm import support

ROOT = Path(__file__).parents[3]
REGISTRY = "vllm.v1.attention.backends.registry"


@pytest.fixture
def paths(monkeypatch):
    """What a stand-in for vLLM's registry was given."""
    paths = []
    custom = SimpleNamespace(is_overridden=lambda: bool(paths), get_path=lambda: paths[-1])
    registry = SimpleNamespace(
        AttentionBackendEnum=SimpleNamespace(CUSTOM=custom),
        register_backend=lambda member, path: paths.append(path),
    )
    monkeypatch.setitem(sys.modules, REGISTRY, registry)
    return paths


def pretend_version(monkeypatch, version):
    """A vLLM of that version, in which nothing is where accel expects it."""
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, REGISTRY, None)
    monkeypatch.setitem(sys.modules, f"{plugin.__name__}.backend", None)
    monkeypatch.delitem(vars(plugin), "AccelBackend", raising=False)  # kept by an earlier use


def test_the_entry_point_registers_once_and_says_nothing(paths, caplog):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    register = pkgutil.resolve_name(project["entry-points"]["vllm.general_plugins"]["accel"])
    register()
    register()
    assert (paths, caplog.text) == (["accel.integrations.vllm.AccelBackend"], "")


def test_another_plugins_backend_is_left_and_named(paths, caplog):
    paths.append("other.Backend")
    plugin.register()
    assert paths == ["other.Backend"]
    assert "other.Backend" in caplog.text and "VLLM_PLUGINS=accel" in caplog.text


def test_the_entry_points_module_imports_nothing_heavy():
    code = """
import sys, accel.integrations.vllm
assert not {"torch", "vllm", "triton", "transformers", "accel_cuda"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_vllm_without_the_registry_still_starts(monkeypatch, caplog):
    pretend_version(monkeypatch, "0.9.2")
    plugin.register()
    assert "vLLM 0.32 to 0.35, and this is 0.9.2" in caplog.text


def test_an_older_vllm_is_refused(monkeypatch):
    pretend_version(monkeypatch, "0.31.1")
    with pytest.raises(accel.UnsupportedError, match=r"this is 0\.31\.1; upgrade vLLM"):
        pkgutil.resolve_name(plugin.BACKEND_PATH)


@pytest.mark.parametrize("version", ["0.36.0", "1.0.0rc1", "dev"])
def test_an_unknown_vllm_is_announced_and_refused_if_it_has_changed(monkeypatch, caplog, version):
    pretend_version(monkeypatch, version)
    with pytest.raises(accel.UnsupportedError, match=f"this is {version}: ModuleNotFoundError"):
        pkgutil.resolve_name(plugin.BACKEND_PATH)
    assert f"this is {version}; compare its results" in caplog.text


def test_a_named_backends_limits_are_the_reason(plain_backend, monkeypatch):
    sinks = support.layer_spec(has_sinks=True)
    assert support.why_not(sinks) is None
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", plain_backend)
    assert support.why_not(support.layer_spec()) is None
    assert (
        support.why_not(sinks) == "PLAIN, named by ACCEL_ATTENTION_BACKEND, does not support sinks"
    )
    assert not support.supports_capture(support.layer_spec())
    with pytest.raises(accel.UnsupportedError, match="does not support sinks"):
        support.plans_on_device(sinks)
