"""The bytes of a Monitor file as UTF-8 with LF line ends, whatever saved it."""

import re
import stat
from pathlib import Path

from rlx.system.text import decode

MAX_FILE_BYTES = 1 << 30
MAX_LINE_BYTES = 1 << 20

HOLE = "\0"
CUT_MARK = "<cut>"  # MonitorWriter puts the same mark after a row that was cut short
_DISK_BLOCK = 4096
_CONTROL_BYTES = bytes([*range(1, 9), *range(14, 32)])

_CONTAINERS = {
    b"PK\x03\x04": "it is a workbook or a zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a workbook; save it as CSV",
    b"\x1f\x8b": "it is compressed; unpack it with gunzip",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the log with git lfs pull",
}
_LONG_LINE = f"it has a line over the limit of {MAX_LINE_BYTES >> 20} MiB"


class UnreadableLog(Exception):
    """A whole file is of no use. The message continues "skipped, because"."""


def read_text(path: Path) -> bytes:
    """The file's text, with each stretch of NUL bytes shortened to one HOLE."""
    data = _read_within_limits(path)
    # Plain ASCII, which nearly every log is, is UTF-8 already.
    if b"\0" in data or not data.isascii():
        # A row that was cut short may end within a character.
        data = re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,2}(?=<cut>)", b"", data)
        data = decode(data).replace("\ufeff", "").encode()
        data = re.sub(rb"\x00\x00*", _shorten_hole, data)
    # CR CR LF is what the csv module writes on Windows to a file opened in text mode.
    for line_end in (b"\r\n", b"\r\n", b"\r"):
        if b"\r" in data:
            data = data.replace(line_end, b"\n")
    _check_line_lengths(data)
    return data


def _read_within_limits(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableLog("it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableLog(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
        with open(path, "rb", buffering=0) as file:
            _check_opening(file.read(MAX_LINE_BYTES + 1))
            file.seek(0)
            return file.read()
    except OSError as error:
        raise UnreadableLog(f"it cannot be read ({error.strerror})") from None


def _check_opening(opening: bytes) -> None:
    for signature, reason in _CONTAINERS.items():
        if opening.startswith(signature):
            raise UnreadableLog(reason)
    if len(opening) <= MAX_LINE_BYTES:
        return
    if not re.search(rb"[\r\n\0]", opening):
        raise UnreadableLog(_LONG_LINE)
    is_binary = len(opening.translate(None, _CONTROL_BYTES)) < 0.95 * len(opening)
    if is_binary and b"r,l,t" not in opening:
        raise UnreadableLog("it is not text")


def _shorten_hole(hole: re.Match[bytes]) -> bytes:
    # After a truncation the writer's next row follows the hole, whole. After a crash the hole is
    # a lost disk block, and what follows is the end of some row.
    lost_block = hole.end() % _DISK_BLOCK == 0
    return (HOLE + CUT_MARK if lost_block else HOLE).encode()


def _check_line_lengths(data: bytes) -> None:
    start = 0
    while start + MAX_LINE_BYTES < len(data):
        start = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1
        if not start:
            raise UnreadableLog(_LONG_LINE)
