"""Starts engines, and judges accel's results by those of vLLM's own backend."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.integrations.vllm import pictures, tiny

ROOT = Path(__file__).parents[3]
VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "max_model_len": 2048,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 256,  # less than a prompt, which is then cut into chunks
    "block_size": tiny.BLOCK,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.02,
}
POOLING = {
    "runner": "pooling",
    "skip_tokenizer_init": False,
    "pooler_config": {"pooling_type": "CLS"},
    "max_num_batched_tokens": 4096,
    "enforce_eager": True,
}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
ON_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
NEW_TOKENS = 48
FLOAT32_ERROR = 1e-4  # the least error that vLLM's own backend is taken to have
FP8_ERROR = 2e-3  # in float32 too, a few keys round the other way


def graphs(mode):
    return {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 4, 16, 32, 128]}


class Engines:
    """Jobs by name. `own-MODEL` is vLLM's own backend, and the baseline for that model."""

    def __init__(self, folder, device, prefix, options):
        self.folder, self.device, self.options = folder, device, OPTIONS | options
        self.prompts, self._models, self._logs = tiny.prompts(prefix), {}, {}
        self._processes, self._errors = [], {}

    @classmethod
    def on_cpu(cls, folder):
        # vLLM's rotary kernel for the CPU misreads MLA's strided queries.
        operators = {"custom_ops": ["all", "-rotary_embedding"]}
        options = {"dtype": "float32", "enforce_eager": True, "compilation_config": operators}
        return cls(folder, "cpu", 320, options)

    @classmethod
    def on_gpu(cls, folder):
        options = {
            "dtype": "bfloat16",
            "async_scheduling": True,
            "compilation_config": graphs("FULL"),
            "kernel_config": {"enable_jit_warmup": False},  # it compiles kernels that no test runs
        }
        return cls(folder, "cuda", 1024, options)

    def model_folder(self, model):
        if not (folder := self.folder / model).exists():
            tiny.save(model, folder)
        return str(folder)

    def add(self, name, model, fields=None, **options):
        self._models[name] = model
        path = self.model_folder(model) if model in tiny.MODELS else model
        options = self.options | (POOLING if model == "encoder" else {}) | options
        job = {"options": options | {"model": path}, "tokens": NEW_TOKENS, "model": model}
        job["prompts"] = self._prompts_of(model)
        self._job(name).mkdir()
        (self._job(name) / "job.json").write_text(json.dumps(job | (fields or {})))
        return name

    def start(self, *names, **variables):
        """One process, which runs these jobs in turn."""
        log = self._job(names[0]) / "log.txt"
        self._logs |= dict.fromkeys(names, log)
        code = "import sys; from tests.integrations.vllm.engine import main; main(sys.argv[1:])"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", code, *(self._job(name) for name in names)],
                cwd=ROOT,
                env=os.environ | VARIABLES | variables,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self._processes.append(process)

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()

    def error(self, name):
        path = self._job(name) / "error.txt"
        return path.read_text() if path.exists() else ""

    def result(self, name):
        if not (path := self._job(name) / "result.json").exists():
            log = self._logs[name].read_text()[-1500:]
            cause = self.error(name)[-3000:] or "It crashed, or ran out of time."
            pytest.fail(f"{name} gave no result. Its log ends:\n{log}\n{cause}", pytrace=False)
        return json.loads(path.read_text())

    def counted(self, name, kind):
        """What accel ran. Under graphs, it may have run only while they were captured."""
        result = self.result(name)
        keys = {*result["at_start"], *result["served"]}
        return {key.removeprefix(f"{kind} ") for key in keys if key.startswith(kind)}

    def metric(self, name, metric):
        return self.result(name)["metrics"][f"vllm:{metric}"]

    def acceptance(self, name):
        drafted = self.metric(name, "spec_decode_num_draft_tokens")
        return self.metric(name, "spec_decode_num_accepted_tokens") / drafted

    def given(self, name):
        result = self.result(name)
        return torch.tensor(result.get("embeddings") or result["logprobs"])

    def exact(self, name, prompts=None, change=None, **config):
        """What transformers gives in float32 for the same tokens."""
        kind, result = self._models[name], self.result(name)
        prompts = prompts or self._prompts_of(kind)
        model = tiny.load(kind, self.model_folder(kind), self.device, **config)
        if change:
            change(model)
        if kind == "encoder":
            return tiny.embeddings(model, prompts)
        return tiny.logprobs(model, prompts, result["tokens"], result.get("expanded"))

    def own_error(self, name):
        if (own := f"own-{self._models[name]}") not in self._models:
            return torch.tensor(FP8_ERROR if name == "fp8" else FLOAT32_ERROR)
        assert self.counted(own, "backend") == set()
        if own not in self._errors:
            self._errors[own] = self.given(own) - self.exact(own)
        return self._errors[own]

    def assert_is_exact(self, name):
        """As nearly as vLLM's own backend, or as float32 allows if that did not run."""
        ratios = error_ratios(self.given(name) - self.exact(name), self.own_error(name))
        print(f"{name}: {ratios[0]:.2f} of vLLM's own mean error, {ratios[1]:.2f} of its largest")
        assert is_within(*ratios), ratios

    def assert_agrees(self, name):
        """It is as near to exact as vLLM's own, and the same until a near tie parts them."""
        self.assert_is_exact(name)
        assert error_ratios(self.difference(name), self.own_error(name))[1] <= 3

    def difference(self, name):
        """From vLLM's own backend, while both have written the same tokens."""
        own = f"own-{self._models[name]}"
        difference = self.given(name) - self.given(own)
        if "tokens" in (result := self.result(name)):
            differs = torch.tensor(result["tokens"]) != torch.tensor(self.result(own)["tokens"])
            same_context = differs.cumsum(1) - differs.int() == 0
            assert same_context.sum() >= 3 * len(self.prompts)
            difference = difference[same_context]
        return difference

    def assert_would_notice(self, name, **fault):
        """The same check refuses results that are exact but for this fault."""
        ratios = error_ratios(self.exact(name, **fault) - self.exact(name), self.own_error(name))
        print(
            f"{name} with {[*fault]}: {ratios[0]:.1f} of the mean, {ratios[1]:.1f} of the largest"
        )
        assert not is_within(*ratios), ratios

    def _prompts_of(self, model):
        if model in pictures.PLACEHOLDERS:
            return pictures.with_placeholders(model, self.prompts)
        return self.prompts

    def _job(self, name):
        return self.folder / f"job-{name}"


def error_ratios(error, baseline):
    """The root mean square, and the largest."""
    return [
        float(measure(error) / max(measure(baseline), FLOAT32_ERROR))
        for measure in (lambda x: x.square().mean().sqrt(), lambda x: x.abs().max())
    ]


def is_within(mean, largest):
    return mean <= 1.5 and largest <= 3


def without_sinks(model):
    for layer in model.model.layers:
        layer.self_attn.sinks.fill_(-100)


def assert_attention_matters(engines):
    wrong = [tiny.with_a_wrong_block(prompt) for prompt in engines.prompts]
    engines.assert_would_notice("own-llama", prompts=wrong)
    engines.assert_would_notice("own-encoder", prompts=wrong)
    engines.assert_would_notice("own-softcap", sliding_window=tiny.WINDOW + 1)
    engines.assert_would_notice("own-softcap", attn_logit_softcapping=None)
    engines.assert_would_notice("own-sinks", change=without_sinks)
