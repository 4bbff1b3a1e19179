"""The docs' examples run, and imports go one way."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAND_INS = {"ascend.md": "npu", "gaudi.md": "hpu"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)  # `py` marks a fragment
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    "errors version settings",
    "files host machine",
    "attn",
    "platform",
    "cpu functional ops",
    "compiled drop_in distributed",
    "integrations runtime bench testing",
    "cli",
]


@pytest.mark.models
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_examples_run_in_order(page):
    variables = {"ACCEL_SIMULATE": STAND_INS.get(page.name, ""), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", "\n".join(EXAMPLE.findall(page.read_text()))]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def imported_by(path, late_too=False):
    """An import inside a function is a deliberate late one."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree) if late_too else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    rank = {name: i for i, names in enumerate(LAYERS) for name in names.split()}
    faults = []
    for path in ROOT.glob("accel*/**/*.py"):
        package, part = path.relative_to(ROOT).with_suffix("").parts[:2]
        for name in imported_by(path):
            top, other, *_ = [*name.split("."), ""]
            is_core = package == top == "accel" and not part.startswith("__") and part != other
            if (top.startswith("accel_") and top != package) or (
                is_core and other in rank and rank[other] > rank[part]
            ):
                faults.append(f"{path.name} imports {name}")
    assert faults == []


def test_no_vendor_imports_another_or_the_commands():
    for package in ("accel_cuda", "accel_npu", "accel_hpu"):
        for path in ROOT.glob(f"{package}/**/*.py"):
            for name in imported_by(path, late_too=True):
                assert not re.match(rf"accel\.cli|(?!{package})accel_", name), path


def test_the_runtime_takes_nothing_private_but_checks_of_arguments():
    paths = ROOT.glob("accel/runtime/**/*.py")
    names = {name for path in paths for name in imported_by(path, late_too=True)}
    assert {name for name in names if re.match(r"accel\.(?!runtime|errors|files|ops$)", name)} == {
        "accel.attn.scalars",
        "accel.attn.spec.DTYPES",
        "accel.attn.spec.parse_dtype",
        "accel.attn.tables.host_integers",
        "accel.ops.__all__",
        "accel.ops.native",
        "accel.ops.providers.checked_order",
        "accel.platform.detection.platform_names",
    }


@pytest.mark.parametrize("path", [*ROOT.glob("accel_*/worker.py")], ids=lambda p: p.parent.name)
def test_a_vendors_worker_uses_only_the_runtimes_public_hooks(path):
    names = [name for name in imported_by(path, late_too=True) if name.startswith("accel.runtime")]
    assert {*names} <= {*(ROOT / "tests" / "public_api.txt").read_text().split()}
    assert not re.findall(r"(?:    def |self\.|super\(\)\.)_[a-z]\w*", path.read_text())
