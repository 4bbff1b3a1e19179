"""Detection."""


def detect() -> str | None:
    return None
