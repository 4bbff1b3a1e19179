"""The variables, as a backend reads them."""

import codecs
import copy
import pickle

import pytest

import accel
from tests.backends.helpers import assert_identical, inputs_for


def prefill_rows(backend):
    return [b.query for b in backend.buckets if b.query > 1 and not b.context]


@pytest.mark.parametrize(
    ("ours", "vendors", "is_merged"),
    [("", "", True), ("0", "", False), ("", " False ", False), ("ON", "0", True), ("", "1", True)],
)
def test_the_switch(make, monkeypatch, ours, vendors, is_merged):
    monkeypatch.setenv("ACCEL_MERGED_PREFILL", ours)
    monkeypatch.setenv("VLLM_MERGED_PREFILL", vendors)
    groups = make("packed").split(accel.Batch(query_lens=[10, 20]))
    assert len(groups) == (1 if is_merged else 2)


def test_limits_come_from_variables_and_arguments_beat_them(make, monkeypatch):
    monkeypatch.setenv("ACCEL_HPU_MAX_PROMPTS", "2")
    monkeypatch.setenv("ACCEL_HPU_MAX_TOKENS", "300")
    backend, batch = make("packed"), accel.Batch(query_lens=[10] * 4)
    wider = backend.with_settings(max_prompts=4)
    assert prefill_rows(backend) == prefill_rows(wider) == [128, 256, 300]
    assert (len(backend.split(batch)), len(wider.split(batch))) == (2, 1)


def test_the_default_buckets(make):
    assert len(prefill_rows(make("paged"))) == 12
    assert [len(make(layout).buckets) for layout in ("dense", "packed", "paged")] == [0, 48, 147]


def test_the_vendors_variables_reach_the_plan(make, monkeypatch):
    monkeypatch.setenv("VLLM_BUCKETING_STRATEGY", "exp")
    backend = make("packed")
    assert prefill_rows(backend) == [512, 1024, 1536, 2048, 3072, 4096, 6144, 8192]
    assert backend.plan(accel.Batch(query_lens=[3])).num_tokens == 512


def test_a_bucket_file_saved_on_windows(make, monkeypatch, tmp_path):
    path = tmp_path / "buckets.txt"
    path.write_bytes(codecs.BOM_UTF16_LE + "(1, [96, 200], 0)\r\n".encode("utf-16-le"))
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(path))
    assert prefill_rows(make("paged")) == [96, 200]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ACCEL_MERGED_PREFILL", "maybe", "ACCEL_MERGED_PREFILL must be 1 or 0"),
        ("ACCEL_HPU_MAX_PROMPTS", "0", "ACCEL_HPU_MAX_PROMPTS must be an integer from 1"),
        ("ACCEL_HPU_MAX_TOKENS", "8k", "ACCEL_HPU_MAX_TOKENS must be a whole number"),
        ("VLLM_BUCKETING_STRATEGY", "linear", "must be exp, lin or pad, got 'linear'"),
        ("VLLM_BUCKETING_FROM_FILE", "no-such-file", "cannot read no-such-file"),
    ],
)
def test_a_bad_value_is_refused(make, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(accel.InvalidInputError, match=message):
        make("paged")


def test_a_bad_line_is_refused_with_its_number(make, use_buckets):
    use_buckets("# rows\n\n(1, 128, 0)\n(1, 256)\n")
    with pytest.raises(accel.InvalidInputError, match=r"buckets\.txt, line 4: expected"):
        make("paged")


@pytest.mark.parametrize("changes", [{"max_prompt": 2}, {"max_tokens": 1}, {"merged_prefill": "0"}])
def test_a_bad_setting_is_refused(make, changes):
    with pytest.raises(accel.InvalidInputError, match=next(iter(changes))):
        make("paged").with_settings(**changes)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_the_settings_and_the_buckets(make, use_buckets, monkeypatch, clone):
    use_buckets("(1, 24, 0)")
    backend = make("packed").with_settings(max_prompts=3)
    plan, inputs = backend.plan(accel.Batch(query_lens=[4, 9])), inputs_for(backend, [13], [13])
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", "gone.txt")
    assert (clone(backend).settings, clone(backend).buckets) == (backend.settings, backend.buckets)
    twin = clone(plan)
    assert twin.num_tokens == 24 and twin.last_token_indices.tolist() == [3, 12, -1]
    assert_identical(twin.run(*inputs[:3]), plan.run(*inputs[:3]))
    assert clone(make("dense")).name == "HPU_ATTN"
