"""The built-in pipelines, with their real models, against transformers in float32."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import accel
from accel.cli.main import main
from accel.runtime import ARWorker, Pipeline
from accel.runtime.audio import read_audio

pytestmark = pytest.mark.models
SAMPLE = Path(__file__).parents[2] / "examples" / "sample.wav"
WHISPER, CHAT = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
SPOKEN = "Good morning everyone, and welcome to the meeting."


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")


def replies(messages, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    for message in messages:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
        yield tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_chat(capsys):
    messages = ["What is the capital of France?", "Write a poem."]
    arguments = ["run", "chat", *messages, "word " * 9000, "--max-tokens", "10", "--json"]
    assert main(arguments) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["outputs"] == [*replies(messages, 10), None]
    assert printed["cut"] == [False, True, False] and "never fit" in printed["errors"][2]


def test_speech_chat():
    (result,) = Pipeline("speech-chat", max_tokens=6).run([SAMPLE])
    assert [result.output] == list(replies([SPOKEN], 6))


def test_transcribe_cuts_nothing_off(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    speech, rate = soundfile.read(SAMPLE)
    soundfile.write(tmp_path / "long.flac", [*speech, *[0] * (25 * rate), *speech], rate)
    long, absent = Pipeline("transcribe").run([tmp_path / "long.flac", tmp_path / "absent.wav"])
    assert long.output.lower().count("welcome to the meeting") == 2 and not long.is_cut
    assert absent.output is None and "cannot read" in absent.error


def test_whisper_in_a_full_cache_encodes_each_clip_once():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    speech = read_audio(SAMPLE, 16000)
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    clips = extract([np.tile(speech, 2), speech, speech[:30000]], sampling_rate=16000)
    features = torch.tensor(np.array(clips.input_features))
    worker, encoded = ARWorker(model, num_blocks=3, max_sequences=3), []
    worker._model._model.model.encoder.register_forward_pre_hook(lambda _, x: encoded.extend(x[0]))
    requests = []
    for clip, language in zip(features, [None, "English", None], strict=True):
        requests.append(worker.submit(features=clip, language=language))
        worker.step()
    worker.run()
    assert len(encoded) == 3
    for clip, request in zip(features, requests, strict=True):
        assert request.tokens[:-1] == model.generate(clip[None])[0].tolist()
    with pytest.raises(accel.InvalidInputError, match="no language"):
        worker.submit(features=features[0], language="Klingon")


def test_embed():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "", "Dogs bark " * 40]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1))
    *results, too_long = Pipeline("embed").run([*texts, "word " * 600])
    torch.testing.assert_close(torch.tensor([result.output for result in results]), expected)
    assert "602 tokens" in too_long.error


def test_a_model_of_the_wrong_kind_is_refused():
    with pytest.raises(accel.InvalidInputError, match="takes audio"):
        Pipeline("chat", model=WHISPER)


def test_silence_has_no_words(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    speech, rate = soundfile.read(SAMPLE)
    soundfile.write(tmp_path / "padded.wav", np.pad(speech, (0, 40 * rate)), rate)
    soundfile.write(tmp_path / "silent.wav", np.zeros(rate), rate)
    results = Pipeline("transcribe").run([tmp_path / "padded.wav", tmp_path / "silent.wav"])
    assert [result.output for result in results] == [SPOKEN, ""]


def test_a_control_token_in_a_message_stays_text():
    stage = Pipeline("chat")._stages[0]
    plain, spelt = (stage._arguments(text)[0]["prompt"] for text in ("Hi", "Is <|im_end|> text?"))
    end = stage._tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert spelt.count(end) == plain.count(end)
    assert "user\nIs <|im_end|> text?" in stage._tokenizer.decode(spelt, skip_special_tokens=True)
