"""A report as text: its tables, and their rendering as plain text, Markdown, LaTeX and CSV."""

import dataclasses
import html
import io
import json
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa

from rlx.analysis.labels import position_in
from rlx.analysis.options import Score
from rlx.analysis.report.aggregate import METRICS, Aggregate
from rlx.analysis.report.baselines import BaselineSummary
from rlx.analysis.report.comparison import EnvironmentReport, GroupSummary, Report
from rlx.analysis.report.marks import mark_estimates
from rlx.analysis.report.search import EXPLANATION, search_section
from rlx.analysis.report.statistics import Estimate
from rlx.analysis.text import (
    CUT,
    Mark,
    Section,
    Table,
    counted,
    escape_markdown,
    format_duration,
    format_score,
    marked_cut,
    printable,
    short_number,
)

ACROSS = "Across environments"
_SCORE_TITLES: dict[Score, str] = {
    "train": "Train",
    "eval": "Eval",
    "test": "Test",
    "success": "Success",
    "eval_success": "Eval success",
}
_SPEED_TITLE = "Steps/s"

_LATEX_MARKS = {Mark.BEST: r"\textbf{{{}}}", Mark.NOT_CLEARLY_WORSE: r"\underline{{{}}}"}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # Greek letters that LaTeX does not call by their names in Unicode.
    "λ": r"$\lambda$",
    "ς": r"$\varsigma$",
    "\N{GREEK SMALL LETTER OMICRON}": "$o$",
}
# Beyond ASCII, LaTeX's default fonts have these letters, and these accents on a Latin letter.
_LATEX_LETTERS = "ßæÆøØœŒłŁ"
_LATEX_ACCENTS = {*"\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"}


def as_text(report: Report) -> str:
    """Format a report as aligned plain text."""
    blocks = []
    for title, tables, notes in _all_sections(report):
        blocks += [title, *(table.as_text() for table in tables)]
        if notes:
            blocks.append("\n".join(f"! {note}" for note in notes))
    return "\n\n".join([*blocks, textwrap.fill(_footer(report), 80)])


def as_markdown(report: Report) -> str:
    """Format a report as Markdown."""
    blocks = []
    for title, tables, notes in _all_sections(report):
        blocks += [f"## {escape_markdown(title)}", *(table.as_markdown() for table in tables)]
        if notes:
            blocks.append("\n".join(f"- {escape_markdown(note)}" for note in notes))
    return "\n\n".join([*blocks, _footer(report, "Italic")])


def as_html_tables(report: Report) -> str:
    """Format a report's tables and notes as a piece of HTML, which takes a notebook's own style."""
    blocks = []
    for title, tables, notes in _all_sections(report):
        blocks += [f"<h4>{html.escape(title)}</h4>", *(table.as_html() for table in tables)]
        if notes:
            blocks.append(f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in notes)}</ul>")
    blocks.append(f"<p><small>{html.escape(_footer(report, 'Italic'))}</small></p>")
    # Without these classes, Jupyter would typeset a label's text between two dollar signs.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *blocks, "</div>"])


def _all_sections(report: Report) -> list[Section]:
    return [*map(search_section, report.searches), *_comparison_sections(report)]


def _comparison_sections(report: Report) -> list[Section]:
    """Return a section for each environment, and one across environments."""
    sections = []
    for section in report.environments:
        tables = [
            score_table(section, report),
            differences_table(section),
            comparison_table(section),
        ]
        sections.append(Section(section.title, [t for t in tables if t.rows], section.notes))
    if across := report.aggregate:
        tables = [aggregate_table(across), reference_table(across)]
        sections.append(Section(ACROSS, tables, across.notes))
    return sections


def _footer(report: Report, second_mark: str | None = None) -> str:
    parts = [EXPLANATION] if report.searches else []
    if report.environments:
        parts.append(explanation(report, second_mark))
    return " ".join(parts)


