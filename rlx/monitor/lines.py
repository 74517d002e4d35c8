"""Parse the single lines of a Monitor log: its header, its column names and its rows.

A log may have been saved again by a spreadsheet, so delimiters, quotes and numbers vary.
"""

import enum
import functools
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

CUT_MARK = "<cut>"  # ends a row that is known to be incomplete
HOLE = "\0"  # stands for a stretch of NUL bytes
MAX_VALUE = 1e12  # of a length or a time; far above real ones, and safe to sum

_DELIMITERS = ",;\t|"
# The required columns, with the names that each may have.
_SPELLINGS = {"r": ("r", "reward", "return"), "l": ("l", "length"), "t": ("t", "time")}
_MEANINGS = {"r": "r (the return)", "l": "l (the length)", "t": "t (the time in seconds)"}


class UnreadableLog(Exception):
    """A whole file cannot be used. The message completes the sentence "Skipped, because ..."."""


class Fault(enum.Enum):
    """What can be wrong with a line, and its likely cause."""

    GLUED = "rows run together, likely from several writers on one file"
    TORN = "cut short, likely by a writer killed mid-row"
    ON_COLUMN_LINE = "episodes run on after the column names, likely because line ends were lost"
    HOLE = "NUL bytes, likely from a crash or a second run that truncated the file under a writer"
    MISSING = "a value is missing, likely from several writers on one file or an edit"
    NOT_FINITE = "a value is NaN, infinite or out of range, likely from the environment"
    NOT_A_NUMBER = "a value is not one number"
    AMBIGUOUS = "a mark may be for decimals or thousands; save it without thousands separators"
    SPLIT_NUMBERS = "too many fields, likely decimal commas without quotes; save it with points"


class BadRow(Exception):
    """A line is not one whole episode."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


# Numbers

_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
_FLOAT = rf"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"
_NUMBER = rf"\s*(?P<number>{_FLOAT})\s*"
# How array libraries print one number. Python and Arrow both compile these patterns.
PRINTED_FORMS = (
    rf"^\[+{_NUMBER}\]+$",  # [1.5]
    rf"^\({_NUMBER},\)$",  # (1.5,)
    rf"^[A-Za-z_][\w.]*\(\[*{_NUMBER}\]*(?:,\s*[a-z_]+=.*)?\)$",  # tensor([1.5], device='cuda:0')
)
_PLAIN = re.compile(_FLOAT)
_PRINTED = [re.compile(form, re.ASCII) for form in PRINTED_FORMS]

# For each decimal mark: the thousands separators that go with it, and numbers that are written so.
_SPACES = " \u00a0\u202f'\u2019"
_SEPARATORS = {".": "," + _SPACES, ",": "." + _SPACES}
_LOCALIZED = {
    decimal: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+|(?=[{decimal}][0-9]))"
        rf"(?:[{decimal}][0-9]*)?{_EXPONENT}"
    )
    for decimal, separators in _SEPARATORS.items()
}
_TO_PLAIN = {decimal: str.maketrans(decimal, ".", marks) for decimal, marks in _SEPARATORS.items()}


def parse_number(cell: str, decimal: str | None = ".") -> float | None:
    """Return the one number in a cell, or None. `decimal` is the decimal mark, if it is known."""
    if decimal != "," and _PLAIN.fullmatch(cell):
        return float(cell)
    cell = _tidy(cell)
    for form in _PRINTED:
        if printed := form.match(cell):
            return float(printed["number"])
    if decimal is None:
        if is_ambiguous(cell):
            return None
        decimal = "," if "," in cell and _LOCALIZED[","].fullmatch(cell) else "."
    if _LOCALIZED[decimal].fullmatch(cell):
        return float(cell.translate(_TO_PLAIN[decimal]))
    return None


def is_ambiguous(cell: str, mark: str = ",") -> bool:
    """Return whether `mark` may stand for either decimals or thousands, as in 1,234."""
    return mark in cell and len(_possible_decimal_marks(cell)) > 1


def decimal_marks(cells: Iterable[str]) -> list[str]:
    """Return the decimal mark of each cell that can be read in only one way."""
    return [marks[0] for marks in map(_possible_decimal_marks, cells) if len(marks) == 1]


def _possible_decimal_marks(cell: str) -> list[str]:
    return [mark for mark, form in _LOCALIZED.items() if form.fullmatch(_tidy(cell))]


def _tidy(cell: str) -> str:
    # A spreadsheet marks a cell as text with a leading apostrophe, and may use Unicode's minus.
    return cell.strip().removeprefix("'").replace("\u2212", "-")


# The header

# At the start of a line, a header in any form. Later in a line, only one as it is written, so that
# a quoted cell never passes for a header.
HEADER_START = re.compile(r'^[ "]*+#?[ "]*+\{(?=.*\bt_start\b)|# ?\{(?="\w)(?=.{0,500}"t_start")')
_HEADER_NUMBER = (
    r"""["']{key}["']+\s*:\s*"*(-?[0-9]+(?:[.,][0-9]+)?(?:[eE][-+]?[0-9]+)?)"*\s*[,;|\t}}]"""
)
_ENV_ID = re.compile(r"""["']env_id["']+\s*:\s*(?:"+((?:[^"\\]|\\.)*)"|'([^']*)')""")


