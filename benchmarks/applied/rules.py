"""Each task's rule as rlx takes one, for `demos.source=applied.rules.Furnace` and `baselines`."""

from typing import Any

from applied import TASKS
from applied.task import Task


class Rule:
    """The rule of a task. It keeps its memory in a spare environment, which never steps."""

    task: type[Task]

    def reset(self) -> None:
        self.spare = self.task()
        self.spare.reset(seed=0)

    def __call__(self, observation: Any) -> Any:
        return self.spare.rule(observation)


globals().update({name: type(name, (Rule,), {"task": task}) for name, task in TASKS.items()})
