"""A report as plain text, Markdown or JSON."""

import dataclasses
import json
import re
import textwrap
from collections.abc import Callable

from rlx.analysis.report.comparison import Report
from rlx.analysis.report.tables import Table, comparison_table, explanation, heading, score_table


def as_text(report: Report) -> str:
    """The report as aligned plain text."""
    blocks = []
    for section in report.environments:
        blocks.append(heading(section))
        for table in (score_table(section, report.target), comparison_table(section)):
            if table.rows:
                blocks.append("\n".join("  ".join(row).rstrip() for row in _aligned(table)))
        if section.notes:
            blocks.append("\n".join(f"! {note}" for note in section.notes))
    return "\n\n".join([*blocks, textwrap.fill(explanation(report), 80)])


def as_markdown(report: Report) -> str:
    """The report as Markdown."""
    blocks = []
    for section in report.environments:
        blocks.append(f"## {_escaped(heading(section))}")
        for table in (score_table(section, report.target), comparison_table(section)):
            if table.rows:
                header, *rows = _aligned(table, _escaped)
                rule = [
                    "-" * (len(cell) - 1) + (":" if at in table.numeric else "-")
                    for at, cell in enumerate(header)
                ]
                blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))
        if section.notes:
            blocks.append("\n".join(f"- {_escaped(note)}" for note in section.notes))
    return "\n\n".join([*blocks, explanation(report)])


def as_json(report: Report) -> str:
    """The report as JSON."""
    # Strict JSON has no NaN or Infinity, which a setting may hold.
    values = json.loads(json.dumps(dataclasses.asdict(report)), parse_constant=str)
    return json.dumps(values, indent=2)


def _aligned(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    rows = [[escape(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.rjust(width) if at in table.numeric else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def _escaped(text: str) -> str:
    """Escape what would be markup; an underscore inside a word and a bare [1, 2] are not."""
    markup = r"[\\`*|$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]"
    return re.sub(markup, r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;")
