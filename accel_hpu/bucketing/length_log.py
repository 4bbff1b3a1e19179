"""A log of prompt lengths: one a line, a column of a table, or JSON."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from accel_hpu.bucketing.bucket_file import at_line
from accel_hpu.bucketing.errors import BucketError, quoted
from accel_hpu.bucketing.settings import MAX_SIZE

# The names of a column of prompt lengths, and names that count only where it has none of those.
PROMPT_NAME = re.compile(r"(num|n)?(prompt|input|context)(token)?(s|len|lens|length|lengths|count)")
GENERAL_NAME = re.compile(r"(num|n|seq)?(len|length|token)s?")
NUMBER = re.compile(r"\+?[0-9]{1,30}(\.[0-9]*)?(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
GROUPED = re.compile(r"[0-9]{1,3}([.,][0-9]{3})+")
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
NO_DATA = re.compile(r'\s*("?#|sep=.\s*$|[,;"\s]*$)')  # outside a table
MAX_TITLE_LINES = 20


class _Header(NamedTuple):
    line: int  # from 1
    delimiter: str
    names: tuple[str, ...]


def parse_lengths(text: str, source: str = "the log", column: str | None = None) -> list[int]:
    text = text.replace("\ufeff", "")  # joined files keep their byte order marks
    if re.match(r'\s*\[\s*([{"\]]|[0-9]+\s*(,|\]\s*$))', text):
        lengths = _from_array(text, source, column)
    else:
        usual = csv.field_size_limit(2**31 - 1)  # a cell may hold a whole prompt
        try:
            lengths = _from_lines(io.StringIO(text, newline="").readlines(), source, column)
        finally:
            csv.field_size_limit(usual)
    if not lengths:
        raise BucketError(f"{source} holds no prompt length; write one a line")
    return lengths


def _from_array(text: str, source: str, column: str | None) -> list[int]:
    lengths: list[int] = []
    try:
        for item in json.loads(text):
            lengths.append(_from_item(item, column))
    except json.JSONDecodeError as error:
        raise BucketError(f"{source}, line {error.lineno}: not JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise BucketError(f"{source}, item {len(lengths) + 1}: {error}") from None
    return lengths


def _from_lines(lines: list[str], source: str, column: str | None) -> list[int]:
    if header := _find_header(lines, source, column):
        return _from_table(lines, header, source, column)
    lengths: list[int] = []
    for number, line in _data_lines(lines):
        with at_line(source, number):
            if line.startswith("{"):
                lengths.append(_from_record(line, column))
            elif column or (not lengths and re.match(r'"?[^\W\d]|[,;]', line)):
                raise _no_column([line], column)
            else:
                lengths.append(_length(_bare(line)))
    return lengths


def _data_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((i, line.strip()) for i, line in enumerate(lines, 1) if not NO_DATA.match(line))


def _bare(line: str) -> str:
    return line.partition("#")[0].strip(' \t,;"')


def _find_header(lines: list[str], source: str, column: str | None) -> _Header | None:
    """A title may name lengths too, so the header is the line that has numbers below it."""
    headers = []
    for number, line in islice(_data_lines(lines), MAX_TITLE_LINES + 1):
        if line.startswith("{") or re.fullmatch(r"[0-9.,;|\s]+", _bare(line)):
            break
        if header := _as_header(number, lines[number - 1], column):
            _, cells = next(_rows(lines, header, source, column), (0, []))
            is_as_wide = len(cells) == len(header.names)
            numbers = [i for i, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
            if numbers and (is_as_wide or _matches(header.names, column)[0] in numbers):
                return header
            headers.append(header)
    return headers[-1] if headers else None  # reading its rows will name the fault


def _as_header(number: int, line: str, column: str | None) -> _Header | None:
    """Spaces come last, as a name may be several words."""
    for delimiter in (*sorted(",;\t|", key=line.count, reverse=True), " "):
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if _matches(names := tuple(_trimmed(row)), column):
            return _Header(number, delimiter, names)
    return None


def _trimmed(row: list[str]) -> list[str]:
    while row and not row[-1].strip():
        row.pop()
    return [cell.strip() for cell in row]


def _rows(
    lines: list[str], header: _Header, source: str, column: str | None
) -> Iterator[tuple[int, list[str]]]:
    """The cells below the header, with each row's first line."""
    body, index = islice(lines, header.line, None), _matches(header.names, column)[0]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in map(_trimmed, reader):
            is_blank = not any(cell.strip(",;") for cell in cells)
            if not (is_blank or _is_comment(cells, header, index) or tuple(cells) == header.names):
                yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BucketError(f"{source}, line {number}: the row is malformed ({error})") from None


