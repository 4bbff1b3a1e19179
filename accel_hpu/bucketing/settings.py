"""All that shapes the buckets and the packs, as one frozen value."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel_hpu.bucketing.errors import BucketError, quoted

MAX_SIZE = 2**27  # of any length or count
MERGE_VARIABLES = ("ACCEL_MERGED_PREFILL", "VLLM_MERGED_PREFILL")  # the first that is set wins
LIMIT_VARIABLES = {
    "max_prompts": "ACCEL_HPU_MAX_PROMPTS",
    "max_tokens": "ACCEL_HPU_MAX_TOKENS",
    "max_model_len": "ACCEL_HPU_MAX_MODEL_LEN",
    "max_sequences": "ACCEL_HPU_MAX_SEQUENCES",
}
YES, NO = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The limits say what is warmed up. Larger input still runs, in a shape compiled on the spot.

    Attributes:
        merged_prefill: whether several prompts may share a row.
        max_prompts: the most prompts in a prefill pass.
        max_tokens: the most tokens in a prefill pass.
        max_model_len: the most tokens in a sequence.
        max_sequences: the most sequences in a decode pass.
        block_size: the tokens in a block of context.
        vendor_variables: vllm-gaudi's bucketing variables, as `(name, value)` pairs.
    """

    merged_prefill: bool = True
    max_prompts: int = 16
    max_tokens: int = 8192
    max_model_len: int = 8192
    max_sequences: int = 256
    block_size: int = 128
    vendor_variables: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.merged_prefill, bool):
            raise BucketError(f"merged_prefill must be True or False, got {self.merged_prefill!r}")
        for name in (*LIMIT_VARIABLES, "block_size"):
            check_size(name, getattr(self, name), least=2 if name == "max_tokens" else 1)

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> "Settings":
        """Read from `os.environ`, or a mapping like it. An empty variable counts as unset."""
        given = {name: value.strip() for name, value in variables.items() if value.strip()}
        fields: dict[str, Any] = {
            field: parse_size(name, given[name])
            for field, name in LIMIT_VARIABLES.items()
            if name in given
        }
        if switch := next((name for name in MERGE_VARIABLES if name in given), None):
            fields["merged_prefill"] = parse_switch(switch, given[switch])
        vendors = (pair for pair in given.items() if re.match("VLLM_.*BUCKET", pair[0]))
        return cls(vendor_variables=tuple(sorted(vendors)), **fields)


def check_size(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_SIZE:
        raise BucketError(f"{name} must be an integer from {least} to {MAX_SIZE}, got {value!r}")
    return value


def parse_size(name: str, text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        raise BucketError(f"{name} must be a whole number, got {quoted(text)}")
    return check_size(name, int(text), least)


def parse_switch(name: str, text: str) -> bool:
    if text.lower() not in YES + NO:
        close = difflib.get_close_matches(text.lower()[:60], YES + NO, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise BucketError(
            f"{name} must be 1 or 0 (or true, false, on, off), got {quoted(text)}{hint}"
        )
    return text.lower() in YES
