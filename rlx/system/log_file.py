"""Copying the log to a file."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from rlx.system.redaction import redacted


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once by training, not with a traceback for every line."""


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy rlx's log to a file inside the block."""
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("rlx")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