@dataclass(frozen=True)
class Header:
    """The fields of the JSON line at the top of a log."""

    t_start: float | None = None
    env_id: str | None = None
    frame_skip: int | None = None
    by_rlx: bool = False


def parse_header(line: str) -> Header:
    """Parse a header line.

    This searches for each field and does not use `json`, because a spreadsheet splits the line into
    cells and doubles its quotes.
    """

    def number(key: str) -> float | None:
        match = re.search(_HEADER_NUMBER.format(key=key), line)
        value = float(match[1].replace(",", ".")) if match else None
        return value if value is not None and abs(value) < MAX_VALUE else None

    env_id = None
    if match := _ENV_ID.search(line):
        double_quoted, single_quoted = match.groups()
        try:
            env_id = single_quoted or json.loads(f'"{double_quoted or ""}"')
        except ValueError:
            env_id = double_quoted
    frame_skip = number("frame_skip")
    return Header(
        t_start=number("t_start"),
        env_id=None if env_id in ("", "None") else env_id,
        frame_skip=int(frame_skip) if frame_skip and 1 <= frame_skip <= 1000 else None,
        by_rlx=number("rlx") is not None,
    )


# Rows


class Row(NamedTuple):
    """One episode of a log."""

    reward: float
    length: float
    seconds: float
    extras: dict[str, str]  # the cells of the other columns


@dataclass(frozen=True)
class Layout:
    """The delimiter, the column names and the decimal mark of a log's rows."""

    delimiter: str
    names: tuple[str, ...]  # "" for a column with no name, which is ignored
    decimal: str | None  # None if the rows do not show it

    @functools.cached_property
    def required(self) -> list[int]:
        """The indices of r, l and t."""
        return [self.names.index(name) for name in "rlt"]

    @functools.cached_property
    def extras(self) -> dict[str, int]:
        """The index of each other column."""
        return {name: i for i, name in enumerate(self.names) if name and i not in self.required}

    @functools.cached_property
    def min_cells(self) -> int:
        """The fewest cells that a whole row has."""
        return 1 + max([*self.required, *self.extras.values()])

    @property
    def points_are_ambiguous(self) -> bool:
        """Whether 1.000 may mean a thousand. Spreadsheets that write it so use semicolons."""
        return self.decimal is None and self.delimiter == ";"

    def parse(self, line: str) -> Row:
        """Parse a line as an episode, or raise BadRow."""
        cells = split_cells(line, self.delimiter)
        if len(cells) < self.min_cells or line.endswith(CUT_MARK):
            raise BadRow(Fault.TORN)
        if any(cell.strip() for cell in cells[len(self.names) :]):
            has_only_integers = self.delimiter == "," and "." not in line
            raise BadRow(Fault.SPLIT_NUMBERS if has_only_integers else Fault.GLUED)
        required = [cells[i] for i in self.required]
        if self.points_are_ambiguous and any(is_ambiguous(cell, ".") for cell in required):
            raise BadRow(Fault.AMBIGUOUS)
        extras = {name: cells[i] for name, i in self.extras.items()}
        return _make_row(required, extras, self.decimal)

    def fault_in(self, line: str) -> Fault | None:
        """Return what is wrong with a line, or None if it is a whole episode."""
        try:
            self.parse(line)
        except BadRow as error:
            return error.fault
        return None

    def fits(self, line: str) -> bool:
        """Return whether a line is a whole episode."""
        return self.fault_in(line) is None


def parse_json_row(line: str) -> Row:
    """Parse an episode in JSON, as OpenAI's baselines wrote it in 2017, or raise BadRow."""
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        raise BadRow(Fault.GLUED if line.count('"r"') > 1 else Fault.TORN) from None
    cells = {key: "" if value is None else str(value) for key, value in values.items()}
    keys = {key.lower(): key for key in sorted(cells)}
    required = [cells.pop(keys.get(name, name), "") for name in "rlt"]
    return _make_row(required, cells, None)


def _make_row(required: Sequence[str], extras: dict[str, str], decimal: str | None) -> Row:
    reward, length, seconds = (_required_number(cell, decimal) for cell in required)
    if not (math.isfinite(reward) and abs(length) < MAX_VALUE and abs(seconds) < MAX_VALUE):
        raise BadRow(Fault.NOT_FINITE)
    if length < 0 or not length.is_integer():
        raise BadRow(Fault.GLUED)
    return Row(reward, length, seconds, extras)


