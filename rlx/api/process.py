"""What a function of the API owes its caller: an unchanged process, and exceptions."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from rlx.errors import RunError
from rlx.system.console import log_to_console, short_path
from rlx.system.user_code import add_to_module_path


@contextlib.contextmanager
def leaving_process_unchanged() -> Iterator[None]:
    """Set up rlx's logging and `sys.path` for the block, and restore both afterwards."""
    logger, search_path = logging.getLogger("rlx"), list(sys.path)
    handlers, level, propagates = list(logger.handlers), logger.level, logger.propagate
    if not handlers:
        log_to_console(level=level or logging.INFO)
    logger.setLevel(logging.INFO)  # The run's train.log gets INFO, whatever the console shows.
    add_to_module_path(os.getcwd())
    try:
        yield
    finally:
        sys.path[:], logger.handlers[:], logger.propagate = search_path, handlers, propagates
        logger.setLevel(level)
        # The user may edit the environment before the next call, so its check must run again.
        if quick_check := sys.modules.get("rlx.envs.quick_check"):
            quick_check.forget_findings()


def raise_if_stopped(exit_code: int, folder: Path, resume_function: str) -> None:
    """Raise if an exit code says that a signal stopped the run or the sweep in a folder."""
    name = short_path(folder)
    if exit_code == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"It is saved. Continue it with {resume_function}({name!r}).")
    if exit_code > 128:
        stop_signal = signal.Signals(exit_code - 128)
        # The program's own signal handler is back in place, and decides what happens next.
        signal.raise_signal(stop_signal)
        raise RunError(f"{name} was stopped by {stop_signal.name}, and is saved.")
