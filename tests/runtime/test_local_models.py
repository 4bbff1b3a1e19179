"""Pipelines of tiny models in local folders."""

import io
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

import accel
from accel.cli.main import main
from accel.runtime import Pipeline, Result
from accel.runtime.streaming import TextStream
from tests.runtime.tiny import generated, tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(94))]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")


@pytest.fixture
def tokenizer():
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})


def config_of(folder, parts, keys):
    for part in parts:
        part.save_pretrained(folder / "model")
    (folder / "mine.yaml").write_text(f"version: 1\nstages:\n  - {{model: model, {keys}}}")
    return folder / "mine.yaml"


def test_many_inputs_keep_their_order_and_few_wait(tmp_path, tokenizer):
    model, keys = tiny("llama"), "worker: ar, max_sequences: 2, max_tokens: 3"
    pipeline = Pipeline(config_of(tmp_path, (model, tokenizer), keys))
    worker, waiting = pipeline._stages[0]._worker, []
    step = worker.step
    worker.step = lambda: waiting.append(len(worker._scheduler.waiting)) or step()
    texts = WORDS[5:25]
    results = pipeline.run([*texts[:9], None, *texts[9:]])
    assert "takes text" in results.pop(9).error and max(waiting) == 5
    expected = [generated(model, tokenizer(text).input_ids, 3) for text in texts]
    assert [r.output for r in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(("family", "worker"), [("bert", "generation"), ("gpt2", "ar")])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, family, worker):
    with pytest.raises(accel.InvalidInputError, match="has no tokenizer"):
        Pipeline(config_of(tmp_path, [tiny(family)], f"worker: {worker}"))


def test_a_folder_that_is_absent(tmp_path):
    with pytest.raises(accel.InvalidInputError, match="no such folder"):
        Pipeline("chat", model=tmp_path / "absent")


def test_a_value_that_does_not_fit_the_model_is_reported_with_its_stage(tmp_path, tokenizer):
    config = config_of(tmp_path, (tiny("llama"), tokenizer), "worker: ar, max_model_len: 513")
    with pytest.raises(accel.InvalidInputError, match=r"mine\.yaml, stage 1: max_model_len is 513"):
        Pipeline(config)


def test_a_chat_template_that_refuses_a_message(tmp_path, tokenizer):
    tokenizer.chat_template = "{{ messages[0].content or raise_exception('say something') }}"
    config = config_of(tmp_path, (tiny("llama"), tokenizer), "worker: ar, max_tokens: 1")
    refused, served = Pipeline(config).run(["", "w1"])
    assert "say something" in refused.error and served.error is None


@pytest.mark.parametrize("message", ["[SEP]", " [SEP] ", "w1 [SEP]", "[CLS] w1", "w2 [SEP] w2"])
def test_a_message_that_spells_part_of_the_template_stays_text(tmp_path, tokenizer, message):
    tokenizer.chat_template = "[CLS] w1 [SEP] {{ messages[0].content | trim }} [SEP]"
    (stage,) = Pipeline(config_of(tmp_path, (tiny("llama"), tokenizer), "worker: ar"))._stages
    plain = tokenizer(message, add_special_tokens=False, split_special_tokens=True).input_ids
    assert not {2, 3} & {*plain}
    assert stage._arguments(message) == [{"prompt": [2, 6, 3, *plain, 3]}]


@pytest.mark.parametrize(("family", "worker"), [("bert", "generation"), ("llama", "ar")])
def test_a_huge_text_is_refused_by_its_start(tmp_path, tokenizer, family, worker):
    model = tiny(family, transformers.AutoModel) if family == "bert" else tiny(family)
    keys = f"worker: {worker}" + ", max_tokens: 1" * (worker == "ar")
    pipeline = Pipeline(config_of(tmp_path, (model, tokenizer), keys))
    assert pipeline.run(["w1" + " " * 100_000])[0].error is None
    (stage,), sizes = pipeline._stages, []
    stage._tokenizer = lambda text, **options: sizes.append(len(text)) or tokenizer(text, **options)
    assert "never fit" in pipeline.run(["w1 " * 40_000])[0].error and sum(sizes) < 10_000


