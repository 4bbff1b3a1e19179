"""Real models, with every attention layer on HPU_ATTN, give what they give on torch's kernel."""

import pytest
import torch
import torch.nn.functional as F

import accel
from tests.hpu.support import part_of, spy_on_kernel

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.models
NAME = "accel_hpu_test"


def load(kind, name, **options):
    for is_local in (True, False):
        try:
            return kind.from_pretrained(name, local_files_only=is_local, **options)
        except Exception as error:  # the hub's client fails in many ways
            cause = error
    pytest.skip(f"cannot download {name}: {cause}")


@pytest.fixture
def plans():
    """Each attention module's `(plan, cache)` for the pass in hand. Its inputs are one row."""
    by_module = {}

    def attend(module, query, key, value, attention_mask, **_):
        plan, cache = by_module[module]
        return plan.run(*(x[0].transpose(0, 1) for x in (query, key, value)), cache)[None], None

    transformers.AttentionInterface.register(NAME, attend)
    yield by_module
    del transformers.AttentionInterface._global_mapping[NAME]


def row_of(plan, tokens):
    row = F.pad(torch.tensor(tokens), (0, plan.num_tokens - len(tokens)))
    return row[None].to(plan.positions.device)


@torch.inference_mode()
def test_smollm2_with_merged_chunked_prefill_and_decode(make, plans, use_buckets):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    tokenizer = load(transformers.AutoTokenizer, name)
    texts = [
        "The capital of France is",
        "One, two, three, four, five, six, seven,",
        "Water boils at",
    ]
    sequences = tokenizer(texts).input_ids

    use_buckets("(1, 16, [0, 1])")
    backend = make("paged", num_heads=9, num_kv_heads=3, head_size=64)
    calls, done, seen = spy_on_kernel(backend), [0, 0, 0], [[], [], []]
    model.to(backend.device).set_attn_implementation(NAME)
    caches = {layer.self_attn: backend.new_cache(3) for layer in model.model.layers}
    for _ in range(5):
        ends = [min(len(tokens), first + 8) for tokens, first in zip(sequences, done, strict=True)]
        counts = [end - first for end, first in zip(ends, done, strict=True)]
        batch = accel.Batch(query_lens=counts, kv_lens=ends, block_tables=[[2], [0], [1]])
        for group in backend.split(batch):
            plan = backend.plan(part_of(batch, group))
            plans.update({module: (plan, cache) for module, cache in caches.items()})
            row = row_of(plan, [token for i in group for token in sequences[i][done[i] : ends[i]]])
            options = {"position_ids": plan.positions[None], "use_cache": False}
            logits = model(row, logits_to_keep=plan.last_token_indices, **options).logits[0]
            for i, last in zip(group, logits, strict=False):
                if ends[i] == len(sequences[i]):
                    seen[i].append(last.cpu())
                    sequences[i].append(int(last.argmax()))
        done = ends

    assert len(calls) == 2 * len(caches)  # the three first chunks in one pack, then the rest of one
    assert tokenizer.decode(sequences[0]).startswith("The capital of France is Paris")
    model.cpu().set_attn_implementation("sdpa")
    for tokens, logits in zip(sequences, seen, strict=True):
        expected = model(torch.tensor([tokens[:-1]]), logits_to_keep=len(logits)).logits[0]
        torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=1e-3)


@torch.inference_mode()
def test_whisper_tiny_with_encoder_cross_and_decoder_attention(make, plans):
    model = load(transformers.WhisperModel, "openai/whisper-tiny")
    features = torch.randn(1, 80, 3000).clamp(-1, 1)
    tokens = [50258, 50259, 50359, 50363, 264, 2068]  # the prompt for English, then two words
    expected = model(features, decoder_input_ids=torch.tensor([tokens])).last_hidden_state[0]

    form = {"num_heads": 6, "num_kv_heads": 6, "head_size": 64, "scale": 1.0}
    encoder, own, cross = (
        make(*kind, **form)
        for kind in (("packed", "encoder"), ("paged",), ("paged", "encoder_decoder"))
    )
    calls = [spy_on_kernel(backend) for backend in (encoder, own, cross)]
    model.to(own.device).set_attn_implementation(NAME)
    plan = encoder.plan(accel.Batch(query_lens=[1500]))
    plans.update({layer.self_attn: (plan, None) for layer in model.encoder.layers})
    audio = model.encoder(features.to(own.device)).last_hidden_state

    layers = model.decoder.layers
    caches = [(own.new_cache(1), cross.new_cache(12)) for _ in layers]
    for first, end in ((0, 4), (4, 5), (5, 6)):
        count, states = [end - first], audio[:, : 0 if first else None]
        plan = own.plan(accel.Batch(query_lens=count, kv_lens=[end], block_tables=[[0]]))
        over_audio = cross.plan(
            accel.Batch(
                query_lens=count,
                kv_lens=[1500],
                new_kv_lens=[states.shape[1]],
                block_tables=[range(12)],
            )
        )
        for layer, (own_cache, cross_cache) in zip(layers, caches, strict=True):
            plans[layer.self_attn] = plan, own_cache
            plans[layer.encoder_attn] = over_audio, cross_cache
        options = {"position_ids": plan.positions[None], "use_cache": False}
        out = model.decoder(
            row_of(plan, tokens[first:end]), encoder_hidden_states=states, **options
        )
        actual = out.last_hidden_state[0, : end - first].cpu()
        torch.testing.assert_close(actual, expected[first:end], atol=1e-3, rtol=1e-3)
    assert list(map(len, calls)) == [4, 4, 4]
