"""What the workers of both vendors must do, whose blocks hold 128 tokens."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from accel.cli.main import main
from tests.runtime.tiny import generated, prompt

SAMPLE = str(Path(__file__).parents[1] / "examples" / "sample.wav")


def spy_on(owner, name):
    calls, function = [], getattr(owner, name)
    setattr(owner, name, lambda *arguments: calls.append(function(*arguments)) or calls[-1])
    return calls


def check_busy_traffic(worker, model):
    """Late arrivals and shared prefixes, for a cache of 4 blocks."""
    common, requests = prompt(130), []
    preempted = spy_on(worker._scheduler, "_preempt")
    shared = spy_on(worker._scheduler._pool, "share")
    for ids in (common + prompt(120), prompt(122), common + prompt(119), [5], common, prompt(260)):
        requests.append((ids, worker.submit(ids, max_tokens=12)))
        worker.step()
    worker.run()
    for ids, request in requests:
        assert request.tokens == generated(model, ids, 12)
    assert preempted and any(block is not None for block in shared)


def tiny_whisper():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        vocab_size=99,
        d_model=64,
        num_mel_bins=8,
        max_source_positions=150,
        max_target_positions=200,
        init_std=0.3,
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def check_whisper(worker, model):
    """Clips that come together and late, for a cache of 3 blocks."""
    preempted, requests = spy_on(worker._scheduler, "_preempt"), []
    for length, steps in ((124, 0), (0, 2), (123, 1), (3, 0), (0, 0)):
        ids, clip = [1, *prompt(length)], torch.randn(8, 300).to(model.dtype)
        request = worker.submit(ids, features=clip, max_tokens=10, stop_tokens=())
        requests.append((ids, clip, request))
        for _ in range(steps):
            worker.step()
    worker.run()
    for ids, clip, request in requests:
        # Whisper's own `generate` would add its prompt and cut the audio into windows.
        given = {"decoder_input_ids": torch.tensor([ids]), "max_new_tokens": 10}
        tokens = transformers.GenerationMixin.generate(model, clip[None], eos_token_id=[], **given)
        assert request.tokens == tokens[0, len(ids) :].tolist()
    assert preempted


def check_pipelines(capsys):
    """With the real models; in float32, as bfloat16 is slow on many CPUs."""

    def run(*arguments):
        assert main(["run", *arguments, "--dtype", "fp32", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["outputs"]

    assert "Paris" in run("chat", "What is the capital of France?", "--max-tokens", "8")[0]
    assert run("transcribe", SAMPLE) == ["Good morning everyone, and welcome to the meeting."]
    assert run("speech-chat", SAMPLE, "--max-tokens", "2")[0].startswith("Good morning")
    cat, kitten, tax = torch.tensor(run("embed", "A cat sleeps.", "A kitten naps.", "Tax law."))
    assert cat.norm().item() == pytest.approx(1) and cat @ kitten > 0.5 > 0.2 > cat @ tax
