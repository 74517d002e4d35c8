"""Evaluation scores, placed on the axis of a training curve."""

import logging
import zipfile
from collections.abc import Sequence

import numpy as np

from rlx.analysis.data.loading import Run
from rlx.analysis.data.quantities import Quantities
from rlx.analysis.plot.curves import Points
from rlx.runs.evaluations import read_evaluations

log = logging.getLogger(__name__)


def evaluation_points(runs: Sequence[Run], quantities: Quantities) -> Points:
    """At each step that was evaluated, the mean over the runs that were evaluated there."""
    found: dict[float, list[tuple[float, float]]] = {}
    for run in runs:
        scores = _scores(run)
        places = _places(run, np.array(list(scores), float), quantities)
        for (step, score), x in zip(scores.items(), places, strict=True):
            if np.isfinite(score):
                found.setdefault(step, []).append((x, score))
    x, y = np.array([np.mean(found[step], axis=0) for step in sorted(found)]).reshape(-1, 2).T
    shown = x <= (quantities.x_max or np.inf)
    return Points(x[shown], y[shown])


def _scores(run: Run) -> dict[float, float]:
    if run.folder.record or not run.folder.sb3_evaluations.is_file():
        return {each.step: each.mean for each in read_evaluations(run.folder.run)}
    try:
        with np.load(run.folder.sb3_evaluations, allow_pickle=False) as saved:
            means = [float(np.mean(returns)) for returns in saved["results"]]
            return dict(zip(map(float, saved["timesteps"]), means, strict=True))
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        log.warning("%s: skipped, because it is not SB3's (%s)", run.folder.sb3_evaluations, error)
        return {}


def _places(run: Run, steps: np.ndarray, quantities: Quantities) -> np.ndarray:
    if quantities.x == "timesteps":
        return steps
    if quantities.x == "frames":
        return steps * run.episodes.units.frame_skip
    known_steps = np.append(0, run.episodes.timesteps)
    return np.interp(steps, known_steps, np.append(0, quantities.x_values(run.episodes)))