def _required_number(cell: str, decimal: str | None) -> float:
    value = parse_number(cell, decimal)
    if value is not None:
        return value
    if not cell.strip():
        raise BadRow(Fault.MISSING)
    if re.search(r"\b(nan|inf|infinity)\b", cell, re.IGNORECASE):
        raise BadRow(Fault.NOT_FINITE)
    if is_ambiguous(cell):
        raise BadRow(Fault.AMBIGUOUS)
    raise BadRow(Fault.GLUED if re.fullmatch(r"[-0-9.e]+", cell) else Fault.NOT_A_NUMBER)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split a CSV line into cells. There are none if a quote stays open or closes within a cell."""
    if '"' not in line:
        return line.split(delimiter)
    # Not the csv module: it refuses a cell over 128 KiB, and that limit is global to the process.
    pattern = _cell_pattern(delimiter)
    cells, position = [], 0
    while match := pattern.match(line, position):
        quoted, plain, has_next = match.groups()
        cells.append(plain if quoted is None else quoted.replace('""', '"'))
        if not has_next:
            return cells
        position = match.end()
    return []


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|(?! *")([^{mark}\n]*))({mark}|\Z)')


# Column names

# A column's name, followed by the first two numbers of a row with no line end between.
_NAME_THEN_ROW = re.compile(r"[,;\t|][A-Za-z_]+(?=-*\[?\.?\d[-+.\de\]]*[,;\t|]\d)")


class ColumnLine(NamedTuple):
    """A line that names the columns. The required ones are called r, l and t in `names`."""

    delimiter: str
    names: tuple[str, ...]

    def layout(self, sample: Sequence[str]) -> Layout:
        """Return the layout, with the decimal mark that most of the `sample` rows use."""
        required = [self.names.index(name) for name in "rlt"]
        rows = [split_cells(line, self.delimiter) for line in sample]
        marks = decimal_marks(cells[i] for cells in rows for i in required if i < len(cells))
        is_tie = marks.count(".") == marks.count(",")
        return Layout(self.delimiter, self.names, None if is_tie else statistics.mode(marks))


def parse_column_line(line: str) -> ColumnLine | None:
    """Parse a line that names r, l and t. Return None for any other line."""
    for delimiter in _DELIMITERS:
        cells = _name_cells(line, delimiter)
        required = _find_required(cells) if len(cells) >= 3 else {}
        if len(required) < 3:
            continue
        names, taken = [], set("rlt")
        for i, name in enumerate(cells):
            unique_name = f"{name}_{i + 1}" if name and name in taken else name
            names.append(required.get(i, unique_name))
            taken.add(name)
        return ColumnLine(delimiter, tuple(names))
    return None


def parse_names_before_row(line: str) -> ColumnLine | None:
    """Parse a column line, leaving out any row that was written onto its end."""
    last_name = _NAME_THEN_ROW.search(line)
    columns = (last_name and parse_column_line(line[: last_name.end()])) or parse_column_line(line)
    if not columns:
        return None
    numeric = [i for i, name in enumerate(columns.names) if _is_number(name)]
    if len(numeric) >= 2 and set("rlt") <= set(columns.names[: numeric[0]]):
        return ColumnLine(columns.delimiter, columns.names[: numeric[0]])
    return columns


def missing_column(line: str) -> str | None:
    """Describe which of r, l and t a line lacks, if it names the other two."""
    for delimiter in _DELIMITERS:
        missing = set("rlt") - set(_find_required(_name_cells(line, delimiter)).values())
        if len(missing) == 1:
            return _MEANINGS[missing.pop()]
    return None


def _name_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in split_cells(line.lstrip("# "), delimiter)]


def _find_required(cells: list[str]) -> dict[int, str]:
    """Return "r", "l" and "t" by their indices. A match in exact case wins over any other."""
    lower_case = [cell.lower() for cell in cells]
    required = {}
    for name, spellings in _SPELLINGS.items():
        indices = [
            candidates.index(spelling)
            for spelling in spellings
            for candidates in (cells, lower_case)
            if spelling in candidates
        ]
        if indices:
            required[indices[0]] = name
    return required


def infer_layout(sample: Sequence[str], known: tuple[str, ...] = ("r", "l", "t")) -> Layout | None:
    """Infer the layout of rows that have no column line. Return None if the first is not a row.

    The first columns get the `known` names.
    """
    for delimiter in _DELIMITERS:
        if sample[0].count(delimiter) < 2:
            continue
        widths = [len(split_cells(line, delimiter)) for line in sample]
        width = statistics.mode([width for width in widths if width >= 3] or [0])
        # Without a point anywhere, further columns may be the halves of decimal commas.
        if not width or (width > 3 and delimiter == "," and "." not in "".join(sample)):
            continue
        names = known[:width] + tuple(f"column_{i + 1}" for i in range(len(known), width))
        layout = ColumnLine(delimiter, names).layout(sample)
        if layout.fits(sample[0]):
            return layout
    return None


def looks_like_names(line: str, delimiter: str) -> bool:
    """Return whether a line above some rows names columns of any kind, and is not a title."""
    names = [cell for cell in split_cells(line, delimiter) if cell.strip()]
    return len(names) >= 3 and not any(map(_is_number, names))


def looks_like_row(line: str, delimiter: str) -> bool:
    """Return whether a line above the first whole row is a damaged row, and is not a title."""
    numbers = sum(map(_is_number, split_cells(line, delimiter)))
    return numbers >= 2 or re.fullmatch(r"[-0-9.,;e]+|\{.*", line) is not None


def _is_number(cell: str) -> bool:
    return parse_number(cell, None) is not None
