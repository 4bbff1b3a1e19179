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


def test_a_long_text_is_refused_and_never_cut(platform):
    worker = GenerationWorker(tiny("roberta", AutoModel), platform=platform)
    assert worker.embed([prompt(511)]).norm().item() == pytest.approx(1)
    with pytest.raises(accel.InvalidInputError, match=r"sequences\[1\] has 512 tokens"):
        worker.embed([[3], prompt(512)])


@pytest.mark.parametrize("family", ["mpnet", "t5", "ibert"])
def test_a_model_that_resists_is_refused(platform, family):
    with pytest.raises(accel.UnsupportedError, match="cannot be driven"):
        GenerationWorker(tiny(family, AutoModel), platform=platform)
