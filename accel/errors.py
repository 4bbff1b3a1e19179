"""Every error that accel raises on purpose."""

import difflib
from collections.abc import Iterable, Mapping


class AccelError(Exception):
    """The base of accel's errors."""


class InvalidInputError(AccelError, ValueError):
    """The input is malformed, or a name is unknown. No backend could take it."""


class UnsupportedError(AccelError):
    """The input is valid, but the backend that was asked for cannot serve it."""


class BuildError(UnsupportedError):
    """A backend's kernel could not be compiled on this machine."""


class PlatformError(AccelError):
    """A platform is absent or broken."""


def did_you_mean(text: str, choices: Iterable[str] | Mapping[str, str]) -> str:
    """A hint for a misspelt word, or nothing. A mapping gives each choice's full name."""
    names = choices if isinstance(choices, Mapping) else {choice: choice for choice in choices}
    close = difflib.get_close_matches(text[:100], names, n=1)
    return f" (did you mean {names[close[0]]}?)" if close else ""


def one_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote as a cause."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
