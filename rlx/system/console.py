"""Diagnostics on standard error, results on standard output."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from rlx.system.redaction import redacted, watched_secrets

# Set for a job of a sweep that shares the terminal with others.
JOB_LABEL_VARIABLE = "RLX_JOB_LABEL"
NOTEBOOK_COLUMNS = 100

_warned: set[str] = set()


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
            text = redacted(self.format(record))
            sys.stderr.write(f"{erase_progress_bar}{self._label}{level}{text}\n")
            sys.stderr.flush()


def in_notebook() -> bool:
    """Whether standard error is a Jupyter cell, which can redraw a line but is no terminal."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


def log_to_console(label: str = "", level: int = logging.INFO) -> None:
    """Send rlx's log to standard error, each line after `label`."""
    _warned.clear()
    logger = logging.getLogger("rlx")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for previous in [each for each in logger.handlers if isinstance(each, _ConsoleHandler)]:
        logger.removeHandler(previous)
    handler = _ConsoleHandler(label)
    handler.setLevel(level)
    handler.addFilter(lambda record: not getattr(record, "file_only", False))
    logger.addHandler(handler)


def warn_once(message: str) -> None:
    """Log a warning, unless this command has logged it already, as for another job of a sweep."""
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("rlx").warning("%s", message)


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """Log only warnings and errors inside the block."""
    logger = logging.getLogger("rlx")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def redacting_traceback() -> Iterator[None]:
    """For a process's main function: Python's own report of an error could quote a secret."""
    try:
        yield
    except Exception:
        if not watched_secrets():
            raise
        sys.stderr.write(redacted(traceback.format_exc()))
        raise SystemExit(1) from None


def announce(text: str) -> None:
    """Print a result, unless nobody is left to read it."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        print(redacted(text), flush=True)


def short_path(path: Path) -> str:
    """A path as the user would type it from here."""
    absolute = path.absolute()
    inside = absolute.is_relative_to(Path.cwd())
    text = str(absolute.relative_to(Path.cwd()) if inside else absolute)
    return f"./{text}" if text.startswith("-") else text