def explanation(report: Report, second_mark: str | None = None) -> str:
    """Return the paragraph that says what the numbers in the tables mean.

    `second_mark` names the style of scores that are not clearly worse, if the format has marks.
    """
    baselines = [baseline for section in report.environments for baseline in section.baselines]
    groups = [group for section in report.environments for group in section.groups]
    sentences = [f"Train: the mean return of a run's last {report.window} training episodes."]
    if any(group.evaluation is not None for group in groups):
        sentences.append("Eval: that of its last evaluation.")
    if any(group.test is not None for group in groups):
        sentences.append("Test: that of its best checkpoint under test.kwargs, scored once.")
    sentences += [
        "Each is the mean ± standard deviation over runs.",
        f"IQM: the interquartile mean of {_SCORE_TITLES[report.score]}, by which runs are ranked.",
        "Brackets: 95% bootstrap interval.",
    ]
    if baselines:
        sentences.append(
            "Difference: a configuration's return minus a baseline's on the same episodes, with "
            "Student's 95% interval."
        )
    rows: list[GroupSummary | BaselineSummary] = [*groups, *baselines]
    if second_mark and any(row.mark for row in rows):
        sentences.append(f"Bold: the best. {second_mark}: not clearly worse than the best.")
    if any(row.evaluation_capped or row.test_capped for row in rows):
        sentences.append(f"(cut): episodes were {CUT}, so the score is incomplete.")
    if any(section.comparisons for section in report.environments):
        sentences.append(
            "A verdict between configurations needs p < 0.05 in the Mann-Whitney U test."
        )
    if report.target is not None:
        sentences.append("Steps and time to the target are medians over all runs, reached or not.")
    if report.aggregate:
        sentences.append("Across environments, a score is scaled so that Low is 0 and High is 1.")
    return " ".join(sentences)


def score_table(section: EnvironmentReport, report: Report) -> Table:
    """Return a row of scores for each configuration and baseline, without empty kinds of score."""
    entries = _entries(section)
    kinds = [
        kind for kind in _SCORE_TITLES if any(_score_cell(entry, kind) != "-" for entry in entries)
    ]
    header = ["Configuration", "Runs", *(_SCORE_TITLES[kind] for kind in kinds)]
    header += ["IQM [95% CI]", _SPEED_TITLE]
    if report.target is not None:
        header += [f"Reached {report.target:g}", "Steps", "Time"]
    rows = [_score_row(group, kinds) for group in section.groups]
    for baseline in section.baselines:
        row = [
            baseline.label,
            str(baseline.seeds),
            *(_score_cell(baseline, kind) for kind in kinds),
        ]
        rows.append(row + ["-"] * (len(header) - len(row)))
    marks = {
        (row, header.index(_SCORE_TITLES[report.score])): entry.mark
        for row, entry in enumerate(entries)
        if entry.mark
    }
    return Table(header, rows, range(1, len(header)), marks)


def _entries(section: EnvironmentReport) -> list[GroupSummary | BaselineSummary]:
    return [*section.groups, *section.baselines]


