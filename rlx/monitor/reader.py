"""Read a Monitor log, whoever wrote it and whatever has happened to it since.

Every whole row is kept, and every other line is reported as damage. Arrow parses the clean parts
of a file in large blocks (columns.py). The lines around anything unusual are parsed one by one
(lines.py).
"""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlx.monitor.columns import Columns, parse_csv_block, parse_json_block
from rlx.monitor.lines import (
    CUT_MARK,
    HEADER_START,
    HOLE,
    BadRow,
    Fault,
    Header,
    Layout,
    Row,
    UnreadableLog,
    infer_layout,
    looks_like_names,
    looks_like_row,
    missing_column,
    parse_column_line,
    parse_header,
    parse_json_row,
    parse_names_before_row,
)
from rlx.monitor.writer import monitor_lock
from rlx.system import locks
from rlx.system.files import decode_text

MAX_FILE_BYTES = 1 << 30
MAX_LINE_BYTES = 1 << 20

_MAX_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_BYTES = 1 << 11
_DISK_BLOCK_BYTES = 4096
_SAMPLE_LINES = 30  # the rows from which a layout is inferred
_MAX_PREAMBLE_LINES = 200
_LINE_NUMBERS_SHOWN = 5

_NOT_A_LOG = "it is not a Monitor log: no columns r, l and t"
_LONG_LINE = f"it has a line over the limit of {MAX_LINE_BYTES >> 20} MiB"
_OTHER_FORMATS = {
    b"PK\x03\x04": "it is a workbook or a zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a workbook; save it as CSV",
    b"\x1f\x8b": "it is compressed; unpack it with gunzip",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the log with git lfs pull",
}
_CONTROL_BYTES = bytes([*range(1, 9), *range(14, 32)])

_BLANK_LINES = re.compile(rb"(?:[ \t,;]*+\n)++")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #REF! or #N/A
_TEXT_AFTER_HEADER = re.compile(r"\}([-\w][^{}]*)$")
# From inside a quoted cell to the end of the line on which the row's last quote closes.
_REST_OF_ROW = re.compile(rb'[^"]*+"(?:[^"\n]*+"[^"]*+")*+[^"\n]*+')


@dataclass(frozen=True)
class Section:
    """The episodes under one header. A file has several sections if logs were concatenated."""

    header: Header
    columns: Columns


@dataclass
class Damage:
    """The lines of one file that have the same fault."""

    fault: Fault
    example: str
    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line_number: int) -> None:
        """Count one more line with this fault."""
        self.count += 1
        if self.count <= _LINE_NUMBERS_SHOWN:
            self.first_lines.append(line_number)

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.first_lines))
        if self.count > _LINE_NUMBERS_SHOWN:
            lines += f" and {self.count - _LINE_NUMBERS_SHOWN:,} more"
        where = f"line {lines}" if self.count == 1 else f"lines {lines}"
        if self.fault is Fault.HOLE:
            return f"lost the rows before {where}: {self.fault.value}"
        example = self.example if len(self.example) <= 50 else self.example[:47] + "..."
        return f"dropped {where} ({example!r}): {self.fault.value}"


@dataclass(frozen=True)
class MonitorLog:
    """The episodes of one file, and the lines that had to be left out."""

    sections: list[Section]
    damage: list[Damage]


def read_monitor(path: Path, *, live: bool = False) -> MonitorLog:
    """Read every whole row of a log. Raises UnreadableLog if the file cannot be used at all.

    `live` says that the log's run is still training, so an unfinished last row is not damage.
    """
    data = read_text(path)
    # Testing the lock takes it for an instant, which could turn away a writer that is starting.
    # So it is tested only if the last row is unfinished.
    live = live or (data[-1:] not in b"\n" and locks.is_held(monitor_lock(path)))
    return _Parser(data, live).parse()


