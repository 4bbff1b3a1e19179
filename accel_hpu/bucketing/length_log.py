"""A log of prompt lengths: one a line, a column of a table, or JSON."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from accel_hpu.bucketing.bucket_file import at_line, numbered_lines
from accel_hpu.bucketing.errors import BucketError, quoted
from accel_hpu.bucketing.settings import MAX_SIZE

# The names that a column of prompt lengths goes by, the surest first.
NAMES = (
    re.compile(r"(num|n)?(prompt|input|context)(token)?(s|len|lens|length|lengths|count)"),
    re.compile(r"(num|n|seq)?(len|length|token)s?"),
)
NUMBER = re.compile(r"\+?[0-9]{1,30}(\.[0-9]*)?(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
GROUPED = re.compile(r"[0-9]{1,3}([.,][0-9]{3})+")
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
Lines = Iterator[tuple[int, str]]


def parse_lengths(text: str, source: str = "the log", column: str | None = None) -> list[int]:
    is_array = re.match(r'[\s\ufeff]*\[\s*([{"\]]|[0-9]+\s*(,|\]\s*$))', text)
    lengths = (_from_array if is_array else _from_lines)(text, source, column)
    if not lengths:
        raise BucketError(f"{source} holds no prompt length; write one a line")
    return lengths


def _from_array(text: str, source: str, column: str | None) -> list[int]:
    lengths: list[int] = []
    try:
        for item in json.loads(text.lstrip("\ufeff")):
            lengths.append(_from_item(item, column))
    except json.JSONDecodeError as error:
        raise BucketError(f"{source}, line {error.lineno}: not JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise BucketError(f"{source}, item {len(lengths) + 1}: {error}") from None
    return lengths


def _from_lines(text: str, source: str, column: str | None) -> list[int]:
    lines = numbered_lines(text)
    lengths, header, delimiter = [], None, ","
    for number, line in lines:
        if re.match(r'"?#|sep=.$|[,;\s"]*$', line):
            continue
        with at_line(source, number):
            if line.startswith("{"):
                lengths.append(_from_record(line, column))
            elif header is not None:
                lengths.append(_from_row(_cells(line, lines, delimiter), *header))
            elif lengths or not (column or re.match(r'"?[^\W\d]|[,;]', line)):
                lengths.append(_length(line.partition("#")[0].strip(' \t,;"')))
            else:
                delimiter = max(",;\t|", key=line.count) if re.search("[,;\t|]", line) else " "
                if delimiter == " " and _names([line], column):  # one name of several words
                    delimiter = ","
                names = _cells(line, lines, delimiter)
                header = names, names.index(_name(names, column))
    return lengths


def _cells(line: str, rest: Lines, delimiter: str) -> list[str]:
    """A quoted cell may go on over the next lines."""
    text = chain([line], (more for _, more in rest))
    try:
        row = next(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise BucketError(f"the row is malformed ({error})") from None
    while row and not row[-1].strip():
        row.pop()
    return [cell.strip() for cell in row]


def _from_row(cells: list[str], names: list[str], index: int) -> int:
    if not index < len(cells) <= len(names):
        raise BucketError(f"the row has {len(cells)} values, but the header has {len(names)}")
    if SUMMARY.fullmatch(cells[0]):
        raise BucketError(f"the row {quoted(cells[0])} is a summary, not a prompt; remove it")
    return _length(cells[index])


def _from_record(line: str, column: str | None) -> int:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise BucketError(f"{quoted(line)} is not one JSON object") from None
    return _from_item(record, column)


def _from_item(item: object, column: str | None) -> int:
    return _length(str(item[_name(list(item), column)] if isinstance(item, dict) else item))


def _names(names: Sequence[str], column: str | None) -> list[str]:
    if column is not None:
        return [name for name in names if name.lower() == column.strip().lower()]
    for pattern in NAMES:
        if found := [
            name for name in names if pattern.fullmatch(re.sub(r"[\W_]", "", name.lower()))
        ]:
            return found
    return []


def _name(names: Sequence[str], column: str | None) -> str:
    found = _names(names, column)
    if len(found) != 1:
        wanted = "of prompt lengths" if column is None else f"named {quoted(column)}"
        raise BucketError(
            f"expected a length, or one column {wanted}, but found "
            f"{quoted(', '.join(found or names))}; name it with --column, or start a comment with #"
        )
    return found[0]


def _length(text: str) -> int:
    if GROUPED.fullmatch(text):
        raise BucketError(f"{quoted(text)} is ambiguous; write one length, with no separator")
    if not (NUMBER.fullmatch(text) and float(text).is_integer() and 1 <= float(text) <= MAX_SIZE):
        raise BucketError(f"a length is one whole number from 1 to {MAX_SIZE}, got {quoted(text)}")
    return int(float(text))
