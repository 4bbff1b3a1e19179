import json

import pytest

from accel.cli.main import main
from accel.platform import detection


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    assert detection.get_platform().is_cpu()


@pytest.fixture
def accel_says(capsys):
    """Runs a command that must succeed; with `--json`, gives the parsed output."""

    def run(words, *more):
        arguments = [*words.split(), *map(str, more)]
        assert main(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


@pytest.fixture
def accel_refuses(capsys):
    """Runs a command that must fail with one line, and gives that line."""

    def run(words, *more):
        assert main([*words.split(), *map(str, more)]) != 0
        printed = capsys.readouterr()
        assert not printed.out and printed.err.count("\n") == 1
        return printed.err

    return run
