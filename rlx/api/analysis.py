"""`status`, `plot` and `report`: the functions that read runs. None of them imports torch.

Each takes the keys of its command as keywords. As on the command line, a keyword that is no key of
the command chooses among the runs: `algo="ppo"`, `seed=[0, 1]`, `**{"algo.gamma": 0.9}`.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rlx.analysis.options import PlotOptions, ReportOptions, Score
from rlx.config.settings import defaults, validate
from rlx.errors import InputError
from rlx.runs.discovery import Filter, filterable, is_filter, resolve_key, select
from rlx.runs.final_scores import read_final_scores
from rlx.runs.folder import RunFolder, find_runs, refuse_checkpoints
from rlx.runs.sweep import find_sweeps, unstarted_jobs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from rlx.analysis.report.command import Findings
    from rlx.launch.run_table import RunRow

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
Runs: TypeAlias = PathLike | Iterable["Runs"]
Labels: TypeAlias = Sequence[str] | Mapping[str, str]

DEFAULT_FOLDER = Path("outputs")
_BEST_FIRST = ("score", "eval", "test", "success")
_STATUS_COLUMNS = ("run", "state", "name", "env", "algo", "seed")


def status(*runs: Runs, sort: str | None = None, **filters: Any) -> "pd.DataFrame":
    """Return a row for each run, with the numbers of `rlx status` and the settings that differ.

    :param runs: Runs, folders that hold runs, or lists of either. By default, `outputs`.
    :param sort: A column, "started" or any key. Scores come best first, and "-KEY" reverses.
    """
    import pandas as pd

    paths = [path for given in runs for path in _paths(given)]
    rows = list_runs(paths, sort, [_filter(key, value) for key, value in filters.items()])
    settings = [_settings(row) for row in rows]
    readable = [values for row, values in zip(rows, settings, strict=True) if row.config]
    differing = [
        key
        for key in dict.fromkeys(key for values in readable for key in values)
        if key not in (*_STATUS_COLUMNS, "env.name", "algo.name", "algo.label")
        if len({repr(values.get(key)) for values in readable}) > 1
    ]
    records = [
        {"run": row.path, "state": str(row.state), "name": row.name}
        | {"env": values.get("env.name"), "algo": values.get("algo.label")}
        | {"seed": values.get("seed"), **row.numbers(), "eval_capped": row.evaluation_capped}
        | held_out_columns(row)
        | {key: values.get(key) for key in differing}
        for row, values in zip(rows, settings, strict=True)
    ]
    return pd.DataFrame(records, columns=None if records else list(_STATUS_COLUMNS))


def plot(
    *runs: Runs,
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    labels: Labels | None = None,
    window: int | None = None,
    out: PathLike | None = None,
    **keys: Any,
) -> "Figure":
    """Draw learning curves or traces as `rlx plot` does. A file is written only if `out` names one.

    :param runs: Runs, folders or files of logs, traces, or lists of those.
    :param labels: A name for each path or each group, or a dict from present labels to new ones.
    :param keys: Other keys of `rlx plot`, and filters.
    """
    from rlx.analysis.plot.command import make_plots

    keys |= {"x": x, "y": y, "by": by, "labels": labels, "window": window, "out": out}
    options, filters = _options_and_filters(PlotOptions, keys)
    for made in make_plots(_required_paths(runs), options, filters):
        latest = made
    return latest.figure


def report(
    *runs: Runs,
    score: Score | None = None,
    target: float | None = None,
    by: str | Sequence[str] | None = None,
    labels: Labels | None = None,
    out: PathLike | None = None,
    **keys: Any,
) -> "Findings":
    """Compare configurations over their seeds, as `rlx report` does.

    The result shows itself in a notebook. Its `table` is a DataFrame, and `str` gives it in the
    `format` that was asked for.

    :param runs: Runs, folders or files of logs, or lists of those.
    :param labels: A name for each path or each group, or a dict from present labels to new ones.
    :param keys: Other keys of `rlx report`, and filters.
    """
    from rlx.analysis.report.command import make_report

    keys |= {"score": score, "target": target, "by": by, "labels": labels, "out": out}
    options, filters = _options_and_filters(ReportOptions, keys)
    return make_report(_required_paths(runs), options, filters, score_is_given=score is not None)


def list_runs(paths: Sequence[Path], sort: str | None, filters: Sequence[Filter]) -> "list[RunRow]":
    """Return the rows of `rlx status`. With no path, list the default folder, even if empty."""
    from rlx.launch.run_table import run_rows

    refuse_checkpoints(list(paths))
    folders = paths or [DEFAULT_FOLDER]
    runs = [run for folder in folders for run in find_runs(folder)]
    sweeps = [sweep for folder in folders for sweep in find_sweeps(folder)]
    unstarted = [job for sweep in sweeps for job in unstarted_jobs(sweep)]
    rows = select(run_rows(runs, unstarted), _settings, filters)
    if paths and not rows:
        raise InputError(no_runs_message(paths))
    return _sorted(rows, sort) if rows and sort else rows


def held_out_columns(row: "RunRow") -> dict[str, float | None]:
    """Return a run's test score, and how many of its episodes eval.max_steps cut."""
    test = read_final_scores(RunFolder(Path(row.path))).test
    return {
        "test": test.policy.mean if test else None,
        "test_capped": test.policy.capped if test else None,
    }


