"""Reinforcement-learning experiments from the command line or from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from rlx import errors as errors

if TYPE_CHECKING:
    from rlx.analysis.dataframes import load_episodes
    from rlx.api.training import Run, load, resume, train
    from rlx.monitor.wrapper import Monitor

__all__ = ["Monitor", "Run", "load", "load_episodes", "resume", "train"]

# These are imported on first use, because every command and child process imports this package.
_MODULE_OF = {
    "Monitor": "rlx.monitor.wrapper",
    "load_episodes": "rlx.analysis.dataframes",
    **dict.fromkeys(["Run", "load", "resume", "train"], "rlx.api.training"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
