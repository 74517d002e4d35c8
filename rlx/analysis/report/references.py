"""Reference scores: the low and the high score of an environment, which normalise to 0 and 1."""

import csv
import functools
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.analysis.episodes import task_name
from rlx.analysis.grouping import partition
from rlx.analysis.loading import LoadedRun
from rlx.analysis.options import ReportOptions
from rlx.analysis.quantities import score_curve
from rlx.analysis.text import printable
from rlx.errors import InputError, suggest
from rlx.monitor.lines import UnreadableLog, decimal_marks, is_ambiguous, parse_number
from rlx.monitor.reader import read_text

HUMAN_RULE = "random and human play"
RUNS_RULE = "the worst start or end, and the best end, of these runs"
FIRST_EPISODES = 10  # the episodes whose mean return is a run's starting score

_FORMAT_HINT = "Each line is an environment, a low score and a high one: Hopper-v5,20,3200."
# The words by which a header can name the columns of the environment, the low and the high score.
_COLUMN_WORDS = (
    {"env", "environment", "game", "task"},
    {"low", "min", "minimum", "random", "worst"},
    {"high", "max", "maximum", "human", "expert", "best"},
)

Rows = dict[int, list[str]]  # the cells of a file, by line number


@dataclass(frozen=True)
class Reference:
    """The scale of one environment. `rule` says where its two scores come from."""

    environment: str
    low: float
    high: float
    rule: str


def choose_references(runs: Sequence[LoadedRun], options: ReportOptions) -> dict[str, Reference]:
    """Choose each environment's scale: from the user's file, published Atari scores or the runs."""
    from_file = read_references(Path(options.reference).expanduser()) if options.reference else {}
    references = {}
    for name, own_runs in partition(runs, lambda run: run.environment).items():
        if not name:
            continue
        aliases = name, *(str(run.settings.get("env.name")) for run in own_runs)
        if given := [from_file[alias] for alias in aliases if alias in from_file]:
            references[name] = Reference(name, *given[0], printable(options.reference))
        elif options.score.endswith("success"):
            references[name] = Reference(name, 0.0, 1.0, "a success rate")
        elif name in _atari_scores():
            references[name] = Reference(name, *_atari_scores()[name], HUMAN_RULE)
        elif from_file:
            hint = f"{suggest(name, from_file)} {_FORMAT_HINT}"
            raise InputError(f"reference={options.reference} has no line for {name}.{hint}")
        elif reference := _reference_from_runs(name, own_runs, options):
            references[name] = reference
    return references


@functools.cache
def _atari_scores() -> dict[str, tuple[float, float]]:
    """Return random and human scores with no-op starts, from DeepMind's Atari-57 table."""
    return read_references(Path(__file__).with_name("atari_scores.csv"))


def _reference_from_runs(
    name: str, runs: Sequence[LoadedRun], options: ReportOptions
) -> Reference | None:
    curves = [score_curve(run, options.score, options.window)[1] for run in runs]
    finals = [float(scores[-1]) for scores in curves if len(scores)]
    starts = [run.episodes.reward[:FIRST_EPISODES].mean() for run in runs if run.episodes]
    if len(finals) < 2 or (low := float(min(finals + starts))) >= max(finals):
        return None
    return Reference(name, low, max(finals), RUNS_RULE)


def read_references(path: Path) -> dict[str, tuple[float, float]]:
    """Read a CSV file of environment, low and high score, as a person or a spreadsheet saved it."""
    try:
        delimiter, rows = _split_cells(read_text(path).decode())
    except (UnreadableLog, csv.Error) as reason:
        message = f"reference={path} is of no use, because {reason}. {_FORMAT_HINT}"
        raise InputError(message) from None
    rows = _data_rows(rows)
    if not rows:
        raise InputError(f"reference={path} has no scores. {_FORMAT_HINT}")
    marks = set(decimal_marks(cell for cells in rows.values() for cell in cells[1:]))
    if len(marks) == 1:
        decimal, doubtful_marks = marks.pop(), ""
    else:
        # Spreadsheets that write a thousand as 1.000 do not separate their cells by commas.
        decimal, doubtful_marks = None, "," if delimiter == "," and "," not in marks else ",."
    references: dict[str, tuple[float, float]] = {}
    for line, cells in rows.items():
        try:
            if len(cells) != 3:
                raise ValueError(f"it has {len(cells)} cells")
            name = cells[0]
            low, high = (_parse_score(cell, decimal, doubtful_marks) for cell in cells[1:])
            if not name:
                raise ValueError("it names no environment")
            if not low < high:
                raise ValueError("the low score must be below the high one")
            if references.setdefault(task_name(name), (low, high)) != (low, high):
                raise ValueError(f"{name} has a line already")
        except ValueError as error:
            message = f"reference={path}, line {line}: {error}. {_FORMAT_HINT}"
            raise InputError(printable(message)) from None
    return references


def _split_cells(text: str) -> tuple[str, Rows]:
    """Return the delimiter that gives the most rows of scores, and the rows under it."""

    def split(delimiter: str) -> Rows:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = {}
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith(("#", "```")):
                rows[reader.line_num] = cells
        return rows

    def fit(delimiter: str) -> tuple[int, bool]:
        rows = split(delimiter).values()
        return sum(map(_has_scores, rows)), any(len(cells) > 1 for cells in rows)

    # The comma loses a tie, since decimal commas split a line too. csv.Sniffer cannot know that.
    delimiter = max(";\t,", key=fit)
    return delimiter, split(delimiter)


def _has_scores(cells: list[str]) -> bool:
    return len(cells) >= 3 and any(
        is_ambiguous(cell) or parse_number(cell, None) is not None for cell in cells
    )


def _data_rows(rows: Rows) -> Rows:
    """Drop any title and header. If the header names the three columns, select those."""
    filled = {line: [cell for cell in cells if cell] for line, cells in rows.items()}
    for header_line, header in rows.items():
        if columns := _named_columns(header):
            width = max(column for column, name in enumerate(header) if name) + 1
            data = {}
            for line, cells in rows.items():
                if line > header_line and cells != header:
                    fits_header = max(columns) < len(cells) and not any(cells[width:])
                    data[line] = [cells[i] for i in columns] if fits_header else filled[line]
            return data
    # Above the first row of scores, a line without a number is a title or an unknown header.
    first = next((line for line, cells in filled.items() if _has_scores(cells)), 0)
    return {
        line: cells
        for line, cells in filled.items()
        if line >= first or any(parse_number(cell, None) is not None for cell in cells[1:])
    }


def _named_columns(cells: list[str]) -> list[int] | None:
    """Return the columns of the environment, low and high, if the line names each of them once."""
    words = [set(re.findall(r"[a-z]+", cell.lower())) for cell in cells]
    matches = [[i for i, found in enumerate(words) if found & known] for known in _COLUMN_WORDS]
    columns = [match[0] for match in matches if len(match) == 1]
    return columns if len(set(columns)) == 3 and not _has_scores(cells) else None


def _parse_score(cell: str, decimal: str | None, doubtful_marks: str) -> float:
    """Parse a score. Refuse it if one of the `doubtful_marks` in it could be read in two ways."""
    if any(is_ambiguous(cell, mark) for mark in doubtful_marks):
        mark = "comma" if "," in cell else "point"
        raise ValueError(
            f"the {mark} in {cell} may mark thousands or decimals; write thousands without it, "
            f"or decimals as {cell}0"
        )
    value = parse_number(cell, decimal)
    if value is None or not math.isfinite(value):
        raise ValueError(f"{cell} is no number" if cell else "a score is missing")
    return value
