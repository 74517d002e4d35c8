"""A report's numbers as tables of text, which every format shares."""

# ruff: noqa: I001
import json
from collections.abc import Callable

from rlx.analysis.report.aggregate import METRICS, Aggregate
from rlx.analysis.report.comparison import EnvironmentReport, GroupSummary, Report
from rlx.analysis.report.statistics import Estimate
from rlx.analysis.text import CUT
from rlx.analysis.text import format_duration
from rlx.analysis.text import marked_cut
from rlx.analysis.text import printable
from rlx.analysis.text import format_score
from rlx.analysis.text import short_number
from rlx.analysis.text import Section, Table  # MOVED

ACROSS = "Across environments"
# The heading of each kind of score, and its field in a GroupSummary.
_SCORES = {
    "train": ("Train", "final_score"),
    "eval": ("Eval", "evaluation"),
    "success": ("Success", "success_rate"),
    "eval_success": ("Eval success", "evaluation_success_rate"),
}


def heading(section: EnvironmentReport) -> str:
    """The title of an environment's section."""
    return section.environment or "Unknown environment"


def explanation(report: Report) -> str:
    """The note that says what the tables' numbers mean."""
    text = f"Train: the mean return of a run's last {report.window} training episodes"
    groups = [group for section in report.environments for group in section.groups]
    if any(group.evaluation is not None for group in groups):
        text += ". Eval: that of its last evaluation"
    text += (
        f". Each is the mean ± standard deviation over runs. IQM: the interquartile mean of "
        f"{_SCORES[report.score][0]}, by which runs are ranked. Brackets: 95% bootstrap interval."
    )
    if any(group.evaluation_capped for group in groups):
        text += f" (cut): episodes were {CUT}, so the score lacks their rest."
    if any(section.comparisons for section in report.environments):
        text += " A verdict needs p < 0.05 in the Mann-Whitney U test."
    if report.target is not None:
        text += " Steps and time to the target are medians over all runs, reached or not."
    if report.aggregate:
        text += " Across environments, a score is scaled so that Low is 0 and High is 1."
    return text


def sections(report: Report) -> list[Section]:
    """The parts that compare configurations: one for each environment, and one across them."""
    found = [
        (heading(each), [score_table(each, report), comparison_table(each)], each.notes)
        for each in report.environments
    ]
    if overall := report.aggregate:
        found.append((ACROSS, [aggregate_table(overall), reference_table(overall)], overall.notes))
    return [Section(title, [t for t in tables if t.rows], notes) for title, tables, notes in found]


def score_table(section: EnvironmentReport, report: Report) -> Table:
    """One row of scores for each configuration."""
    kinds = [kind for kind in _SCORES if any(cell(g, kind) != "-" for g in section.groups)]
    header = ["Configuration", "Runs", *(_SCORES[kind][0] for kind in kinds)]
    header += ["IQM [95% CI]", "Steps/s"]
    if report.target is not None:
        header += [f"Reached {report.target:g}", "Steps", "Time"]
    rows = [_score_row(group, kinds) for group in section.groups]
    return Table(header, rows, range(1, len(header)))


def cell(group: GroupSummary, kind: str) -> str:
    """One kind of a group's scores, with its spread."""
    name = _SCORES[kind][1]
    mean, std = getattr(group, name), getattr(group, f"{name}_std", None)
    if kind.endswith("success"):
        text = "-" if mean is None else f"{mean:.0%}"
    else:
        text = format_score(mean) + ("" if std is None else f" ± {format_score(std)}")
    return marked_cut(
        text, mean is not None and kind.startswith("eval") and group.evaluation_capped
    )


def aggregate_table(aggregate: Aggregate) -> Table:
    """One row of normalised scores for each configuration."""
    rows = [
        [
            marked_cut(group.label, group.evaluation_capped),
            _run_count(group.runs, group.runs, group.independent_runs),
            *(_estimate(getattr(group, name), "{:.2f}".format) for name in METRICS),
        ]
        for group in aggregate.groups
    ]
    return Table(
        ["Configuration", "Runs", *(title for title, _ in METRICS.values())], rows, range(1, 6)
    )


def reference_table(aggregate: Aggregate) -> Table:
    """The scale of each environment."""
    rows = [
        [r.environment, format_score(r.low), format_score(r.high), r.rule]
        for r in aggregate.references
    ]
    return Table(["Environment", "Low", "High", "From"], rows, range(1, 3))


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


def _score_row(group: GroupSummary, kinds: list[str]) -> list[str]:
    scored = sum(run.score is not None for run in group.runs)
    row = [
        group.label,
        _run_count(len(group.runs), scored, group.independent_runs),
        *(cell(group, kind) for kind in kinds),
        _estimate(group.iqm, format_score) if group.iqm else "-",
        short_number(group.steps_per_second) if group.steps_per_second else "-",
    ]
    if target := group.target:
        missing = "-" if target.reached else "never"
        row += [
            f"{target.reached} of {target.reached + target.never_reached}",
            missing if target.median_steps is None else short_number(target.median_steps),
            missing if target.median_seconds is None else format_duration(target.median_seconds),
        ]
    return row


def _run_count(runs: int, scored: int, independent: int) -> str:
    text = str(runs) if scored == runs else f"{scored} of {runs}"
    return text if independent == scored else f"{text} ({independent} independent)"


def _estimate(estimate: Estimate, show: Callable[[float], str]) -> str:
    if estimate.low is None or estimate.high is None:
        return show(estimate.value)
    return f"{show(estimate.value)} [{show(estimate.low)}, {show(estimate.high)}]"


def _setting(group: GroupSummary, key: str) -> str:
    value = group.settings.get(key, "-")
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
