"""Each writer leaves links as they are."""

import pytest

from accel.cli.main import main
from accel.utils import files
from tests.support import stored


@pytest.mark.parametrize("write", [files.write_output, files.write_atomically])
def test_a_symbolic_link_is_written_through(tmp_path, write):
    (link := tmp_path / "link").symlink_to("target")
    write(link, b"new")
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("command", "text"), [("buckets", "5\n"), ("bench", stored("workloads-1.jsonl"))]
)
def test_an_input_is_not_overwritten_through_a_hard_link(tmp_path, command, text):
    (given := tmp_path / "input").write_text(text)
    (link := tmp_path / "link").hardlink_to(given)
    assert main([command, str(given), "--output", str(link)]) == 2
    assert given.read_text() == text
