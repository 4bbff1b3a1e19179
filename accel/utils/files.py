"""Reading text as people save it, and writing files."""

import codecs
import os
import uuid
from pathlib import Path

from accel.errors import InvalidInputError


def read_text(path: Path, max_bytes: int, errors: str = "replace") -> str:
    """A UTF-8 or UTF-16 file's text, without its byte order mark.

    Stray bytes become U+FFFD. A reader that keeps the user's text passes `errors="strict"`.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise InvalidInputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8"
        ) from error


def write_output(path: Path, content: bytes) -> None:
    """Writes in place, as a shell does, so links, pipes and permissions stay as they are."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from error


def is_same_file(one: Path, other: Path) -> bool:
    """Whether writing one would overwrite the other. Neither needs to exist."""
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def write_atomically(path: Path, content: bytes) -> None:
    """For caches: other processes see the old content or the new, even if the writer is killed."""
    path = Path(os.path.realpath(path))  # a symbolic link stays a link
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
