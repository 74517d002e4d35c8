"""Runs' episodes and logged values as a DataFrame or a CSV file.

The tables are built in Arrow, which writes millions of rows far faster than pandas or `csv`.
"""

import csv
import io
import itertools
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rlx.analysis.curves import smooth
from rlx.analysis.grouping import differing_settings, group_runs, setting_text
from rlx.analysis.loading import LoadedRun, by_lineage, load_runs, why_no_episodes
from rlx.analysis.options import WINDOW, PlotOptions, Smoothing
from rlx.analysis.quantities import Quantities, Source, choose_quantities
from rlx.analysis.sb3_logs import RUNNING_MEANS
from rlx.config.settings import validate
from rlx.errors import InputError
from rlx.monitor.columns import as_numbers, cell_number
from rlx.runs.folder import RunFolder
from rlx.runs.logs import read_points

_COLUMNS = ("run", "source", "episode", "timesteps", "frames", "walltime", "r", "l", "smoothed")
_FORMULA_START = r"^([=+\-@\t\r])"

log = logging.getLogger(__name__)


def load_episodes(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *more_paths: str | os.PathLike[str],
    window: int = 100,
    y: str = "reward",
    smooth: Smoothing = "mean",
    strict: bool = False,
    frame_skip: int | None = None,
    lengths: str | None = None,
) -> pd.DataFrame:
    """Return the episodes of every run under the paths, one row each.

    The columns are those of `rlx plot csv=`, then `experiment` and `lineage`, which say what may be
    pooled, then `env`, `algo`, `seed` and each setting that differs between the runs.
    Damage is logged as warnings. Raises `rlx.errors.InputError` for a missing path, for logs with
    no episode, and for damage when `strict` is set.
    """
    reading = {"strict": bool(strict), "frame_skip": frame_skip, "lengths": lengths}
    options = validate(PlotOptions, {"window": window, "y": y, "smooth": smooth} | reading)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    runs = load_runs([Path(path).expanduser() for path in (*given, *more_paths)], options)
    if not any(run.episodes for run in runs):
        raise InputError(f"No episodes in {runs[0].name}: {why_no_episodes(runs[0])}.")
    quantities, *others = choose_quantities(runs, options)
    if others:
        raise InputError(f"y={y}: only one column can be smoothed. Name one.")
    if not quantities.is_per_episode:
        raise InputError(f"y={y} is logged by step, not by episode. See Run.metrics().")
    episodes = _episode_table(runs, quantities, options).to_pandas()
    return _with_settings(episodes, runs)


def read_metrics(run: RunFolder) -> pd.DataFrame:
    """Return a run's TensorBoard scalars: a row for each step, with NaN for what was not logged."""
    rows = [{"step": point.step} | point.scalars for point in read_points(run)]
    tags = sorted({tag for row in rows for tag in row} - {"step"})
    return pd.DataFrame(rows, columns=["step", *tags])


def write_csv(runs: Sequence[LoadedRun], options: PlotOptions, file: BinaryIO) -> None:
    """Write a row for each episode. If `y` is logged by step or is a list, one for each value."""
    chosen = choose_quantities(runs, options)
    if len(chosen) == 1 and chosen[0].is_per_episode and any(run.episodes for run in runs):
        write_table(_episode_table(runs, chosen[0], options), file)
    else:
        write_table(_value_table(runs, chosen), file)


