"""Where output goes: diagnostics to standard error and log files, results to standard output.

No failure of an output stream may stop a run, and no secret may appear in one.
"""

import contextlib
import errno
import io
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.system.redaction import redact, watched_secrets

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# The prefix of each log line, for a job of a sweep that shares the terminal with other jobs.
JOB_LABEL_VARIABLE = "RLX_JOB_LABEL"
NOTEBOOK_COLUMNS = 100

_warned: set[str] = set()


def log_to_console(label: str = "", level: int = logging.INFO) -> None:
    """Send rlx's log to standard error, with `label` before each line.

    A record logged with `extra={"file_only": True}` is left out.
    """
    _warned.clear()
    logger = logging.getLogger("rlx")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for previous in list(logger.handlers):
        if isinstance(previous, _ConsoleHandler):
            logger.removeHandler(previous)
    handler = _ConsoleHandler(label)
    handler.setLevel(level)
    handler.addFilter(lambda record: not getattr(record, "file_only", False))
    logger.addHandler(handler)


class _ConsoleHandler(logging.Handler):
    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or pipe must not keep a run from saving.
        with contextlib.suppress(OSError, ValueError):
            erase_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
            if in_notebook():
                erase_progress_bar = f"\r{' ' * NOTEBOOK_COLUMNS}\r"
            text = redact(self.format(record))
            sys.stderr.write(f"{erase_progress_bar}{self._label}{level}{text}\n")
            sys.stderr.flush()


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Copy rlx's log to a file inside the block."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("rlx")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


class _FileHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Stay silent. Training reports a full disk once, which beats a traceback per line."""


def warn_once(message: str) -> None:
    """Log a warning, unless this command has already logged the same one."""
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("rlx").warning("%s", message)


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Log only warnings and errors inside the block."""
    logger = logging.getLogger("rlx")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def redact_traceback() -> Iterator[None]:
    """Print an uncaught exception without secrets, and exit. Use it around a main function."""
    try:
        yield
    except Exception:
        if not watched_secrets():
            raise
        sys.stderr.write(redact(traceback.format_exc()))
        raise SystemExit(1) from None


def print_result(text: str) -> None:
    """Print a command's result to standard output, unless the reader has gone."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        print(redact(text), flush=True)


def short_path(path: Path) -> str:
    """Return a path as the user would type it in the working directory."""
    absolute = path.absolute()
    inside = absolute.is_relative_to(Path.cwd())
    text = str(absolute.relative_to(Path.cwd()) if inside else absolute)
    return f"./{text}" if text.startswith("-") else text


def in_notebook() -> bool:
    """Return True if standard error is a Jupyter cell, which can redraw a line like a terminal."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


def open_closed_streams() -> None:
    """Point closed standard streams at /dev/null, or the next file opened would become one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(descriptor, "w", closefd=False))  # noqa: SIM115


def ignore_broken_pipes() -> None:
    """Let `print` continue without an error after its reader, such as `head`, has exited."""
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            buffer = io.BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(
                buffer, stream.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, text)


class _ForgivingFile(io.FileIO):
    """A file that redirects itself to /dev/null once its pipe or terminal has closed."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), self.fileno())
        return super().write(data)
