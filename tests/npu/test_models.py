"""Real models on the vendor's operators: their logits stray from float32 no more than torch's."""

import math

import pytest
import torch

import accel
from accel_npu.device.machine import has_cann
from tests.npu.machines import HAS_DEVICE, under_test

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.models

# The error is mostly the rounding of other layers, which falls differently by chance.
CHANCE = 1.15
RELEASES = ("device",) if HAS_DEVICE else ("8.2.RC1", "9.0.0")
TEXT = (
    "A lighthouse keeper climbs the stairs each evening, trims the lamp, and writes the weather "
    "in a book. Ships pass far out at sea and never stop, but their crews count the flashes and "
    "know where they are. "
)


class PagedAttention:
    """transformers' attention function for one sequence, with a cache for each decoder layer."""

    def __init__(self, platform):
        self.platform, self.layers, self.served = platform, {}, {}

    def __call__(self, module, query, key, value, attention_mask, scaling, **kwargs):
        assert attention_mask is None
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        is_encoder = not (module.is_causal or getattr(module, "is_decoder", False))
        kind = "decoder" if module.is_causal else "encoder" if is_encoder else "encoder_decoder"
        if module not in self.layers:
            spec = accel.AttentionSpec(
                attn_type=kind,
                layout="packed" if is_encoder else "paged",
                num_heads=q.shape[1],
                num_kv_heads=k.shape[1],
                head_size=q.shape[2],
                dtype=q.dtype,
                scale=scaling,
            )
            backend = self.platform.get_attn_backend(spec)
            self.layers[module] = backend, None if is_encoder else backend.new_cache(12), 0
        backend, cache, cached = self.layers[module]
        if kind == "encoder_decoder" and cached:
            k, v = k[:0], v[:0]
        paging = {"block_tables": [range(11, -1, -1)], "new_kv_lens": [len(k)]} if cache else {}
        plan = backend.plan(accel.Batch(query_lens=[len(q)], kv_lens=[cached + len(k)], **paging))
        self.layers[module] = backend, cache, cached + len(k)
        self.served[kind] = plan.backend_name
        return plan.run(q, k, v, cache)[None], None


def load(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def stray(logits, exact):
    """Root mean square, leaving out a shift of all of a token's logits, which softmax ignores."""
    return (logits.float().cpu() - exact).var(-1).mean().sqrt().item()


class Case:
    """A model in half precision, its float32 logits, and how far torch's attention strays."""

    def __init__(self, model, dtype, forward, steps):
        self._forward, self._steps = forward, steps
        with torch.inference_mode():
            self._exact = forward(model, [sum(steps)])
        self._model = model.to(dtype)
        self._torchs = None

    @torch.inference_mode()
    def compare(self, platform):
        """Gives the ratio of the errors, and the backends that served."""
        model = self._model.to(platform.get_torch_device())
        if self._torchs is None:
            self._torchs = stray(self._forward(model, [sum(self._steps)]), self._exact)
        attention = PagedAttention(platform)
        transformers.AttentionInterface.register("ascend_test", attention)
        model.set_attn_implementation("ascend_test")
        ratio = stray(self._forward(model, self._steps), self._exact) / self._torchs
        print(f"error {ratio:.2f} times torch's {self._torchs:.4f}")
        return ratio, attention.served


def in_steps(model, tokens, steps, name, **inputs):
    """The logits of every token, fed a step at a time. The model itself caches nothing."""
    tokens = tokens[:, : sum(steps)].to(model.device)
    positions = torch.arange(sum(steps), device=model.device)[None]
    logits = [
        model(**{f"{name}input_ids": ids, f"{name}position_ids": at}, use_cache=False, **inputs)
        for ids, at in zip(tokens.split(steps, 1), positions.split(steps, 1), strict=True)
    ]
    return torch.cat([step.logits for step in logits], 1)


@pytest.fixture(scope="module")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = load(transformers.AutoTokenizer, name)(TEXT * 4, return_tensors="pt").input_ids
    model = load(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    # A fresh prefill, a cache hit, a chunk that starts inside a block, and a decode.
    steps = [128, 9, 6, 1]
    return Case(model, torch.bfloat16, lambda model, s: in_steps(model, tokens, s, ""), steps)


@pytest.fixture(scope="module")
def whisper():
    name = "openai/whisper-tiny"
    processor = load(transformers.AutoProcessor, name)
    time = torch.arange(48_000) / 16_000
    sweep = torch.sin(2 * math.pi * 200 * time * (1 + time)).numpy()
    features = processor(sweep, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = processor.tokenizer(TEXT, return_tensors="pt").input_ids

    def forward(model, steps):
        encoded = model.get_encoder()(features.to(model.device, model.dtype))
        return in_steps(model, tokens, steps, "decoder_", encoder_outputs=encoded)

    model = load(transformers.AutoModelForSpeechSeq2Seq, name, dtype=torch.float32)
    return Case(model, torch.bfloat16, forward, [30, 8, 1, 1])


def paged_backend(platform):
    return "ASCEND_FIA" if has_cann(platform.get_machine(), (8, 3)) else "ASCEND_ATB"


@pytest.mark.parametrize("release", RELEASES)
def test_smollm(smollm, release):
    with under_test(release) as platform:
        ratio, served = smollm.compare(platform)
        assert served == {"decoder": paged_backend(platform)} and ratio < CHANCE


@pytest.mark.parametrize("release", RELEASES)
def test_whisper(whisper, release):
    with under_test(release) as platform:
        ratio, served = whisper.compare(platform)
        paged = paged_backend(platform)
        assert served == {"encoder": "ASCEND_FUSION", "decoder": paged, "encoder_decoder": paged}
        assert ratio < CHANCE
