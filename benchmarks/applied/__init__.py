"""Small applied tasks in their own units, each with a good hand-written rule.

Importing this package registers them, so `env=applied:Furnace-v0` trains on one.
"""

from types import ModuleType

import gymnasium as gym

from applied import held_out, tuning
from applied.task import Task


def _tasks_in(module: ModuleType) -> dict[str, type[Task]]:
    tasks = Task.__subclasses__()
    return {task.__name__: task for task in tasks if task.__module__ == module.__name__}


# The recipe's values were chosen on the first set, and are reported on the second.
TUNING, HELD_OUT = _tasks_in(tuning), _tasks_in(held_out)
TASKS = TUNING | HELD_OUT

for name, task in TASKS.items():
    gym.register(f"{name}-v0", task)
