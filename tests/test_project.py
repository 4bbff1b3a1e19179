"""The docs' examples run, and their links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from accel.bench.results import read_results

ROOT = Path(__file__).parents[1]
STAND_INS = {"ascend.md": "npu", "gaudi.md": "hpu"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)  # `py` marks a fragment
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_the_figures_are_those_of_the_stored_run():
    up_to_date = runpy.run_path(str(ROOT / "benchmarks/tables.py"))["up_to_date"]
    page = (ROOT / "docs/performance.md").read_text()
    assert page.count("<!-- generated") == 5
    assert page == up_to_date(page, read_results(ROOT / "docs/performance.json"))
