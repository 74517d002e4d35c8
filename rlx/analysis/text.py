"""Numbers, names and tables formatted for people to read."""

import enum
import html
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Said of an evaluation in which some episodes did not end, so that its score is incomplete.
CUT = "cut at eval.max_steps"
# A decimal of five digits or more that is not part of a longer word, such as a version or a path.
_LONG_DECIMAL = re.compile(r"(?<![^\W_])(?<![./])(?=[\d.]{6})\d+\.\d+(?:e[-+]?\d+)?(?![\w./])")
# An underscore inside a word and a bare [1, 2] are not markup, so they stay as they are.
_MARKDOWN_MARKUP = re.compile(r"[\\`*|$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]")


def short_number(value: float, digits: int = 3) -> str:
    """Format a number briefly, such as 200k or 1.5M."""
    value = float(f"{value:.{digits}g}")
    if abs(value) >= 1e12:
        return f"{value:g}"
    for size, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value + 0:.{max(digits, 3)}g}"  # Adding 0 turns -0.0 into 0.0.


def tick_labels(values: Sequence[float]) -> list[str]:
    """Return short labels for the ticks of an axis, with enough digits to be exact."""
    largest = max(map(abs, values), default=0.0)
    # Rounding error can move the tick at zero slightly.
    values = [0.0 if abs(value) < largest * 1e-12 else value for value in values]
    return [short_number(value, digits=10) for value in values]


def format_score(value: float | None) -> str:
    """Format a score with as many digits as are worth reading. A missing score is "-"."""
    if value is None or math.isnan(value):
        return "-"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.1f}" if 10 <= abs(value) < 1000 else f"{value:.3g}"


def marked_cut(text: str, is_cut: bool | int | None) -> str:
    """Return a score's text, followed by "(cut)" if episodes of its evaluation were cut."""
    return f"{text} (cut)" if is_cut else text


def time_unit(seconds: float) -> tuple[str, int]:
    """Return the unit that suits a span of time, and the unit's length in seconds."""
    if seconds >= 7200:
        return "h", 3600
    return ("min", 60) if seconds >= 180 else ("s", 1)


def format_duration(seconds: float) -> str:
    """Format a span of time in seconds, minutes or hours."""
    unit, unit_seconds = time_unit(seconds)
    return f"{short_number(seconds / unit_seconds)} {unit}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded_numbers(texts: Sequence[str]) -> dict[str, str]:
    """Map each text to a copy whose long decimals are rounded.

    Decimals keep 3 digits, or as many as it takes for different texts to stay different.
    """
    for digits in range(3, 16):
        rounded = {text: _round_decimals(text, digits) for text in texts}
        if len(set(rounded.values())) == len(rounded):
            return rounded
    return {text: text for text in texts}


def _round_decimals(text: str, digits: int) -> str:
    def round_match(match: re.Match[str]) -> str:
        number = match[0]
        # Leading nines do not count as digits: a discount of 0.99995 is not 1.
        nines = len(number[2:]) - len(number[2:].lstrip("9")) if number.startswith("0.") else 0
        value = float(f"{float(number):.{max(digits, nines + 2)}g}")
        return min(number, f"{value:.15g}", key=len)

    return _LONG_DECIMAL.sub(round_match, text)


def printable(name: object) -> str:
    """Return text with control characters, and bytes that are not UTF-8, written as escapes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(name)
    )


def strict_json(value: object) -> str:
    """Format dataclasses and plain values as JSON. NaN and Infinity become strings."""
    return json.dumps(json.loads(json.dumps(value, default=vars), parse_constant=str), indent=2)


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would take as markup."""
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;")


class Mark(enum.StrEnum):
    """How a score in a table stands among its rivals."""

    BEST = "best"
    NOT_CLEARLY_WORSE = "not clearly worse"


_MARKDOWN_MARKS = {Mark.BEST: "**{}**", Mark.NOT_CLEARLY_WORSE: "*{}*"}
_HTML_MARKS = {Mark.BEST: "<b>{}</b>", Mark.NOT_CLEARLY_WORSE: "<i>{}</i>"}


@dataclass(frozen=True)
class Table:
    """A header and rows of text. Cells are never parsed as numbers."""

    header: list[str]
    rows: list[list[str]]
    numeric: Sequence[int] = ()  # the columns that are aligned to the right
    marks: Mapping[tuple[int, int], Mark] = field(default_factory=dict)  # by row and column

    def as_text(self) -> str:
        """Format the table as aligned plain text."""
        # As a row, the header gets no extra padding.
        return self._tabulate([self.header, *self.rows], [], "plain")

    def as_markdown(self) -> str:
        """Format the table as Markdown, with its cells escaped."""
        escaped = self.map_cells(escape_markdown)
        return self._tabulate(escaped.marked_rows(_MARKDOWN_MARKS), escaped.header, "pipe")

    def as_html(self) -> str:
        """Format the table as HTML, with its cells escaped."""
        escaped = self.map_cells(html.escape)
        return self._tabulate(escaped.marked_rows(_HTML_MARKS), escaped.header, "unsafehtml")

    def marked_rows(self, templates: Mapping[Mark, str]) -> list[list[str]]:
        """Return the rows, with each marked cell put into the format string of its mark."""
        rows = [list(row) for row in self.rows]
        for (row, column), mark in self.marks.items():
            rows[row][column] = templates[mark].format(rows[row][column])
        return rows

    def map_cells(self, convert: Callable[[str], str]) -> "Table":
        """Return a copy with a function applied to every cell, including those of the header."""
        header, *rows = ([convert(cell) for cell in row] for row in [self.header, *self.rows])
        return replace(self, header=header, rows=rows)

    def _tabulate(self, rows: list[list[str]], header: list[str], style: str) -> str:
        from tabulate import tabulate  # Imported late: most users of this module print no table.

        columns = range(len(self.header))
        alignment = ["right" if column in self.numeric else "left" for column in columns]
        return tabulate(rows, header, style, colalign=alignment, disable_numparse=True)


class Section(NamedTuple):
    """One titled part of a printed report."""

    title: str
    tables: list[Table]
    notes: list[str]
