"""The conformance suite behind `accel check`. It needs no pytest."""

from accel.testing.case import Case, WrongResultError
from accel.testing.suite import cases

__all__ = ["Case", "WrongResultError", "cases"]
