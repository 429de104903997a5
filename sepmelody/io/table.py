"""A lenient parser of delimited text tables. A row that cannot be parsed is an error."""

import csv
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, dropwhile, product, takewhile, zip_longest
from pathlib import Path

import numpy as np

from sepmelody.errors import AnnotationError
from sepmelody.types import Array, PathName

MAX_BYTES = 256 << 20  # 24 hours of pitch at 100 frames per second
SECONDS = ("s", "sec", "secs", "second", "seconds")
MILLISECONDS = ("ms", "msec", "msecs", "millis", "millisec", "millisecond", "milliseconds")
TIME_TITLES = ("time", "times", "timestamp", "t", *SECONDS, *MILLISECONDS)
_UNSUPPORTED_UNITS = "min mins minutes us µs microseconds samples frames beats ticks".split()
_NUMBER = re.compile(
    r"(?i)([-+]?(?:\d+(?:[.,]\d+|\.)?|\.\d+)(?:e[-+]?\d\d?)?|\d+(?::\d\d){1,2}(?:[.,]\d+)?)"
    rf" ?({'|'.join((*SECONDS, *MILLISECONDS))}|hz)?"
)
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "none", "--undefined--")
# Empty rows, Markdown separator rows, and the frequency range that Audacity writes under a label.
_IGNORED_LINE = re.compile(r"[\s,;|\"`\x1a]*|[\s|:]*---[-\s|:]*|\\\t.*")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # excludes spreadsheet errors such as #VALUE!
_TWO_CELLS_WITH_DIGITS = re.compile(r"\d[^\d\s,;|]*[\s,;|]\D*\d")
_UNIT_ROW = re.compile(
    r"(?i)(?=.*[-\w])(\W|m?s(ec)?s?|(milli)?seconds|hz|midi|[(\[][^(\[\d)\]]*[)\]])++"
)

type Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class AnnotationTable:
    """Rows of unparsed cells."""

    path: PathName
    header: Rows  # the words of each column's title; empty if the file has no header
    rows: Rows
    line_numbers: Sequence[int]
    delimiter: str = ","

    def find_column(self, *names: str) -> int | None:
        """Return the column whose title best matches one of ``names``."""
        return next(iter(_match_columns(self.header, [names])), None)

    def find_columns(self, *titles: Sequence[str]) -> list[int]:
        """Match a column to each list of names, or else return the first non-empty columns."""
        rows = [self.header] if self.header else self.rows
        start = min(next((i for i, cell in enumerate(row) if cell), len(row)) for row in rows)
        return _match_columns(self.header, titles) or list(range(start, start + len(titles)))

    def has_title(self, column: int, *names: str) -> bool:
        """Return whether the title of ``column`` contains one of ``names`` as a word."""
        return column < len(self.header) and not set(names).isdisjoint(self.header[column])

    def get_time_unit(self, column: int) -> str | None:
        if self.has_title(column, *MILLISECONDS):
            return "ms"
        return "s" if self.has_title(column, *SECONDS) else None

    def get_cells(self, column: int) -> list[str]:
        return [row[column] if column < len(row) else "" for row in self.rows]

    def get_text_cells(self, column: int) -> list[str]:
        """Return a column of free text, rejoining cells that an unquoted delimiter split."""
        texts = []
        for row in self.rows:
            surplus_count = max(len(row) - (len(self.header) or column + 1), 0)
            texts.append(self.delimiter.join(row[column : column + surplus_count + 1]))
        return texts

    def parse_numbers(self, column: int, *, missing: float | None = None) -> Array:
        """Parse ``column``, converting times to seconds. ``missing`` fills the empty cells."""
        values = np.full(len(self.rows), missing, float)
        has_ms_title = self.has_title(column, *MILLISECONDS)
        for row, cell in enumerate(self.get_cells(column)):
            if match := _NUMBER.fullmatch(cell):
                fields, unit = match[1].replace(",", ".").split(":"), match[2]
                is_ms = unit.lower() in MILLISECONDS if unit else has_ms_title and len(fields) == 1
                if is_ms and re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1]):
                    cause = f"the comma in {cell} may be a thousands separator. Remove it"
                    raise self.make_error(row, cause)
                values[row] = reduce(lambda a, b: 60 * a + b, map(float, fields)) / 1000**is_ms
            elif missing is None or cell.lower() not in _MISSING_VALUES:
                raise self.make_error(row, f"column {column + 1} is {cell[:40]!r}, not a number")
        return values

    def parse_seconds(self, column: int) -> Array:
        """Parse a column of times. A title with a unit other than s or ms is an error."""
        # "frame" is a unit in "start frame", but not in "frame time".
        index_units = [] if self.has_title(column, *TIME_TITLES) else ["sample", "frame", "beat"]
        for unit in [*_UNSUPPORTED_UNITS, *index_units]:
            if self.has_title(column, unit) and ":" not in self.get_cells(column)[0]:
                raise self.make_error(0, f"column {column + 1} is in {unit}. Use seconds or ms")
        return self.parse_numbers(column)

    def make_error(self, row: int, cause: str) -> AnnotationError:
        return AnnotationError(f"{self.path}, line {self.line_numbers[row]}: {cause}.")