def write_table(table: pa.Table, file: BinaryIO) -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    # Arrow would quote every name in the header.
    header = io.StringIO()
    names = _escape_formulas(pa.chunked_array([table.column_names])).to_pylist()
    csv.writer(header, lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())
    escaped = pa.table([_escape_formulas(column) for column in table.columns], table.column_names)
    pyarrow.csv.write_csv(escaped, file, pyarrow.csv.WriteOptions(include_header=False))


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        chunks = [
            pa.DictionaryArray.from_arrays(chunk.indices, _escape_formulas(chunk.dictionary))
            for chunk in column.chunks
        ]
        return pa.chunked_array(chunks, column.type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.replace_substring_regex(column, _FORMULA_START, r"'\1")
    return column


def _episode_table(
    runs: Sequence[LoadedRun], quantities: Quantities, options: PlotOptions
) -> pa.Table:
    for run in runs:
        if run.has_running_means or run.has_only_evaluations:
            log.warning("%s is not in the table of episodes: %s", run.name, why_no_episodes(run))
    tables = [_episodes_of_run(run, quantities, options) for run in runs if len(run.episodes)]
    table = pa.concat_tables(tables, promote_options="default")
    for index in range(len(_COLUMNS), table.num_columns):
        table = table.set_column(index, table.column_names[index], _infer_type(table.column(index)))
    return table


def _episodes_of_run(run: LoadedRun, quantities: Quantities, options: PlotOptions) -> pa.Table:
    episodes = run.episodes
    x, y = quantities.values(run)
    smoothed = smooth(y, options.window or WINDOW, options.smooth, run.inherited_episodes)
    values = [
        pa.DictionaryArray.from_arrays(np.zeros(len(episodes), np.int32), [run.name]),
        pa.DictionaryArray.from_arrays(episodes.source, episodes.sources),
        np.arange(1, len(episodes) + 1),
        episodes.timesteps,
        episodes.frames,
        episodes.walltime.round(6),
        episodes.reward,
        episodes.length,
        pa.array(smoothed, from_pandas=True),
    ]
    columns = dict(zip(_COLUMNS, values, strict=True))
    for name, column in episodes.extras.items():
        name = name.encode(errors="replace").decode()
        columns[f"info.{name}" if name in columns else name] = column.take(episodes.extras_order)
    return pa.table(columns).slice(0, quantities.count_shown(x))


def _infer_type(text: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Convert an extra column to integers, floats or booleans, if all its cells read as such."""
    for dtype in pa.int64(), pa.float64(), pa.bool_():
        try:
            return text.cast(dtype)
        except pa.ArrowInvalid:
            continue
    if all(cell_number(cell) is not None for cell in text.drop_null().unique().to_pylist()):
        return pa.array(as_numbers(text.combine_chunks()), from_pandas=True)
    return text


def _value_table(runs: Sequence[LoadedRun], chosen: Sequence[Quantities]) -> pa.Table:
    """Return a long table, with a row for each value of each quantity in each run."""
    tables = []
    for run, quantities in itertools.product(runs, chosen):
        x, y = quantities.values(run)
        kept = np.flatnonzero(np.isfinite(y[: quantities.count_shown(x)]))
        name = RUNNING_MEANS[quantities.y] if quantities.is_running_mean(run) else quantities.y
        columns = {
            "run": pa.repeat(run.name, len(kept)),
            "quantity": pa.repeat(name, len(kept)),
            quantities.x: x[kept].astype(float),
            "value": y[kept].astype(float),
        }
        if quantities.source is Source.EVALUATIONS and run.evaluations.capped.any():
            columns["capped"] = run.evaluations.capped[kept].astype(int)
        tables.append(pa.table(columns))
    return pa.concat_tables(tables, promote_options="default")


def _with_settings(episodes: pd.DataFrame, runs: Sequence[LoadedRun]) -> pd.DataFrame:
    """Add to each episode the columns that describe its run."""
    labels = {run: group.label for group in group_runs(runs) for run in group.runs}
    lineage = {run: number for number, sample in enumerate(by_lineage(runs)) for run in sample}
    by_name = {run.name: run for run in runs}
    in_order = [by_name[name] for name in episodes["run"].cat.categories]
    columns = {
        "experiment": pd.Categorical([labels[run] for run in in_order]),
        "lineage": pd.array([lineage[run] for run in in_order]),
        "env": pd.Categorical(
            [run.settings.get("env.name") or run.environment for run in in_order]
        ),
        "algo": _text_column(in_order, "algo.label"),
    }
    for key in "seed", *differing_settings(runs):
        if key not in ("env.name", "algo.label", "algo.name"):
            values = [run.settings.get(key) for run in in_order]
            is_numeric = all(isinstance(value, int | float | None) for value in values)
            columns[key] = pd.array(values) if is_numeric else _text_column(in_order, key)
    run_of_episode = episodes["run"].cat.codes.to_numpy()
    for name, column in columns.items():
        episodes[f"config.{name}" if name in episodes else name] = column.take(run_of_episode)
    return episodes


def _text_column(runs: Sequence[LoadedRun], key: str) -> pd.Categorical:
    return pd.Categorical([setting_text(run, key) if key in run.settings else None for run in runs])
