"""The expected values of the vendor's strategies come from running vllm-gaudi's own."""

import dataclasses
import random

import pytest

from accel_hpu.bucketing import BucketError, Buckets, Prompt, Settings, make_buckets, pack_prompts
from accel_hpu.bucketing.packing import group_decodes, needed_shape
from accel_hpu.bucketing.ranges import exponential, fallback_size, linear, padding_aware
from benchmarks import gaudi_prefill


def buckets_for(strategy, is_merged=False, **variables):
    variables |= {"BUCKETING_STRATEGY": strategy, "MERGED_PREFILL": is_merged}
    named = {f"VLLM_{name}": str(value) for name, value in variables.items()}
    return make_buckets(Settings.from_variables(named))


@pytest.mark.parametrize(
    ("strategy", "arguments", "sizes"),
    [
        (linear, (2, 32, 64), "2 4 8 16 32 64"),
        (linear, (1, 4, 11), "1 2 4 8"),
        (linear, (0, 4, 16), "0 4 8 12 16"),
        (linear, (128, 512, 2048), "128 256 512 1024 1536 2048"),
        (linear, (3, 8, 20), "3 6 8 16"),
        (exponential, (128, 128, 2048, 10), "128 256 384 512 640 896 1152 1536 2048"),
        (
            exponential,
            (128, 128, 8192, 13),
            "128 256 384 512 768 1024 1536 2048 2944 4096 5888 8192",
        ),
        (exponential, (128, 512, 8192, 13), "512 1024 1536 2048 3072 4096 6144 8192"),
        (exponential, (1, 2, 16, 5), "1 2 4 6 10 16"),
        (exponential, (0, 1, 63, 7), "0 1 2 4 8 16 32 63"),
        (exponential, (128, 128, 1000, 4), "128 256 512 1000"),
        (padding_aware, (0, 8, 64, 16, 50), "0 1 2 4 8 16 32 48 64"),
        (padding_aware, (16, 16, 128, 32, 25), "16 32 48 64 80 96 128"),
        (
            padding_aware,
            (128, 128, 8192, 2048, 25),
            "128 256 384 512 640 768 1024 1280 1664 2048 2688 3584 4096 5376 6144 8192",
        ),
    ],
)
def test_ranges(strategy, arguments, sizes):
    assert strategy(*arguments) == list(map(int, sizes.split()))


@pytest.mark.parametrize(
    ("strategy", "is_merged", "batch", "counts"),
    [
        ("lin", False, 16, (211, 13309)),
        ("exp", False, 16, (45, 89)),
        ("pad", False, 16, (63, 812)),
        ("exp", False, "", (12, 23)),
        ("exp", True, "", (8, 23)),
        ("lin", True, "", (18, 4454)),
    ],
)
def test_the_vendors_prefill_buckets(strategy, is_merged, batch, counts):
    prefill, _ = buckets_for(strategy, is_merged, PROMPT_BS_BUCKET_MAX=batch)
    assert (sum(not bucket.context for bucket in prefill), len(prefill)) == counts


def test_ranges_come_from_the_vendors_variables(caplog):
    prefill, decode = buckets_for(
        "PAD",
        EXPONENTIAL_BUCKETING="false",  # the older switch wins, and means lin
        PROMPT_SEQ_BUCKET_STEP=512,
        PROMPT_QUERY_BUCKET_MAX=1024,
        PROMPT_CTX_BUCKET_MAX=2,
        DECODE_BS_BUCKET_MAX=2,
        DECODE_BLOCK_BUCKET_MIN=64,
    )
    assert (prefill.queries, prefill.contexts) == ([128, 256, 512, 1024], [0, 1, 2])
    assert list(decode) == [(1, 1, 64), (2, 1, 64), (2, 1, 128)]
    assert not caplog.records


@pytest.mark.parametrize("strategy", ["", "exp", "lin"])
def test_a_variable_that_has_no_effect_is_reported(strategy, caplog):
    buckets_for(strategy, PROMPT_QUERY_BUCKET_PAD_MAX=512)
    assert "VLLM_PROMPT_QUERY_BUCKET_PAD_MAX" in caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {"PROMPT_QUERY_BUCKET_MIN": 9000},
        {"PROMPT_QUERY_BUCKET_STEP": 0},
        {"PROMPT_QUERY_BUCKET_STEP": "x"},
        {"PROMPT_QUERY_BUCKET_PAD_PERCENT": 60},
        {"PROMPT_QUERY_BUCKET_STEP": 1, "PROMPT_QUERY_BUCKET_MAX": 2**27},
    ],
)
def test_a_bad_range_is_refused(variables):
    with pytest.raises(BucketError, match="VLLM_PROMPT_QUERY_BUCKET_"):
        buckets_for("pad", **variables)


