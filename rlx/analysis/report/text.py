"""A report as plain text, Markdown, CSV or JSON."""

import dataclasses
import io
import textwrap
from typing import Any

import pyarrow as pa

from rlx.analysis.data.table import write_table
from rlx.analysis.report.aggregate import METRICS
from rlx.analysis.report.comparison import Report
from rlx.analysis.report.search_tables import EXPLANATION, search_section
from rlx.analysis.report.statistics import Estimate
from rlx.analysis.report.tables import explanation, heading, sections
from rlx.analysis.text import Section, Table, escape_markdown, strict_json

_CSV_COLUMNS = {
    "train": "final_score",
    "train_std": "final_score_std",
    "eval": "evaluation",
    "eval_std": "evaluation_std",
    "success": "success_rate",
    "eval_success": "evaluation_success_rate",
    "steps_per_second": "steps_per_second",
}
_CSV_COUNTS = {"independent_runs": "independent_runs", "eval_capped": "evaluation_capped"}


def as_text(report: Report) -> str:
    """The report as aligned plain text."""
    blocks = []
    for title, tables, notes in _sections(report):
        blocks += [title, *map(as_columns, tables)]
        if notes:
            blocks.append("\n".join(f"! {note}" for note in notes))
    return "\n\n".join([*blocks, textwrap.fill(_explanation(report), 80)])


def as_columns(table: Table) -> str:  # OLD
    """One table as aligned plain text."""
    return table.as_text()


def as_markdown(report: Report) -> str:
    """The report as Markdown."""
    blocks = []
    for title, tables, notes in _sections(report):
        blocks.append(f"## {escape_markdown(title)}")
        blocks += [table.as_markdown() for table in tables]
        if notes:
            blocks.append("\n".join(f"- {escape_markdown(note)}" for note in notes))
    return "\n\n".join([*blocks, _explanation(report)])


def as_csv(report: Report) -> str:
    """A row for each configuration in each environment, and then across them, unrounded."""
    rows = [
        {"environment": heading(section), "configuration": group.label}
        | {"runs": sum(run.score is not None for run in group.runs)}
        | {column: getattr(group, name) for column, name in _CSV_COLUMNS.items()}
        | _with_interval("iqm", group.iqm)
        | (vars(group.target) if group.target else {})
        | {column: getattr(group, name) for column, name in _CSV_COUNTS.items()}
        for section in report.environments
        for group in section.groups
    ]
    for each in report.aggregate.groups if report.aggregate else []:
        row = {"environment": "all, normalised", "configuration": each.label, "runs": each.runs}
        for name in METRICS:
            row |= _with_interval(name, getattr(each, name))
        rows.append(row | {column: getattr(each, name) for column, name in _CSV_COUNTS.items()})
    columns, file = dict.fromkeys(column for row in rows for column in row), io.BytesIO()
    write_table(pa.table({column: [row.get(column) for row in rows] for column in columns}), file)
    return file.getvalue().decode().removesuffix("\n")


def _with_interval(name: str, estimate: Estimate | None) -> dict[str, Any]:
    values = dataclasses.astuple(estimate) if estimate else (None,) * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def as_json(report: Report) -> str:
    """The report as JSON."""
    return strict_json(report)


def _sections(report: Report) -> list[Section]:
    return [*map(search_section, report.searches), *sections(report)]


def _explanation(report: Report) -> str:
    parts = [EXPLANATION] * bool(report.searches) + [explanation(report)] * bool(
        report.environments
    )
    return " ".join(parts)
