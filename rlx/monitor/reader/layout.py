"""The grammar of a Monitor file's lines: headers, column names and rows."""

import functools
import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlx.monitor.reader.damage import BadRow, Fault
from rlx.monitor.reader.numbers import decimal_mark, is_ambiguous, parse_number
from rlx.monitor.reader.text import CUT_MARK

LARGEST = 1e12  # of a length or a time; far above real ones, and safe to sum

_DELIMITERS = ",;\t|"
_CORE_NAMES = (("r", "reward", "return"), ("l", "length"), ("t", "time"))

# At the start of a line in any form; later in a line only as written, and so not in a quoted cell.
HEADER_START = re.compile(r'^[ "]*+#?[ "]*+\{(?=.*\bt_start\b)|# ?\{(?="\w)(?=.{0,500}"t_start")')
# A spreadsheet splits the header's JSON into cells and doubles its quotes, so it is not parsed.
_HEADER_NUMBER = (
    r"""["']{}["']+\s*:\s*"*(-?[0-9]+(?:[.,][0-9]+)?(?:[eE][-+]?[0-9]+)?)"*\s*[,;|\t}}]"""
)
_ENV_ID = re.compile(r"""["']env_id["']+\s*:\s*(?:"+((?:[^"\\]|\\.)*)"|'([^']*)')""")
# The end of a column's name, where the first number of a row follows with no line end between.
_NAME_THEN_ROW = re.compile(r"[,;\t|][A-Za-z_]+(?=-*\[?\.?\d[-+.\de\]]*[,;\t|]\d)")


@dataclass(frozen=True)
class Header:
    """What the JSON line at the top of a log says."""

    t_start: float | None = None
    env_id: str | None = None
    frame_skip: int | None = None
    by_rlx: bool = False


class Row(NamedTuple):
    """One episode as a log has it."""

    reward: float
    length: float
    seconds: float
    extras: dict[str, str]


@dataclass(frozen=True)
class Layout:
    """A log's delimiter, column names and decimal mark."""

    delimiter: str
    names: tuple[str, ...]  # "" for a column with no name, which is ignored
    decimal: str | None

    @functools.cached_property
    def core(self) -> list[int]:
        """The places of r, l and t."""
        return [self.names.index(name) for name in "rlt"]

    @functools.cached_property
    def extras(self) -> dict[str, int]:
        """The place of each other column."""
        return {name: at for at, name in enumerate(self.names) if name and at not in self.core}

    @functools.cached_property
    def width(self) -> int:
        """The fewest cells that a whole row has."""
        return 1 + max([*self.core, *self.extras.values()])

    @property
    def points_may_group(self) -> bool:
        """Whether 1.000 may be a thousand: spreadsheets use semicolons where it is written so."""
        return self.decimal is None and self.delimiter == ";"

    def parse(self, record: str) -> Row:
        """Read one record as an episode, or raise BadRow."""
        cells = split_cells(record, self.delimiter)
        if cells is None or len(cells) < self.width or record.endswith(CUT_MARK):
            raise BadRow(Fault.TORN)
        if any(cell.strip() for cell in cells[len(self.names) :]):
            only_integers = self.delimiter == "," and "." not in record
            raise BadRow(Fault.SPLIT_NUMBERS if only_integers else Fault.GLUED)
        if self.points_may_group and any(is_ambiguous(cells[at], ".") for at in self.core):
            raise BadRow(Fault.AMBIGUOUS)
        extras = {name: cells[at] for name, at in self.extras.items()}
        return _row([cells[at] for at in self.core], extras, self.decimal)

    def fault_in(self, record: str) -> Fault | None:
        """What is wrong with a record, if anything is."""
        try:
            self.parse(record)
        except BadRow as bad:
            return bad.fault
        return None

    def fits(self, record: str) -> bool:
        """Whether a record is a whole episode."""
        return self.fault_in(record) is None


def parse_header(line: str) -> Header:
    """Read a header line, even one that a spreadsheet has mangled."""

    def number(key: str) -> float | None:
        found = re.search(_HEADER_NUMBER.format(key), line)
        value = float(found[1].replace(",", ".")) if found else None
        return value if value is not None and abs(value) < LARGEST else None

    env_id = None
    if found := _ENV_ID.search(line):
        try:
            env_id = found[2] or json.loads(f'"{found[1] or ""}"')
        except ValueError:
            env_id = found[1]
    frame_skip = number("frame_skip")
    return Header(
        t_start=number("t_start"),
        env_id=None if env_id in ("", "None") else env_id,
        frame_skip=int(frame_skip) if frame_skip and 1 <= frame_skip <= 1000 else None,
        by_rlx=number("rlx") is not None,
    )


def parse_json_row(line: str) -> Row:
    """An episode as baselines wrote it in 2017."""
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        raise BadRow(Fault.GLUED if line.count('"r"') > 1 else Fault.TORN) from None
    cells = {key: "" if value is None else str(value) for key, value in values.items()}
    by_lower_case = {key.lower(): key for key in sorted(cells)}
    core = [cells.pop(by_lower_case.get(name, name), "") for name in "rlt"]
    return _row(core, cells, None)


