"""Choosing the x and y values of a run: what `x=`, `y=` and `score=` stand for."""

import dataclasses
import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.curves import smooth
from rlx.analysis.episodes import Episodes
from rlx.analysis.loading import LoadedRun, why_no_episodes
from rlx.analysis.options import X_AXES, PlotOptions, Score
from rlx.analysis.sb3_logs import AXES, RUNNING_MEANS
from rlx.analysis.text import printable
from rlx.errors import InputError, suggest

_ALIASES = {"r": "reward", "return": "reward", "train": "reward", "l": "length"}
_Y_LABELS = {
    "reward": "Episode return",
    "length": "Episode length",
    "success": "Success rate",
    "eval": "Evaluation return",
    "eval_success": "Evaluation success rate",
}
_MAX_NAMES_SHOWN = 30


class Source(enum.Enum):
    """Where the y values come from."""

    EPISODES = enum.auto()  # the return, length or success of each episode
    EXTRA_COLUMN = enum.auto()  # any other column of the Monitor files
    EVALUATIONS = enum.auto()
    SCALARS = enum.auto()  # what the run sent to TensorBoard or progress.csv


@dataclass(frozen=True)
class Quantities:
    """What the two axes measure, in the same units for all runs."""

    x: str = "timesteps"
    y: str = "reward"
    source: Source = Source.EPISODES
    lengths_in_frames: bool = False
    x_max: float | None = None

    @property
    def is_per_episode(self) -> bool:
        """True if there is a y for each episode, False if y is logged by step."""
        return self.source in (Source.EPISODES, Source.EXTRA_COLUMN)

    @property
    def x_label(self) -> str:
        return "Training time" if self.x == "walltime" else self.x.capitalize()

    @property
    def y_label(self) -> str:
        if self.source in (Source.EXTRA_COLUMN, Source.SCALARS):
            return printable(self.y)
        unit = " (frames)" if self.lengths_in_frames else " (steps)"
        return _Y_LABELS[self.y] + (unit if self.y == "length" else "")

    def is_running_mean(self, run: LoadedRun) -> bool:
        """Return True if the run's values are SB3's logged means, which are smooth already."""
        return self.source is Source.EPISODES and run.has_running_means

    def values(self, run: LoadedRun) -> tuple[np.ndarray, np.ndarray]:
        """Return a run's x, which never falls, and its y, which is NaN where it is missing."""
        if self.is_running_mean(run) or self.source is Source.SCALARS:
            tag = self.y if self.source is Source.SCALARS else RUNNING_MEANS[self.y]
            steps, y = run.scalars.get(tag, (np.empty(0), np.empty(0)))
        elif self.is_per_episode:
            return self._episode_x(run.episodes), self._episode_y(run.episodes)
        else:
            evaluations = run.evaluations
            steps = evaluations.steps
            y = evaluations.mean if self.y == "eval" else evaluations.success
        return (self.x_of_steps(run, steps), y) if self.has_x(run) else (steps[:0], y[:0])

    def count_inherited(self, run: LoadedRun) -> int:
        """Count a run's values from before a fork or a resume last changed its settings."""
        if self.is_per_episode:
            return run.inherited_episodes
        is_evaluation = self.source is Source.EVALUATIONS
        changed = run.record.evaluated_after if run.record and is_evaluation else run.scored_after
        steps, _ = dataclasses.replace(self, x="timesteps").values(run)
        return int(np.searchsorted(steps, changed, "right")) if changed else 0

    def count_shown(self, x: np.ndarray) -> int:
        """Count the points that lie within `x_max`."""
        return len(x) if self.x_max is None else int(np.searchsorted(x, self.x_max, "right"))

    def has_x(self, run: LoadedRun) -> bool:
        """Return True if the run's steps can be converted to x."""
        return self.x not in AXES or bool(run.episodes or run.record or AXES[self.x] in run.scalars)

    def x_of_steps(self, run: LoadedRun, steps: np.ndarray) -> np.ndarray:
        """Convert step counts of a run to x, interpolating between the ends of its episodes."""
        episodes, record = run.episodes, run.record
        if self.x == "timesteps":
            return steps
        if self.x == "frames":
            return steps * episodes.units.frame_skip
        if not (episodes or record):
            logged_steps, logged_x = run.scalars[AXES[self.x]]
            return np.interp(steps, np.append(0, logged_steps), np.append(0, logged_x))
        known_steps = np.append(0, episodes.timesteps)
        known_x = np.append(0, self._episode_x(episodes))
        last_step, last_x = known_steps[-1], known_x[-1]
        if self.x == "walltime" and record and record.timesteps > last_step:
            # After the last episode, assume the pace so far. The recorded time is only an upper
            # limit, because it includes the final evaluation.
            at_pace = last_x * record.timesteps / last_step if last_step else record.elapsed
            known_steps = np.append(known_steps, record.timesteps)
            known_x = np.append(known_x, max(last_x, min(at_pace, record.elapsed)))
        return np.interp(steps, known_steps, known_x)

    def _episode_x(self, episodes: Episodes) -> np.ndarray:
        if self.x == "episodes":
            return np.arange(1, len(episodes) + 1)
        if self.x == "walltime":
            return episodes.walltime
        return episodes.frames if self.x == "frames" else episodes.timesteps

    def _episode_y(self, episodes: Episodes) -> np.ndarray:
        if self.source is Source.EXTRA_COLUMN:
            return episodes.extra_numbers(self.y)
        if self.y != "length":
            return episodes.reward if self.y == "reward" else episodes.successes
        frames_to_steps = episodes.units.lengths_are_frames and not self.lengths_in_frames
        return episodes.length / (episodes.units.frame_skip if frames_to_steps else 1)