def test_an_embedding_that_overflows_is_an_error(tmp_path, tokenizer):
    model = tiny("bert", transformers.AutoModel)
    model.embeddings.word_embeddings.weight.data[-1] = torch.inf
    pipeline = Pipeline(config_of(tmp_path, (model, tokenizer), "worker: generation"))
    (refused,) = pipeline.run([WORDS[-1]])
    assert refused.output is None and "not finite" in refused.error


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [
        ("utf-8", "👩\u200d🔬\xa0\\x1b[0m\n"),
        ("ascii", r"\U0001f469\u200d\U0001f52c\xa0\x1b[0m" "\n"),
    ],
)
def test_a_reply_is_printed_as_text(tmp_path, tokenizer, monkeypatch, encoding, shown):
    config = config_of(tmp_path, (tiny("llama"), tokenizer), "worker: ar")
    monkeypatch.setattr(Pipeline, "run", lambda _, texts, **__: list(map(Result, texts)))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["run", str(config), "👩\u200d🔬\xa0\x1b[0m"]) == 0
    assert sys.stdout.buffer.getvalue().decode() == shown


def test_text_comes_as_it_is_made_and_input_by_input(tmp_path, tokenizer):
    keys = "worker: ar, max_sequences: 2, max_tokens: 6"
    pipeline, told = Pipeline(config_of(tmp_path, (tiny("llama"), tokenizer), keys)), []
    worker = pipeline._stages[0]._worker
    results = pipeline.run(
        ["w1", None, "w2 w3", "w4"], on_text=lambda *piece: told.append((*piece, worker.is_busy))
    )
    indices = [index for index, _, _ in told]
    assert indices == sorted(indices) and indices.count(0) > 2 and told[0][2]
    texts = {i: "".join(piece for index, piece, _ in told if index == i) for i in set(indices)}
    assert texts == {i: result.output for i, result in enumerate(results) if not result.error}
    assert [result.tokens for result in results] == [6, 0, 6, 6]


@pytest.mark.parametrize(
    ("cleans_up", "stages"),
    [
        (False, ["a", "a\ufffd", "a\ufffd\ufffd", "a€"]),
        (True, ["I", "I do", "I do n", "I don't go"]),
    ],
)
def test_what_a_later_token_changes_is_held_back(cleans_up, stages):
    decoder = SimpleNamespace(decode=lambda ids, **_: stages[len(ids) - 1])
    decoder.clean_up_tokenization_spaces, told = cleans_up, []
    stream = TextStream(decoder, "".join, lambda _, piece: told.append(piece))
    stream.add(0, [request := SimpleNamespace(tokens=[], finish_reason=None)])
    for text in stages:
        request.tokens.append(0)
        request.finish_reason = "stop" if text == stages[-1] else None
        stream.flush()
    assert "".join(told) == stages[-1] and len(told) > 1


def test_the_command_streams_samples_and_gives_its_rate(tmp_path, tokenizer, capsys):
    path = config_of(tmp_path, (tiny("llama"), tokenizer), "worker: ar, max_tokens: 8, seed: 1")
    command = ["run", str(path), "w1", "w2"]
    assert main([*command, "--json"]) == 0
    greedy = json.loads(capsys.readouterr().out)
    assert greedy["tokens"] == [8, 8] and greedy["tokens_per_second"] > 0
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert out == "[1] {}\n[2] {}\n".format(*greedy["outputs"])
    assert re.search(r"16 tokens in [\d.]+ s, [\d.]+ tokens/s", err)
    assert main([*command, "--temperature", "50"]) == 0 and capsys.readouterr().out != out
    assert main([*command, "--temperature", "-1"]) == 2 and "0 or more" in capsys.readouterr().err
