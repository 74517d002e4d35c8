"""What goes on the two axes, in one unit for all runs."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlx.analysis.data.episodes import Episodes
from rlx.analysis.data.loading import Run, why_empty
from rlx.analysis.options import X_AXES, PlotOptions
from rlx.analysis.text import printable
from rlx.errors import InputError, suggest

_Y_NAMES = {"r": "reward", "return": "reward", "train": "reward", "l": "length"}
_Y_LABELS = {
    "reward": "Episode return",
    "success": "Success rate",
    "eval": "Evaluation return",
    "eval_success": "Evaluation success rate",
}
_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Quantities:
    """What a plot's two axes measure."""

    x: str = "timesteps"
    y: str = "reward"
    lengths_in_frames: bool = False
    x_max: float | None = None
    source: Literal["episodes", "extra", "evaluations", "logged"] = "episodes"

    @property
    def is_per_episode(self) -> bool:
        """Whether each episode has a y, and not each of some steps."""
        return self.source in ("episodes", "extra")

    @property
    def x_label(self) -> str:
        """The title of the x axis."""
        return "Training time" if self.x == "walltime" else self.x.capitalize()

    @property
    def y_label(self) -> str:
        """The title of the y axis."""
        if self.y == "length" and self.source == "episodes":
            return f"Episode length ({'frames' if self.lengths_in_frames else 'steps'})"
        return (
            _Y_LABELS[self.y] if self.source in ("episodes", "evaluations") else printable(self.y)
        )

    def x_values(self, episodes: Episodes) -> np.ndarray:
        """Never falling."""
        if self.x == "episodes":
            return np.arange(1, len(episodes) + 1)
        if self.x == "walltime":
            return episodes.walltime
        return episodes.frames if self.x == "frames" else episodes.timesteps

    def y_values(self, episodes: Episodes) -> np.ndarray:
        """Each episode's value on the y axis."""
        if self.source == "extra":
            return episodes.extra_numbers(self.y)
        if self.y != "length":
            return episodes.reward if self.y == "reward" else episodes.successes
        units = episodes.units
        in_steps = units.lengths_are_frames and not self.lengths_in_frames
        return episodes.length / (units.frame_skip if in_steps else 1)

    def values(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """A run's x and y, with NaN for a y that it lacks."""
        if self.is_per_episode:
            return self.x_values(run.episodes), self.y_values(run.episodes)
        if self.source == "logged":
            steps, values = run.logged.get(self.y, (np.empty(0), np.empty(0)))
        else:
            scores = run.evaluations
            steps, values = scores.steps, scores.mean if self.y == "eval" else scores.success
        if not self.has_x(run):
            return steps[:0], values[:0]
        return self.x_of_steps(run, steps), values

    def inherited(self, run: Run) -> int:
        """How many of a run's values are from before its settings changed, as a fork's parent's."""
        if self.is_per_episode:
            return run.inherited_episodes
        steps = dataclasses.replace(self, x="timesteps").values(run)[0]
        after = run.evaluated_after if self.source == "evaluations" else run.scored_after
        return int(np.searchsorted(steps, after, "right")) if after else 0

    def has_x(self, run: Run) -> bool:
        """Whether a run's steps have a place on the x axis. Times need episodes or run.json."""
        return self.x != "walltime" or bool(len(run.episodes) or run.folder.record)

    def x_of_steps(self, run: Run, steps: np.ndarray) -> np.ndarray:
        """Where some of a run's steps lie on the x axis."""
        episodes, record = run.episodes, run.folder.record
        if self.x in ("timesteps", "frames"):
            return steps * (episodes.units.frame_skip if self.x == "frames" else 1)
        known, x = np.append(0, episodes.timesteps), np.append(0, self.x_values(episodes))
        if self.x == "walltime" and record and record.timesteps > known[-1]:
            # Steps after the last episode go at the pace of those before it, where there are any:
            # the run's own total includes its final evaluation.
            at_pace = x[-1] * record.timesteps / known[-1] if known[-1] else record.elapsed
            end = max(x[-1], min(at_pace, record.elapsed))
            known, x = np.append(known, record.timesteps), np.append(x, end)
        return np.interp(steps, known, x)

    def count_shown(self, x: np.ndarray) -> int:
        """How many of the points lie within `x_max`."""
        return len(x) if self.x_max is None else int(np.searchsorted(x, self.x_max, "right"))


def split_y(runs: Sequence[Run], y: str) -> list[str]:
    """The names in `y=a,b` or `y=[a,b]`. A column's own name may hold a comma."""
    if any(y in run.episodes.extras for run in runs) or not re.search(r"[,\[]", y):
        return [y]
    if any(y in run.logged for run in runs):
        return [y]
    names = [name.strip() for name in y.removeprefix("[").removesuffix("]").split(",")]
    return list(dict.fromkeys(filter(None, names))) or [y]


def choose_quantities(runs: Sequence[Run], options: PlotOptions) -> Quantities:
    """The axes that the options ask for, checked against what the logs hold."""
    found = [run.episodes for run in runs if len(run.episodes)]
    all_count_frames = bool(found) and all(episodes.units.lengths_are_frames for episodes in found)
    source, y = _find(runs, options.y)
    x = options.x if options.x in X_AXES else None
    quantities = Quantities(
        x=x or ("frames" if all_count_frames else "timesteps"),
        y=y,
        lengths_in_frames=all_count_frames,
        x_max=options.x_max,
        source=source,
    )
    x_needs_episodes = quantities.x == "episodes" or not any(map(quantities.has_x, runs))
    if not found and (quantities.is_per_episode or x_needs_episodes):
        key = f"y={y}" if quantities.is_per_episode else f"x={x}"
        raise InputError(printable(f"{key} needs episodes: {why_empty(runs[0])}."))
    if not any(np.isfinite(quantities.values(run)[1]).any() for run in runs):
        raise InputError(printable(f"y={y}: {why_missing(y, source)}"))
    return quantities


def why_missing(y: str, source: str) -> str:
    """Why no run has a value of a quantity, and what to do."""
    if y == "eval" and source != "extra":
        return "these runs have no evaluation. Train with eval.episodes above 0."
    if y in ("success", "eval_success") and source != "extra":
        return "these runs have no such rate. It needs is_success in the environment's info."
    return "that column holds no numbers. Choose one that does."


def _find(runs: Sequence[Run], word: str) -> tuple[Any, str]:
    extras = list(dict.fromkeys(name for run in runs for name in run.episodes.extras))
    if word in extras and word not in ("reward", "length"):
        return "extra", word
    if (y := _Y_NAMES.get(word, word)) in ("reward", "length", *_Y_LABELS):
        return "evaluations" if y.startswith("eval") else "episodes", y
    tags = sorted({tag for run in runs for tag in run.logged})
    same_ending = [tag for tag in tags if tag.endswith(f"/{word}")]
    if word in tags or len(same_ending) == 1:
        return "logged", word if word in tags else same_ending[0]
    choices = ["reward", "length", *extras]
    choices += ["eval"] * any(len(run.evaluations.steps) for run in runs)
    choices += [tag for tag in tags if not tag.startswith("env/")]
    hint = (
        suggest(word, [*choices, "success"]) or f" They have {', '.join(choices[:_NAMES_SHOWN])}."
    )
    raise InputError(printable(f"y={word}: the logs have no such column.{hint}"))
