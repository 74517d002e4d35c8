"""Reinforcement-learning experiments from the command line or from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from rlx import errors as errors

if TYPE_CHECKING:
    from rlx.analysis.dataframes import load_episodes as load_episodes
    from rlx.api.analysis import plot as plot
    from rlx.api.analysis import report as report
    from rlx.api.analysis import status as status
    from rlx.api.checking import Check as Check
    from rlx.api.checking import check as check
    from rlx.api.evaluation import evaluate as evaluate
    from rlx.api.evaluation import record as record
    from rlx.api.export import export as export
    from rlx.api.run import Run as Run
    from rlx.api.run import load as load
    from rlx.api.sweeping import Search as Search
    from rlx.api.sweeping import Sweep as Sweep
    from rlx.api.sweeping import resume_sweep as resume_sweep
    from rlx.api.sweeping import sweep as sweep
    from rlx.api.sweeping import tune as tune
    from rlx.api.training import resume as resume
    from rlx.api.training import train as train
    from rlx.monitor.wrapper import Monitor as Monitor

# These are imported on first use, because every command and child process imports this package.
_NAMES_IN = {
    "rlx.analysis.dataframes": ["load_episodes"],
    "rlx.api.analysis": ["plot", "report", "status"],
    "rlx.api.checking": ["Check", "check"],
    "rlx.api.evaluation": ["evaluate", "record"],
    "rlx.api.export": ["export"],
    "rlx.api.run": ["Run", "load"],
    "rlx.api.sweeping": ["Search", "Sweep", "resume_sweep", "sweep", "tune"],
    "rlx.api.training": ["resume", "train"],
    "rlx.monitor.wrapper": ["Monitor"],
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}

if not TYPE_CHECKING:  # A type checker reads the imports above, and so reports a misspelt name.
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
