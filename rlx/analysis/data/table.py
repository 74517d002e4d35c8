"""The merged episodes as a table: a DataFrame for notebooks, or a CSV file."""

import csv
import dataclasses
import io
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rlx.analysis.data.grouping import differing_settings, group_runs, setting_text
from rlx.analysis.data.loading import Run, independent, load_runs
from rlx.analysis.data.quantities import Quantities, choose_quantities, split_y
from rlx.analysis.data.smoothing import smooth
from rlx.analysis.options import WINDOW, Method, PlotOptions
from rlx.config.validation import validate
from rlx.errors import InputError
from rlx.monitor.reader.columns import as_numbers, cell_number

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("run", "source", "episode", "timesteps", "frames", "walltime", "r", "l", "smoothed")
_FORMULA_START = r"^([=+\-@\t\r])"


def load_episodes(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *more_paths: str | os.PathLike[str],
    window: int = 100,
    y: str = "reward",
    smooth: Method = "mean",
    strict: bool = False,
    frame_skip: int | None = None,
    lengths: str | None = None,
) -> "pd.DataFrame":
    """The episodes of every run under the paths, one row each.

    The columns are those of `rlx plot csv=`, then `experiment` and `lineage`, which say what may be
    pooled, then `env`, `algo`, `seed` and each setting that differs between the runs.
    Damage is logged as warnings. Raises `rlx.errors.InputError` for a missing path, for logs with
    no episode, and for damage when `strict` is set.
    """
    reading = {"strict": bool(strict), "frame_skip": frame_skip, "lengths": lengths}
    options = validate(PlotOptions, {"window": window, "y": y, "smooth": smooth} | reading)
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = [Path(path).expanduser() for path in (*named, *more_paths)]
    runs = load_runs(found, options)
    return _with_settings(episode_table(runs, options).to_pandas(), runs)


def _with_settings(episodes: "pd.DataFrame", runs: Sequence[Run]) -> "pd.DataFrame":
    import pandas as pd

    named = {"env": "env.name", "algo": "algo.label", "seed": "seed"}
    keys = named | {
        key: key for key in differing_settings(runs) if key not in (*named.values(), "algo.name")
    }
    by_name = {run.name: run for run in runs}
    in_order = [by_name[name] for name in episodes["run"].cat.categories]
    labels = {run: group.label for group in group_runs(runs) for run in group.runs}
    samples = {run: at for at, shared in enumerate(independent(runs)) for run in shared}
    columns = {
        "experiment": pd.Categorical([labels[run] for run in in_order]),
        "lineage": pd.array([samples[run] for run in in_order]),
    }
    for column, key in keys.items():
        values = [run.settings.get(key) for run in in_order]
        if column == "env":
            values = [name or run.environment for name, run in zip(values, in_order, strict=True)]
        if all(isinstance(each, int | float | None) for each in values) and column not in (
            "env",
            "algo",
        ):
            each_run = pd.array(values)
        else:
            texts = [setting_text(run, key) if key in run.settings else None for run in in_order]
            each_run = pd.Categorical(values if column == "env" else texts)
        columns[column] = each_run
    codes = episodes["run"].cat.codes.to_numpy()
    names = {column: f"config.{column}" if column in episodes else column for column in columns}
    return episodes.assign(**{names[column]: columns[column].take(codes) for column in columns})


def write_csv(runs: Sequence[Run], options: PlotOptions, file: BinaryIO) -> None:
    """Write the episodes of all runs as CSV; or if `y` asks for more, a row for each value."""
    each = [dataclasses.replace(options, y=y) for y in split_y(runs, options.y)]
    chosen = [choose_quantities(runs, one) for one in each]
    is_of_episodes = len(chosen) == 1 and chosen[0].is_per_episode
    write_table(episode_table(runs, each[0]) if is_of_episodes else _long_table(runs, chosen), file)


def write_table(table: pa.Table, file: BinaryIO) -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    header = io.StringIO()
    names = _as_text(pa.chunked_array([table.column_names])).to_pylist()
    csv.writer(header, lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())
    safe = pa.table([_as_text(column) for column in table.columns], table.column_names)
    pyarrow.csv.write_csv(safe, file, pyarrow.csv.WriteOptions(include_header=False))


def _long_table(runs: Sequence[Run], chosen: Sequence[Quantities]) -> pa.Table:
    tables = []
    for run, quantities in itertools.product(runs, chosen):
        x, y = quantities.values(run)
        kept = np.isfinite(y) & (np.arange(len(x)) < quantities.count_shown(x))
        names = {"run": run.name, "quantity": quantities.y}
        texts = {key: pa.repeat(name, int(kept.sum())) for key, name in names.items()}
        numbers = {quantities.x: x[kept].astype(float), "value": y[kept].astype(float)}
        if quantities.source == "evaluations" and (capped := run.evaluations.capped).any():
            numbers["capped"] = capped[: len(kept)][kept].astype(int)
        tables.append(pa.table(texts | numbers))
    return pa.concat_tables(tables, promote_options="default")


def episode_table(runs: Sequence[Run], options: PlotOptions) -> pa.Table:
    """The episodes of all runs as one Arrow table."""
    quantities = choose_quantities(runs, options)
    if not quantities.is_per_episode:
        raise InputError(f"y={options.y} is logged by step, not by episode. See Run.metrics().")
    tables = [_run_table(run, quantities, options) for run in runs if len(run.episodes)]
    table = pa.concat_tables(tables, promote_options="default")
    for place in range(len(_COLUMNS), table.num_columns):
        table = table.set_column(place, table.column_names[place], _typed(table.column(place)))
    return table


def _run_table(run: Run, quantities: Quantities, options: PlotOptions) -> pa.Table:
    episodes = run.episodes
    y, window = quantities.y_values(episodes), options.window or WINDOW
    smoothed = smooth(y, window, options.smooth, run.inherited_episodes)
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
        columns[f"info.{name}" if name in columns else name] = column.take(episodes.order)
    return pa.table(columns).slice(0, quantities.count_shown(quantities.x_values(episodes)))


def _typed(text: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """An extra column as integers, floats or booleans, if all of it reads as such."""
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    if all(cell_number(cell) is not None for cell in text.drop_null().unique().to_pylist()):
        return pa.array(as_numbers(text.combine_chunks()), from_pandas=True)
    return text


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        chunks = [
            pa.DictionaryArray.from_arrays(chunk.indices, _as_text(chunk.dictionary))
            for chunk in column.chunks
        ]
        return pa.chunked_array(chunks, column.type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.replace_substring_regex(column, _FORMULA_START, r"'\1")
    return column
