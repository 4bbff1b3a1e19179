"""The Gaudi workers give what transformers gives, and compile nothing after their warm-up."""

import pkgutil
import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")

import transformers

import accel
from accel.runtime import GenerationWorker
from accel.runtime.sampling import sample
from tests.hpu.support import stand_in_compiler
from tests.hpu.test_warm_up import compilations
from tests.runtime.tiny import generated, prompt, tiny
from tests.vendor_workers import check_busy_traffic, check_pipelines, check_whisper, tiny_whisper


def worker_on(platform, model, **options):
    kind = pkgutil.resolve_name(platform.get_omni_ar_worker_cls())
    limits = {"num_blocks": 4, "max_sequences": 3, "token_budget": 200}
    return kind(model, platform=platform, **limits | options)


def warmed(worker):
    with compilations():  # outside it, the stand-in notes only the kernels' shapes
        worker.warm_up()
    return worker


def compiling(function, counts):
    """`function`, with each call's compilations added to `counts`."""

    def call(*arguments):
        with compilations() as count:
            result = function(*arguments)
        counts.append(count())
        return result

    return call


def counted(worker):
    worker.step = compiling(worker.step, counts := [])
    return counts


@pytest.mark.parametrize(
    ("family", "is_merged"),
    [("llama", True), ("llama", False), ("gemma2", True), ("stablelm", True), ("gpt2", True)],
)
def test_busy_traffic_compiles_nothing(platform, monkeypatch, family, is_merged, caplog):
    monkeypatch.setenv("ACCEL_MERGED_PREFILL", str(is_merged))
    worker = warmed(worker_on(platform, model := tiny(family)))
    counts = counted(worker)
    check_busy_traffic(worker, model)
    assert counts and not any(counts) and "accel compiles" not in caplog.text


def test_whisper_compiles_nothing(platform):
    worker = warmed(worker_on(platform, model := tiny_whisper(), num_blocks=3))
    counts = counted(worker)
    check_whisper(worker, model)
    assert counts and not any(counts)


def test_the_warm_up_compiles_every_decode_graph(platform, graphs):
    worker = warmed(worker_on(platform, model := tiny("llama"), max_sequences=2))
    counts, prompts = counted(worker), [prompt(5), prompt(140)]
    requests = [worker.submit(ids, max_tokens=3 + i) for i, ids in enumerate(prompts)]
    worker.run()
    assert [each.tokens for each in requests] == [
        generated(model, prompts[i], 3 + i) for i in (0, 1)
    ]
    assert counts and not any(counts)


def test_without_warm_up_the_count_sees_the_model_compile(platform):
    counts = counted(worker := worker_on(platform, tiny("llama")))
    worker.submit([3, 4], max_tokens=2)
    worker.run()
    assert counts[0] and counts[1]


def test_sampling_beside_greedy_rows_is_the_same_as_on_the_cpu(platform):
    model, draws = tiny("llama"), random.Random(0)
    prompts = [prompt(draws.randint(1, 150)) for _ in range(9)]
    workers = [worker_on(accel.get_platform("cpu"), model, num_blocks=64)]
    workers.append(warmed(worker_on(platform, model, num_blocks=8, max_sequences=7)))
    counts, outputs = counted(workers[1]), []
    for worker in workers:
        requests = [
            worker.submit(ids, max_tokens=3 + i, temperature=i % 3, top_p=0.9, seed=i)
            for i, ids in enumerate(prompts)
        ]
        worker.run()
        outputs.append([request.tokens for request in requests])
    assert outputs[0] == outputs[1] and not any(counts)


def test_prompts_share_a_pass_on_the_vendors_operators(platform):
    worker = worker_on(platform, tiny("llama"))
    (backend,) = worker._model.layers.backends.values()
    assert (backend.settings.max_tokens, backend.settings.max_sequences) == (200, 3)
    assert backend.settings.max_model_len == 512
    shapes = stand_in_compiler(backend).shapes
    shapes.clear()
    passes = []
    worker._model._model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: passes.append(ids[0].shape)
    )
    for length in (20, 30, 40):
        worker.submit(prompt(length), max_tokens=2)
    worker.run()
    assert passes == [(1, 128), (1, 3)]
    assert {name for name, _ in shapes} == {"FusedSDPA", "sdpa_recomp_fwd", "FusedRMSNorm", "RoPE"}


def test_buckets_from_a_file(platform, merging, use_buckets):
    use_buckets("([1, 2], [64, 200], [0, 4])\n([2, 4], 1, [4, 12])")
    worker = warmed(worker_on(platform, model := tiny("mistral")))
    counts = counted(worker)
    check_busy_traffic(worker, model)
    assert not any(counts)


def test_float16_runs_without_buckets(platform):
    model, ids = tiny("llama").half(), prompt(9)
    worker = worker_on(platform, model)
    worker.warm_up()
    request = worker.submit(ids, max_tokens=5)
    worker.run()
    assert request.tokens == generated(model, ids, 5)


def test_warm_up_refuses_to_run_among_requests(platform):
    worker = worker_on(platform, tiny("llama"))
    worker.submit([3])
    with pytest.raises(accel.InvalidInputError, match="before any request"):
        worker.warm_up()


def test_a_cache_in_host_memory_gets_a_tenth_of_it(without_card, platform, monkeypatch):
    monkeypatch.setattr(platform, "get_free_memory", lambda _: 30 * (2 * 128 * 2 * 2 * 16 * 4))
    assert worker_on(platform, tiny("llama"), num_blocks=None)._num_blocks == 3


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "mean"), ("roberta", "first"), ("qwen3", "last")]
)
def test_embedding_compiles_nothing(platform, merging, monkeypatch, family, pooling):
    model, draws, counts = tiny(family, transformers.AutoModel), random.Random(0), []
    kind = pkgutil.resolve_name(platform.get_omni_generation_worker_cls())
    limits = {"token_budget": 256, "max_model_len": 150}
    worker = warmed(kind(model, platform=platform, pooling=pooling, normalize=False, **limits))
    # The rest is the host's work, which the stand-in cannot tell from the card's.
    worker._model.run = compiling(worker._model.run, counts)
    monkeypatch.setattr(GenerationWorker, "_pool", compiling(GenerationWorker._pool, counts))
    lengths = [128, 128, 150, *(draws.randint(1, most) for most in [4] * 20 + [150] * 8)]
    sequences = [prompt(length) for length in lengths]
    rows = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}[pooling]
    expected = [model(torch.tensor([ids]))[0][0, rows].mean(0).detach() for ids in sequences]
    torch.testing.assert_close(worker.embed(sequences), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert counts and not any(counts)


@pytest.mark.models
def test_the_four_pipelines(platform, capsys):
    check_pipelines(capsys)


def test_sampling_breaks_ties_as_a_stable_sort_would(platform):
    logits = torch.tensor([0.0, 1, 0, 1, 1] * 10).repeat(4, 1).to(platform.get_torch_device())
    draws = [SimpleNamespace(temperature=1, top_k=4, top_p=1, draw=x) for x in (0.1, 0.3, 0.6, 0.9)]
    with compilations():
        assert sample(logits, draws).tolist() == [1, 3, 4, 6]
