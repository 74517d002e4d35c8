"""A report as LaTeX tables, which need no package."""

import re
import textwrap
import unicodedata
from collections import defaultdict

from rlx.analysis.report import tables
from rlx.analysis.report.comparison import Report
from rlx.analysis.text import Table

_SPECIAL = {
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
}
# What LaTeX's default fonts can set: these letters, and these accents on a Latin one.
_LETTERS, _ACCENTS = "ßæÆøØœŒłŁ", "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " {}o pi rho varsigma sigma tau upsilon phi chi psi omega"


def as_latex(report: Report) -> str:
    """A table of the configurations; with several environments, one with a row for each."""
    if len(report.environments) == 1:
        (section,) = report.environments
        scores = tables.score_table(section, report)
        # A paper's reader has another machine.
        at = scores.header.index("Steps/s")
        header, *rows = ([*row[:at], *row[at + 1 :]] for row in (scores.header, *scores.rows))
        blocks = [_tabular(Table(header, rows, range(1, len(header))))]
        remarks = [f"{tables.heading(section)}. {tables.explanation(report)}"]
    else:
        blocks, remarks = [_tabular(_by_environment(report))], [tables.explanation(report)]
        remarks.append(f"The first table has score={report.score}.")
    if report.aggregate:
        blocks.append(_tabular(tables.aggregate_table(report.aggregate)))
    places = defaultdict(list)
    for title, _, notes in tables.sections(report):
        for note in notes:
            places[note].append(title)
    remarks += [f"{', '.join(titles)}: {note}" for note, titles in places.items()]
    comments = [f"% {line}" for remark in remarks for line in textwrap.wrap(remark, 98)]
    return "\n".join([*comments, "\n\n\\bigskip\n".join(blocks)])


def _by_environment(report: Report) -> Table:
    labels = list(dict.fromkeys(g.label for each in report.environments for g in each.groups))
    rows = []
    for section in report.environments:
        cells = {group.label: tables.cell(group, report.score) for group in section.groups}
        rows.append([tables.heading(section), *(cells.get(label, "-") for label in labels)])
    return Table(["Environment", *labels], rows, range(1, len(labels) + 1))


def _tabular(table: Table) -> str:
    columns = "".join("r" if at in table.numeric else "l" for at in range(len(table.header)))

    def cell(text: str, is_number: bool) -> str:
        return re.sub(r"(?<!e)-(?=\d)", "$-$", escaped(text)) if is_number else escaped(text)

    header = " & ".join(map(escaped, table.header))
    rows = [
        " & ".join(cell(x, at in table.numeric) for at, x in enumerate(row)) for row in table.rows
    ]
    lines = [r"\hline", rf"{header} \\", r"\hline", *(rf"{row} \\" for row in rows), r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *lines, r"\end{tabular}"])


def escaped(text: str) -> str:
    """Text that pdfLaTeX sets as it stands. A character that it lacks is given by its number."""
    text = "".join(map(_character, unicodedata.normalize("NFC", text)))
    # Two hyphens would join, and a row's opening [ or * would be read as an argument of \\.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", text)


def _character(character: str) -> str:
    base, *accents = list(unicodedata.normalize("NFD", character))
    if character in _SPECIAL:
        return _SPECIAL[character]
    # LaTeX declares the accented letters of Western and Central Europe, and few others.
    is_latin = ord(character) < 0x180 and base.isascii() and {*accents} <= {*_ACCENTS}
    if is_latin or character in _LETTERS:
        return character
    if "α" <= character <= "ω":  # noqa: RUF001
        return f"$\\{_GREEK.split()[ord(character) - ord('α')]}$".replace("\\{}", "")  # noqa: RUF001
    return f"U+{ord(character):04X}"
