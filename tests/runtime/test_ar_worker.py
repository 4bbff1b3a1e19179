"""The autoregressive worker gives the tokens of `generate`, however requests meet in it."""

import itertools
import random
import sys
from collections import Counter

import pytest
import torch
import transformers

import accel
from accel.runtime import ARWorker, Request
from accel.runtime.request import Sampling
from accel.runtime.sampling import sample
from tests.runtime.tiny import FAMILIES, generated, prompt, tiny, tiny_whisper


def computed_tokens(worker):
    """Grows by the number of tokens in each pass."""
    counts, forward = [], worker._forward
    worker._forward = lambda group: counts.append(sum(n for _, n in group)) or forward(group)
    return counts


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_late_arrivals_shared_prefixes_and_a_full_cache(make_worker, family):
    model, common = tiny(family), prompt(35)
    worker = make_worker(model, num_blocks=9, token_budget=24)
    counts, requests = computed_tokens(worker), []
    for length in (1, 40, 9, 3, 17, 30):
        ids = common * (length % 2) + prompt(length)
        requests.append((ids, worker.submit(ids, max_tokens=25)))
        worker.step(), worker.step()
    worker.run()
    for ids, request in requests:
        assert (request.tokens, request.finish_reason) == (generated(model, ids, 25), "length")
    assert max(counts) == 24 and worker._scheduler._pool.free == 9


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_an_8_bit_cache_is_smaller_and_gives_nearly_the_same_logits(make_worker, kv_dtype):
    model, ids, logits, sizes = tiny("llama"), prompt(30), [], []
    for worker in (make_worker(model), make_worker(model, kv_dtype=kv_dtype)):
        decoder = worker._model
        plans = decoder.plan(
            {False: accel.Batch(query_lens=[30], kv_lens=[30], block_tables=[range(8)])}
        )
        with torch.no_grad():
            logits.append(decoder.logits(torch.tensor(ids, device=worker.device), plans, None, []))
        held = sum(cache.key[0].nbytes + cache.value[0].nbytes for cache in decoder.layers.caches)
        assert decoder.cache_bytes(worker._block_size)[0] == held
        sizes.append(held // worker._block_size)
    assert sizes[0] == sizes[1] * logits[0].dtype.itemsize
    assert 0 < (logits[1] - logits[0]).norm() < 0.2 * logits[0].norm()
    request = worker.submit(ids, max_tokens=5, stop_tokens=[])
    worker.run()
    assert len(request.tokens) == 5
    with pytest.raises(accel.InvalidInputError, match="kv_dtype"):
        make_worker(model, kv_dtype=torch.float16)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_loses_nothing(make_worker, seed):
    rng, model, common = random.Random(seed), tiny("llama"), prompt(48)
    worker = make_worker(model, num_blocks=6, max_sequences=3, token_budget=rng.choice([2, 50]))
    requests = []
    for _ in range(12):
        ids = common[: rng.choice([0, 16, 48])] + prompt(rng.choice([0, 1, 15])) or [5]
        stops = prompt(4)
        requests.append((ids, stops, worker.submit(ids, max_tokens=30, stop_tokens=stops)))
        for _ in range(rng.randrange(9)):
            worker.step()
        if rng.random() < 0.2:
            worker.cancel(rng.choice(requests)[2])
    worker.run()
    for ids, stops, request in requests:
        full = generated(model, ids, 30)
        end = next((i + 1 for i, token in enumerate(full) if token in stops), 30)
        assert request.tokens == full[: len(request.tokens)]
        assert len(request.tokens) == end or request.finish_reason == "cancelled"
    assert worker._scheduler._pool.free == 6


def test_a_prefix_is_computed_once(make_worker):
    worker, common = make_worker(tiny("llama")), prompt(64)
    counts = computed_tokens(worker)
    for tails in ([[3], [4]], [[5]]):
        for tail in tails:
            worker.submit(common + tail, max_tokens=1)
        worker.run()
    assert counts == [66, 1]


def test_streaming_and_cancelling(make_worker):
    worker = make_worker(model := tiny("llama"))
    kept, dropped = (worker.submit([token], max_tokens=9) for token in (3, 4))
    streamed = {kept: [], dropped: []}
    for request, token in worker.stream():
        streamed[request].append(token)
        if len(streamed[kept]) == 3:
            worker.cancel(dropped)
    assert streamed == {kept: generated(model, [3], 9), dropped: generated(model, [4], 2)}
    assert dropped.finish_reason == "cancelled" and not worker.is_busy


def test_a_failed_step_loses_no_request(make_worker):
    model, ids = tiny("llama"), prompt(40)
    worker = make_worker(model, token_budget=16)
    request, forward = worker.submit(ids, max_tokens=8), worker._forward
    for steps in (1, 5):
        for _ in range(steps):
            worker.step()
        worker._forward = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            worker.step()
        worker._forward = forward
    worker.run()
    assert request.tokens == generated(model, ids, 8)


def interrupt_at(line, call):
    """Raises Ctrl-C before that line of the scheduling code. Gives the result, or `None`."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        module = frame.f_globals.get("__name__", "").removeprefix("accel.runtime.")
        return trace if module in ("ar_worker", "scheduler", "blocks", "request") else None

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(usual)


def test_ctrl_c_at_any_line_loses_nothing():
    """The cache is too small for all four requests, so they wait and are preempted."""
    worker = ARWorker(tiny("llama"), platform=accel.get_platform("cpu"), num_blocks=3)
    prompts, table = [prompt(15), prompt(15), prompt(3), prompt(2)], torch.randn(99, 99)

    def bigram_logits(group):
        ends = torch.tensor([count for _, count in group]).cumsum(0) - 1
        return table[worker._input_ids(group)[ends]]

    worker._forward = bigram_logits  # quicker than a model, as there are hundreds of lines

    def serve(line):
        requests = [
            worker.submit(ids, max_tokens=count, temperature=1.0, seed=count)
            for ids, count in zip(prompts, (5, 4, 2, 3), strict=True)
        ]
        streamed = worker.step() + worker.step()
        two_steps = [interrupt_at(line, worker.step) for _ in range(2)]
        streamed += [
            pair
            for step in (*two_steps, *(worker.step() for _ in range(20)))
            for pair in step or ()
        ]
        assert not worker.is_busy and worker._scheduler._pool.free == 3
        assert len(worker._scheduler._free_slots) == worker.max_sequences
        for request in requests:
            assert [token for r, token in streamed if r is request] == request.tokens
        return [(r.tokens, r.finish_reason) for r in requests], None in two_steps

    expected, _ = serve(-1)
    for line in itertools.count():
        outputs, was_interrupted = serve(line)
        assert outputs == expected
        if not was_interrupted:
            break
    assert line > 150


def test_cancelling_does_not_search_the_queue(make_worker, monkeypatch):
    worker, compared = make_worker(tiny("llama")), []
    requests = [worker.submit([3], max_tokens=2) for _ in range(300)]
    worker.step()
    monkeypatch.setattr(Request, "__eq__", lambda one, other: compared.append(1) or one is other)
    for request in reversed(requests):
        worker.cancel(request)
    assert len(compared) <= len(requests) and not worker.is_busy
    for stranger in ([], make_worker(tiny("llama")).submit([3])):
        with pytest.raises(accel.InvalidInputError, match="not one of this worker's"):
            worker.cancel(stranger)


def test_a_seed_means_the_same_in_any_batch(make_worker):
    model, outputs = tiny("llama"), []
    for others, seed in ((0, 7), (5, 7), (0, 8)):
        worker = make_worker(model, num_blocks=5)
        for _ in range(others):
            worker.submit(prompt(10), max_tokens=20, temperature=1.0)
        request = worker.submit([3, 4], max_tokens=30, temperature=1.5, top_p=0.9, seed=seed)
        worker.run()
        outputs.append(request.tokens)
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_seed_means_the_same_after_a_failed_step(make_worker, monkeypatch):
    def fail(*arguments):
        sample(*arguments)
        raise torch.OutOfMemoryError

    worker, options = make_worker(tiny("llama")), {"max_tokens": 12, "temperature": 1.5, "seed": 1}
    calm = worker.submit([3, 4], **options)
    worker.run()
    troubled = worker.submit([3, 4], **options)
    worker.step(), worker.step()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("accel.runtime.ar_worker.sample", fail)
        worker.step()
    worker.run()
    assert troubled.tokens == calm.tokens


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1.0, None, 1.0), [0.1, 0.6, 0.3]),
        ((0.5, None, 1.0), [1 / 46, 36 / 46, 9 / 46]),
        ((1.0, 2, 1.0), [0, 2 / 3, 1 / 3]),
        ((1.0, None, 0.7), [0, 2 / 3, 1 / 3]),
        ((1.0, None, 0.5), [0, 1, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, shares):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(4000, 3)
    counts = Counter(sample(logits, [Sampling(*options, i / 4000) for i in range(4000)]).tolist())
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(shares, abs=0.001)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": [3] * 30, "max_tokens": 3}, "never fit"),
        ({"prompt": [3] * 32}, "never fit"),
        ({"prompt": []}, "at least one"),
        ({"prompt": [99]}, "0 to 98"),
        ({"prompt": "text"}, "integers"),
        ({"prompt": [3], "temperature": -1}, "temperature"),
        ({"prompt": [3], "top_p": 0}, "top_p"),
        ({"prompt": [3], "language": "en"}, "Whisper"),
    ],
)
def test_a_bad_request_is_refused_while_the_rest_go_on(arguments, cause):
    worker = ARWorker(tiny("llama"), platform=accel.get_platform("cpu"), num_blocks=2)
    good = worker.submit([3] * 30)
    with pytest.raises(accel.InvalidInputError, match=cause):
        worker.submit(**arguments)
    worker.run()
    assert len(good.tokens) == 2


def test_the_cache_is_a_share_of_free_memory(monkeypatch):
    platform, block_bytes = accel.get_platform("cpu"), 2 * 16 * 2 * 2 * 16 * 4
    monkeypatch.setattr(platform, "get_free_memory", lambda _: 20 * block_bytes)
    assert ARWorker(tiny("llama"), platform=platform, memory_share=0.5).max_model_len == 160


def test_a_length_that_the_cache_cannot_hold_is_lowered_with_a_warning(make_worker, caplog):
    assert make_worker(tiny("llama"), num_blocks=2, max_model_len=400).max_model_len == 32
    assert "lowers max_model_len from 400 to the 32" in caplog.text


UNCHUNKED = {
    "attention_chunk_size": None,
    "layer_types": ["full_attention"] * 2,
    "num_key_value_heads": 2,
    "intermediate_size_mlp": 48,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("bloom", {}, "computes attention itself"),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4}, "position_ids"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, "longrope"),
        ("llama4_text", UNCHUNKED, "temperature_tuning|chunk_size"),  # the latter in 5.17
        ("bert", {}, "not causal"),
        ("t5", {"kind": transformers.AutoModelForSeq2SeqLM}, "neither"),
    ],
)
def test_a_model_that_resists_is_refused(make_worker, family, fields, reason):
    with pytest.raises(accel.UnsupportedError, match=reason):
        make_worker(tiny(family, **fields))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(make_worker):
    model = tiny("llama")
    model.model.layers[1].register_forward_hook(lambda _, __, out: out.cumsum(1))
    with pytest.raises(accel.UnsupportedError, match="does not match"):
        make_worker(model)


@pytest.mark.parametrize(
    ("family", "used"),
    [("llama", set(accel.ops.__all__)), ("gemma2", {"rotary_embedding"}), ("gpt2", set())],
)
def test_operators_replace_only_the_same_function(make_worker, monkeypatch, family, used):
    seen, serve = {}, accel.ops.serve
    monkeypatch.setattr(accel.ops, "serve", lambda *a: seen.update([a[:2]]) or serve(*a))
    model = tiny(family)
    make_worker(model, op_priority={"rotary_embedding": ["native"]})
    assert seen == {name: ("native",) if "rotary" in name else None for name in used}
    seen.clear()
    model(torch.ones(1, 2, dtype=torch.int64))
    assert not seen and model.config._attn_implementation == "eager"


def test_a_hook_on_an_activation_still_runs(make_worker):
    model, calls = tiny("llama"), []
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: calls.append(1))
    (worker := make_worker(model)).submit([3, 4], max_tokens=1)
    calls.clear()
    worker.run()
    assert calls == [1]


def test_warm_up_leaves_no_trace(make_worker):
    model, ids = tiny("llama"), [0] * 40
    worker = make_worker(model, max_sequences=3)
    worker.warm_up()
    request = worker.submit(ids, max_tokens=5)
    worker.run()
    assert request.tokens == generated(model, ids, 5)
    if worker.platform.is_cuda():
        assert sorted(worker._graphs) == [1, 2, 3] and all(worker._graphs.values())


@pytest.mark.parametrize(("given", "stops"), [(0, {0}), ([0, 7, 500], {0, 7}), (None, set())])
def test_the_models_own_stop_tokens(make_worker, given, stops):
    model = tiny("llama", eos_token_id=given)
    model.lm_head.weight.data[1:] = 0  # a tie goes to token 0
    request = (worker := make_worker(model)).submit([3], max_tokens=40)
    worker.run()
    assert request._stop_tokens == stops and request.tokens == generated(model, [3], 40)
    assert request.finish_reason == ("stop" if stops else "length")


@pytest.mark.parametrize(
    "settings",
    [
        {"forced_decoder_ids": [[1, None], [2, 93]]},
        {"language": "hindi"},
        {"language": "<|hi|>", "task": "translate"},
        {"task": "translate"},
        {"forced_decoder_ids": [[1, 92], [2, 94], [3, 95]]},
    ],
)
def test_a_fine_tuned_whisper_keeps_its_language_and_task(make_worker, settings):
    model, features = tiny_whisper(**settings), torch.randn(2, 8, 40)
    worker = make_worker(model, token_budget=3)
    requests = [worker.submit(features=clip, max_tokens=6) for clip in features]
    worker.run()
    for clip, request in zip(features, requests, strict=True):
        made = model.generate(clip[None], max_new_tokens=6, force_unique_generate_call=True)
        assert request._ids == made[0].tolist()
    with pytest.raises(accel.InvalidInputError, match="no language ''"):
        worker.submit(features=features[0], language="")
    with pytest.raises(accel.InvalidInputError, match="not both"):
        worker.submit([90], features=features[0], language="en")
