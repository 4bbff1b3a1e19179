"""`--model`, for `accel explain` and `accel tune`."""

import json

import pytest
import torch
import transformers

import accel
from accel.attn.dispatch.tuning import load_timings
from accel.bench.portable import Bench
from accel.runtime import ARWorker

DECODER, MLA = "paged decoder", "heads=128/1 head_size=576 value_head_size=512 scale=0.0721"
# A model type, changes to its default config, and each kind of layer: its count and its spec.
MODELS = [
    ("mistral", {}, [(32, f"{DECODER} heads=32/8 head_size=128 window=4096")]),
    (
        "gemma2",
        {"query_pre_attn_scalar": 64},
        [
            (13, f"{DECODER} heads=8/4 head_size=256 scale=0.125 window=4096 softcap=50.0"),
            (13, f"{DECODER} heads=8/4 head_size=256 scale=0.125 softcap=50.0"),
        ],
    ),
    (
        "gemma3",
        {},
        [
            (13, "packed encoder heads=12/12 head_size=64"),
            (22, f"{DECODER} heads=8/4 head_size=256 window=4096 has_spans"),
            (4, f"{DECODER} heads=8/4 head_size=256 has_spans"),
        ],
    ),
    (
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        [
            (
                25,
                f"{DECODER} heads=8/4 head_size=256 scale=1.0 window=512 has_spans window_in_spans",
            ),
            (5, f"{DECODER} heads=8/4 head_size=512 scale=1.0"),
        ],
    ),
    (
        "gpt_oss",
        {},
        [
            (18, f"{DECODER} heads=64/8 head_size=64 window=128 has_sinks"),
            (18, f"{DECODER} heads=64/8 head_size=64 has_sinks"),
        ],
    ),
    (
        "llama4_text",
        {},
        [
            (36, f"{DECODER} heads=40/8 head_size=128 chunk=8192"),
            (12, f"{DECODER} heads=40/8 head_size=128"),
        ],
    ),
    (
        "deepseek_v3",
        {},
        [
            (61, f"{DECODER} {MLA}6878364870322 latent"),
            (61, "packed decoder heads=128/128 head_size=192 value_head_size=128"),
        ],
    ),
    ("deepseek_v32", {}, [(61, f"{DECODER} {MLA}6878364870322 latent has_key_indices")]),
    ("bloom", {}, [(2, f"{DECODER} heads=8/8 head_size=8 has_alibi")]),
    ("falcon", {"alibi": True}, [(32, f"{DECODER} heads=71/1 head_size=64 has_alibi")]),
    (
        "whisper",
        {},
        [
            (4, "packed encoder heads=6/6 head_size=64"),
            (4, f"{DECODER} heads=6/6 head_size=64"),
            (4, "paged encoder_decoder heads=6/6 head_size=64"),
        ],
    ),
    ("mpnet", {}, [(12, "dense encoder heads=12/12 head_size=64 has_mask")]),
]


@pytest.fixture
def folder(tmp_path):
    def saved(model_type, **changes):
        if model_type not in transformers.CONFIG_MAPPING:
            pytest.skip("this transformers is older than the model")
        transformers.CONFIG_MAPPING[model_type](**changes).save_pretrained(tmp_path)
        return tmp_path

    return saved


def kinds(report):
    return [(x["count"], x["spec"].replace(" bfloat16", "")) for x in report["layers"]]


@pytest.mark.parametrize(("model", "changes", "expected"), MODELS, ids=[m[0] for m in MODELS])
def test_each_kind_of_layer(accel_says, folder, model, changes, expected):
    report = accel_says("explain --json --model", folder(model, **changes))
    assert kinds(report) == expected and "from_config_alone" not in report
    assert all(layer["chosen"] in ("CPU_ATTN", "TORCH_SDPA") for layer in report["layers"])


@pytest.mark.parametrize(
    ("model", "others", "attending"), [("qwen3_next", 36, 12), ("jamba", 28, 4), ("mamba2", 64, 0)]
)
def test_layers_that_are_no_softmax_attention(accel_says, folder, model, others, attending):
    report = accel_says("explain --json --model", path := folder(model))
    assert [layer["count"] for layer in report["other_layers"]] == [others]
    assert sum(layer["count"] for layer in report["layers"]) == attending
    assert "is no softmax attention" in accel_says("explain --model", path)


def test_serving_flags_go_to_the_layers_that_have_a_cache(accel_says, folder):
    flags = "--kv-dtype fp8 --block-size 32 --mask --on-device --device h100 --with all"
    report = accel_says(f"explain --json {flags} --model", folder("whisper", dtype="float16"))
    assert [layer["spec"].partition("head_size=64")[::2] for layer in report["layers"]] == [
        ("packed encoder float16 heads=6/6 ", ""),
        ("paged decoder float16 heads=6/6 ", " has_mask block_size=32 kv_dtype=float8_e4m3fn"),
        ("paged encoder_decoder float16 heads=6/6 ", " block_size=32 kv_dtype=float8_e4m3fn"),
    ]
    assert report["layers"][0]["chosen"] == "HOPPER_ATTN"


def test_a_model_with_code_of_its_own_is_read_and_not_run(accel_says, tmp_path):
    text = {"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2}
    text |= {"hidden_size": 512, "sliding_window": 9}
    text["layer_types"] = ["sliding_attention", "linear_attention", "full_attention"]
    vision = {"depth": 5, "num_heads": 4, "embed_dim": 288}
    config = {"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}
    config |= {"llm_config": text, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    report = accel_says("explain --json --model", tmp_path)
    assert kinds(report) == [
        (1, f"{DECODER} heads=8/2 head_size=64 window=9"),
        (1, f"{DECODER} heads=8/2 head_size=64"),
        (5, "packed encoder heads=4/4 head_size=72"),
    ]
    assert len(report["other_layers"]) == 1 and "no code" in report["from_config_alone"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no config.json"),
        ("{", "JSONDecodeError"),
        ("\ufeff{}", "BOM"),
        ("[]", "cannot load"),
        ("{}", "no attention layer"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "1000000000 layers"),
    ],
)
def test_a_bad_config_gets_one_line(accel_refuses, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    assert cause in accel_refuses("explain --model", tmp_path)


def test_a_flag_that_the_model_sets_is_refused(accel_refuses, folder):
    assert "--window comes from the model" in accel_refuses(
        "tune --window 4 --model", folder("gpt2")
    )
    assert "no such folder" in accel_refuses("explain --model ./absent")
    assert "nothing to tune" in accel_refuses("tune --model", folder("mamba2"))


def test_tune_stores_under_the_specs_that_a_worker_asks_for(accel_says, folder, monkeypatch):
    monkeypatch.setattr(Bench, "repeats", 1)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
    path = folder("gemma2", **sizes, head_dim=16, sliding_window=8)
    shape = "--sequences 2 --query-lens 1 --kv-lens 64"
    assert len(accel_says(f"tune {shape} --dtype fp32 --json --model", path)["layers"]) == 2
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(path), dtype=torch.float32
    )
    backends = ARWorker(model, num_blocks=4)._model.layers.backends.values()
    machine = accel.current_platform.get_machine()
    assert [len(load_timings(machine, backend.spec)) for backend in backends] == [1, 1]
