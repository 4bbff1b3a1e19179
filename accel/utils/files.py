"""Reading text as people save it, and writing files that survive a crash."""

import codecs
import os
import uuid
from pathlib import Path

from accel.errors import InvalidInputError


def read_text(path: Path, max_bytes: int) -> str:
    """A UTF-8 or UTF-16 file's text, without its byte order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise InvalidInputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8"
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, whenever the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