def _row(core: Sequence[str], extras: dict[str, str], decimal: str | None) -> Row:
    reward, length, seconds = (_number(cell, decimal) for cell in core)
    if not (abs(reward) < float("inf") and abs(length) < LARGEST and abs(seconds) < LARGEST):
        raise BadRow(Fault.NOT_FINITE)
    if length < 0 or not length.is_integer():
        raise BadRow(Fault.GLUED)
    return Row(reward, length, seconds, extras)


def _number(cell: str, decimal: str | None) -> float:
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


def split_cells(record: str, delimiter: str) -> list[str] | None:
    """The cells of a CSV record, or None where a quote is left open or closes inside a cell."""
    if '"' not in record:
        return record.split(delimiter)
    # The csv module would do, but for its limit on a cell's size, which is a global setting.
    pattern = _cell_pattern(delimiter)
    cells, position = [], 0
    while cell := pattern.match(record, position):
        cells.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
        if not cell[3]:
            return cells
        position = cell.end()
    return None


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|(?! *")([^{mark}\n]*))({mark}|\Z)')


def column_names(line: str) -> tuple[str, tuple[str, ...]] | None:
    """The delimiter and the names of a line that names r, l and t."""
    for delimiter in _DELIMITERS:
        cells = [cell.strip() for cell in split_cells(line.lstrip("# "), delimiter) or []]
        if len(cells) < 3:
            continue
        folded = [cell.lower() for cell in cells]
        core: dict[int, str] = {}
        for spellings in _CORE_NAMES:
            places = [
                names.index(spelling)
                for spelling in spellings
                for names in (cells, folded)
                if spelling in names
            ]
            core |= dict.fromkeys(places[:1], spellings[0])
        if len(core) == 3:
            taken = set("rlt")
            for at, name in enumerate(cells):
                cells[at] = core.get(at, f"{name}_{at + 1}" if name and name in taken else name)
                taken.add(name)
            return delimiter, tuple(cells)
    return None


def without_glued_row(line: str) -> str:
    """A column line up to its last name, if a row has been written right after that name."""
    name = _NAME_THEN_ROW.search(line)
    return line[: name.end()] if name else line


def missing_column(line: str) -> str | None:
    """Which of r, l and t a line lacks, if it names the other two."""
    meanings = "r (the return)", "l (the length)", "t (the time in seconds)"
    for delimiter in _DELIMITERS:
        cells = {cell.strip().lower() for cell in split_cells(line.lstrip("# "), delimiter) or []}
        pairs = zip(meanings, _CORE_NAMES, strict=True)
        missing = [meaning for meaning, spellings in pairs if cells.isdisjoint(spellings)]
        if len(missing) == 1:
            return missing[0]
    return None


def names_before_numbers(names: tuple[str, ...]) -> tuple[str, ...]:
    """A column line's names, up to where a row's worth of numbers follows them."""
    numbers = [at for at, name in enumerate(names) if parse_number(name, None) is not None]
    has_row = len(numbers) >= 2 and {*"rlt"} <= {*names[: numbers[0]]}
    return names[: numbers[0]] if has_row else names


def names_columns(line: str, layout: Layout) -> bool:
    """Whether a line above some rows is a column line of any kind, and not just a title."""
    names = [cell for cell in split_cells(line, layout.delimiter) or [] if cell.strip()]
    return len(names) >= 3 and all(parse_number(name, None) is None for name in names)


def fault_of_stray_row(line: str, layout: Layout | None) -> Fault | None:
    """What is wrong with a line above the first row; None for a title."""
    cells = split_cells(line, layout.delimiter if layout else ",") or []
    numbers = sum(parse_number(cell, None) is not None for cell in cells)
    if numbers < 2 and not re.fullmatch(r"[-0-9.,;e]+|\{.*", line):
        return None
    return (layout and layout.fault_in(line)) or Fault.TORN


def layout_of(delimiter: str, names: tuple[str, ...], sample: Sequence[str]) -> Layout:
    """Complete a layout with the decimal mark that the lines after it use."""
    rows = [cells for line in sample if (cells := split_cells(line, delimiter))]
    core = [names.index(name) for name in "rlt"]
    mark = decimal_mark(cells[at] for cells in rows for at in core if at < len(cells))
    return Layout(delimiter, names, mark)


def infer_layout(sample: Sequence[str], known: tuple[str, ...] = ("r", "l", "t")) -> Layout | None:
    """The layout of rows that have no column line, if the first line is one of them."""
    for delimiter in _DELIMITERS:
        if sample[0].count(delimiter) < 2:
            continue
        widths = [len(split_cells(line, delimiter) or []) for line in sample]
        width = statistics.mode([each for each in widths if each >= 3] or [0])
        # Without a point anywhere, further columns may be the halves of decimal commas.
        if not width or (width > 3 and delimiter == "," and "." not in "".join(sample)):
            continue
        names = known[:width] + tuple(f"column_{at + 1}" for at in range(len(known), width))
        layout = layout_of(delimiter, names, sample)
        if layout.fits(sample[0]):
            return layout
    return None
