"""Trailing statistics over episodes, defined from the first episode on."""

import numpy as np

from rlx.analysis.options import Method


def smooth(
    values: np.ndarray, window: int, method: Method = "mean", restart: int = 0
) -> np.ndarray:
    """Smooth values over a trailing window, which starts anew at the place `restart`.

    An episode that has no value gets NaN and takes no place in the window.
    """
    if 0 < restart < len(values):
        return np.concatenate(
            [smooth(part, window, method) for part in np.split(values, [restart])]
        )
    present = np.isfinite(values)
    if not present.all():
        smoothed = np.full(len(values), np.nan)
        smoothed[present] = smooth(values[present], window, method)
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
    # A window is the end of one block plus the start of the next. Unlike the difference of two
    # running sums, this does not let one diverged episode of 1e30 spoil all that follow.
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