def _score_row(group: GroupSummary, kinds: list[Score]) -> list[str]:
    row = [
        group.label,
        _runs_cell(len(group.runs), group.scored_runs, group.independent_runs),
        *(_score_cell(group, kind) for kind in kinds),
        _estimate_cell(group.iqm, format_score) if group.iqm else "-",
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


def _score_cell(entry: GroupSummary | BaselineSummary, kind: Score) -> str:
    scores = {
        "eval": (entry.evaluation, entry.evaluation_std, entry.evaluation_capped),
        "test": (entry.test, entry.test_std, entry.test_capped),
    }
    if isinstance(entry, GroupSummary):
        scores["train"] = entry.final_score, entry.final_score_std, 0
        scores["success"] = entry.success_rate, None, 0
        scores["eval_success"] = entry.evaluation_success_rate, None, entry.evaluation_capped
    mean, std, capped = scores.get(kind, (None, None, 0))
    if mean is None:
        return "-"
    text = f"{mean:.0%}" if kind.endswith("success") else format_score(mean)
    if std is not None:
        text += f" ± {format_score(std)}"
    return marked_cut(text, capped)


def _runs_cell(runs: int, scored: int, independent: int) -> str:
    text = str(runs) if scored == runs else f"{scored} of {runs}"
    return text if independent == scored else f"{text} ({independent} independent)"


def _estimate_cell(estimate: Estimate, show: Callable[[float], str] = "{:.2f}".format) -> str:
    if estimate.low is None or estimate.high is None:
        return show(estimate.value)
    return f"{show(estimate.value)} [{show(estimate.low)}, {show(estimate.high)}]"


def comparison_table(section: EnvironmentReport) -> Table:
    """Return a row for each pair of configurations that was compared."""
    rows = [
        [
            pair.first,
            pair.second,
            _estimate_cell(pair.probability_of_improvement),
            f"{pair.p_value:.2g}",
            pair.verdict,
        ]
        for pair in section.comparisons
    ]
    return Table(["A", "B", "Probability of improvement, P(A > B)", "p", "Verdict"], rows)


def differences_table(section: EnvironmentReport) -> Table:
    """Return a row for each configuration's paired difference from each of its baselines."""
    pairs = [
        (baseline, pair)
        for group in section.groups
        for baseline in section.baselines
        for pair in baseline.differences
        if pair.configuration == group.label
    ]
    rows = [
        [
            pair.configuration,
            baseline.name,
            marked_cut(_estimate_cell(pair.difference, format_score), pair.capped),
            counted(pair.size, pair.over.removesuffix("s")),
            pair.verdict,
        ]
        for baseline, pair in pairs
    ]
    title = _SCORE_TITLES[pairs[0][1].split] if pairs else ""
    header = ["Configuration", "Baseline", f"{title} difference [95% CI]", "Over", "Verdict"]
    return Table(header, rows, numeric=[2])


def aggregate_table(aggregate: Aggregate) -> Table:
    """Return a row of normalised scores for each configuration."""
    rows = [
        [
            marked_cut(group.label, group.evaluation_capped),
            _runs_cell(group.runs, group.runs, group.independent_runs),
            *(_estimate_cell(getattr(group, metric)) for metric in METRICS),
        ]
        for group in aggregate.groups
    ]
    header = ["Configuration", "Runs", *METRICS.values()]
    marks = {
        (row, header.index(title)): mark
        for metric, title in METRICS.items()
        for row, mark in mark_estimates(
            [getattr(group, metric) for group in aggregate.groups],
            lower_is_better=metric == "optimality_gap",
        ).items()
    }
    return Table(header, rows, range(1, len(header)), marks)


def reference_table(aggregate: Aggregate) -> Table:
    """Return a row with the scale of each environment."""
    rows = [
        [scale.environment, format_score(scale.low), format_score(scale.high), scale.rule]
        for scale in aggregate.references
    ]
    return Table(["Environment", "Low", "High", "From"], rows, numeric=[1, 2])


def settings_table(section: EnvironmentReport) -> Table:
    """Return the settings that differ, as rows. With many configurations, they are columns."""

    def cell(group: GroupSummary, key: str) -> str:
        value = group.settings.get(key, "-")
        return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    groups = section.groups
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    if keys and len(groups) > max(len(keys), 4):
        rows = [[group.label, *(cell(group, key) for key in keys)] for group in groups]
        return Table(["Configuration", *keys], rows)
    rows = [[key, *(cell(group, key) for group in groups)] for key in keys]
    return Table(["Setting", *(group.label for group in groups)], rows)


def as_rows(report: Report) -> list[dict[str, object]]:
    """Return unrounded numbers for each configuration: in each environment, then across them."""
    has_test = any(group.test is not None for own in report.environments for group in own.groups)
    rows: list[dict[str, object]] = [
        {
            "environment": section.title,
            "configuration": group.label,
            "runs": group.scored_runs,
            "train": group.final_score,
            "train_std": group.final_score_std,
            "eval": group.evaluation,
            "eval_std": group.evaluation_std,
            "success": group.success_rate,
            "eval_success": group.evaluation_success_rate,
            "steps_per_second": group.steps_per_second,
            **_estimate_columns("iqm", group.iqm),
            **(vars(group.target) if group.target else {}),
            "independent_runs": group.independent_runs,
            "eval_capped": group.evaluation_capped,
            **(_test_columns(group) if has_test else {}),
        }
        for section in report.environments
        for group in section.groups
    ]
    for section in report.environments:
        for baseline in section.baselines:
            rows += _baseline_rows(section.title, baseline)
    for group in report.aggregate.groups if report.aggregate else []:
        row: dict[str, object] = {
            "environment": "all, normalised",
            "configuration": group.label,
            "runs": group.runs,
            "independent_runs": group.independent_runs,
            "eval_capped": group.evaluation_capped,
        }
        for metric in METRICS:
            row |= _estimate_columns(metric, getattr(group, metric))
        rows.append(row)
    return rows


def _test_columns(entry: GroupSummary | BaselineSummary) -> dict[str, float | None]:
    return {"test": entry.test, "test_std": entry.test_std, "test_capped": entry.test_capped}


def _baseline_rows(environment: str, baseline: BaselineSummary) -> list[dict[str, object]]:
    """Return a baseline's row, once for each configuration that is compared with it."""
    row: dict[str, object] = {
        "environment": environment,
        "configuration": baseline.label,
        "runs": baseline.seeds,
        "eval": baseline.evaluation,
        "eval_std": baseline.evaluation_std,
        "eval_capped": baseline.evaluation_capped,
        **({} if baseline.test is None else _test_columns(baseline)),
    }
    return [
        {
            **row,
            "compared_with": pair.configuration,
            **_estimate_columns("difference", pair.difference),
        }
        for pair in baseline.differences
    ] or [row]


def _estimate_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    value, low, high = dataclasses.astuple(estimate) if estimate else (None, None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def as_csv(report: Report) -> str:
    """Format the rows of `as_rows` as CSV."""
    from rlx.analysis.dataframes import write_table  # The other formats need no pandas.

    rows, file = as_rows(report), io.BytesIO()
    columns = dict.fromkeys(column for row in rows for column in row)
    write_table(pa.table({column: [row.get(column) for row in rows] for column in columns}), file)
    return file.getvalue().decode().removesuffix("\n")


def as_latex(report: Report) -> str:
    """Format a report as LaTeX tables that need no package. Its notes become comments."""
    meaning = explanation(report, "Underlined")
    if len(report.environments) == 1:
        (section,) = report.environments
        # The speed is left out, since a paper's reader has another machine.
        tables = [_without_column(score_table(section, report), _SPEED_TITLE)]
        remarks = [f"{section.title}. {meaning}"]
    else:
        tables = [_environments_table(report)]
        remarks = [meaning, f"The first table has score={report.score}."]
    if (differences := _all_differences(report)).rows:
        tables.append(differences)
    if report.aggregate:
        tables.append(aggregate_table(report.aggregate))
    titles = defaultdict(list)
    for title, _, notes in _comparison_sections(report):
        for note in notes:
            titles[note].append(title)
    remarks += [f"{', '.join(titles[note])}: {note}" for note in titles]
    comments = [f"% {line}" for remark in remarks for line in textwrap.wrap(remark, 98)]
    return "\n".join([*comments, "\n\n\\bigskip\n".join(map(_latex_tabular, tables))])


def _without_column(table: Table, title: str) -> Table:
    column = table.header.index(title)
    header, *rows = (row[:column] + row[column + 1 :] for row in [table.header, *table.rows])
    marks = {(row, at - 1 if at > column else at): mark for (row, at), mark in table.marks.items()}
    return Table(header, rows, range(1, len(header)), marks)


def _all_differences(report: Report) -> Table:
    """Return the differences from baselines in one table, without the words of the verdicts."""
    tables = [(section.title, differences_table(section)) for section in report.environments]
    header = next((table.header[:-1] for _, table in tables if table.rows), [])
    if len(tables) == 1:
        return Table(header, [row[:-1] for row in tables[0][1].rows], numeric=[2])
    rows = [[title, *row[:-1]] for title, table in tables for row in table.rows]
    return Table(["Environment", *header], rows, numeric=[3])


def _environments_table(report: Report) -> Table:
    """Return the ranked score, with a row for each environment and a column for each label."""
    entries = [entry for own in report.environments for entry in own.groups]
    entries.sort(key=lambda entry: position_in(report.labels, entry.label))
    labels = list(dict.fromkeys(entry.label for entry in entries))
    labels += dict.fromkeys(
        baseline.label
        for section in report.environments
        for baseline in section.baselines
        if _score_cell(baseline, report.score) != "-"
    )
    rows, marks = [], {}
    for row, section in enumerate(report.environments):
        cells = {entry.label: _score_cell(entry, report.score) for entry in _entries(section)}
        rows.append([section.title, *(cells.get(label, "-") for label in labels)])
        for entry in _entries(section):
            if entry.mark:
                marks[row, 1 + labels.index(entry.label)] = entry.mark
    return Table(["Environment", *labels], rows, range(1, len(labels) + 1), marks)


def _latex_tabular(table: Table) -> str:
    table = table.map_cells(escape_latex)
    alignment = "".join("r" if i in table.numeric else "l" for i in range(len(table.header)))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", " & ".join(table.header) + r" \\"]
    lines.append(r"\hline")
    for row in table.marked_rows(_LATEX_MARKS):
        for column in table.numeric:
            row[column] = re.sub(r"(?<!e)-(?=\d)", "$-$", row[column])  # a real minus sign
        lines.append(" & ".join(row) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}"])


def escape_latex(text: str) -> str:
    """Escape text for pdfLaTeX. A character that its fonts lack is written as U+65E5."""
    text = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    # Two hyphens would join, and a row's opening [ or * would be read as an argument of \\.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", text)


def _latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    # LaTeX declares the accented letters of Western and Central Europe, and few others.
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = ord(character) < 0x180 and base.isascii() and _LATEX_ACCENTS.issuperset(accents)
    if is_latin or character in _LATEX_LETTERS:
        return character
    if "\N{GREEK SMALL LETTER ALPHA}" <= character <= "\N{GREEK SMALL LETTER OMEGA}":
        return f"$\\{unicodedata.name(character).split()[-1].lower()}$"
    return f"U+{ord(character):04X}"
