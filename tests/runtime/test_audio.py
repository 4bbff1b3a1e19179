import gc
import struct
import sys

import numpy as np
import psutil
import pytest

import accel
from accel.runtime import audio
from accel.runtime.audio import cut_into_clips, read_audio

av = pytest.importorskip("av")


def write_tone(path, codec, rate=16000, layout="mono", loudness=0.5):
    """One second of it. Gives the file's content."""
    tone = loudness * np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32)
    channels = av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(tone.repeat(channels)[None], "flt", layout)
    frame.rate = rate
    with av.open(path, "w") as media:
        stream = media.add_stream(codec, rate, layout=layout)
        media.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s24le", 8000, "7.1"),
        ("a.FLAC", "flac", 44100, "stereo"),
        ("a.mp3", "mp3", 44100, "mono"),
        ("a.m4a", "aac", 48000, "stereo"),
        ("a.webm", "libopus", 48000, "mono"),
    ],
)
def test_any_format_rate_and_channel_count(tmp_path, name, codec, rate, layout):
    write_tone(tmp_path / name, codec, rate, layout)
    samples = read_audio(tmp_path / name, 16000)
    assert len(samples) == pytest.approx(16000, abs=500)
    assert np.abs(np.fft.rfft(samples[:16000], 16000)).argmax() == 440
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("content", [b"", b"hello", b"RIFF\0\0\0\0WAVE"])
def test_what_is_not_audio(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(accel.InvalidInputError, match=r"a\.wav"):
        read_audio(tmp_path / "a.wav", 16000)


def test_long_audio_is_cut_at_pauses_and_all_is_kept():
    samples = np.random.default_rng(0).normal(size=7000)
    samples[2600:2640] = 0
    clips = cut_into_clips(samples, rate=100, most=3000)
    assert 2600 < len(clips[0]) < 2640 and max(map(len, clips)) <= 3000
    assert np.array_equal(np.concatenate(clips), samples)


def test_joined_and_padded_mp3s_are_read_whole(tmp_path):
    path = tmp_path / "a.mp3"
    parts = write_tone(path, "mp3", 44100, "stereo"), write_tone(path, "mp3", 22050), bytes(3000)
    path.write_bytes(b"".join(parts))
    assert len(read_audio(path, 16000)) == pytest.approx(32000, rel=0.06)


def test_tags_that_are_not_utf8_do_not_matter(tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(write_tone(path, "pcm_s16le").replace(b"Lavf", "café".encode("latin-1")))
    assert len(read_audio(path, 16000)) == 16000


def test_damage_is_named(tmp_path):
    path = tmp_path / "a.m4a"
    content = write_tone(path, "aac")
    with av.open(path) as media:
        packet = bytes(list(media.demux())[5])
    path.write_bytes(content.replace(packet, bytes(len(packet))))
    with pytest.raises(accel.InvalidInputError, match=r"damaged after 0\.\d s"):
        read_audio(path, 16000)
    write_tone(tmp_path / "a.wav", "pcm_f32le", loudness=np.nan)
    with pytest.raises(accel.InvalidInputError, match="not finite"):
        read_audio(tmp_path / "a.wav", 16000)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("webm", "libopus"),
        ("mp3", "mp3"),
        ("flac", "flac"),
        ("aac", "aac"),
    ],
)
def test_a_truncated_file_is_read_as_far_as_it_goes(tmp_path, caplog, name, codec):
    content = write_tone(path := tmp_path / f"a.{name}", codec, 48000)
    whole = read_audio(path, 16000)
    assert not caplog.messages
    path.write_bytes(content[:-2001])
    part = read_audio(path, 16000)
    assert 8000 < len(part) < len(whole)
    assert np.allclose(part[:8000], whole[:8000], atol=1e-4)
    assert name != "flac" or "cut off" in caplog.text


def test_channels_that_cancel_give_a_notice(tmp_path, caplog):
    soundfile, tone = pytest.importorskip("soundfile"), np.sin(np.arange(8000)) / 2
    soundfile.write(tmp_path / "a.wav", np.stack([tone, -tone], 1), 8000)
    read_audio(tmp_path / "a.wav", 16000)
    assert "only silence" in caplog.text and "a.wav" in caplog.text


def test_seven_hours_are_refused_without_decoding(tmp_path, monkeypatch):
    size, layout = 7 * 3600 * 8000, (16, 1, 1, 8000, 8000, 1, 8)
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(
            struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", size + 36, b"WAVEfmt ", *layout, b"data", size)
        )
        file.truncate(44 + size)  # sparse
    monkeypatch.setattr(audio, "_frames", lambda *_: pytest.fail("it decodes"))
    with pytest.raises(accel.InvalidInputError, match="limit of 6 hours"):
        read_audio(tmp_path / "a.wav", 16000)


def test_a_duration_that_is_only_estimated_is_not_trusted(tmp_path, monkeypatch):
    """The quiet start has a low bit rate, from which FFmpeg estimates far too long."""
    path = tmp_path / "a.aac"
    path.write_bytes(write_tone(path, "aac", loudness=0) * 6 + write_tone(path, "aac") * 3)
    whole = read_audio(path, 16000)
    with av.open(path) as media:
        assert media.duration > 11 * av.time_base
    monkeypatch.setattr(audio, "MAX_SECONDS", 11)
    assert len(read_audio(path, 16000)) == len(whole)


def test_no_thread_is_left_for_a_forked_process_to_wait_for(tmp_path):
    write_tone(tmp_path / "a.flac", "flac", 44100)
    gc.collect()
    before = {thread.id for thread in psutil.Process().threads()}
    gc.disable()
    try:
        read_audio(tmp_path / "a.flac", 16000)
        assert {thread.id for thread in psutil.Process().threads()} <= before
    finally:
        gc.enable()


def test_without_av(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(accel.UnsupportedError, match="needs av"):
        read_audio("a.wav", 16000)
