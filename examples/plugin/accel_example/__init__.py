"""Every process that detects a platform imports this module, so it imports nothing heavy."""

import os

BACKEND_NAMES = ("EXAMPLE_ATTN", "EXAMPLE_PAGED_ATTN")


def detect() -> str | None:
    """A real plugin looks for its device's nodes or its driver here."""
    return "accel_example.platform.ExamplePlatform" if os.environ.get("EXAMPLE_DEVICE") else None


def why_absent() -> str:
    return "EXAMPLE_DEVICE is not set"