def no_runs_message(paths: Sequence[Path]) -> str:
    """Return what to say of folders that hold no run."""
    return f"No runs under {', '.join(map(str, paths))}. `rlx train` starts one."


def _settings(row: "RunRow") -> dict[str, Any]:
    """Return the values by which a row can be filtered."""
    return filterable(row.config, row.state, row.python_code)


def _sorted(rows: "list[RunRow]", order: str) -> "list[RunRow]":
    """Sort rows as `sort=` says. Rows that lack the value come last in either direction."""
    name, is_reversed = order.removeprefix("-"), order.startswith("-")
    columns = [
        _settings(row)
        | row.numbers()
        | held_out_columns(row)
        | {"run": row.path, "started": row.started}
        for row in rows
    ]
    key = resolve_key(name, dict.fromkeys(key for values in columns for key in values))[0]
    pairs = [(values.get(key), row) for values, row in zip(columns, rows, strict=True)]
    ranked = sorted(
        ((value, row) for value, row in pairs if value is not None),
        key=lambda pair: (0, pair[0]) if isinstance(pair[0], int | float) else (1, str(pair[0])),
        reverse=(name in _BEST_FIRST) != is_reversed,
    )
    return [row for _, row in ranked] + [row for value, row in pairs if value is None]


def _required_paths(runs: Sequence[Runs]) -> list[Path]:
    if not runs:
        raise InputError("Name some runs, or a folder that holds them, such as 'outputs'.")
    return [path for given in runs for path in _paths(given)]


def _paths(given: object) -> list[Path]:
    """Return the paths in a run, a path or a list of them. They must exist."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if not os.path.exists(path):
            raise InputError(f"No such file or folder: {path}. Check the path.")
        return [path]
    # A DataFrame is iterable too, but yields the names of its columns.
    if not isinstance(given, Iterable) or hasattr(given, "columns"):
        raise InputError(
            f"Expected runs or paths, but got a value of type {type(given).__name__}. "
            "From the table of rlx.status, pass the column 'run'."
        )
    if paths := [path for item in given for path in _paths(item)]:
        return paths
    raise InputError("The list of runs is empty. Name at least one run or folder.")


def _options_and_filters(cls: type[T], keys: Mapping[str, Any]) -> tuple[T, list[Filter]]:
    """Split keywords as the command splits its words. None stands for an option's default."""
    options, filters, known = {}, [], defaults(cls)
    for key, value in keys.items():
        if is_filter(key, known):
            filters.append(_filter(key, value))
        elif value is not None:
            options[key] = _option_value(key, value)
    return validate(cls, options), filters


def _option_value(key: str, value: Any) -> Any:
    """Write a path or a collection as the text that the command would get."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        return value
    if key != "labels":
        return ",".join(map(str, value))
    if isinstance(value, Mapping):
        return json.dumps({str(old): str(new) for old, new in value.items()}, ensure_ascii=False)
    return json.dumps(list(map(str, value)), ensure_ascii=False)


def _filter(key: str, value: Any) -> Filter:
    """Return a filter for one value, or for any of several. A list may itself be the value."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return Filter(key, str(value), [value])
    values = list(value)
    return Filter(key, ",".join(map(str, values)), [*values, values] if values else [[]])
