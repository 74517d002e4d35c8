"""A sweep whose jobs Optuna chooses."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlx.config.hydra_command import HydraCommand
from rlx.errors import RunError
from rlx.runs.folder import SweepFolder
from rlx.system.console import announce

_DIRECTION = "hydra.sweeper.direction"


@dataclass(frozen=True)
class Search:
    """A sweep under Hydra's Optuna sweeper."""

    command: HydraCommand
    fixed: list[str]  # the overrides that all trials share

    @classmethod
    def of(
        cls, command: HydraCommand, composed: DictConfig, axes: dict[str, list[str]]
    ) -> "Search | None":
        """The search that a command asks for; None for a plain sweep."""
        if "OptunaSweeper" not in composed.hydra.sweeper._target_:
            return None
        fixed = [values[0] for values in axes.values() if len(values) == 1]
        of_the_sweep = ("hydra.", "hydra/", "search=")
        return cls(
            command, [each for each in fixed if not each.lstrip("+").startswith(of_the_sweep)]
        )

    def run(self, task: Callable[[DictConfig], Any], *more_overrides: str) -> None:
        """Run the trials, each through `task`."""
        # Optuna minimises unless it is told otherwise, and nobody wants the lowest score.
        told = any(each.startswith(_DIRECTION) for each in self.command.overrides)
        try:
            self.command.run(task, *more_overrides, *([] if told else [f"{_DIRECTION}=maximize"]))
        except ValueError as error:
            raise RunError(f"The search found no setting that trains: {error}") from None

    def announce_best(self, sweep: SweepFolder) -> None:
        """Print the best score, and the command that repeats its trial."""
        if not sweep.search_results.exists():
            return
        results: Any = OmegaConf.load(sweep.search_results)
        best = [f"{key}={value}" for key, value in results.best_params.items()]
        flags = self.command.flags
        kept = [
            f"{name}={flags[name]}" for name in ("--config-dir", "--config-name") if name in flags
        ]
        announce(f"The study's best evaluation is {results.best_value:.2f}, from:")
        announce(shlex.join(["rlx", "train", *kept, *self.fixed, *best]))
