"""Bucketing's one error. It is not accel's, as importing that would import torch."""


class BucketError(ValueError):
    """A setting, a bucket file or a length log is malformed."""


def quoted(text: str) -> str:
    """A user's text, short and with its control characters escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
