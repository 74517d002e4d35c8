"""Write a Monitor log: one writer at a time, the header first, and each row in one piece."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.errors import InputError
from rlx.monitor.lines import CUT_MARK
from rlx.system import locks
from rlx.system.files import AppendOnlyFile


class MonitorWriter:
    """Appends episodes to a Monitor log, and holds the log's lock until it is closed.

    A new file gets `header`, which must have `t_start`. An existing file is never truncated, and
    keeps its own header. `self.header` is the one in the file. `columns` are the names of the
    columns after r, l and t.
    """

    def __init__(self, path: Path, header: Mapping[str, Any], columns: Sequence[str] = ()) -> None:
        self.path = path
        self._lock = locks.acquire(
            monitor_lock(path),
            f"Another writer holds {path}. Give each environment a Monitor file of its own.",
            patience=0.5,  # a reader that looks for a live writer holds the lock for an instant
        )
        try:
            self._file = AppendOnlyFile(path)
            column_line = _line(",".join(["r,l,t", *map(_cell, columns)]))
            if self.size == 0:
                self._file.write(_line(f"#{json.dumps(dict(header))}") + column_line)
                self.header = dict(header)
            else:
                self.header = self._continue_file(column_line)
        except BaseException:
            self._lock.release()
            raise

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return self._file.size

    def write(
        self, reward: float, length: int, seconds: float, extras: Iterable[object] = ()
    ) -> None:
        """Append one episode."""
        self.write_all(seconds, [(float(reward), int(length), *extras)])

    def write_all(self, seconds: float, episodes: Iterable[tuple[Any, ...]]) -> None:
        """Append the episodes that ended at one time. Each is its reward, length and extras."""
        time, rows = f"{seconds:.6f}", []
        for reward, length, *extras in episodes:
            row = f"{round(reward, 6)},{length},{time}"
            for extra in extras:
                row += f",{extra}" if type(extra) is int else f",{_cell(extra)}"  # ints are common
            rows.append(row)
        self._file.write(_line("\n".join(rows)))

    def close(self) -> None:
        """Close the file and release its lock."""
        self._file.close()
        self._lock.release()

    def _continue_file(self, column_line: bytes) -> dict[str, Any]:
        """Prepare to append to an existing file, and return its header."""
        with open(self.path, "rb") as file:
            first, second = file.readline(), file.readline()
            file.seek(-1, io.SEEK_END)
            has_line_end = file.read() == b"\n"
        try:
            header = json.loads(first.removeprefix(b"#"))
            fits = "t_start" in header and second.strip() == column_line.strip()
        except (ValueError, TypeError):
            fits = False
        if not fits:
            self._file.close()
            raise InputError(
                f"{self.path} exists and is not a Monitor file with the columns "
                f"{column_line.decode().strip()}. Choose another file name."
            )
        if not has_line_end:
            # The mark keeps a row that was cut short from ever reading as a whole one.
            self._file.write(_line(CUT_MARK))
        return header


def monitor_lock(path: Path) -> Path:
    """Return the path of a log's lock file."""
    return path.with_name(path.name + ".lock")


def _line(text: str) -> bytes:
    return (text + "\n").encode("utf-8", "backslashreplace")


def _cell(value: object) -> str:
    """Format a value as a CSV cell that has no line end, and never looks cut short."""
    # Not the csv module: it cannot be told to quote a cell for ending in CUT_MARK.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int | float):
        return str(value)
    text = "" if value is None else str(value)
    # One row is one line, so that a reader can tell a whole row from a torn one.
    text = text.replace("\r", "\\r").replace("\n", "\\n").replace("\0", "\\0")
    needs_quotes = "," in text or '"' in text or text.endswith(CUT_MARK)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text
