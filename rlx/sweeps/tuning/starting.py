# OLD
# ruff: noqa
from typing import Any

from rlx.config.optuna_sweeper import refuse_optuna_sweeper


def start_search(*arguments: Any) -> int:
    refuse_optuna_sweeper(*arguments)
    return 2
