"""What goes on the two axes, in one unit for all runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.data.episodes import Episodes
from rlx.analysis.data.loading import Run
from rlx.analysis.options import PlotOptions
from rlx.analysis.text import printable
from rlx.errors import InputError, suggest

_Y_NAMES = {"r": "reward", "return": "reward", "l": "length"}


@dataclass(frozen=True)
class Quantities:
    """What a plot's two axes measure."""

    x: str = "timesteps"
    y: str = "reward"
    lengths_in_frames: bool = False
    x_max: float | None = None

    @property
    def x_label(self) -> str:
        """The title of the x axis."""
        return "Training time" if self.x == "walltime" else self.x.capitalize()

    @property
    def y_label(self) -> str:
        """The title of the y axis."""
        if self.y == "length":
            return f"Episode length ({'frames' if self.lengths_in_frames else 'steps'})"
        return "Episode return" if self.y == "reward" else printable(self.y)

    def x_values(self, episodes: Episodes) -> np.ndarray:
        """Never falling."""
        if self.x == "episodes":
            return np.arange(1, len(episodes) + 1)
        if self.x == "walltime":
            return episodes.walltime
        return episodes.frames if self.x == "frames" else episodes.timesteps

    def y_values(self, episodes: Episodes) -> np.ndarray:
        """Each episode's value on the y axis."""
        if self.y == "reward":
            return episodes.reward
        if self.y != "length":
            return episodes.extra_numbers(self.y)
        units = episodes.units
        in_steps = units.lengths_are_frames and not self.lengths_in_frames
        return episodes.length / (units.frame_skip if in_steps else 1)

    def count_shown(self, x: np.ndarray) -> int:
        """How many of the points lie within `x_max`."""
        return len(x) if self.x_max is None else int(np.searchsorted(x, self.x_max, "right"))


def choose_quantities(runs: Sequence[Run], options: PlotOptions) -> Quantities:
    """The axes that the options ask for, checked against what the logs hold."""
    found = [run.episodes for run in runs if len(run.episodes)]
    all_count_frames = all(episodes.units.lengths_are_frames for episodes in found)
    extras = list(dict.fromkeys(name for episodes in found for name in episodes.extras))
    y = options.y if options.y in extras else _Y_NAMES.get(options.y, options.y)
    if y not in (choices := ["reward", "length", *extras]):
        hint = suggest(y, choices) or f" They have {', '.join(choices)}."
        raise InputError(printable(f"y={y}: the logs have no such column.{hint}"))
    quantities = Quantities(
        x=options.x or ("frames" if all_count_frames else "timesteps"),
        y=y,
        lengths_in_frames=all_count_frames,
        x_max=options.x_max,
    )
    if not any(np.isfinite(quantities.y_values(episodes)).any() for episodes in found):
        raise InputError(f"y={y}: that column holds no numbers. Choose one that does.")
    return quantities