def test_lookup_takes_the_cheapest_and_not_the_first_in_order():
    buckets = Buckets([(1, 4096, 0), (2, 128, 0), (1, 256, 64), (1, 512, 4)])
    assert buckets.find(1, 100) == (2, 128, 0)
    assert buckets.find(1, 200, 2) == (1, 256, 64)
    assert buckets.find(2, 200) is None


def test_past_the_buckets_a_shape_is_never_too_small():
    assert [fallback_size(n, 2) for n in (1, 3, 9, 17)] == [1, 4, 12, 18]
    assert [fallback_size(n, 32) for n in (31, 129, 1000, 4001, 9000)] == [
        128,
        192,
        1280,
        4096,
        9408,
    ]
    prefill, _ = buckets_for("exp", PROMPT_BS_BUCKET_MAX=16)
    asked = [(3, 412, 0), (1, 9000, 0), (17, 128, 0)]
    assert [prefill.round_up(*shape) for shape in asked] == [
        (4, 512, 0),
        (1, 9408, 0),
        (18, 128, 0),
    ]


def test_lookup_agrees_with_a_search_of_every_bucket():
    draws = random.Random(0)
    for _ in range(50):
        shapes = [
            (draws.randint(1, 4), draws.randint(2, 40), draws.randint(0, 9)) for _ in range(40)
        ]
        buckets = Buckets(shapes[:10])
        for shape in shapes:
            fitting = [b for b in buckets if all(x >= y for x, y in zip(b, shape, strict=True))]
            found = buckets.round_up(*shape)
            assert all(x >= y for x, y in zip(found, shape, strict=True))
            assert not fitting or found.cost(128) == min(b.cost(128) for b in fitting)


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize("strategy", ["", "exp", "pad"])
def test_packs_hold_each_prompt_once_and_fit_a_bucket(strategy, is_merged):
    buckets, _ = buckets_for(strategy, is_merged, PROMPT_BS_BUCKET_MAX="" if is_merged else 4)
    draws, settings = random.Random(0), Settings(merged_prefill=is_merged, max_prompts=5)
    for count in range(30):
        prompts = [
            Prompt(draws.randint(0, draws.choice([99, 9000])), draws.choice([0, 300, 5000]), i)
            for i in range(count)
        ]
        packs = pack_prompts(prompts, buckets, settings)
        assert sorted(prompt for pack in packs for prompt in pack) == sorted(prompts)
        for pack in packs:
            assert len(pack) <= 5
            assert len(pack) == 1 or buckets.find(*needed_shape(pack, buckets, is_merged))


def test_decodes_are_cut_where_no_bucket_holds_them():
    buckets = Buckets([(2, 1, 8), (4, 1, 4)])
    groups = group_decodes([1, 1, 1, 1, 5, 3, 20, 1], buckets)
    assert [list(group) for group in groups] == [[0, 1, 2, 3], [4, 5], [6], [7]]


@pytest.mark.parametrize("length", [1, 100, 1500, 8192, 2**20])
def test_our_buckets_hold_all_that_the_limits_allow(length):
    settings = dataclasses.replace(Settings(), max_model_len=length, max_sequences=24)
    prefill, decode = make_buckets(settings)
    blocks = prefill.blocks(length)
    assert prefill.find(1, 8192, blocks) and decode.find(1, 1, blocks) and decode.find(24, 1, 24)


@pytest.mark.parametrize(
    ("workload", "tokens", "vendors", "own", "fitted"),
    [
        ("chat", 7949209, (1.25, 1.39), 1.07, 1.06),
        ("uniform", 40981502, (1.19, 1.32), 1.11, 1.07),
        ("bimodal", 13920362, (1.26, 1.36), 1.07, 1.05),
        ("short", 718120, (3.58, 1.98), 1.25, 1.25),
    ],
)
def test_modelled_cost_meets_its_targets(workload, tokens, vendors, own, fitted):
    assert sum(gaudi_prefill.lengths_of(workload, 1)) == tokens
    scores = gaudi_prefill.scores_of(workload)
    baselines = scores["vendor's default"], scores["vendor's merged exp"]
    assert tuple(round(score.flops, 2) for score in baselines) == vendors
    for score, target in ((scores["accel's own"], own), (scores["fitted"], fitted)):
        assert 1 < score.flops <= target and score.shapes <= 12
        assert workload != "chat" or score.passes_per_prompt <= 0.4
