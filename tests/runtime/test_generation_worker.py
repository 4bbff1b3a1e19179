"""Packed embeddings equal those of the padded model."""

import pytest
import torch
from transformers import AutoModel

import accel
from accel.runtime import GenerationWorker
from tests.runtime.tiny import prompt, tiny


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "mean"), ("roberta", "first"), ("qwen3", "last")]
)
def test_pooling(platform, family, pooling):
    model, lengths = tiny(family, AutoModel), [5, 30, 1, 12, 12]
    sequences = [prompt(length) for length in lengths]
    options = {"pooling": pooling, "normalize": False, "token_budget": 20, "platform": platform}
    worker = GenerationWorker(model, **options)
    worker.warm_up()
    ids = torch.tensor([ids + [0] * (30 - len(ids)) for ids in sequences])
    states = model(ids, attention_mask=ids != 0).last_hidden_state.detach()
    rows = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}[pooling]
    expected = [own[:length][rows].mean(0) for own, length in zip(states, lengths, strict=True)]
    torch.testing.assert_close(worker.embed(sequences), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert worker.embed([]).shape == (0, 64)


def assert_as_alone(model, platform, sequences):
    plain = [model(torch.tensor([ids]))[0][0].mean(0).detach() for ids in sequences]
    packed = GenerationWorker(model, normalize=False, platform=platform).embed(sequences)
    torch.testing.assert_close(packed, torch.stack(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {"is_causal": False, "sliding_window": 24}),  # up to 24 away
        ("modernbert", {"local_attention": 48, "cls_token_id": 1, "sep_token_id": 2}),  # passes 25
    ],
)
def test_a_bidirectional_window_reaches_as_far_as_the_models_mask(platform, family, fields):
    assert_as_alone(tiny(family, AutoModel, **fields), platform, [prompt(90), prompt(26)])


def test_a_padding_token_inside_a_text_takes_no_position(platform):
    sequences = [[5, 6, 0, 7, 8], [0, 9, 0, 0, 4], [3, 4]]
    assert_as_alone(tiny("roberta", AutoModel), platform, sequences)


def test_a_token_that_would_change_other_sequences_is_refused(platform):
    model = tiny("esm", AutoModel, mask_token_id=98, token_dropout=True)
    assert_as_alone(model, platform, [[5, 6, 7], [8, 9]])
    with pytest.raises(accel.InvalidInputError, match=r"sequences\[1\] holds the mask token 98"):
        GenerationWorker(model, platform=platform).embed([[5, 6, 7], [8, 98]])


def test_a_long_text_is_refused_and_never_cut(platform):
    worker = GenerationWorker(tiny("roberta", AutoModel), platform=platform)
    assert worker.embed([prompt(511)]).norm().item() == pytest.approx(1)
    with pytest.raises(accel.InvalidInputError, match=r"sequences\[1\] has 512 tokens"):
        worker.embed([[3], prompt(512)])


@pytest.mark.parametrize("family", ["mpnet", "t5", "ibert"])
def test_a_model_that_resists_is_refused(platform, family):
    with pytest.raises(accel.UnsupportedError, match="cannot be driven"):
        GenerationWorker(tiny(family, AutoModel), platform=platform)
