"""Reinforcement-learning experiments from one command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlx.analysis.data.table import load_episodes
    from rlx.monitor.wrapper import Monitor

__all__ = ["Monitor", "load_episodes"]

# Imported on first use: every command and worker process imports this package.
_HOMES = {"Monitor": "rlx.monitor.wrapper", "load_episodes": "rlx.analysis.data.table"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
