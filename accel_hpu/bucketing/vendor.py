"""The buckets that vllm-gaudi's strategies give under its variables."""

import math
from collections.abc import Iterable
from itertools import product

from accel_hpu.bucketing import ranges
from accel_hpu.bucketing.bucket_file import MAX_BUCKETS
from accel_hpu.bucketing.errors import BucketError
from accel_hpu.bucketing.ranges import cdiv
from accel_hpu.bucketing.settings import Settings, parse_size
from accel_hpu.bucketing.table import Bucket

STRATEGIES = ("exp", "lin", "pad")
PARAMETERS = ("MIN", "STEP", "MAX", "PAD_MAX", "PAD_PERCENT")
PAD_PERCENT = 25
LONG_MODEL = 8192  # from this length, the top context is what the query leaves of the model


class VendorStrategy:
    """Reads the variables out of `variables`, so that what is left there had no effect."""

    def __init__(self, name: str, settings: Settings, variables: dict[str, str]) -> None:
        self._name, self._settings, self._variables = name, settings, variables

    def prefill(self) -> set[Bucket]:
        settings, is_merged = self._settings, self._settings.merged_prefill
        block, budget, length = settings.block_size, settings.max_tokens, settings.max_model_len
        prompts, batches = settings.max_prompts, [1]
        if not is_merged:
            prompts = self._take("PROMPT_BS", "MAX", 1, least=1)
            step = 2 if self._name == "exp" else 1
            batches = self._axis("PROMPT_BS", 1, step, prompts, cdiv(prompts, 4))
        least, stride = min(block, budget), 4 if is_merged else 1
        queries = self._axis("PROMPT_QUERY", least, block, budget, cdiv(budget, 4), stride)
        is_capped = self._name != "exp" and "VLLM_PROMPT_CTX_BUCKET_MAX" in self._variables
        contexts = self._contexts(queries[0], prompts)

        buckets = set()
        for batch, query, context in _product(batches, queries, contexts):
            left = (length - query) // block
            if context == contexts[-1] and length >= LONG_MODEL and left >= 0:
                context = min(left, context) if is_capped else left
            if is_merged:
                is_possible = context <= prompts * (max(0, length - query // prompts) // block)
            else:
                is_possible = batch * query <= budget and query <= max(length, queries[0])
                is_possible &= context <= cdiv(length - 1, block)
            if is_possible and batch and query > 1:
                buckets.add(Bucket(batch, query, context))
        return buckets

    def decode(self, most_blocks: int) -> set[Bucket]:
        block, sequences = self._settings.block_size, self._settings.max_sequences
        per_sequence = cdiv(self._settings.max_model_len, block)
        step, least_blocks, block_step = {
            "exp": (2, 1, sequences),
            "lin": (32, 1, block),
            "pad": (2, block, block),
        }[self._name]
        if self._name != "exp":
            most_blocks = max(most_blocks, block)
        batches = self._axis("DECODE_BS", 1, step, sequences, cdiv(sequences, 4))
        blocks = self._axis(
            "DECODE_BLOCK", least_blocks, block_step, most_blocks, cdiv(most_blocks, 4)
        )
        return {
            Bucket(batch, 1, min(count, batch * per_sequence))
            for batch, count in _product(batches, blocks)
            if 0 < batch <= count
        }

    def _contexts(self, least_query: int, prompts: int) -> list[int]:
        settings = self._settings
        block, budget, length = settings.block_size, settings.max_tokens, settings.max_model_len
        step, rows = (4, prompts) if settings.merged_prefill else (1, 1)
        if self._name == "exp":
            most = max(1, (length - (budget if length >= LONG_MODEL else block)) // block)
            return ranges.exponential(0, step, most * rows, max(2, _bits(most) + 1))
        left = max(0, length - least_query)
        most = left // block
        if self._name == "pad":
            most, step = cdiv(left, block), max(2, step)
        return self._axis("PROMPT_CTX", 0, step, most * rows, cdiv(budget, block))

    def _axis(
        self, axis: str, least: int, step: int, most: int, pad_max: int, stride: int = 1
    ) -> list[int]:
        """The sizes along an axis, from these defaults. Merging widens the step by `stride`."""
        if self._name == "exp":
            count = _bits(most) + (axis != "PROMPT_QUERY")
            return ranges.exponential(least, step * stride, most, count)
        defaults = (least, step, most, pad_max, PAD_PERCENT)[: 3 if self._name == "lin" else 5]
        values = [self._take(axis, *pair) for pair in zip(PARAMETERS, defaults, strict=False)]
        values[1] *= stride
        try:
            sizes = (ranges.linear if self._name == "lin" else ranges.padding_aware)(*values)
            if not sizes:
                raise BucketError("no multiple of STEP lies from MIN to MAX")
        except BucketError as error:
            raise BucketError(f"VLLM_{axis}_BUCKET_*: {error}") from None
        return sizes

    def _take(self, axis: str, parameter: str, default: int, least: int = 0) -> int:
        for spelling in (axis, axis.replace("QUERY", "SEQ")):  # the second is the older
            name = f"VLLM_{spelling}_BUCKET_{parameter}"
            if name in self._variables:
                return parse_size(name, self._variables.pop(name), least)
        return default


def _bits(size: int) -> int:
    """The base-2 logarithm, rounded up."""
    return (size - 1).bit_length()


def _product(*axes: list[int]) -> Iterable[tuple[int, ...]]:
    if (count := math.prod(map(len, axes))) > 10 * MAX_BUCKETS:
        raise BucketError(f"the ranges give {count} buckets; raise a VLLM_*_BUCKET_STEP")
    return product(*axes)
