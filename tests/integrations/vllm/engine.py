"""Runs jobs on real vLLM, in a process of their own. A job is a folder with a `job.json`."""

import collections
import gc
import json
import os
import traceback
from pathlib import Path

import torch

import accel
from accel.integrations.vllm import BACKEND_PATH, register, support
from tests.integrations.vllm import pictures

seen = collections.Counter()


class Probe:
    """Becomes part of each of vLLM's workers, which import this module before they load a model."""

    def take_counts(self):
        counts = dict(seen)
        seen.clear()
        return counts


def watch():
    run, replay = accel.Plan.run, torch.cuda.CUDAGraph.replay

    def counted_run(plan, q, *args, **kwargs):
        result = run(plan, q, *args, **kwargs)
        seen[f"backend {plan.backend_name}"] += 1
        seen[f"spec {plan.spec}"] += 1
        if isinstance(plan, accel.DevicePlan):
            seen[f"planned on the {'device' if support.refreshes_on_device(plan) else 'host'}"] += 1
        return result

    def counted_replay(graph):
        seen["replays"] += 1
        replay(graph)

    accel.Plan.run, torch.cuda.CUDAGraph.replay = counted_run, counted_replay


def take_the_cpu_backends_place():
    """On the CPU, vLLM ignores the backend that is asked for. It also limits MLA to its own."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name in ("CPU_ATTN", "CPU_MLA", "AMX_MLA"):
        register_backend(AttentionBackendEnum[name], BACKEND_PATH)
    update = CpuPlatform.check_and_update_config

    def keeping_chunks(config):
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        has_hits = cache.enable_prefix_caching
        update(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = kept
        cache.enable_prefix_caching = has_hits

    CpuPlatform.check_and_update_config = staticmethod(keeping_chunks)


def expand_little_at_a_time():
    """So that these short prompts' contexts come in several chunks."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size = staticmethod(lambda _: 192)


def serve(job, path):
    import vllm

    if job["model"].startswith("mla"):
        expand_little_at_a_time()
    llm = vllm.LLM(**job["options"], worker_extension_cls=f"{__name__}.Probe")
    at_start = llm.collective_rpc("take_counts")[0]
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    result = {"async": llm.llm_engine.vllm_config.scheduler_config.async_scheduling}
    if job["options"].get("runner") == "pooling":
        outputs = llm.embed(prompts, use_tqdm=False)
        result["embeddings"] = [output.outputs.embedding for output in outputs]
    else:
        if audio := job.get("audio"):
            clips = torch.load(audio)
            prompts = [
                prompt | {"multi_modal_data": {"audio": (clip.numpy(), 16000)}}
                for prompt, clip in zip(prompts, clips, strict=True)
            ]
        if has_images := job["model"] in pictures.PLACEHOLDERS:
            for prompt in prompts:
                if images := pictures.images(job["model"], prompt["prompt_token_ids"]):
                    prompt["multi_modal_data"] = {"image": images}
        settings = vllm.SamplingParams(
            temperature=0, max_tokens=job["tokens"], ignore_eos=True, detokenize=False, logprobs=0
        )
        outputs = llm.generate(prompts, settings, use_tqdm=False)
        texts = [output.outputs[0] for output in outputs]
        result["tokens"] = [list(text.token_ids) for text in texts]
        result["logprobs"] = [
            [step[token].logprob for step, token in zip(text.logprobs, text.token_ids, strict=True)]
            for text in texts
        ]
        if has_images:
            result["expanded"] = [output.prompt_token_ids for output in outputs]
        result["cached"] = sum(output.num_cached_tokens or 0 for output in outputs)
    result["metrics"] = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
    result["at_start"], result["served"] = at_start, llm.collective_rpc("take_counts")[0]
    path.write_text(json.dumps(result))
    llm.llm_engine.engine_core.shutdown()


def main(folders):
    register()  # a checkout that is not installed has no entry point
    usual = {name: getattr(support, name) for name in ("plans_on_device", "refreshes_on_device")}
    for folder in map(Path, folders):
        job = json.loads((folder / "job.json").read_text())
        for name, answer in usual.items():
            setattr(support, name, (lambda _: True) if job.get("as_on_device") else answer)
        try:
            serve(job, folder / "result.json")
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc())
        gc.collect()
    os._exit(0)  # after a failure, vLLM's threads may keep the process alive


watch()
if os.environ.get("REPLACE_CPU_ATTN"):
    take_the_cpu_backends_place()
