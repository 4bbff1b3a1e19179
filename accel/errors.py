"""Every error that accel raises on purpose."""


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


def one_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote as a cause."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
