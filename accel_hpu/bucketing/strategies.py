"""The buckets that the settings ask for: a file's, a strategy of the vendor's, or accel's own."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from accel_hpu.bucketing.bucket_file import parse_buckets
from accel_hpu.bucketing.errors import BucketError, quoted
from accel_hpu.bucketing.ranges import cdiv, doubling
from accel_hpu.bucketing.settings import Settings, parse_switch
from accel_hpu.bucketing.table import Bucket, Buckets
from accel_hpu.bucketing.vendor import STRATEGIES, VendorStrategy

# Short prompts fill one another's padding, so rows need fine steps only for steps of few tokens.
ROW_LENGTHS = (128, 256, 384, *range(512, 4097, 512))
LEAST_DECODE_BLOCKS = 8
DECODE_KEYS = 2**19  # in a pass: 64 GiB of an 8B Llama's cache, about what a card holds
logger = logging.getLogger("accel")


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def make_buckets(
    settings: Settings, read: Callable[[Path], str] = _read
) -> tuple[Buckets, Buckets]:
    """The prefill buckets and the decode buckets. `read` gives a bucket file's text."""
    variables = dict(settings.vendor_variables)
    listed: Iterable[Bucket] = ()
    if path := variables.pop("VLLM_BUCKETING_FROM_FILE", None):
        listed, source = parse_buckets(read(Path(path).expanduser()), path), "a bucket file"
    elif name := _strategy_name(variables):
        strategy, source = VendorStrategy(name, settings, variables), f"the {name} strategy"
        listed = strategy.prefill() | strategy.decode(_most_decode_blocks(settings))
    else:
        source = "accel's own buckets; VLLM_BUCKETING_STRATEGY=lin or pad reads ranges"
    if variables:
        logger.warning("accel finds no use for %s with %s", ", ".join(variables), source)

    prefill = [bucket for bucket in listed if not bucket.is_decode]
    decode = [bucket for bucket in listed if bucket.is_decode]
    if settings.merged_prefill:  # the rows of a batch become one
        prefill = [Bucket(1, b.tokens, b.batch * b.context) for b in prefill]
    return (
        Buckets(prefill or own_prefill(settings, row_lengths(settings)), settings.block_size),
        Buckets(decode or own_decode(settings), settings.block_size),
    )


def row_lengths(settings: Settings) -> list[int]:
    lengths = (*ROW_LENGTHS, *doubling(2 * ROW_LENGTHS[-1], settings.max_tokens))
    return [*(n for n in lengths if n < settings.max_tokens), settings.max_tokens]


def own_prefill(settings: Settings, lengths: Iterable[int]) -> list[Bucket]:
    """Few contexts suffice: 1024 keys of padding add under 4% to a row's cost."""
    longest = settings.max_model_len
    keys = (0, min(1024, longest), *doubling(4096, longest), longest)
    contexts = sorted({cdiv(count, settings.block_size) for count in keys})
    return [Bucket(1, length, context) for length in lengths for context in contexts]


def own_decode(settings: Settings) -> list[Bucket]:
    """Batches double. Blocks, whose reading is most of decode's time, grow half as fast."""
    per_sequence = cdiv(settings.max_model_len, settings.block_size)
    buckets = []
    for batch in (*doubling(1, settings.max_sequences), settings.max_sequences):
        most = min(batch * per_sequence, _most_decode_blocks(settings))
        powers = doubling(max(batch, LEAST_DECODE_BLOCKS), most)
        counts = {most, *(min(n, most) for power in powers for n in (power, power * 3 // 2))}
        buckets += [Bucket(batch, 1, count) for count in counts]
    return buckets


def _most_decode_blocks(settings: Settings) -> int:
    per_sequence = cdiv(settings.max_model_len, settings.block_size)
    in_memory = max(DECODE_KEYS // settings.block_size, per_sequence)
    return min(per_sequence * settings.max_sequences, in_memory)


def _strategy_name(variables: dict[str, str]) -> str | None:
    name = variables.pop("VLLM_BUCKETING_STRATEGY", "").lower()
    if name and name not in STRATEGIES:
        raise BucketError(f"VLLM_BUCKETING_STRATEGY must be exp, lin or pad, got {quoted(name)}")
    older = "VLLM_EXPONENTIAL_BUCKETING"
    if older in variables:
        return "exp" if parse_switch(older, variables.pop(older)) else "lin"
    return name or None
