"""SGLang's own engine on the CPU, with tiny models whose output depends on attention."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("sglang", reason="runs in the lane: .ci/run sglang")
transformers = pytest.importorskip("transformers")

NEW_TOKENS = 12
SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}


def rounds_of_prompts():
    """Some are longer than a chunk of prefill, and the second round finds the first's prefix."""
    shared, *own = (torch.randint(3, 256, (n,)).tolist() for n in (41, 1, 5, 70, 9, 30))
    return [[own[0], shared + own[1], own[2]], [shared + own[3], shared + own[4]]]


def serve(folder, backend, rounds, **options):
    """Each prompt's new tokens, their log-probabilities, and the engine's log."""
    options |= {
        "model_path": str(folder),
        "attention_backend": backend,
        "device": "cpu",
        "dtype": "float32",
        "host": "127.0.0.1",
        "skip_tokenizer_init": True,
        "max_total_tokens": 2048,
        "chunked_prefill_size": 32,
        "log_level": "info",
    }
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    job = folder / "job"
    job.write_text(json.dumps({"options": options, "rounds": rounds, "sampling": greedy}))
    command = [sys.executable, Path(__file__).with_name("generate.py"), job]
    done = subprocess.run(command, capture_output=True, text=True)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log[-6000:]
    replies = json.loads(job.read_text())
    assert ("accel serves SGLang's attention" in log) == (backend == "accel")
    assert replies[-1]["cached_tokens"] > 0
    steps = [reply["output_token_logprobs"] for reply in replies]
    tokens = [[token for _, token, _ in each] for each in steps]
    return tokens, torch.tensor([[logprob for logprob, _, _ in each] for each in steps]), log


def test_llama_agrees_with_sglangs_torch_native(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    rounds = rounds_of_prompts()
    tokens, logprobs, _ = serve(tmp_path, "accel", rounds, enable_mixed_chunk=True)
    own_tokens, own_logprobs, _ = serve(tmp_path, "torch_native", rounds)
    assert tokens == own_tokens
    torch.testing.assert_close(logprobs, own_logprobs, atol=1e-4, rtol=0)


def test_gemma_2_in_a_hybrid_pool_agrees_with_transformers(tmp_path):
    """SGLang's torch_native has no cap on scores, so it cannot be the judge here."""
    config = transformers.Gemma2Config(
        **SIZES, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    )
    config.hidden_act = config.hidden_activation  # as real checkpoints have it
    config.is_hybrid_swa, config.hybrid_layer_pattern = True, [1, 0]  # SGLang's own switch
    config._attn_implementation = "eager"
    model = transformers.Gemma2ForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    rounds = rounds_of_prompts()
    tokens, logprobs, log = serve(tmp_path, "accel", rounds, page_size=4)
    assert "window=8 softcap=2.0 block_size=4" in log and "hybrid_swa=True" in log
    prompts = [prompt for prompts in rounds for prompt in prompts]
    for prompt, new, found in zip(prompts, tokens, logprobs, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + new[:-1]])).logits[0, -NEW_TOKENS:]
        best = logits.log_softmax(-1).max(-1)
        assert new == best.indices.tolist()
        torch.testing.assert_close(found, best.values, atol=1e-4, rtol=0)
