"""The file of measurements."""

import dataclasses
import itertools
import json
import math
import multiprocessing
import os
import signal
import sys

import pytest

import accel
from accel.attn.descriptor import BatchDescriptor
from accel.attn.dispatch import tuning
from accel.machine import Machine, Package
from tests.attn.fakes import fake_backend, fake_platform
from tests.support import make_spec, stored

SPEC = make_spec("packed")
MACHINE = Machine(platform="cuda", device_name="Card", packages=(Package("torch", "2.11"),))
TIMINGS = {"sequences=4 queries=1 keys=1024 mask=none": {"A": 20.5, "B": 12}}
VERSION_1 = stored("tuning-1.json")


@pytest.fixture(autouse=True)
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning.json"


def test_what_is_saved_is_version_1(path, caplog):
    assert tuning.load_timings(MACHINE, SPEC) == {}
    assert tuning.shape_class(BatchDescriptor(3, 1, 513)) in TIMINGS
    tuning.save_timings(MACHINE, {SPEC: TIMINGS})
    assert json.loads(path.read_text()) == json.loads(VERSION_1)
    assert tuning.load_timings(MACHINE, SPEC) == TIMINGS
    assert tuning.load_timings(MACHINE, make_spec("paged")) == {}
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\n\r\n"])
def test_a_file_as_editors_save_it(path, encoding, newline):
    path.write_bytes(VERSION_1.replace("\n", newline).encode(encoding))
    assert tuning.load_timings(MACHINE, SPEC) == TIMINGS


DAMAGE = {
    "empty": b"",
    "cut_short": VERSION_1[:90].encode(),
    "binary": b"\x80\x00\xff",
    "a_list": b"[]",
    "no_version": b'{"machines": []}',
    "no_machine": b'{"version": 1, "machines": [null]}',
    "deep": b"[" * 100_000,
    **{time: VERSION_1.replace("20.5", time).encode() for time in ('"x"', "-1", "NaN", "null")},
}


@pytest.mark.parametrize("content", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_ignored_with_one_warning_and_kept_aside(path, content, caplog):
    path.write_bytes(content)
    assert tuning.load_timings(MACHINE, SPEC) == tuning.load_timings(MACHINE, SPEC) == {}
    [warning] = caplog.messages
    assert str(path) in warning
    tuning.save_timings(MACHINE, {SPEC: TIMINGS})
    assert tuning.load_timings(MACHINE, SPEC) == TIMINGS
    assert path.with_suffix(".damaged.json").read_bytes() == content


def test_stale_results_are_ignored_with_a_warning_but_not_lost(path, caplog):
    path.write_text(VERSION_1)
    assert tuning.load_timings(dataclasses.replace(MACHINE, device_name="Other"), SPEC) == {}
    assert not caplog.messages
    upgraded = dataclasses.replace(MACHINE, packages=(Package("torch", "2.12"),))
    assert tuning.load_timings(upgraded, SPEC) == {}
    assert "stale" in caplog.text
    tuning.save_timings(upgraded, {SPEC: {"other": {"A": 1}}})
    assert tuning.load_timings(MACHINE, SPEC) == TIMINGS


def test_a_newer_file_is_neither_read_nor_overwritten(path, caplog):
    path.write_text(newer := VERSION_1.replace('"version": 1', '"version": 2'))
    assert tuning.load_timings(MACHINE, SPEC) == {}
    assert "newer accel" in caplog.text
    with pytest.raises(accel.AccelError, match="newer accel"):
        tuning.save_timings(MACHINE, {SPEC: TIMINGS})
    assert path.read_text() == newer


@pytest.mark.parametrize("times", [{}, {"A": 0}, {"A": math.nan}, {"A": math.inf}], ids=str)
def test_a_bad_measurement_cannot_spoil_the_file(path, times):
    path.write_text(VERSION_1)
    with pytest.raises(accel.InvalidInputError, match="finite and above 0"):
        tuning.save_timings(MACHINE, {SPEC: {"shape": times}})
    assert path.read_text() == VERSION_1


def test_a_folder_that_cannot_be_written_is_named(path, monkeypatch):
    path.touch()
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(path / "inside_a_file"))
    assert tuning.load_timings(MACHINE, SPEC) == {}
    with pytest.raises(accel.InvalidInputError, match=r"cannot write .*ACCEL_CACHE_DIR"):
        tuning.save_timings(MACHINE, {SPEC: TIMINGS})


def save_many(writer, start):
    start.wait()
    for index in range(10):
        tuning.save_timings(MACHINE, {SPEC: {f"{writer} {index}": {"A": 1}}})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_several_processes_lose_nothing(path, caplog):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)
    writers = [context.Process(target=save_many, args=(writer, start)) for writer in range(4)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        tuning.load_timings(MACHINE, SPEC)  # would warn of half a file
        writers[0].join(0.002)
    assert len(tuning.load_timings(MACHINE, SPEC)) == 40
    assert not caplog.messages
    assert not list(path.parent.glob(".tuning*"))


def save_until_killed(calls):
    """Dies as the saving code makes its call of that number into C, as all file operations are."""
    left = itertools.count(calls, -1)

    def watch(frame, event, _):
        is_ours = frame.f_code.co_filename in (tuning.__file__, tuning.files.__file__)
        if is_ours and event == "c_call" and not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    tuning.save_timings(MACHINE, {SPEC: {"new": {"A": 1}}})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_at_any_moment_leaves_the_earlier_results(path, caplog):
    tuning.save_timings(MACHINE, {SPEC: TIMINGS})
    for calls in itertools.count():
        writer = multiprocessing.get_context("fork").Process(target=save_until_killed, args=[calls])
        writer.start()
        writer.join()
        assert tuning.load_timings(MACHINE, SPEC).items() >= TIMINGS.items()
        if writer.exitcode != -signal.SIGKILL:
            break
    assert calls > 10 and "new" in tuning.load_timings(MACHINE, SPEC)
    assert not caplog.messages and not list(path.parent.glob(".tuning*"))


def test_measurements_steer_plans_of_their_shape_only():
    platform = fake_platform(fake_backend("A"), fake_backend("B"))
    tuning.save_timings(platform.get_machine(), {SPEC: TIMINGS})
    backend = platform.get_attn_backend(SPEC)
    for keys, name, basis in ((600, "B", "measured speed"), (500, "A", "the platform's order")):
        batch = accel.Batch(query_lens=[1] * 3, kv_lens=[keys] * 3)
        verdict = platform.explain(SPEC, batch)
        assert (backend.plan(batch).backend_name, verdict.chosen) == (name, name)
        assert verdict.basis == basis
