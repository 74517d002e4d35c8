"""The two scores of each environment that become 0 and 1."""

import csv
import functools
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.analysis.data.environments import task_name
from rlx.analysis.data.loading import Run
from rlx.analysis.options import ReportOptions
from rlx.analysis.report.run_summary import score_curve
from rlx.analysis.text import printable
from rlx.errors import InputError, suggest
from rlx.monitor.reader.numbers import decimal_marks, is_ambiguous, parse_number
from rlx.monitor.reader.text import UnreadableLog, read_text

HUMAN_RULE = "random and human play"
RUNS_RULE = "the worst start or end, and the best end, of these runs"
_FIRST_EPISODES = 10
_FORM = "Each line is an environment, a low score and a high one: Hopper-v5,20,3200."
# The words by which a header names the environment's column, the low score's and the high one's.
_COLUMN_WORDS = (
    {"env", "environment", "game", "task"},
    {"low", "min", "minimum", "random", "worst"},
    {"high", "max", "maximum", "human", "expert", "best"},
)


@dataclass(frozen=True)
class Reference:
    """The scale of one environment, and where it comes from."""

    environment: str
    low: float
    high: float
    rule: str


def choose_references(runs: Sequence[Run], options: ReportOptions) -> dict[str, Reference]:
    """By environment: from the user's file, the published Atari scores, or else the runs."""
    own = read_references(Path(options.reference).expanduser()) if options.reference else None
    found = {}
    for name in dict.fromkeys(run.environment for run in runs if run.environment):
        its = [run for run in runs if run.environment == name]
        aliases = name, *(str(run.settings.get("env.name")) for run in its)
        if own is not None and (rows := [own[each] for each in aliases if each in own]):
            found[name] = Reference(name, *rows[0], printable(options.reference))
        elif options.score.endswith("success"):
            found[name] = Reference(name, 0.0, 1.0, "a success rate")
        elif name in _atari_scores():
            found[name] = Reference(name, *_atari_scores()[name], HUMAN_RULE)
        elif own is not None:
            raise InputError(
                f"reference={options.reference} has no line for {name}.{suggest(name, own)} {_FORM}"
            )
        elif reference := _from_runs(name, its, options):
            found[name] = reference
    return found


def read_references(path: Path) -> dict[str, tuple[float, float]]:
    """A CSV file of environment, low and high, with or without a header."""
    try:
        delimiter, rows = _split_table(read_text(path).decode())
    except (UnreadableLog, csv.Error) as reason:
        raise InputError(f"reference={path} is of no use, because {reason}. {_FORM}") from None
    rows = _three_columns(rows)
    if not rows:
        raise InputError(f"reference={path} has no scores. {_FORM}")
    marks = set(decimal_marks(cell for cells in rows.values() for cell in cells[1:]))
    # Spreadsheets that write a thousand as 1.000 do not part their cells by commas.
    doubtful = "" if len(marks) == 1 else "," if delimiter == "," and "," not in marks else ",."
    decimal = marks.pop() if len(marks) == 1 else None
    found: dict[str, tuple[float, float]] = {}
    for number, cells in rows.items():
        try:
            if len(cells) != 3:
                raise ValueError(f"it has {len(cells)} cells")
            name, low, high = cells[0], *(_score(cell, decimal, doubtful) for cell in cells[1:])
            if not name:
                raise ValueError("it names no environment")
            if not low < high:
                raise ValueError("the low score must be below the high one")
            if found.setdefault(task_name(name), (low, high)) != (low, high):
                raise ValueError(f"{name} has a line already")
        except ValueError as error:
            raise InputError(
                printable(f"reference={path}, line {number}: {error}. {_FORM}")
            ) from None
    return found


def _split_table(text: str) -> tuple[str, dict[int, list[str]]]:
    """The delimiter, and the cells of each line that is neither blank nor a comment."""
    tables: dict[str, dict[int, list[str]]] = {}
    for delimiter in ";\t,":
        rows = tables[delimiter] = {}
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith(("#", "```")):
                rows[reader.line_num] = cells

    def fit(delimiter: str) -> tuple[int, bool]:
        rows = tables[delimiter].values()
        return sum(map(_has_scores, rows)), any(len(cells) > 1 for cells in rows)

    # The first wins a tie, since decimal commas split a line too.
    best = max(tables, key=fit)
    return best, tables[best]


def _has_scores(cells: list[str]) -> bool:
    return len(cells) >= 3 and any(
        is_ambiguous(cell) or parse_number(cell, None) is not None for cell in cells
    )


def _three_columns(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """The rows below any title and header, as environment, low and high where they have those."""
    for header_line, header in rows.items():
        if places := _named_columns(header):
            width = max(at for at, name in enumerate(header) if name) + 1
            return {
                number: [cells[at] for at in places]
                if max(places) < len(cells) and not any(cells[width:])
                else [cell for cell in cells if cell]
                for number, cells in rows.items()
                if number > header_line and cells != header
            }
    filled = {number: [cell for cell in cells if cell] for number, cells in rows.items()}
    # Above the first row, a line without a number is a title, or a header in other words.
    lines = (number for number, cells in filled.items() if _has_scores(cells))
    first = next(lines, 0)
    return {
        number: cells
        for number, cells in filled.items()
        if number >= first or any(parse_number(cell, None) is not None for cell in cells[1:])
    }


def _named_columns(cells: list[str]) -> list[int] | None:
    """The places of the environment, low and high, if the line is a header that names each once."""
    words = [set(re.findall(r"[a-z]+", cell.lower())) for cell in cells]
    places = [[at for at, each in enumerate(words) if each & known] for known in _COLUMN_WORDS]
    found = [each[0] for each in places if len(each) == 1]
    return found if len(set(found)) == 3 and not _has_scores(cells) else None


def _score(cell: str, decimal: str | None, doubtful_marks: str) -> float:
    if is_ambiguous(cell, doubtful_marks):
        mark = "comma" if "," in cell else "point"
        raise ValueError(
            f"the {mark} in {cell} may mark thousands or decimals; write thousands without it, "
            f"or decimals as {cell}0"
        )
    value = parse_number(cell, decimal)
    if value is None or not math.isfinite(value):
        raise ValueError(f"{cell} is no number" if cell else "a score is missing")
    return value


@functools.cache
def _atari_scores() -> dict[str, tuple[float, float]]:
    """Random and human scores with no-op starts, from DeepMind's published Atari-57 table."""
    return read_references(Path(__file__).with_name("atari_scores.csv"))


def _from_runs(name: str, runs: Sequence[Run], options: ReportOptions) -> Reference | None:
    curves = [score_curve(run, options.score, options.window)[1] for run in runs]
    finals = [float(curve[-1]) for curve in curves if len(curve)]
    starts = [run.episodes.reward[:_FIRST_EPISODES].mean() for run in runs if len(run.episodes)]
    if len(finals) < 2 or (low := float(min(finals + starts))) >= max(finals):
        return None
    return Reference(name, low, max(finals), RUNS_RULE)
