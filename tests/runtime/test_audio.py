import sys

import numpy as np
import pytest

import accel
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
    path = tmp_path / "a.flac"
    path.write_bytes(write_tone(path, "flac")[:-500])
    with pytest.raises(accel.InvalidInputError, match=r"damaged after 0\.\d s"):
        read_audio(path, 16000)
    write_tone(tmp_path / "a.wav", "pcm_f32le", loudness=np.nan)
    with pytest.raises(accel.InvalidInputError, match="not finite"):
        read_audio(tmp_path / "a.wav", 16000)


def test_without_av(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(accel.UnsupportedError, match="needs av"):
        read_audio("a.wav", 16000)
