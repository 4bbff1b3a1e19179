"""What pip installs, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("accel", "accel_cuda", "accel_npu", "accel_hpu", "accel_rocm", "accel_xpu", "accel_mps")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """accel and the example plugin, built from copies so that the checkout stays clean."""
    folder = tmp_path_factory.mktemp("packaging")
    source, skipped = folder / "source", shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=skipped)
    projects = [source, source / "examples" / "plugin"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", folder / "site", *projects], check=True)
    return folder / "site"


def installed(site, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", **variables}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, cwd=site.parent, text=True)


def test_every_file_is_shipped(site):
    def files(root):
        found = (path for package in PACKAGES for path in (root / package).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix != ".pyc"}

    assert files(site) == files(ROOT)


def test_importing_is_light(site):
    code = "import sys, accel; print(accel.__file__, *{name.split('.')[0] for name in sys.modules})"
    path, *loaded = installed(site, "-c", code).split()
    assert Path(path).is_relative_to(site)
    assert not {"transformers", "triton", "accel_cuda", "psutil", "yaml"} & set(loaded)


def test_the_example_plugin_passes_the_check(site):
    command = "-m accel check --backend example --json"
    report = json.loads(installed(site, *command.split(), EXAMPLE_DEVICE="1"))
    assert (report["platform"], report["failed"]) == ("example", 0)
    assert report["passed"] and report["refused"]
