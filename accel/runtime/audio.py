"""Reading audio files, and cutting long ones into the clips that Whisper takes."""

from pathlib import Path
from typing import Any

import numpy as np

import accel

MAX_SECONDS = 6 * 3600
PAUSE_SECONDS = 0.2


def read_audio(path: str | Path, rate: int) -> Any:
    """Mono float32 samples at `rate`, from any format that FFmpeg reads."""
    import av  # only speech needs it

    pieces, count = [], 0
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open anything else.
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"protocol_whitelist": ""}) as media,
        ):
            if not media.streams.audio:
                raise accel.InvalidInputError(f"{path} has no audio track")
            resampler = av.AudioResampler("flt", rate=rate)
            for frames in (media.decode(media.streams.audio[0]), [None]):  # `None` flushes
                for piece in (piece for frame in frames for piece in resampler.resample(frame)):
                    pieces.append(piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1))
                    if (count := count + piece.samples) > MAX_SECONDS * rate:
                        raise accel.InvalidInputError(
                            f"{path} is longer than the limit of {MAX_SECONDS // 3600} hours"
                        )
    except accel.AccelError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise accel.InvalidInputError(f"{path} is not audio, or is damaged") from error
    except OSError as error:
        raise accel.InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if not count:
        raise accel.InvalidInputError(f"{path} holds no sound")
    return np.concatenate(pieces)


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
