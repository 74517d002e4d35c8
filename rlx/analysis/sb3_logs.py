"""Reading what SB3 logs by step: progress.csv, TensorBoard's event files and evaluations.npz."""

import csv
import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from rlx.monitor.lines import UnreadableLog, decimal_marks, is_ambiguous, parse_number
from rlx.monitor.reader import read_text
from rlx.runs.discovery import is_event_file
from rlx.runs.logs import read_events

# The tags under which SB3 logs its means over the latest episodes, by the quantity of `y=`.
RUNNING_MEANS = {
    "reward": "rollout/ep_rew_mean",
    "length": "rollout/ep_len_mean",
    "success": "rollout/success_rate",
}
# The tags that place a step on another axis, by the axis of `x=`.
AXES = {"walltime": "time/time_elapsed", "episodes": "time/episodes"}

_EVALUATION_TAGS = ("eval/mean_reward", "eval/success_rate")
# SB3's name comes first. The others are those of its predecessors.
_STEP_COLUMNS = (
    "time/total_timesteps",
    "time/total timesteps",
    "misc/total_timesteps",
    "total_timesteps",
)
_SAMPLE_ROWS = 100  # the rows at each end of a file from which the decimal mark is inferred
_LINE_NUMBERS_SHOWN = 5

Scalars = dict[str, tuple[np.ndarray, np.ndarray]]  # the steps and the values of each tag
Series = dict[str, list[tuple[float, float]]]  # the same as pairs, in the order of the log
# By step: the mean return, the two ends of its interval, the success rate, and the episodes cut.
EvaluationRows = dict[int, tuple[float, float, float, float | None, int]]


def read_scalars(files: Sequence[Path]) -> tuple[Scalars, list[str]]:
    """Return the scalars in one run's logs, and any problems.

    If the run wrote both formats, progress.csv is read, since it has more tags and more digits.
    """
    series: Series = defaultdict(list)
    problems = []
    for file in files:
        if not is_event_file(file):
            problems += _read_into(series, file, _read_progress)
    if not series:
        for file in filter(is_event_file, files):
            problems += _read_into(series, file, _read_event_file)
    scalars, has_restart = {}, False
    for tag, pairs in series.items():
        steps, values = np.array(pairs, float).T
        kept, is_restarted = _last_pass(steps)
        scalars[tag] = steps[kept], values[kept]
        has_restart |= is_restarted
    if has_restart:
        problems.append(
            f"{files[0].parent}: the logged steps start again, likely because training was "
            "restarted; the later values replace the earlier ones from that step on"
        )
    return scalars, problems


def _read_into(series: Series, file: Path, read: Callable[[Path, Series], list[str]]) -> list[str]:
    try:
        return [f"{file}: {problem}" for problem in read(file, series)]
    except UnreadableLog as reason:
        return [f"{file}: skipped, because {reason}"]


