"""Reading a Monitor file, whoever wrote it and whatever has happened to it since."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlx.monitor.reader.columns import Columns, from_rows, join, parse_block, parse_json_block
from rlx.monitor.reader.damage import BadRow, Damage, Fault
from rlx.monitor.reader.layout import (
    HEADER_START,
    Header,
    Layout,
    Row,
    column_names,
    fault_of_stray_row,
    infer_layout,
    layout_of,
    missing_column,
    names_before_numbers,
    names_columns,
    parse_header,
    parse_json_row,
    without_glued_row,
)
from rlx.monitor.reader.text import CUT_MARK, HOLE, MAX_LINE_BYTES, UnreadableLog, read_text
from rlx.monitor.writer import monitor_lock
from rlx.system import locks

_LARGEST_BLOCK = 1 << 20
_SMALLEST_BLOCK = 1 << 11
_SAMPLE_LINES = 30
_MAX_PREAMBLE_LINES = 200
_NOT_A_LOG = "it is not a Monitor log: no columns r, l and t"

_BLANK_LINES = re.compile(rb"(?:[ \t,;]*+\n)++")
_AFTER_HEADER = re.compile(r"\}([-\w][^{}]*)$")
# From inside a quoted cell to the end of the line on which the record's last quote closes.
_REST_OF_RECORD = re.compile(rb'[^"]*+"(?:[^"\n]*+"[^"]*+")*+[^"\n]*+')


@dataclass(frozen=True)
class Section:
    """The episodes under one header. A file has several where logs were joined."""

    header: Header
    columns: Columns


@dataclass(frozen=True)
class MonitorLog:
    """All that was read from one file, and all that could not be."""

    sections: list[Section]
    damage: list[Damage]


def read_monitor(path: Path, *, live: bool = False) -> MonitorLog:
    """Every whole row of a file. `live` says that its run is training. Raises UnreadableLog."""
    data = read_text(path)
    # Asking takes the lock for an instant, which could turn away a writer that is just starting.
    live = live or (data[-1:] not in b"\n" and locks.is_held(monitor_lock(path)))
    return _Parser(data, live).parse()


class _Parser:
    """Takes clean stretches a block at a time, and goes line by line around anything else."""

    def __init__(self, data: bytes, live: bool) -> None:
        self._data = data
        self._live = live
        self._position = 0
        self._line_number = 0
        self._header: Header | None = None
        self._layout: Layout | None = None
        self._has_rows = False  # since the last column line
        self._preamble: dict[int, str] = {}  # unexplained lines above the first row, by number
        self._in_torn_cell = False
        self._rows: list[Row] = []
        self._pieces: list[Columns] = []
        self._sections: list[Section] = []
        self._damage: dict[Fault, Damage] = {}

    def parse(self) -> MonitorLog:
        while self._position < len(self._data) and not self._started:
            self._take_line()
            if len(self._preamble) > _MAX_PREAMBLE_LINES:
                self._refuse_incomplete_columns()
                raise UnreadableLog(_NOT_A_LOG)
        if not self._started:
            self._refuse_incomplete_columns()
        if self._preamble and not (self._started or self._header):
            raise UnreadableLog(_NOT_A_LOG)
        self._judge_preamble()
        size = _LARGEST_BLOCK
        while self._position < len(self._data):
            stop = self._data.rfind(b"\n", self._position, self._position + size) + 1
            if stop and self._take_block(stop):
                size = min(size * 2, _LARGEST_BLOCK)
            elif size > _SMALLEST_BLOCK:
                size //= 8
            else:
                self._take_line()
                while self._position < stop:
                    self._take_line()
        self._end_section()
        return MonitorLog(self._sections, list(self._damage.values()))

    @property
    def _started(self) -> bool:
        return self._layout is not None or self._has_rows

    def _take_block(self, stop: int) -> bool:
        block = self._data[self._position : stop]
        columns = None
        if block.startswith(b"{"):
            columns = parse_json_block(block)
        elif self._layout and not self._in_torn_cell:
            columns = parse_block(block, self._layout)
        if columns is None:
            return False
        self._end_rows()
        self._pieces.append(columns)
        self._has_rows = True
        self._position = stop
        self._line_number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        return True

    def _take_line(self) -> None:
        if blank := _BLANK_LINES.match(self._data, self._position):
            self._position = blank.end()
            self._line_number += blank[0].count(b"\n")
            return
        end = self._data.find(b"\n", self._position)
        end = len(self._data) if end < 0 else end
        line = self._data[self._position : end].decode()
        self._line_number += 1
        if self._in_torn_cell and line.startswith(" "):
            # Array libraries indent the later lines of an array, and those can look like rows.
            line += CUT_MARK
        elif line.count('"') % 2 and (record := self._multiline_record(line, end)):
            line, end = record
        else:
            self._in_torn_cell = line.count('"') % 2 == 1
        self._position = end + 1
        if HOLE in line:
            self._drop(Fault.HOLE, line)
            line = line.rpartition(HOLE)[2].removesuffix(CUT_MARK)
        if line.strip(' \t,;|"\x1a'):
            self._take_record(line, ended=end < len(self._data))
        self._line_number += line.count("\n")

    def _multiline_record(self, line: str, end: int) -> tuple[str, int] | None:
        rest = _REST_OF_RECORD.match(self._data, end, end + MAX_LINE_BYTES)
        if not rest or not self._layout or self._data[rest.end() : rest.end() + 1] not in b"\n":
            return None
        record = line + rest[0].decode()
        return (record, rest.end()) if HOLE not in record and self._layout.fits(record) else None

    def _take_record(self, record: str, ended: bool) -> None:
        if "t_start" in record and (start := HEADER_START.search(record)):
            # `cat` puts the next log's header right after a last row that has no line end.
            if before := record[: start.start()].strip():
                self._take_record(before, ended=False)
            self._start_section(parse_header(record[start.start() :]))
            # The header's own line end may have been lost.
            if after := _AFTER_HEADER.search(record):
                self._take_record(after[1], ended)
        elif not ended and (self._live or (self._header and self._header.by_rlx)):
            # rlx writes a row and its line end at once.
            if not self._live:
                self._drop(Fault.TORN, record)
        else:
            try:
                self._rows.append(self._parse_row(record))
                self._has_rows = True
            except BadRow as bad:
                if not self._take_other(record):
                    self._drop(bad.fault if ended else Fault.TORN, record)

    def _parse_row(self, record: str) -> Row:
        if record.lstrip().startswith("{"):
            return parse_json_row(record)
        if not self._layout:
            raise BadRow(Fault.TORN)
        return self._layout.parse(record)

    def _take_other(self, record: str) -> bool:
        """Take a column line, the first row of another layout, a comment or a title."""
        if self._take_column_line(record):
            return True
        if layout := self._layout_starting_at(record):
            self._layout = layout
            self._rows.append(layout.parse(record))
            self._has_rows = True
            return True
        if self._started:
            return re.match(r"#(?![A-Z/0]+[!?]|N/A)", record) is not None  # not a sheet's #REF!
        self._preamble[self._line_number] = record
        return True

    def _take_column_line(self, record: str) -> bool:
        """Take a line that names the columns. Rows that run on after the names are damage."""
        whole_line = column_names(record)
        named = column_names(without_glued_row(record)) or whole_line
        if not named:
            return False
        sample = self._sample(_SAMPLE_LINES)
        layout = layout_of(named[0], names_before_numbers(named[1]), sample)
        # A column may be named by a number, and then the rows below have a cell for it.
        as_written = layout_of(*whole_line, sample) if whole_line else None
        if as_written and any(map(as_written.fits, sample)):
            layout = as_written
        if layout != as_written:
            self._drop(Fault.ON_COLUMN_LINE, record)
        self._layout, self._has_rows = layout, False
        return True

    def _refuse_incomplete_columns(self) -> None:
        for number, line in self._preamble.items():
            is_torn = self._position > len(self._data) and number == self._line_number
            if (missing := missing_column(line)) and not is_torn:
                raise UnreadableLog(
                    f"its columns (line {number}: {line[:50]!r}) have no {missing}. A Monitor log "
                    "needs r, l and t: add the column, or rename the one that holds it"
                )

    def _judge_preamble(self) -> None:
        """Titles are passed over. What looks like a row, or part of one, is damage."""
        for number, line in self._preamble.items():
            fault = fault_of_stray_row(line, self._layout)
            if fault or not self._started:
                self._drop(fault or Fault.TORN, line, number)

    def _layout_starting_at(self, record: str) -> Layout | None:
        """SB3 writes no column line when it appends, even to a new file or with other columns."""
        if not self._layout:
            layout = infer_layout([record, *self._sample(_SAMPLE_LINES)])
            if layout:
                self._refuse_incomplete_columns()
            if layout and any(names_columns(title, layout) for title in self._preamble.values()):
                raise UnreadableLog(_NOT_A_LOG)
            return layout
        if not self._has_rows or self._layout.core != [0, 1, 2]:
            return None
        # One odd row is damage; three alike, in time order, are another script's columns.
        rows = [record, *self._sample(2)]
        if len(rows) < 3 or any(map(self._layout.fits, rows)):
            return None
        layout = infer_layout(rows, self._layout.names)
        if not layout or len(layout.names) == len(self._layout.names):
            return None
        times = [layout.parse(row).seconds for row in rows if layout.fits(row)]
        return layout if len(times) == 3 and times == sorted(times) else None

    def _sample(self, count: int) -> list[str]:
        """The next few whole lines that are not blank."""
        ahead = self._data[self._position : self._position + 200 * count + 2000]
        lines = ahead.split(b"\n", 2 * count)[:-1]
        return [line.decode() for line in lines if line.strip()][:count]

    def _start_section(self, header: Header) -> None:
        if header != self._header:
            if self._header or self._rows or self._pieces:
                self._end_section()
            self._header = header

    def _end_section(self) -> None:
        self._end_rows()
        self._sections.append(Section(self._header or Header(), join(self._pieces)))
        self._pieces = []

    def _end_rows(self) -> None:
        if self._rows:
            self._pieces.append(from_rows(self._rows))
            self._rows = []

    def _drop(self, fault: Fault, text: str, line_number: int | None = None) -> None:
        self._damage.setdefault(fault, Damage(fault, text)).add(line_number or self._line_number)
