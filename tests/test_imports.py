"""`accel` loads its names on first use, so each way into it must work as the first."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "accel", "--help")
    assert "buckets" in done.stdout and "Time accel beside" in done.stdout
    assert "accel_cuda" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    "first", ["from accel.platform.base import OmniPlatform", "from accel.attn.shape import Shape"]
)
def test_the_former_hooks_are_there_whatever_is_imported_first(first):
    check = "import accel; accel.AttentionBackend.limits, accel.OmniPlatform._bench_class"
    done = python("-c", f"{first}\n{check}\nfrom accel import *")
    assert done.returncode == 0, done.stderr
