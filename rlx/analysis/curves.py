"""Array operations on learning curves: smoothing, thinning, and pooling over runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlx.analysis.options import Band, Smoothing

_CURVE_POINTS = 1000
_GRID_POINTS = 500
# Seeds with the same budget end their last episodes at slightly different steps. Curves count as
# equally long if the shortest reaches this share of the longest.
_SAME_END = 0.95


@dataclass(frozen=True)
class Points:
    """A series of x and y values."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class Pooled:
    """The mean of several runs' curves, with the band around it."""

    mean: Points
    low: np.ndarray  # NaN at points that fewer than two runs reach
    high: np.ndarray
    runs: np.ndarray  # the number of runs that reach each point
    is_clipped: bool = False

    def within(self, values: Sequence[np.ndarray]) -> "Pooled":
        """Return a copy whose band is clipped to the lowest and the highest of some values."""
        lowest = min(float(part.min()) for part in values if len(part))
        highest = max(float(part.max()) for part in values if len(part))
        low, high = self.low.clip(lowest, highest), self.high.clip(lowest, highest)
        # Smoothing can leave a curve a rounding error outside its own values.
        is_clipped = not np.allclose([low, high], [self.low, self.high], 1e-9, 0, equal_nan=True)
        return replace(self, low=low, high=high, is_clipped=is_clipped)


def smooth(
    values: np.ndarray, window: int, method: Smoothing = "mean", restart: int = 0
) -> np.ndarray:
    """Smooth values over a trailing window, which is shorter for the first values.

    The window is emptied at the index `restart`. A value that is not finite becomes NaN, and takes
    no place in the window.
    """
    if 0 < restart < len(values):
        parts = np.split(values, [restart])
        return np.concatenate([smooth(part, window, method) for part in parts])
    is_finite = np.isfinite(values)
    if not is_finite.all():
        smoothed = np.full(len(values), np.nan)
        smoothed[is_finite] = smooth(values[is_finite], window, method)
        return smoothed
    if not len(values):
        return np.empty(0)
    if method == "mean":
        return _trailing_mean(values, min(window, len(values)))
    import pandas as pd

    series = pd.Series(values, dtype=float)
    if method == "median":
        return series.rolling(min(window, len(values)), min_periods=1).median().to_numpy()
    return series.ewm(span=window).mean().to_numpy()


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    # Written by hand, because importing pandas would add much to the time of a default plot.
    # The values are cut into blocks of one window. A window's sum is then the end of one block plus
    # the start of the next. With a running sum, one episode of 1e30 would spoil all later means.
    blocks = np.zeros((-(-len(values) // window), window))
    blocks.ravel()[: len(values)] = values
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.cumsum(blocks, axis=1)
        backwards = blocks[:, ::-1]
        np.cumsum(backwards, axis=1, out=backwards)
        sums[1:, :-1] += blocks[:-1, 1:]
    sums[0] /= np.arange(1, window + 1)
    sums[1:] /= window
    return sums.ravel()[: len(values)]


def smoothed_curve(points: Points, window: int, method: Smoothing, restart: int = 0) -> Points:
    """Return the curve to draw through some points: smoothed, with one y for each x, and thinned.

    Episodes that end on the same step have no order. They become one point, with the smoothed
    value after the last of them, or with their mean if they do not all fit in the window.
    """
    smoothed = smooth(points.y, window, method, restart)
    is_last_at_x = points.x[1:] != points.x[:-1]
    if is_last_at_x.all():
        return thin_curve(Points(points.x, smoothed))
    last = np.append(np.flatnonzero(is_last_at_x), len(points) - 1)
    counts = np.diff(last, prepend=-1)
    means = np.add.reduceat(points.y, last - counts + 1) / counts
    return thin_curve(Points(points.x[last], np.where(counts > window, means, smoothed[last])))


def thin_curve(curve: Points) -> Points:
    """Average a long curve within narrow slices of x. The last point is kept as it is."""
    if len(curve) <= 2 * _CURVE_POINTS:
        return curve
    starts = np.union1d(_slice_starts(curve.x, _CURVE_POINTS), [len(curve) - 1])
    sizes = np.diff(starts, append=len(curve))
    x = np.add.reduceat(curve.x, starts, dtype=float) / sizes
    return Points(x, np.add.reduceat(curve.y, starts) / sizes)


def thin_scatter(points: Points, limit: int) -> Points:
    """Sample about `limit` points, and keep the highest and the lowest in each slice of x."""
    if len(points) <= limit:
        return points
    # The sample is random, because a fixed stride could pick the same worker every time.
    chosen = list(np.random.default_rng(0).integers(len(points), size=limit))
    starts = _slice_starts(points.x, max(1, limit // 50))
    for start, values in zip(starts, np.split(points.y, starts[1:]), strict=True):
        chosen += [start + values.argmin(), start + values.argmax()]
    kept = np.unique(chosen)
    return Points(points.x[kept], points.y[kept])


def _slice_starts(x: np.ndarray, slices: int) -> np.ndarray:
    """Return the first index of each of some equally wide slices of a sorted x."""
    edges = np.linspace(x[0], x[-1], slices, endpoint=False).astype(x.dtype)
    return np.union1d([0], np.searchsorted(x, edges))


def pool(curves: Sequence[Points], band: Band, *, at_points: bool = False) -> Pooled:
    """Average curves on an even grid, or `at_points` of their own. No curve is extrapolated."""
    starts, ends = [curve.x[0] for curve in curves], [curve.x[-1] for curve in curves]
    all_overlap = max(starts) < min(ends)
    start = max(starts) if all_overlap else min(starts)
    end = min(ends) if all_overlap and min(ends) >= _SAME_END * max(ends) else max(ends)
    if at_points:
        grid = np.unique(np.concatenate([curve.x for curve in curves]))
        grid = grid[(grid >= start) & (grid <= end)]
    else:
        grid = np.union1d(np.linspace(start, end, _GRID_POINTS), [x for x in ends if x <= end])
    values = [np.interp(grid, curve.x, curve.y, left=np.nan, right=np.nan) for curve in curves]
    return pool_values(grid, np.array(values), band)


def pool_values(grid: np.ndarray, values: np.ndarray, band: Band) -> Pooled:
    """Average `values`, of shape (runs, grid). NaN marks a point that a run lacks."""
    runs = np.isfinite(values).sum(axis=0)
    grid, values, runs = grid[runs > 0], values[:, runs > 0], runs[runs > 0]
    low, high = np.full((2, len(grid)), np.nan)
    has_band = runs > 1
    if band != "none" and has_band.any():
        low[has_band], high[has_band] = _band(values[:, has_band], band)
    return Pooled(Points(grid, np.nanmean(values, axis=0)), low, high, runs)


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
