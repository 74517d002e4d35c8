"""A report's numbers as tables of text, which every format shares."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from rlx.analysis.report.comparison import EnvironmentReport, GroupSummary, Report
from rlx.analysis.report.statistics import Estimate
from rlx.analysis.text import duration, printable, score, short_number


@dataclass(frozen=True)
class Table:
    """A header and rows of text, for any output format."""

    header: list[str]
    rows: list[list[str]]
    numeric: range = range(0)  # the columns that are set flush right


def heading(section: EnvironmentReport) -> str:
    """The title of an environment's section."""
    return section.environment or "Unknown environment"


def explanation(report: Report) -> str:
    """The note that says what the tables' numbers mean."""
    text = (
        f"A run's score is the mean return of its last {report.window} training episodes. "
        "Final score: mean ± standard deviation over runs. IQM: interquartile mean. "
        "Brackets: 95% bootstrap interval."
    )
    if any(section.comparisons for section in report.environments):
        text += " A verdict needs p < 0.05 in the Mann-Whitney U test."
    if report.target is not None:
        text += " Steps and time to the target are medians over all runs, reached or not."
    return text


def score_table(section: EnvironmentReport, target: float | None) -> Table:
    """One row of scores for each configuration."""
    header = ["Configuration", "Runs", "Final score", "IQM [95% CI]", "Steps/s"]
    if target is not None:
        header += [f"Reached {target:g}", "Steps", "Time"]
    rows = [_score_row(group) for group in section.groups]
    if any(group.success_rate is not None for group in section.groups):
        header.insert(at := header.index("Steps/s"), "Success")
        for row, group in zip(rows, section.groups, strict=True):
            row.insert(at, "-" if group.success_rate is None else f"{group.success_rate:.0%}")
    return Table(header, rows, range(1, len(header)))


def comparison_table(section: EnvironmentReport) -> Table:
    """One row for each pair of configurations that was compared."""
    rows = [
        [
            each.first,
            each.second,
            _estimate(each.probability_of_improvement, "{:.2f}".format),
            f"{each.p_value:.2g}",
            each.verdict,
        ]
        for each in section.comparisons
    ]
    return Table(["A", "B", "Probability of improvement, P(A > B)", "p", "Verdict"], rows)


def settings_table(section: EnvironmentReport) -> Table:
    """One row for each setting that differs, or for each configuration if they are many."""
    keys = list(dict.fromkeys(key for group in section.groups for key in group.settings))
    grid = [["Configuration", *keys]] + [
        [group.label, *(_setting(group, key) for key in keys)] for group in section.groups
    ]
    if len(section.groups) <= max(len(keys), 4):
        grid = [list(column) for column in zip(*grid, strict=True)]
        grid[0][0] = "Setting"
    return Table(grid[0], grid[1:] if keys else [])


def _score_row(group: GroupSummary) -> list[str]:
    spread = "" if group.final_score_std is None else f" ± {score(group.final_score_std)}"
    scored, runs = len(group.scores), len(group.runs)
    row = [
        group.label,
        str(runs) if scored == runs else f"{scored} of {runs}",
        score(group.final_score) + spread,
        _estimate(group.iqm, score) if group.iqm else "-",
        short_number(group.steps_per_second) if group.steps_per_second else "-",
    ]
    if target := group.target:
        missing = "-" if target.reached else "never"
        row += [
            f"{target.reached} of {runs}",
            missing if target.median_steps is None else short_number(target.median_steps),
            missing if target.median_seconds is None else duration(target.median_seconds),
        ]
    return row


def _estimate(estimate: Estimate, show: Callable[[float], str]) -> str:
    if estimate.low is None or estimate.high is None:
        return show(estimate.value)
    return f"{show(estimate.value)} [{show(estimate.low)}, {show(estimate.high)}]"


def _setting(group: GroupSummary, key: str) -> str:
    value = group.settings.get(key, "-")
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
