"""Whatever the text, a parser gives a sound value or its own error. Nothing else escapes."""

import importlib
import os
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import accel
from accel.attn.capabilities import release
from accel.bench.workloads import read_workloads
from accel.machine import DeviceCapability
from accel_cuda.device.nvml import Card
from accel_cuda.device.visibility import visible_cards
from accel_hpu.bucketing import BucketError, format_buckets, parse_buckets
from accel_hpu.bucketing.length_log import parse_lengths
from accel_hpu.device import cards as gaudi_cards
from accel_npu.device import nodes
from tests.backends.drawn import seeded
from tests.support import stored

HUGE = "9" * 5000  # more digits than Python converts
WORDS = (
    *"019()[]{},;:.-+\"'#&*!|\\ \t\r\n\x1b\ufeff\u00b2\u0663",
    *("range(", "len", "null", "true", "NaN", "1e999", "[]", "{}", '"x"', "!!int ", "!!bool "),
    *("\\ud800", "GPU-", "MIG-", "9" * 30, HUGE, "[" * 2000),
)
texts = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
fuzz = seeded(300)


@st.composite
def edited(draw, text):
    """A good file with a few slips, which gets further than noise does."""
    for _ in range(draw(st.integers(1, 3))):
        starts = [0, *(at + 1 for at, sign in enumerate(text) if sign in " ,[(\n")]
        at = draw(st.sampled_from(starts))
        text = text[:at] + draw(st.sampled_from(WORDS)) + text[at + draw(st.integers(0, 4)) :]
    return text


@fuzz
@given(st.integers(0, 999), st.integers(0, 999), texts)
def test_versions(major, minor, text):
    assert release(f"{major}.{minor}.{text}") == (major, minor)
    assert len(release(text)) in (0, 2)


lists = st.lists(st.sampled_from("0123") | texts, max_size=4).map(",".join)


@fuzz
@given(lists)
@example(HUGE)
def test_visible_gpus(text):
    cards = [Card(f"GPU-{i}", "Card", DeviceCapability(9, 0), 1) for i in range(3)]
    shown = visible_cards(cards, text, None)
    assert shown is None or (len({*shown}) == len(shown) and {*shown} <= {*cards})


@fuzz
@given(lists)
def test_visible_ascend_devices_and_gaudi_modules(text):
    with mock.patch.dict(
        os.environ, {nodes.VISIBLE_DEVICES: text, gaudi_cards.VISIBLE_MODULES: text}
    ):
        assert 0 <= nodes.visible_count(3) <= min(3, text.count(",") + 1)
        with suppress(accel.PlatformError):
            shown = gaudi_cards.visible([gaudi_cards.Card("GAUDI2", "", i) for i in range(3)])
            assert [card.module for card in shown] == list(map(int, text.split(",")))


@fuzz
@given(texts | edited(stored("buckets-1.txt")))
def test_bucket_files(text):
    try:
        buckets = parse_buckets(text)
    except BucketError as error:
        assert str(error).isprintable()
    else:
        assert parse_buckets(format_buckets(buckets)) == buckets


LOGS = "12\n700\n", "id, prompt_len\n1, 12\n", '{"input_tokens": 12}\n', '[12, {"len": 7}]'


@fuzz
@given(st.one_of(texts, *map(edited, LOGS)))
def test_length_logs(text):
    try:
        assert min(parse_lengths(text)) >= 1
    except BucketError as error:
        assert str(error).isprintable()


def read_stages(path):
    pytest.importorskip("transformers")
    return importlib.import_module("accel.runtime.config").read_config(path, "cpu")


@pytest.mark.parametrize(
    ("sample", "read"),
    [("workloads-1.jsonl", read_workloads), ("stages-1.yaml", read_stages)],
    ids=["workloads", "stages"],
)
@fuzz
@given(data=st.data())
def test_files_with_keys(tmp_path, sample, read, data):
    path = tmp_path / sample
    path.write_bytes(data.draw(edited(stored(sample))).encode())
    try:
        assert read(path)
    except accel.InvalidInputError as error:
        assert str(error).startswith(str(path))