def _last_pass(steps: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the indices of the values that no later one replaces, and whether steps fell."""
    lowest_later = np.append(np.minimum.accumulate(steps[::-1])[::-1][1:], np.inf)
    return np.flatnonzero(steps < lowest_later), bool((np.diff(steps) < 0).any())


def _read_event_file(path: Path, series: Series) -> list[str]:
    """Add a file's scalars to `series`, and return its problems."""
    try:
        events, size = list(read_events(path)), path.stat().st_size
    except OSError as error:
        raise UnreadableLog(f"it cannot be read ({error.strerror})") from None
    if not events:
        raise UnreadableLog("it holds no TensorBoard event")
    # SB3 keeps the elapsed time out of these files. Each file's clock goes on from the last one's.
    times = series.get(AXES["walltime"])
    start = events[0][0].time - (times[-1][1] if times else 0)
    for point, _ in events:
        for tag, value in point.scalars.items():
            series[tag].append((point.step, value))
        if RUNNING_MEANS["reward"] in point.scalars or _EVALUATION_TAGS[0] in point.scalars:
            series[AXES["walltime"]].append((point.step, point.time - start))
    if (unread := size - events[-1][1]) > 0:
        return [f"dropped the last {unread:,} bytes: cut short or damaged"]
    return []


def _read_progress(path: Path, series: Series) -> list[str]:
    """Add the numbers of a progress.csv to `series`, and return its problems."""
    text = read_text(path).decode()
    delimiter, names, rows = _split_table(text)
    step_column = next(names.index(name) for name in _STEP_COLUMNS if name in names)
    ends = [*rows.values()][:_SAMPLE_ROWS] + [*rows.values()][-_SAMPLE_ROWS:]
    marks = set(decimal_marks(cell for cells in ends for cell in cells))
    decimal = marks.pop() if len(marks) == 1 else None

    def number(cell: str) -> float | None:
        # Spreadsheets that write a thousand as 1.000 separate their cells by semicolons.
        if decimal is None and (
            is_ambiguous(cell) or (delimiter == ";" and is_ambiguous(cell, "."))
        ):
            raise UnreadableLog(
                f"the mark in {cell} may be for decimals or thousands; "
                "save it without thousands separators"
            )
        return parse_number(cell, decimal)

    table, dropped, last_step = [], [], 0.0
    unended_line = None if text.endswith("\n") else max(rows, default=None)
    for line, cells in rows.items():
        is_whole = len(cells) >= len(names) and not any(cells[len(names) :])
        if is_whole and not cells[step_column]:
            continue  # A callback can write a row between two of SB3's, with no step.
        step = number(cells[step_column]) if is_whole else None
        if step is None or (line == unended_line and step < last_step):
            dropped.append(line)
        else:
            table.append((line, step, list(map(number, cells[: len(names)]))))
            last_step = step
    falls = np.count_nonzero(np.diff([step for _, step, _ in table]) < 0)
    if falls > max(1, len(table) / 3):  # Too many for restarts: a spreadsheet sorted the rows.
        table.sort(key=lambda row: row[1])
    numeric = {i for _, _, values in table for i, value in enumerate(values) if value is not None}
    not_numbers = []
    for line, step, values in table:
        for column in sorted(numeric):
            if (value := values[column]) is not None:
                series[names[column]].append((step, value))
            elif rows[line][column].lower() not in ("", "nan", "inf", "-inf"):
                not_numbers.append(line)
    problems = []
    if dropped:
        problems.append(f"dropped {_lines(dropped)}: not a whole row with a number of steps")
    if not_numbers:
        problems.append(f"dropped values in {_lines(not_numbers)}: text in a column of numbers")
    return problems


def _split_table(text: str) -> tuple[str, list[str], dict[int, list[str]]]:
    """Return the delimiter, the column names, and the rows below them by line number."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UnreadableLog(f"it is not a table ({error})") from None
        for first, header in lines:
            if any(cell.lower() in _STEP_COLUMNS for cell in header):
                rows = {
                    line: row for line, row in lines if line > first and any(row) and row != header
                }
                return delimiter, _column_names(header), rows
    raise UnreadableLog(f"it has no column {_STEP_COLUMNS[0]}, as SB3's progress.csv does")


def _column_names(header: list[str]) -> list[str]:
    """Return the names, with SB3's own in lower case, and without empty ones at the end."""
    known = {*_STEP_COLUMNS, *RUNNING_MEANS.values(), *AXES.values(), *_EVALUATION_TAGS}
    width = max(column for column, name in enumerate(header, 1) if name)
    return [name.lower() if name.lower() in known else name for name in header[:width]]


def _lines(numbers: Iterable[int]) -> str:
    first, *others = distinct = list(dict.fromkeys(numbers))
    shown = ", ".join(map(str, distinct[:_LINE_NUMBERS_SHOWN]))
    more = len(distinct) - _LINE_NUMBERS_SHOWN
    return (
        f"lines {shown}{f' and {more:,} more' if more > 0 else ''}" if others else f"line {first}"
    )


def read_evaluation_file(path: Path) -> tuple[EvaluationRows, list[str]]:
    """Return the evaluations that SB3's `EvalCallback` saved, and any problem with the file."""
    try:
        with np.load(path, allow_pickle=False) as saved:
            steps, results = saved["timesteps"], saved["results"]
            successes = saved["successes"] if "successes" in saved else [np.nan] * len(steps)
            rows: EvaluationRows = {
                int(step): (float(np.mean(returns)), np.nan, np.nan, float(np.mean(success)), 0)
                for step, returns, success in zip(steps, results, successes, strict=True)
            }
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        reason = "it is not SB3's: no readable arrays `timesteps` and `results`"
        return {}, [f"{path}: skipped, because {reason}"]
    return rows, []


def logged_evaluations(scalars: Scalars) -> EvaluationRows:
    """Return the evaluations that `EvalCallback` recorded among the scalars."""
    means, successes = (
        dict(zip(*scalars.get(tag, ((), ())), strict=True)) for tag in _EVALUATION_TAGS
    )
    return {
        int(step): (mean, np.nan, np.nan, successes.get(step), 0) for step, mean in means.items()
    }