def read_table(path: PathName, *titles: Sequence[str]) -> AnnotationTable:
    """Read the rows under the header that matches ``titles``, or from the first numeric row on.

    Each element of ``titles`` lists the alternative names of one required column.
    """
    lines = _read_lines(path)  # this and the following dicts are keyed by line number, n
    sample = list(lines.values())[:: len(lines) // 40 + 1]
    delimiter = max("\t;|, ", key=lambda candidate: _score_delimiter(sample, candidate))
    body = {n: _split_line(lines[n], delimiter) for n in lines if not _COMMENT.match(lines[n])}
    cells = {n: body.get(n) or _split_line(lines[n].lstrip("# "), delimiter) for n in lines}
    preamble = takewhile(lambda n: _count_numbers(cells[n]) < 2 or n not in body, cells)
    headers = {n: [*map(split_words, cells[n])] for n in preamble if not _count_numbers(cells[n])}
    if matches := [n for n in headers if titles and _match_columns(headers[n], titles)]:
        header_line = max(matches, key=lambda n: (not _UNIT_ROW.fullmatch("".join(cells[n])), n))
        header = headers[header_line]
        rows = [n for n in body if n > header_line and cells[n] != cells[header_line]]
        if rows and _UNIT_ROW.fullmatch("".join(cells[rows[0]])):
            units = map(split_words, cells[rows.pop(0)])
            header = [[*title, *unit] for title, unit in zip_longest(header, units, fillvalue="")]
        for n in rows:
            if _count_numbers(cells[n][len(header) :]):
                raise AnnotationError(f"{path}, line {n}: has more numbers than column titles.")
    else:  # a mistyped row has a number or two cells with digits, and a header has neither
        rows = list(
            dropwhile(lambda n: n in headers and not _TWO_CELLS_WITH_DIGITS.search(lines[n]), body)
        )
        if lines and not rows:
            raise AnnotationError(f"{path}: has no rows of numbers.")
        candidates = [n for n in headers if n < rows[0] and sum(map(bool, headers[n])) > 1]
        header = headers[candidates[-1]] if candidates else []
    return AnnotationTable(path, header, [cells[n] for n in rows], rows, delimiter)


def read_named_rows(path: PathName, *titles: str) -> list[dict[str, str]]:
    """Read the rows under the first line that has all ``titles``, ignoring their case."""
    lines = list(_read_lines(path).values())
    for (index, line), delimiter in product(enumerate(lines), "\t;|,"):
        header = ["_".join(split_words(cell)) for cell in _split_line(line, delimiter)]
        if set(titles) <= set(header):
            rows = (_split_line(row, delimiter) for row in lines[index + 1 :] if row != line)
            return [dict(zip_longest(header, row, fillvalue="")) for row in rows]
    raise AnnotationError(f"{path}: has no header with {' and '.join(titles)}.")


def split_words(text: str) -> list[str]:
    """Split at punctuation and camel case: "startTime (ms)" gives start, time and ms."""
    text = re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z])", " ", text.replace("#", " number "))
    return re.findall(r"[^\W_]+", text.lower())


def _read_lines(path: PathName) -> dict[int, str]:
    """Return the non-empty lines, keyed by line number."""
    try:
        if (file := Path(os.path.expanduser(path))).stat().st_size > MAX_BYTES:
            raise AnnotationError(f"{path}: exceeds the limit of {MAX_BYTES >> 20} MiB.")
        data = file.read_bytes()
    except OSError as error:
        raise AnnotationError(f"{path}: {error.strerror}.") from error
    text = data.decode(json.detect_encoding(data), "replace")  # UTF-8, UTF-16 or UTF-32
    if "\0" in text or re.match(r'\s*(\{|\[\s*[][{"\d])', text):
        cause = "is not a text file" if "\0" in text else "is JSON"
        raise AnnotationError(f"{path}: {cause}. Save it as CSV (UTF-8).")
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ")
    lines = re.split(r"\r\n?|\n", text)
    return {n: line for n, line in enumerate(lines, 1) if not _IGNORED_LINE.fullmatch(line)}


def _split_line(line: str, delimiter: str) -> list[str]:
    """Parse a single line, so that an unmatched quote cannot consume the following rows."""
    if delimiter == " ":
        line = re.sub(r" (?=[(\[](?i:m?s|hz)\w*[)\]])", "", " ".join(line.split()))  # "time (s)"
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _score_delimiter(lines: Sequence[str], delimiter: str) -> tuple[int, int, bool]:
    """Prefer the most numeric rows, then the fewest malformed numbers, then any split at all."""
    rows = [_split_line(line, delimiter) for line in lines]
    malformed = sum(cell[:1].isdigit() and not _NUMBER.fullmatch(cell) for cell in chain(*rows))
    return sum(_count_numbers(row) > 1 for row in rows), -malformed, any(row[1:] for row in rows)


def _match_columns(header: Rows, titles: Rows) -> list[int]:
    """Return a distinct column for each list of names, or [] if one has no match.

    A title without unrelated words is preferred, so that a helper column such as "Note #" does
    not replace "note". Ties go to the earlier name, the shorter title, and the earlier column.
    """
    columns: list[int] = []
    for names in titles:
        ranked = sorted(
            (not set(words) <= {*names, *TIME_TITLES}, priority, len(words), column)
            for priority, name in enumerate(names)
            for column, words in enumerate(header)
            if name in words and column not in columns
        )
        columns += [column for *_, column in ranked[:1]]
    return columns if len(columns) == len(titles) else []


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
