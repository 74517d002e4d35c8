"""What a run logs by step and not by episode: evaluations, and TensorBoard's scalars."""

import logging
import zipfile
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rlx.runs.discovery import LogFolder
from rlx.runs.evaluations import read_evaluations
from rlx.runs.scalars import read_points

log = logging.getLogger(__name__)


class Evaluations(NamedTuple):
    """A run's evaluations as columns. NaN is what one of them does not say."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray  # the 95% interval of the mean
    high: np.ndarray
    success: np.ndarray
    capped: np.ndarray  # the episodes that were cut at eval.max_steps


def evaluations_of(folder: LogFolder) -> Evaluations:
    """Those of rlx's run, or those that SB3's EvalCallback saved."""
    rows = {
        each.step: (each.mean, each.ci_low, each.ci_high, each.success_rate, each.capped)
        for each in read_evaluations(folder.run)
    }
    if not folder.record and folder.sb3_evaluations.is_file():
        rows = _sb3s(folder)
    table = np.array([(step, *rows[step]) for step in sorted(rows)], float).reshape(-1, 6)
    return Evaluations(*table[np.isfinite(table[:, 1])].T)


def _sb3s(folder: LogFolder) -> dict[int, tuple[float, float, float, float | None, int]]:
    try:
        with np.load(folder.sb3_evaluations, allow_pickle=False) as saved:
            steps, results = saved["timesteps"], saved["results"]
            successes = saved["successes"] if "successes" in saved else [np.nan] * len(steps)
            return {
                int(step): (float(np.mean(returns)), np.nan, np.nan, float(np.mean(success)), 0)
                for step, returns, success in zip(steps, results, successes, strict=True)
            }
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        log.warning("%s: skipped, because it is not SB3's (%s)", folder.sb3_evaluations, error)
        return {}


def scalars_of(folder: LogFolder) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The steps and the values of each quantity that rlx's run has logged."""
    pairs = defaultdict(list)
    for point in read_points(folder.run) if folder.record else []:
        for tag, value in point.scalars.items():
            pairs[tag].append((point.step, value))
    return {tag: tuple(np.array(each, float).T) for tag, each in pairs.items()}
