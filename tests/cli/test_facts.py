"""`accel info` and `accel explain`."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from accel.cli.terminal import notices
from accel.utils.report import table

LAYER = "explain --type decoder --layout paged --heads 32 --kv-heads 8 --head-size 128 --dtype bf16"


def test_info(accel_says):
    facts = accel_says("info --json")
    assert facts["platform"] == "cpu" and facts["devices"][0]["total_memory"] > 0
    assert {"name": "TORCH_SDPA", "state": "usable", "reasons": []} in facts["backends"]
    assert "TORCH_SDPA  usable" in accel_says("info")


@pytest.mark.parametrize("platform", ["npu", "hpu"])
def test_a_stand_in_is_named_in_the_report(platform):
    environment = {**os.environ, "ACCEL_SIMULATE": platform, "ACCEL_PLATFORM": ""}
    command = [sys.executable, "-m", "accel", "info", "--json"]
    root = Path(__file__).parents[2]
    facts = json.loads(subprocess.check_output(command, env=environment, cwd=root))
    assert facts["platform"] == facts["simulated"] == platform


def test_a_stand_in_that_does_not_apply(accel_says, accel_refuses, monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", "hpu")
    assert "simulated" not in accel_says(f"{LAYER} --json")
    monkeypatch.setenv("ACCEL_SIMULATE", "hpuu")
    assert "did you mean hpu?" in accel_refuses("info")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--kv-dtype FP8 --matmul-dtype fp8", "kv_dtype=float8_e4m3fn matmul_dtype=float8_e4m3fn"),
        ("--latent --key-indices --kv-dtype int8", "kv_dtype=int8 latent has_key_indices"),
        ("--mask --spans --window-in-spans", "has_mask has_spans window_in_spans"),
        ("--layout dense --chunk 8 --alibi --sparse-block 64", "chunk=8 has_alibi sparse_block=64"),
    ],
)
def test_explain_knows_each_cache_mask_and_bias(accel_says, flags, words):
    for where in ("", "--device h100 --with triton", "--device gaudi3"):
        verdict = accel_says(f"{LAYER} {flags} {where} --json")
        assert verdict["spec"].endswith(f"head_size=128 {words}") and verdict["chosen"]


def test_explain_here(accel_says):
    verdict = accel_says(f"{LAYER} --json")
    assert verdict["chosen"] == "CPU_ATTN"
    assert {"name": "REFERENCE", "reasons": ["runs only by name"]} in verdict["candidates"]


@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        ("h100 --with nvrtc,triton", "HOPPER_ATTN"),
        ("H100 --with Triton --with flashinfer", "FLASHINFER_ATTN"),
        ("h100 --with triton", "TRITON_ATTN"),
        ("h100", "TORCH_SDPA"),
        ("b200 --with flashinfer,flash-attn-3", "TRTLLM_ATTN"),
        ("t4 --with flash-attn-2", "TORCH_SDPA"),
        ("ascend-a2", "ASCEND_FIA"),
        ("gaudi3", "HPU_ATTN"),
        ("h100 --with all", "HOPPER_ATTN"),
        ("mi300x --with all", "TRITON_ATTN"),
        ("mi355x", "TORCH_SDPA"),
        ("arc-b580 --with triton", "TRITON_ATTN"),
        ("apple-m4 --with all", "TORCH_SDPA"),
    ],
)
def test_explain_on_a_described_machine(accel_says, machine, chosen):
    assert accel_says(f"{LAYER} --json --device {machine}")["chosen"] == chosen


def test_flash_attention_takes_the_version_that_can_serve_the_layer(accel_says):
    training = f"{LAYER} --layout dense --grad --json --device h100 --with flash-attn-4"
    assert accel_says(training)["chosen"] == "CUDNN_ATTN"
    assert accel_says(f"{training},flash-attn-2")["chosen"] == "FLASH_ATTN"


def test_explain_follows_the_variable(accel_says, monkeypatch):
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "triton")
    assert (
        accel_says(f"{LAYER} --json --device h100 --with nvrtc,triton")["chosen"] == "TRITON_ATTN"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("frobnicate", "frobnicate"),
        ("explain", "--type"),
        (f"{LAYER} --heads x", "--heads"),
        (f"{LAYER} --heads 30", "multiple of num_kv_heads"),
        (f"{LAYER} --dtype int8", "int8"),
        (f"{LAYER} --grad", "requires_grad"),
        (f"{LAYER} --kv-dtype fp4", "kv_dtype must be one of fp8, int8"),
        (f"{LAYER} --device h1000", "h1000"),
        (f"{LAYER} --device h100 --with flashy", "flashy"),
        (f"{LAYER} --with triton", "--device"),
    ],
)
def test_bad_input_gets_one_line(accel_refuses, words, cause):
    assert cause in accel_refuses(words)


def test_an_unknown_platform_gets_one_line(accel_refuses, monkeypatch):
    monkeypatch.setenv("ACCEL_PLATFORM", "tpu")
    assert "ACCEL_PLATFORM" in accel_refuses("info")


def test_a_table_keeps_users_text_as_text():
    assert table(["a", "b"], [["x\n\x1b[2J", 1]]) == "a           b\nx\\n\\x1b[2J  1"


def test_a_described_machine_says_what_it_assumes(accel_says):
    assert accel_says(f"{LAYER} --json --device h100 --with triton")["packages"] == [
        "cudnn",
        "triton",
    ]
    last = accel_says(f"{LAYER} --device h100 --with triton").splitlines()[-1]
    assert last.startswith("Assumed installed: torch, cudnn, triton. --with adds any of flashinfer")
    assert "--with" not in accel_says(f"{LAYER} --device h100 --with all")


def test_a_reason_is_given_once_and_is_the_hardest_to_change(accel_says):
    text = accel_says(f"{LAYER} --device a100 --key-indices --latent")
    (hopper,) = (line for line in text.splitlines() if "HOPPER_ATTN" in line)
    assert hopper.endswith("  needs compute capability 9.0, not 8.0")
    assert text.count("does not support latent attention, key_indices") == 1
    assert text.count("by name") == 1


def test_a_compile_is_named_once_and_its_advice_given_once(monkeypatch, capsys):
    logger = logging.getLogger("accel")
    monkeypatch.setattr(logger, "propagate", False)  # as if the program had no log of its own
    with notices():
        for name in "ABAB":
            logger.warning("accel is compiling %s. It happens once.", name)
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["accel is compiling A. It happens once.", "accel is compiling B."]
