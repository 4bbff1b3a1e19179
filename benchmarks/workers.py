"""The autoregressive worker beside transformers, on random weights of real models' shapes."""

import argparse
import json
import pkgutil
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import accel
from accel.bench.compare import measure_ceilings
from accel.bench.portable import bench_for

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
WHISPER_LARGE_V3 = {
    "vocab_size": 51866,
    "num_mel_bins": 128,
    "d_model": 1280,
    **{f"{side}_layers": 32 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 20 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 5120 for side in ("encoder", "decoder")},
}
NEW_TOKENS = 128
MAX_LOGIT_GAP = 0.25  # in standard deviations: rounding may swap close tokens, and no others
platform = accel.current_platform


def random_model(kind: Any, config: Any) -> Any:
    with platform.get_torch_device():
        model = kind.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model


def warm_worker(model: Any, sequences: int) -> Any:
    kind = pkgutil.resolve_name(platform.get_omni_ar_worker_cls())
    worker = kind(model, max_sequences=sequences, memory_share=0.3, token_budget=16384)
    worker.warm_up()
    return worker


def serve(worker: Any, requests: list[dict[str, Any]], tokens: int = NEW_TOKENS) -> list[Any]:
    submitted = [worker.submit(**request, max_tokens=tokens) for request in requests]
    worker.run()
    return [request.tokens for request in submitted]


def seconds(call: Callable[[], Any]) -> float:
    platform.synchronize()
    start = time.perf_counter()
    call()
    platform.synchronize()
    return time.perf_counter() - start


def check_greedy(forward: Callable[[Any], Any], prompt: list[int], output: list[int]) -> None:
    """Each token is, but for rounding, the plain model's best after the tokens before it."""
    ids = torch.tensor([prompt + output], device=platform.get_torch_device())
    logits = forward(ids).logits[0, len(prompt) - 1 : -1].float()
    gaps = logits.amax(-1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    if not (gaps / logits.std(-1)).max() <= MAX_LOGIT_GAP:
        raise SystemExit(f"the worker's tokens are wrong, by up to {gaps.max():.2f} in logits")


def report(name: str, **figures: float) -> None:
    print(
        json.dumps({"benchmark": name} | {k: round(v, 3) for k, v in figures.items()}), flush=True
    )


def llama() -> Any:
    return random_model(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMA_1B))


def uneven_prompts(seed: int) -> list[list[int]]:
    """256, of 32 to 1024 tokens. Each seed gives other tokens, so no prefix is ever reused."""
    lengths, tokens = random.Random(0), random.Random(seed)
    return [tokens.choices(range(1000), k=int(32 * 32 ** lengths.random())) for _ in range(256)]


def many_requests() -> None:
    model, prompts = llama(), uneven_prompts(1)
    worker, rate = warm_worker(model, 256), lambda call: 256 * NEW_TOKENS / seconds(call)
    outputs = serve(worker, [{"prompt": ids} for ids in uneven_prompts(2)])
    for ids, output in zip(uneven_prompts(2)[:3], outputs, strict=False):
        check_greedy(model, ids, output)
    rates = {"accel": rate(partial(serve, worker, [{"prompt": ids} for ids in prompts]))}
    del worker

    def padded(size: int, tokens: int = NEW_TOKENS) -> None:
        ordered = sorted(prompts, key=len)
        for some in (ordered[first : first + size] for first in range(0, 256, size)):
            rows = [[-1] * (len(some[-1]) - len(ids)) + ids for ids in some]
            ids = torch.tensor(rows, device=model.device)
            model.generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=tokens)

    # cuDNN would build a kernel for each new length, which is slower still.
    torch.backends.cuda.enable_cudnn_sdp(False)
    padded(64, tokens=2)
    rates["generate"] = max(rate(partial(padded, size)) for size in (64, 128))
    report("256 requests, tokens/s", **rates, lead=rates["accel"] / rates["generate"])
    batched = 256 * NEW_TOKENS / generate_batch_seconds(model, prompts)
    report("256 requests, tokens/s", generate_batch=batched, lead=rates["accel"] / batched)


def generate_batch_seconds(model: Any, prompts: list[list[int]]) -> float:
    """From the first request's start to the last one's end, which leaves out its set-up."""
    platform.empty_cache()
    settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    room = transformers.ContinuousBatchingConfig(max_memory_percent=0.5)
    done = model.generate_batch(prompts, settings, room, progress_bar=False).values()
    if sum(len(output.generated_tokens) for output in done) != len(prompts) * NEW_TOKENS:
        raise SystemExit("generate_batch did not finish its requests")
    starts, ends = zip(*(output.lifespan for output in done), strict=True)
    return float(max(ends) - min(starts))


def one_request() -> None:
    model, prompt = llama(), uneven_prompts(1)[0][:128]
    worker = warm_worker(model, 1)
    check_greedy(model, prompt, serve(worker, [{"prompt": prompt}])[0])
    rate = 512 / min(seconds(partial(serve, worker, [{"prompt": prompt}], 512)) for _ in range(2))
    bytes_a_second = measure_ceilings(bench_for(platform), model.dtype).gb_per_s * 1e9
    ceiling = bytes_a_second / sum(weight.nbytes for weight in model.parameters())
    report("one request, tokens/s", accel=rate, reading_weights=ceiling, share=rate / ceiling)


def whisper() -> None:
    config = transformers.WhisperConfig(**WHISPER_LARGE_V3, begin_suppress_tokens=None)
    model = random_model(transformers.AutoModelForSpeechSeq2Seq, config)
    clips = torch.randn(32, 128, 3000, dtype=model.dtype, device=model.device)
    start = [config.decoder_start_token_id]
    worker, requests = warm_worker(model, 32), [{"prompt": start, "features": c} for c in clips]
    output = serve(worker, requests)[-1]
    check_greedy(lambda ids: model(clips[-1:], decoder_input_ids=ids), start, output)
    ours = seconds(partial(serve, worker, requests))
    torch.backends.cuda.enable_cudnn_sdp(False)
    generate = partial(transformers.GenerationMixin.generate, model, clips)
    generate(max_new_tokens=2)
    theirs = seconds(partial(generate, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS))
    report("whisper, 32 clips, seconds", accel=ours, generate=theirs, lead=theirs / ours)


if __name__ == "__main__":
    benchmarks = {"one": one_request, "whisper": whisper, "many": many_requests}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    only = parser.parse_args().only
    transformers.logging.set_verbosity_error()
    print(
        json.dumps({"device": platform.get_device_name(), "transformers": transformers.__version__})
    )
    for name in [only] if only else benchmarks:
        with torch.no_grad():
            benchmarks[name]()
        platform.empty_cache()