def _is_comment(cells: list[str], header: _Header, index: int) -> bool:
    """A prompt may start with # too, but then a number follows it."""
    if not cells[0].startswith("#"):
        return False
    if index == 0 or (header.delimiter == " " and cells[0] == "#"):
        return True
    return not any(map(NUMBER.fullmatch, cells))


def _from_table(lines: list[str], header: _Header, source: str, column: str | None) -> list[int]:
    with at_line(source, header.line):
        index = _index(header.names, column)
    lengths, width = [], len(header.names)
    least = width if header.delimiter == " " else index + 1  # spaces cannot show an empty cell
    for number, cells in _rows(lines, header, source, column):
        with at_line(source, number):
            if not least <= len(cells) <= width:
                raise BucketError(f"the row has {len(cells)} values, but the header has {width}")
            if SUMMARY.fullmatch(cells[0]):
                raise BucketError(
                    f"the row {quoted(cells[0])} is a summary, not a prompt; remove it"
                )
            lengths.append(_length(cells[index]))
    return lengths


def _from_record(line: str, column: str | None) -> int:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise BucketError(f"{quoted(line)} is not one JSON object") from None
    return _from_item(record, column)


def _from_item(item: object, column: str | None) -> int:
    if not isinstance(item, dict):
        return _length(str(item))
    fields = _flattened(item)
    names = tuple(fields)
    return _length(str(fields[names[_index(names, column)]]))


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Nested fields get names like `usage.prompt_tokens`. Nested text and lists are left out."""
    fields, pending = {}, [("", record)]
    for prefix, part in pending:
        for key, value in part.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}.", value))
            elif not (prefix and isinstance(value, str | list)) or NUMBER.fullmatch(str(value)):
                fields[prefix + key] = value
    return fields


@lru_cache(64)  # most records of a log have the same keys
def _matches(names: tuple[str, ...], column: str | None) -> list[int]:
    """The columns that may hold the lengths. A whole name wins over a dotted name's last part."""
    whole = [name.lower() for name in names]
    last = [name.rpartition(".")[2] for name in whole]
    if column is None:
        whole, last = ([re.sub(r"[\W_]", "", name) for name in each] for each in (whole, last))
        searches = [(PROMPT_NAME, whole), (PROMPT_NAME, last), (GENERAL_NAME, whole)]
    else:
        wanted = re.compile(re.escape(column.strip().lower()))
        searches = [(wanted, whole), (wanted, last)]
    for pattern, spellings in searches:
        if found := [i for i, name in enumerate(spellings) if pattern.fullmatch(name)]:
            return found
    return []


def _index(names: tuple[str, ...], column: str | None) -> int:
    found = _matches(names, column)
    if len(found) != 1:
        raise _no_column([names[i] for i in found] or names, column)
    return found[0]


def _no_column(names: Sequence[str], column: str | None) -> BucketError:
    wanted = "of prompt lengths" if column is None else f"named {quoted(column)}"
    return BucketError(
        f"expected a length, or one column {wanted}, but found {quoted(', '.join(names))}; "
        "name it with --column, or start a comment with #"
    )


def _length(text: str) -> int:
    if GROUPED.fullmatch(text):
        raise BucketError(f"{quoted(text)} is ambiguous; write one length, with no separator")
    if not (NUMBER.fullmatch(text) and float(text).is_integer() and 1 <= float(text) <= MAX_SIZE):
        raise BucketError(f"a length is one whole number from 1 to {MAX_SIZE}, got {quoted(text)}")
    return int(float(text))
