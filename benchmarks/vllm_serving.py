"""vLLM's output tokens per second with accel's backend, over those with its default backend.

Two engines share one GPU of 80 GB, and are timed in turns on a Llama of 8B random weights.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from accel.integrations.vllm import register

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,  # the same work in less memory
}
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 16384,
    "kv_cache_memory_bytes": 178_000 << 17,  # in tokens of 128 KiB; they hold any one load
    "kernel_config": {"enable_jit_warmup": False},  # the check warms what the loads use
    "gpu_memory_utilization": 0.2,  # only checked against what is free at the start
}
BACKENDS = {"vllm": {}, "accel": {"attention_backend": "CUSTOM"}}
CHECKED_TOKENS = 4
MAX_ERROR = 0.5  # as a share of the log-probabilities' deviation; unrelated results give 1.4


@dataclass(frozen=True)
class Load:
    """The requests' own lengths are spread evenly on a log scale."""

    requests: int
    shortest: int
    longest: int
    new_tokens: int = 128
    shared_prefix: int = 0

    def prompts(self, seed: int) -> list[list[int]]:
        """Each seed gives the same lengths and other tokens, so that no round hits another's."""
        growth = self.longest / self.shortest
        steps = [(i + 0.5) / self.requests for i in range(self.requests)]
        random.Random(0).shuffle(steps)
        draw = random.Random(f"{self} {seed}")
        prefix = draw.choices(range(1000), k=self.shared_prefix)
        lengths = [round(self.shortest * growth**step) for step in steps]
        return [prefix + draw.choices(range(1000), k=length) for length in lengths]


LOADS = {
    "agents": Load(128, 20, 200, shared_prefix=6000),
    "long": Load(12, 8000, 24000),
    "chat": Load(256, 32, 1024),
    "one": Load(1, 128, 128, new_tokens=256),
}
llm: Any = None  # of the process that runs an engine


def start(options: dict[str, Any]) -> str:
    global llm
    import vllm

    register()  # a checkout that is not installed has no entry point
    llm = vllm.LLM(**options)
    return llm.apply_model(draw_weights)[0]


@torch.no_grad()
def draw_weights(model: torch.nn.Module) -> str:
    """On vLLM's dummy weights, attention has no effect. Gives the name of its implementation."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            gain = 1.2 if "qkv" in name else 1
            weight.normal_(std=gain * weight.shape[1] ** -0.5, generator=generator)
    return next(type(layer.impl).__name__ for layer in model.modules() if hasattr(layer, "impl"))


def generate(prompts: list[list[int]], tokens: int, **settings: Any) -> list[Any]:
    import vllm

    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **settings
    )
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def first_tokens(load: Load) -> tuple[list[list[int]], list[list[float]]]:
    """With their log-probabilities. It also warms the engine."""
    texts = generate(load.prompts(0), CHECKED_TOKENS, logprobs=0)
    logprobs = [
        [step[token].logprob for step, token in zip(text.logprobs, text.token_ids, strict=True)]
        for text in texts
    ]
    return [list(text.token_ids) for text in texts], logprobs


def tokens_per_second(load: Load, seed: int) -> float:
    prompts = load.prompts(seed)
    begin = time.perf_counter()
    texts = generate(prompts, load.new_tokens)
    return sum(len(text.token_ids) for text in texts) / (time.perf_counter() - begin)


def in_turn(work: Callable[..., Any], *arguments: Any) -> Any:
    """The card has room for only one engine's activations."""
    result = work(*arguments)
    torch.cuda.empty_cache()
    return result


def check(engines: dict[str, ProcessPoolExecutor]) -> dict[str, float]:
    """Each load's difference in log-probabilities, up to where a near tie parts the engines."""
    errors, values = {}, []
    for name, load in LOADS.items():
        results = (each.submit(in_turn, first_tokens, load).result() for each in engines.values())
        (tokens, logprobs), (our_tokens, ours) = (map(torch.tensor, pair) for pair in results)
        differs = (tokens != our_tokens).int()
        errors[name] = (ours - logprobs)[differs.cumsum(1) == differs].square().mean().sqrt()
        values.append(logprobs.flatten())
    return {name: float(error / torch.cat(values).std()) for name, error in errors.items()}


def compare(engines: dict[str, ProcessPoolExecutor], options: dict[str, Any], rounds: int) -> None:
    started = {
        name: each.submit(in_turn, start, options | BACKENDS[name])
        for name, each in engines.items()
    }
    impls = {name: future.result() for name, future in started.items()}
    errors = check(engines)
    print("RESULT", json.dumps({"implementations": impls, "errors": errors}), flush=True)
    if impls["accel"] != "AccelImpl" or not all(error <= MAX_ERROR for error in errors.values()):
        raise SystemExit("accel did not run, or its results are not those of vLLM's own backend")
    for name, load in LOADS.items():
        speeds: dict[str, list[float]] = {backend: [] for backend in engines}
        for turn in range(1, rounds + 1):
            for backend in sorted(engines, reverse=turn % 2 == 1):
                speed = engines[backend].submit(in_turn, tokens_per_second, load, turn).result()
                speeds[backend].append(round(speed, 1))
        ratio = round(max(speeds["accel"]) / max(speeds["vllm"]), 3)
        print("RESULT", json.dumps({"load": name, "ratio": ratio, **speeds}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 10), help="best of")
    parser.add_argument(
        "--compilation-config",
        type=json.loads,
        default={"mode": 0, "cudagraph_mode": "FULL"},
        help="vLLM's, as JSON; by default full graphs without torch.compile",
    )
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as default,
        ProcessPoolExecutor(1, spawn) as ours,
    ):
        transformers.AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder)
        options = OPTIONS | {"model": folder, "compilation_config": args.compilation_config}
        compare({"vllm": default, "accel": ours}, options, args.rounds)


if __name__ == "__main__":
    main()
