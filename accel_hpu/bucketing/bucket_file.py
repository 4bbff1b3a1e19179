"""vllm-gaudi's bucket file. It is parsed, never evaluated."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from accel_hpu.bucketing.errors import BucketError, quoted
from accel_hpu.bucketing.settings import check_size, parse_size
from accel_hpu.bucketing.table import Bucket

FORMAT = 1  # stated in a comment, so that the vendor's reader takes the file too
MAX_BUCKETS = 100_000
MAX_RANGE = 10_000
FIELDS = (("batch", 1), ("query", 1), ("context", 0))  # each with its least value
VERSION = re.compile(r"#\s*accel buckets, format ([0-9]{1,9})\b")
FIELD = re.compile(r"range\s*\((?P<range>[^()]*)\)|\[(?P<list>[^][]*)\]|[^\s,;]+")


def parse_buckets(text: str, source: str = "the bucket file") -> list[Bucket]:
    """Each line is `(batch, query, context)`; a field may be a list or a `range`."""
    buckets: set[Bucket] = set()
    listed = 0
    for number, line in numbered_lines(text.lower()):
        with at_line(source, number):
            if (stated := VERSION.match(line)) and int(stated[1]) > FORMAT:
                raise BucketError(f"format {stated[1]} needs a newer accel; this reads {FORMAT}")
            if content := line.partition("#")[0].strip(" \t,;"):
                fields = _fields(content)
                listed += math.prod(map(len, fields))
                if listed > MAX_BUCKETS:
                    raise BucketError(f"the file passes the limit of {MAX_BUCKETS} buckets")
                buckets.update(map(Bucket._make, product(*fields)))
    if not buckets:
        raise BucketError(f"{source} lists no bucket; a line looks like (1, [256, 512], 0)")
    return sorted(buckets)


def format_buckets(buckets: Iterable[Bucket]) -> str:
    contexts = defaultdict(list)
    for bucket in sorted(set(buckets), key=lambda bucket: (bucket.is_decode, bucket)):
        contexts[bucket.batch, bucket.query].append(bucket.context)
    header = f"# accel buckets, format {FORMAT}\n# (batch, query tokens, context blocks)\n"
    return header + "".join(f"{(*shape, blocks)}\n" for shape, blocks in contexts.items())


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered as an editor does."""
    lines = re.split(r"\r\n|\r|\n", text.replace("\ufeff", ""))
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


@contextmanager
def at_line(source: str, number: int) -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise BucketError(f"{source}, line {number}: {error}") from None


def _fields(line: str) -> list[Sequence[int]]:
    inner = line[1:-1] if line.startswith("(") and line.endswith(")") else line
    fields = FIELD.finditer(inner)
    found = [next(fields, None) for _ in range(len(FIELDS) + 1)]
    if found.pop() or None in found:
        raise BucketError(f"expected (batch, query, context), got {quoted(line)}")
    return [_values(field, *kind) for field, kind in zip(found, FIELDS, strict=True) if field]


def _values(field: re.Match[str], name: str, least: int) -> Sequence[int]:
    values: Sequence[int]
    if field["range"] is None:
        values = _numbers(field[0] if field["list"] is None else field["list"], name, least)
    else:
        bounds = _numbers(field["range"], "a bound of range()", -MAX_RANGE)
        if len(bounds) not in (2, 3) or bounds[2:] == [0]:
            raise BucketError(f"expected range(start, end[, step]), got {quoted(field[0])}")
        values = range(*bounds)
        if len(values) > MAX_RANGE:
            raise BucketError(f"{quoted(field[0])} has over {MAX_RANGE} values")
    if not values:
        raise BucketError(f"{name} has no value in {quoted(field[0])}")
    check_size(name, min(values), least)
    return values


def _numbers(text: str, name: str, least: int) -> list[int]:
    words = re.findall(r"[^\s,;]+", text)
    for word in words:
        if re.fullmatch("0[0-9]+", word):  # [1,024] must not read as 1 and 24
            raise BucketError(f"{quoted(word)} starts with 0; write no thousands separator")
    return [parse_size(name, word, least) for word in words]
