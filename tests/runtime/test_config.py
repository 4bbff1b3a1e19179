"""Stage configs: what they mean, and that each fault is reported with its place."""

from pathlib import Path

import pytest
import torch

import accel
from accel.runtime import Pipeline
from accel.runtime.config import read_config
from tests.support import stored

CONFIG = stored("stages-1.yaml")
STAGE = {
    "model": "some/model",
    "worker": "ar",
    "input": "audio",
    "language": "no",
    "memory_share": 0.5,
    "op_priority": {"rms_norm": ["native"]},
}


def test_a_cache_type_for_all_platforms_but_one(tmp_path):
    path = tmp_path / "mine.yaml"
    stage = "{model: m, worker: ar, kv_dtype: FP8, platforms: {cpu: {kv_dtype: null}}}"
    path.write_text(f"version: 1\nstages: [{stage}]")
    assert read_config(path, "cuda")[0]["kv_dtype"] is torch.float8_e4m3fn
    assert read_config(path, "cpu")[0]["kv_dtype"] is None
    path.write_text(path.read_text().replace("FP8", "fp4"))
    with pytest.raises(accel.InvalidInputError, match="line 2: kv_dtype must be one of fp8, int8"):
        read_config(path, "cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_bytes(
        CONFIG.replace("worker: ar", "Worker: AR").replace("\n", "\r\n\r\n").encode(encoding)
    )
    assert read_config(path, "cpu") == [STAGE]
    assert read_config(path, "npu") == [STAGE | {"dtype": torch.float16}]


def test_a_leading_zero_and_a_blank_line_with_a_tab(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(f"{CONFIG}\t\n    max_tokens: 010\n")
    assert read_config(path, "cpu") == [STAGE | {"max_tokens": 10}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "line 1: version is 2"),
        ("version: 1", "", "version is missing"),
        ("memory_share", "memory_shares", "line 7: unknown key .*did you mean memory_share"),
        ("5e-1", "50", "line 7: memory_share must be above 0 and up to 1"),
        ("5e-1", "[1]", "line 7: memory_share must be a single value"),
        ("5e-1", "!!python/name:os.system ''", "line 7"),
        ("5e-1", "!!bool x", "line 7: memory_share cannot be 'x'"),
        ("5e-1", "!!timestamp x", "line 7: memory_share cannot be 'x'"),
        ("5e-1", "!!int ''", "line 7: memory_share cannot be ''"),
        ("memory_share: 5e-1", "max_tokens: 1:30", "line 7: max_tokens cannot be '1:30'"),
        ("memory_share: 5e-1", "max_sequences: 99999", "line 7: .* past the limit of 16384"),
        ("memory_share: 5e-1", "<<: {seed: 1}", "line 7: merge keys"),
        ("input: audio", "input: adio", "line 5: input must be .*did you mean audio"),
        ("fp16", "int8", "line 11: dtype must be"),
        ("npu:", "tpu:", "line 10: unknown key 'tpu'"),
        ("input: audio", "pooling: mean", "line 5: unknown key 'pooling'"),
        ("input: audio", "input: text", "line 6: language needs"),
        ("input: audio", "model: other", "line 5: model is given twice"),
        ("[native]", "native", "line 8: rms_norm must list"),
        ("    input", "\tinput", "line 5: not YAML"),
        ("stages:\n", "stages:\n  - {model: m, worker: ar}\n", "line 4: this stage cannot take"),
    ],
)
def test_a_fault_is_reported_with_its_place(tmp_path, old, new, message):
    path = tmp_path / "mine.yaml"
    path.write_text(CONFIG.replace(old, new))
    with pytest.raises(accel.InvalidInputError, match=f"mine.yaml.*{message}"):
        read_config(path, "cpu")


def test_the_built_in_configs_open():
    folder = Path(accel.get_platform("cpu").get_default_stage_config_path())
    stages = {path.stem: len(read_config(path, "cpu")) for path in folder.iterdir()}
    assert stages == {"chat": 1, "transcribe": 1, "embed": 1, "speech-chat": 2}


def test_arguments_that_cannot_be_honoured_are_refused():
    with pytest.raises(accel.InvalidInputError, match="there are chat, embed"):
        Pipeline("chatter")
    with pytest.raises(accel.InvalidInputError, match="generates no tokens"):
        Pipeline("embed", max_tokens=3)
    with pytest.raises(accel.InvalidInputError, match="get_platform, got 'cpu'"):
        Pipeline("embed", platform="cpu")