_SCORES: dict[Score, Quantities] = {
    "train": Quantities(y="reward"),
    "success": Quantities(y="success"),
    "eval": Quantities(y="eval", source=Source.EVALUATIONS),
    "eval_success": Quantities(y="eval_success", source=Source.EVALUATIONS),
}


def score_curve(run: LoadedRun, kind: Score, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which a run had a score of some kind, and those scores.

    Training scores are trailing means over `window` episodes. The curve is empty if the run has no
    final score of its own, as with a fork that has only its parent's episodes so far.
    """
    if kind == "test":
        if test := run.final_scores.test:
            return np.array([test.step]), np.array([test.policy.mean])
        return np.empty(0), np.empty(0)
    quantities = _SCORES[kind]
    steps, scores = quantities.values(run)
    inherited = quantities.count_inherited(run)
    if quantities.is_per_episode and not quantities.is_running_mean(run):
        scores = smooth(scores, window, restart=inherited)
    has_final_score = inherited < len(scores) and np.isfinite(scores[-1])
    return (steps, scores) if has_final_score else (steps[:0], scores[:0])


def choose_quantities(runs: Sequence[LoadedRun], options: PlotOptions) -> list[Quantities]:
    """Return the axes for each name in `options.y`. Raise InputError if no run has such values."""
    if options.y == "reward" and all(run.has_only_evaluations for run in runs):
        return [_checked_quantities(runs, "eval", options)]
    return [_checked_quantities(runs, name, options) for name in _split_names(runs, options.y)]


def why_no_score(y: str) -> str:
    """Return why no run has a value of a built-in quantity, with a remedy."""
    if y == "test":
        return (
            "these runs have no test score. Train with test.kwargs.KEY=VALUE, or add it to a "
            "finished run: rlx resume RUN test.kwargs.KEY=VALUE."
        )
    if y == "eval":
        return "these runs have no evaluation. Train with eval.episodes above 0."
    return "these runs have no such rate. It needs is_success in the environment's info."


def _split_names(runs: Sequence[LoadedRun], y: str) -> list[str]:
    """Split `a,b` or `[a,b]` into names, unless the whole text names a column or a scalar."""
    is_list = re.search(r"[,\[]", y)
    if not is_list or any(y in run.episodes.extras or y in run.scalars for run in runs):
        return [y]
    names = [name.strip() for name in y.removeprefix("[").removesuffix("]").split(",")]
    return list(dict.fromkeys(filter(None, names))) or [y]


def _checked_quantities(runs: Sequence[LoadedRun], name: str, options: PlotOptions) -> Quantities:
    units = [run.episodes.units for run in runs if len(run.episodes)]
    has_episodes = bool(units)
    # What is logged by step counts agent steps, and does not say how many frames those are.
    all_in_frames = has_episodes and all(unit.lengths_are_frames for unit in units)
    all_in_frames &= not any(run.has_running_means or run.has_only_evaluations for run in runs)
    default_x = "frames" if all_in_frames else "timesteps"
    x = options.x if options.x and options.x in X_AXES else default_x
    y, source = _resolve_y(runs, name)
    quantities = Quantities(x, y, source, all_in_frames, options.x_max)

    y_needs_episodes = quantities.is_per_episode and not any(map(quantities.is_running_mean, runs))
    x_needs_episodes = not any(map(quantities.has_x, runs))
    x_needs_episodes |= x == "episodes" and any(run.record for run in runs)
    if not has_episodes and (y_needs_episodes or x_needs_episodes):
        key = f"y={y}" if y_needs_episodes else f"x={x}"
        raise InputError(printable(f"{key} needs episodes: {why_no_episodes(runs[0])}."))
    if not any(np.isfinite(quantities.values(run)[1]).any() for run in runs):
        reason = "that column holds no numbers. Choose one that does."
        if source is not Source.EXTRA_COLUMN and y in ("eval", "success", "eval_success"):
            reason = why_no_score(y)
        raise InputError(printable(f"y={y}: {reason}"))
    return quantities


def _resolve_y(runs: Sequence[LoadedRun], name: str) -> tuple[str, Source]:
    """Return the full name of a quantity, and where its values are."""
    extras = list(dict.fromkeys(column for run in runs for column in run.episodes.extras))
    if name in extras and name not in ("reward", "length"):
        return name, Source.EXTRA_COLUMN
    if (y := _ALIASES.get(name, name)) in _Y_LABELS:
        return y, Source.EVALUATIONS if y.startswith("eval") else Source.EPISODES
    tags = sorted({tag for run in runs for tag in run.scalars})
    matches = [name] if name in tags else [tag for tag in tags if tag.endswith(f"/{name}")]
    if len(matches) == 1:
        return matches[0], Source.SCALARS
    choices = ["reward", "length", *extras]
    if any(len(run.evaluations.steps) for run in runs):
        choices.append("eval")
    choices += [tag for tag in tags if not tag.startswith("env/")]
    listing = f" They have {', '.join(choices[:_MAX_NAMES_SHOWN])}."
    hint = suggest(name, [*choices, "success"]) or listing
    raise InputError(printable(f"y={name}: the logs have no such column.{hint}"))
