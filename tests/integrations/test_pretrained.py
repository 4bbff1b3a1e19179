"""Real models give the tokens of transformers' eager path, and accel really serves them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import accel

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
pytestmark = pytest.mark.models
integration = accel.integrations.transformers
EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_generates_like_eager(model, layers, **arguments):
    model.set_attn_implementation("eager")
    with integration.record() as calls:
        expected = model.generate(**arguments, do_sample=False)
        assert not calls
        model.set_attn_implementation("accel")
        actual = model.generate(**arguments, do_sample=False)
    assert actual.tolist() == expected.tolist()
    assert len({layer for layer, _ in calls}) == layers
    assert {backend for _, backend in calls} == {"TORCH_SDPA"}


def load(kind, name):
    integration.register()
    return kind.from_pretrained(name, attn_implementation="accel", dtype=torch.float32)


@pytest.fixture(scope="module")
def whisper():
    audio, rate = soundfile.read(EXAMPLES / "sample.wav", dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    inputs = processor(audio, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
    return load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny"), inputs


def test_whisper(whisper):
    model, inputs = whisper
    assert_generates_like_eager(model, layers=12, **inputs)


def test_whisper_returns_to_accel_after_token_timestamps(whisper, caplog):
    model, inputs = whisper
    model.set_attn_implementation("accel")
    model.generate(**inputs, language="en", max_new_tokens=4, return_token_timestamps=True)
    with integration.record() as calls:
        model.generate(**inputs, language="en", max_new_tokens=2)
    assert len(calls) == 12
    assert "ran without accel" in caplog.text


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_left_padded_smollm(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not inputs.attention_mask[0, 0]
    model = load(transformers.AutoModelForCausalLM, name)
    assert_generates_like_eager(model, 30, **inputs, max_new_tokens=12, cache_implementation=cache)


def test_t5_with_position_bias():
    name = "google-t5/t5-small"
    prompts = ["translate English to German: Good night.", "translate English to French: I am " * 2]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        prompts, padding=True, return_tensors="pt"
    )
    model = load(transformers.AutoModelForSeq2SeqLM, name)
    assert_generates_like_eager(model, layers=18, **inputs, max_new_tokens=16)


def transcribe(*arguments):
    command = [sys.executable, EXAMPLES / "transcribe.py", *arguments]
    environment = {**os.environ, "ACCEL_PLATFORM": "cpu"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_example_takes_a_users_own_file(tmp_path):
    audio, rate = soundfile.read(EXAMPLES / "sample.wav")
    stereo_at_48_khz = np.stack([audio.repeat(3)] * 2, axis=1)
    soundfile.write(tmp_path / "my clip.flac", stereo_at_48_khz, 3 * rate)
    done = transcribe(tmp_path / "my clip.flac")
    assert done.returncode == 0, done.stderr
    assert "my clip.flac: Good morning" in done.stdout
    assert done.stdout.count("TORCH_SDPA") == 3


def test_the_example_names_a_file_that_is_not_audio(tmp_path):
    (tmp_path / "notes.wav").write_text("hello")
    done = transcribe(tmp_path / "notes.wav")
    assert done.returncode == 1
    assert "notes.wav is not audio" in done.stderr and "Traceback" not in done.stderr
