"""Reading audio files, and cutting long ones into the clips that Whisper takes."""

from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

import accel

MAX_SECONDS = 6 * 3600
PAUSE_SECONDS = 0.2
SILENCE = 1e-4  # -80 dB: the dither of 16-bit sound


def read_audio(path: str | Path, rate: int) -> Any:
    """Mono float32 samples at `rate`, from any format that FFmpeg reads."""
    try:
        import av  # only speech needs it
    except ImportError as error:
        raise accel.UnsupportedError(
            f"reading audio needs av ({error}); install accel's `transformers` extra"
        ) from error

    pieces, count = [], 0
    # With no protocol allowed, a playlist cannot make FFmpeg open anything else.
    options = {"protocol_whitelist": ""}
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", options=options, metadata_errors="ignore") as media,
        ):
            if not media.streams.audio:
                raise accel.InvalidInputError(f"{path} has no audio track")
            for piece in _resampled(_frames(media), rate):
                pieces.append(piece)
                if (count := count + len(piece)) > MAX_SECONDS * rate:
                    raise accel.InvalidInputError(
                        f"{path} is longer than the limit of {MAX_SECONDS // 3600} hours"
                    )
    except accel.AccelError:
        raise
    except (av.FFmpegError, ValueError) as error:
        fault = f"is damaged after {count / rate:.1f} s" if count else "is not audio, or is damaged"
        raise accel.InvalidInputError(f"{path} {fault}") from error
    except OSError as error:
        raise accel.InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if not count:
        raise accel.InvalidInputError(f"{path} holds no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise accel.InvalidInputError(f"{path} is damaged: some samples are not finite numbers")
    return samples


def _frames(media: Any) -> Iterator[Any]:
    """An MP3 may have a tag or padding among its frames, which comes as one bad packet."""
    import av

    stream, follows_bad = media.streams.audio[0], False
    for packet in media.demux(stream):
        try:
            yield from packet.decode()
            follows_bad = False
        except av.InvalidDataError:
            if follows_bad or media.format.name != "mp3":
                raise
            follows_bad = True


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Joined recordings and broadcasts change their rate and channels on the way."""
    import av

    for _, alike in groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):  # `None` flushes
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1)


def cut_into_clips(samples: Any, rate: int, most: int) -> list[Any]:
    """Each of at most `most` samples, ending at the quietest moment of its last quarter."""
    clips, pause = [], max(min(int(PAUSE_SECONDS * rate), most // 8), 1)
    while len(samples) > most:
        start = most - most // 4
        energy = np.square(samples[start:most], dtype=np.float64).cumsum()
        end = start + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        clips.append(samples[:end])
        samples = samples[end:]
    return [*clips, samples]


def is_silent(clip: Any) -> bool:
    return bool(np.abs(clip).max() < SILENCE)