def read_text(path: Path) -> bytes:
    """Return a file's text as UTF-8 with LF line ends, and one HOLE for each run of NUL bytes."""
    data = _read_bytes(path)
    if b"\0" in data or not data.isascii():  # nearly every log is plain ASCII, and skips this
        # A row that was cut short may end within a character.
        data = re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,2}(?=<cut>)", b"", data)
        data = decode_text(data).replace("\ufeff", "").encode()
        data = re.sub(rb"\x00\x00*", _replace_hole, data)
    # CR LF is replaced twice, since the csv module writes CR CR LF to a text file on Windows.
    for line_end in (b"\r\n", b"\r\n", b"\r"):
        if b"\r" in data:
            data = data.replace(line_end, b"\n")
    _check_line_lengths(data)
    return data


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableLog("it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableLog(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
        with open(path, "rb", buffering=0) as file:
            _check_first_bytes(file.read(MAX_LINE_BYTES + 1))
            file.seek(0)
            return file.read()
    except OSError as error:
        raise UnreadableLog(f"it cannot be read ({error.strerror})") from None


def _check_first_bytes(start: bytes) -> None:
    """Refuse a file of another kind before all of it is read."""
    for signature, reason in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise UnreadableLog(reason)
    if len(start) <= MAX_LINE_BYTES:
        return
    if not re.search(rb"[\r\n\0]", start):
        raise UnreadableLog(_LONG_LINE)
    is_binary = len(start.translate(None, _CONTROL_BYTES)) < 0.95 * len(start)
    if is_binary and b"r,l,t" not in start:
        raise UnreadableLog("it is not text")


def _replace_hole(hole: re.Match[bytes]) -> bytes:
    # After a truncation, the writer's next row follows the hole whole. After a crash, the hole is a
    # lost disk block, and only the end of a row follows it.
    is_lost_block = hole.end() % _DISK_BLOCK_BYTES == 0
    return (HOLE + CUT_MARK if is_lost_block else HOLE).encode()


def _check_line_lengths(data: bytes) -> None:
    start = 0
    while start + MAX_LINE_BYTES < len(data):
        start = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1
        if not start:
            raise UnreadableLog(_LONG_LINE)


class _Parser:
    """Walks once through the text of a log, and collects its sections and its damage."""

    def __init__(self, data: bytes, live: bool) -> None:
        self._data = data
        self._live = live
        self._position = 0
        self._line_number = 0
        self._header: Header | None = None
        self._layout: Layout | None = None
        self._has_rows = False  # since the last column line
        self._preamble: dict[int, str] = {}  # unexplained lines above the first row, by number
        self._in_torn_cell = False  # the last line left a quote open
        # Single rows are gathered into a block, and blocks into a section.
        self._rows: list[Row] = []
        self._blocks: list[Columns] = []
        self._sections: list[Section] = []
        self._damage: dict[Fault, Damage] = {}

    def parse(self) -> MonitorLog:
        self._read_preamble()
        # The block size shrinks to close in on an unusual line, and grows again after it.
        size = _MAX_BLOCK_BYTES
        while self._position < len(self._data):
            end = self._data.rfind(b"\n", self._position, self._position + size) + 1
            if end and self._read_block(end):
                size = min(size * 2, _MAX_BLOCK_BYTES)
            elif size > _MIN_BLOCK_BYTES:
                size //= 8
            else:
                self._read_line()
                while self._position < end:
                    self._read_line()
        self._finish_section()
        return MonitorLog(self._sections, list(self._damage.values()))

    @property
    def _in_table(self) -> bool:
        """Whether the column line or the first row has been read."""
        return self._layout is not None or self._has_rows

    def _read_preamble(self) -> None:
        """Read up to the start of the table. Titles are skipped, and parts of rows are damage."""
        while self._position < len(self._data) and not self._in_table:
            self._read_line()
            if len(self._preamble) > _MAX_PREAMBLE_LINES:
                self._check_for_missing_column()
                raise UnreadableLog(_NOT_A_LOG)
        if not self._in_table:
            self._check_for_missing_column()
            if self._preamble and not self._header:
                raise UnreadableLog(_NOT_A_LOG)
        layout = self._layout
        for number, line in self._preamble.items():
            if not self._in_table or looks_like_row(line, layout.delimiter if layout else ","):
                self._drop((layout and layout.fault_in(line)) or Fault.TORN, line, number)

    def _check_for_missing_column(self) -> None:
        """Refuse a file whose preamble has a column line with only two of r, l and t."""
        for number, line in self._preamble.items():
            is_unfinished = self._position > len(self._data) and number == self._line_number
            if (missing := missing_column(line)) and not is_unfinished:
                raise UnreadableLog(
                    f"its columns (line {number}: {line[:50]!r}) have no {missing}. A Monitor log "
                    "needs r, l and t: add the column, or rename the one that holds it"
                )

    def _read_block(self, end: int) -> bool:
        """Parse all lines up to `end` at once. Return False, and stay put, if any is unusual."""
        block = self._data[self._position : end]
        columns = None
        if block.startswith(b"{"):
            columns = parse_json_block(block)
        elif self._layout and not self._in_torn_cell:
            columns = parse_csv_block(block, self._layout)
        if columns is None:
            return False
        self._finish_rows()
        self._blocks.append(columns)
        self._has_rows = True
        self._position = end
        # NumPy counts over twice as fast as bytes.count.
        self._line_number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        return True

    def _read_line(self) -> None:
        """Parse the next line, or the next few if they are one row with line ends in a cell."""
        if blank := _BLANK_LINES.match(self._data, self._position):
            self._position = blank.end()
            self._line_number += blank[0].count(b"\n")
            return
        end = self._data.find(b"\n", self._position)
        end = len(self._data) if end < 0 else end
        line = self._data[self._position : end].decode()
        self._line_number += 1
        has_open_quote = line.count('"') % 2 == 1
        if self._in_torn_cell and line.startswith(" "):
            # Array libraries indent the later lines of an array, and those can look like rows.
            line += CUT_MARK
        elif has_open_quote and (whole_row := self._complete_row(line, end)):
            line, end = whole_row
        else:
            self._in_torn_cell = has_open_quote
        self._position = end + 1
        if HOLE in line:
            self._drop(Fault.HOLE, line)
            line = line.rpartition(HOLE)[2].removesuffix(CUT_MARK)
        if line.strip(' \t,;|"\x1a'):
            self._handle_line(line, has_line_end=end < len(self._data))
        self._line_number += line.count("\n")

    def _complete_row(self, line: str, end: int) -> tuple[str, int] | None:
        """Extend a line with an open quote to a whole row, and return that row and its end."""
        rest = _REST_OF_ROW.match(self._data, end, end + MAX_LINE_BYTES)
        if not rest or not self._layout or self._data[rest.end() : rest.end() + 1] not in b"\n":
            return None
        row = line + rest[0].decode()
        return (row, rest.end()) if HOLE not in row and self._layout.fits(row) else None

    def _handle_line(self, line: str, *, has_line_end: bool) -> None:
        if "t_start" in line and (header := HEADER_START.search(line)):
            # `cat` puts the next log's header right after a last row that has no line end.
            if before := line[: header.start()].strip():
                self._handle_line(before, has_line_end=False)
            self._start_section(parse_header(line[header.start() :]))
            # The header's own line end may have been lost.
            if after := _TEXT_AFTER_HEADER.search(line):
                self._handle_line(after[1], has_line_end=has_line_end)
            return
        if not has_line_end and self._live:
            return  # the writer is still at this row
        if not has_line_end and self._header and self._header.by_rlx:
            self._drop(Fault.TORN, line)  # rlx writes a row and its line end at once
            return
        try:
            self._add_row(line)
        except BadRow as error:
            self._handle_other_line(line, error.fault if has_line_end else Fault.TORN)

    def _add_row(self, line: str) -> None:
        if line.lstrip().startswith("{"):
            self._rows.append(parse_json_row(line))
        elif self._layout:
            self._rows.append(self._layout.parse(line))
        else:
            raise BadRow(Fault.TORN)
        self._has_rows = True

    def _handle_other_line(self, line: str, fault: Fault) -> None:
        """Handle a line that is no row of the present layout. If it is damage, it has `fault`."""
        if layout := self._layout_named_by(line):
            self._layout, self._has_rows = layout, False
        elif layout := self._layout_starting_at(line):
            self._layout, self._has_rows = layout, True
            self._rows.append(layout.parse(line))
        elif not self._in_table:
            self._preamble[self._line_number] = line
        elif not _COMMENT.match(line):
            self._drop(fault, line)

    def _layout_named_by(self, line: str) -> Layout | None:
        """Return the layout of a column line. A row that runs on after the names is damage."""
        names_only = parse_names_before_row(line)
        if not names_only:
            return None
        sample = self._next_lines(_SAMPLE_LINES)
        # A column may be named by a number, and then the rows below have a cell for it.
        if whole_line := parse_column_line(line):
            layout = whole_line.layout(sample)
            if whole_line == names_only or any(map(layout.fits, sample)):
                return layout
        self._drop(Fault.ON_COLUMN_LINE, line)
        return names_only.layout(sample)

    def _layout_starting_at(self, line: str) -> Layout | None:
        """Return the layout of rows that start at this line with no column line above them.

        SB3 writes no column line when it appends, even to a new file or with other columns.
        """
        if not self._layout:
            layout = infer_layout([line, *self._next_lines(_SAMPLE_LINES)])
            if layout:
                self._check_for_missing_column()
                if any(looks_like_names(x, layout.delimiter) for x in self._preamble.values()):
                    raise UnreadableLog(_NOT_A_LOG)
            return layout
        if not self._has_rows or self._layout.required != [0, 1, 2]:
            return None
        # One odd row is damage. Three alike, in time order, are another script's columns.
        rows = [line, *self._next_lines(2)]
        if len(rows) < 3 or any(map(self._layout.fits, rows)):
            return None
        layout = infer_layout(rows, self._layout.names)
        if not layout or len(layout.names) == len(self._layout.names):
            return None
        times = [layout.parse(row).seconds for row in rows if layout.fits(row)]
        return layout if len(times) == 3 and times == sorted(times) else None

    def _next_lines(self, count: int) -> list[str]:
        """Return up to `count` of the next whole lines that are not blank, without moving on."""
        ahead = self._data[self._position : self._position + 200 * count + 2000]
        lines = ahead.split(b"\n", 2 * count)[:-1]
        return [line.decode() for line in lines if line.strip()][:count]

    def _start_section(self, header: Header) -> None:
        if header != self._header:
            if self._header or self._rows or self._blocks:
                self._finish_section()
            self._header = header

    def _finish_section(self) -> None:
        self._finish_rows()
        self._sections.append(Section(self._header or Header(), Columns.concatenate(self._blocks)))
        self._blocks = []

    def _finish_rows(self) -> None:
        if self._rows:
            self._blocks.append(Columns.from_rows(self._rows))
            self._rows = []

    def _drop(self, fault: Fault, line: str, line_number: int | None = None) -> None:
        self._damage.setdefault(fault, Damage(fault, line)).add(line_number or self._line_number)
