"""The two scores of each environment that become 0 and 1."""

import csv
import functools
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
from rlx.monitor.reader.text import UnreadableLog, read_text

HUMAN_RULE = "random and human play"
_FIRST_EPISODES = 10
_FORM = "Each line is an environment, a low score and a high one: Hopper-v5,20,3200."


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
        lines = read_text(path).decode().splitlines()
    except UnreadableLog as reason:
        raise InputError(f"reference={path} is of no use, because {reason}. {_FORM}") from None
    # Spreadsheets that write a decimal comma part their cells by semicolons or tabs.
    delimiter = next((each for each in ";\t" if any(each in line for line in lines)), ",")
    found: dict[str, tuple[float, float]] = {}
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row if cell.strip()]
        if not cells or cells[0].startswith("#"):
            continue
        if not found and not re.search(r"\d", "".join(cells[1:])) and len(cells) == 3:
            continue  # the header
        try:
            name, low, high = cells[0], *map(_number, cells[1:])
            if not low < high:
                raise ValueError("the low score must be below the high one")
            if found.setdefault(task_name(name), (low, high)) != (low, high):
                raise ValueError(f"{name} has a line already")
        except ValueError as error:
            cause = f"it has {len(cells)} cells" if len(cells) != 3 else str(error)
            raise InputError(
                printable(f"reference={path}, line {number}: {cause}. {_FORM}")
            ) from None
    return found


def _number(cell: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell} may mark thousands or decimals; write it without")
    try:
        if math.isfinite(value := float(cell.replace(",", ".").replace("\u2212", "-"))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{cell} is no number")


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
    return Reference(
        name, low, max(finals), "the worst start or end, and the best end, of these runs"
    )
