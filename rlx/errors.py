"""rlx's errors. The user sees their message and an exit code, but no traceback."""

import difflib
import errno
import traceback
from collections.abc import Iterable


class RlxError(Exception):
    """The base class of rlx's errors. The message names the cause and the remedy."""

    exit_code = 1


class InputError(RlxError):
    """The user's input is invalid, or the request is refused."""

    exit_code = 2


class BrokenEnvironment(InputError):
    """An environment violates Gymnasium's API or its own spaces."""


class RunError(RlxError):
    """The work failed after it had started."""


class EnvironmentFault(RunError):
    """An environment cannot be built, or raises the same error again and again."""


class PermanentEnvironmentFault(EnvironmentFault):
    """A new worker met the same error before any episode ended, so a resume would meet it too."""


class DivergedError(RunError):
    """A loss, an output or a weight has become NaN or infinite."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. The checkpoints hold only finite weights. "
            "Try a lower algo.learning_rate, or normalize.reward=true."
        )


def is_disk_full(error: BaseException) -> bool:
    """Return True if an error means that the disk or the quota is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: BaseException) -> str:
    """Return an error's message, with a remedy if the disk is full."""
    if not is_disk_full(error):
        return str(error)
    return (
        f"The disk is full ({error}). What was logged and saved before is intact. "
        "Free some space, then try again."
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def user_traceback(error: BaseException) -> str:
    """Return an error's traceback, without rlx's frames that led to the user's code."""
    start = trace = error.__traceback__
    while trace and trace.tb_next:
        if str(trace.tb_frame.f_globals.get("__package__")).startswith("rlx."):
            start = trace.tb_next
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
