"""Curves of a size that can be drawn: one run's, and the mean of several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.options import Band

CURVE_POINTS = 1000
_GRID_POINTS = 500
_SAME_END = 0.95  # seeds with one budget still end their last episodes at different steps


@dataclass(frozen=True)
class Points:
    """A series of x and y values."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class Pooled:
    """The mean of several runs' curves, with its band and the number of runs at each point."""

    mean: Points
    low: np.ndarray  # NaN where fewer than two runs reach
    high: np.ndarray
    runs: np.ndarray  # how many reach each point


def one_for_each_x(points: Points, smoothed: np.ndarray, window: int) -> Points:
    """A smoothed curve with one value for the episodes that end together, which have no order.

    It is the value after the last of them, or their mean if they do not all fit in the window.
    """
    is_last = points.x[1:] != points.x[:-1]
    if is_last.all():
        return Points(points.x, smoothed)
    last = np.append(np.flatnonzero(is_last), len(points) - 1)
    sizes = np.diff(last, prepend=-1)
    means = np.add.reduceat(points.y, last - sizes + 1) / sizes
    return Points(points.x[last], np.where(sizes > window, means, smoothed[last]))


def thin_curve(curve: Points) -> Points:
    """Average a long curve within narrow slices of x; its last point stays as it is."""
    if len(curve) <= 2 * CURVE_POINTS:
        return curve
    starts = _slice_starts(curve.x, CURVE_POINTS)
    starts = np.union1d(starts, [len(curve) - 1])
    sizes = np.diff(starts, append=len(curve))
    x = np.add.reduceat(curve.x, starts, dtype=float) / sizes
    return Points(x, np.add.reduceat(curve.y, starts) / sizes)


def thin_scatter(points: Points, limit: int) -> Points:
    """An even sample, with the highest and lowest episodes of each slice of x kept in it."""
    if len(points) <= limit:
        return points
    # At random, because a stride could pick the same worker every time.
    chosen = list(np.random.default_rng(0).integers(len(points), size=limit))
    starts = _slice_starts(points.x, max(1, limit // 50))
    for start, part in zip(starts, np.split(points.y, starts[1:]), strict=True):
        chosen += [start + part.argmin(), start + part.argmax()]
    kept = np.unique(chosen)
    return Points(points.x[kept], points.y[kept])


def _slice_starts(x: np.ndarray, slices: int) -> np.ndarray:
    edges = np.linspace(x[0], x[-1], slices, endpoint=False).astype(x.dtype)
    return np.union1d([0], np.searchsorted(x, edges))


def pool(curves: Sequence[Points], band: Band, *, at_points: bool = False) -> Pooled:
    """The mean on a common grid, or `at_points` of the curves. No curve is extended."""
    start = max(curve.x[0] for curve in curves)
    ends = [curve.x[-1] for curve in curves]
    together = start < min(ends)
    end = min(ends) if together and min(ends) >= _SAME_END * max(ends) else max(ends)
    if not together:
        start = min(curve.x[0] for curve in curves)
    grid = np.union1d(np.linspace(start, end, _GRID_POINTS), [at for at in ends if at <= end])
    if at_points:
        grid = np.unique(np.concatenate([curve.x for curve in curves]))
        grid = grid[(grid >= start) & (grid <= end)]
    values = np.array([np.interp(grid, c.x, c.y, left=np.nan, right=np.nan) for c in curves])
    return pool_values(grid, values, band)


def pool_values(grid: np.ndarray, values: np.ndarray, band: Band) -> Pooled:
    """The mean of a row for each run, in which NaN is a point that the run lacks."""
    runs = np.isfinite(values).sum(axis=0)
    grid, values, runs = grid[runs > 0], values[:, runs > 0], runs[runs > 0]
    mean = np.nanmean(values, axis=0)
    low, high = np.full((2, len(grid)), np.nan)
    several = runs > 1
    if band != "none" and several.any():
        low[several], high[several] = _band(values[:, several], band)
    return Pooled(Points(grid, mean), low, high, runs)


def _band(values: np.ndarray, band: Band) -> tuple[np.ndarray, np.ndarray]:
    if band == "range":
        return np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    mean, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0, ddof=1)
    if band == "ci":
        # Student's t, from scipy.special because scipy.stats takes a second to import.
        from scipy.special import stdtrit

        runs = np.isfinite(values).sum(axis=0)
        spread *= stdtrit(runs - 1, 0.975) / np.sqrt(runs)
    return mean - spread, mean + spread
