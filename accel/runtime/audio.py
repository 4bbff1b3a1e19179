"""Reading audio files, and cutting long ones into the clips that Whisper takes."""

import logging
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

import accel

MAX_SECONDS = 6 * 3600
PAUSE_SECONDS = 0.2
SILENCE = 1e-4  # -80 dB: the dither of 16-bit sound
ESTIMATED = ("mp3", "aac")  # formats whose duration FFmpeg may guess from the bit rate
logger = logging.getLogger("accel")


def read_audio(path: str | Path, rate: int) -> Any:
    """Mono float32 samples at `rate`, from any format that FFmpeg reads.

    A truncated file is read as far as it goes. FFmpeg gets no threads of its own: they would
    outlive this call, and a forked process that collects their owner would wait for them for ever.
    """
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
            _check_duration(path, _stated_seconds(media))
            for piece in _resampled(_frames(media, path), rate):
                pieces.append(piece)
                count += len(piece)
                _check_duration(path, count / rate)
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
    if is_silent(samples):
        logger.warning("accel hears only silence in %r, once its channels are mixed", str(path))
    return samples


def _check_duration(path: str | Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise accel.InvalidInputError(
            f"{path} is longer than the limit of {MAX_SECONDS // 3600} hours"
        )


def _stated_seconds(media: Any) -> float:
    """The duration, without decoding. It is 0 if the file does not say."""
    import av

    stream = media.streams.audio[0]
    stated = stream.duration * stream.time_base if stream.duration else 0
    stated = stated or (media.duration or 0) / av.time_base
    if stated > MAX_SECONDS and media.format.name in ESTIMATED:
        stated = sum(packet.duration or 0 for packet in media.demux(stream)) * stream.time_base
        media.seek(0)
    return float(stated)


def _frames(media: Any, path: str | Path) -> Iterator[Any]:
    """Bad data at the end is a truncation. Before more audio, it is damage."""
    import av

    stream, bad_packets = media.streams.audio[0], 0
    stream.codec_context.thread_count = 1
    allowed = int(media.format.name == "mp3")  # a tag between joined files is one bad packet
    try:
        for packet in media.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                bad_packets += 1
                continue
            if frames:
                if bad_packets > allowed:
                    raise ValueError("audio follows bad data")
                bad_packets = 0
            yield from frames
    except av.InvalidDataError:
        bad_packets += 1
    if bad_packets > allowed:
        logger.warning("accel reads only the start of %r: its end is cut off or damaged", str(path))


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Joined recordings and broadcasts change their rate and channels on the way."""
    import av

    for _, alike in groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, threads=1)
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
    return bool(max(clip.max(), -clip.min()) < SILENCE)
