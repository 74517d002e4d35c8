"""Numbers as Python, array libraries and spreadsheets print them."""

import re
from collections.abc import Iterable

_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
_FLOAT = rf"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"

# [1.5], np.float32(1.5), tensor([1.5], device='cuda:0'), tf.Tensor(1.5, shape=(), dtype=float32).
# Python and Arrow both compile these, so they keep to the syntax that the two share.
_NUMBER = rf"\s*(?P<number>{_FLOAT})\s*"
PRINTED_FORMS = (
    rf"^\[+{_NUMBER}\]+$",
    rf"^\({_NUMBER},\)$",
    rf"^[A-Za-z_][\w.]*\(\[*{_NUMBER}\]*(?:,\s*[a-z_]+=.*)?\)$",
)

_PLAIN = re.compile(_FLOAT)
_PRINTED = [re.compile(form, re.ASCII) for form in PRINTED_FORMS]
_SPACES = " \u00a0\u202f'\u2019"
_GROUP_MARKS = {".": "," + _SPACES, ",": "." + _SPACES}
_LOCAL = {
    decimal: re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+|(?=[{decimal}][0-9]))"
        rf"(?:[{decimal}][0-9]*)?{_EXPONENT}"
    )
    for decimal, marks in _GROUP_MARKS.items()
}
_TO_PLAIN = {decimal: str.maketrans(decimal, ".", marks) for decimal, marks in _GROUP_MARKS.items()}


def parse_number(cell: str, decimal: str | None = ".") -> float | None:
    """The one number that a cell holds, or None. `decimal` is None where the file does not show."""
    if decimal != "," and _PLAIN.fullmatch(cell):
        return float(cell)
    cell = _tidy(cell)
    for form in _PRINTED:
        if printed := form.match(cell):
            return float(printed["number"])
    if decimal is None:
        if is_ambiguous(cell):
            return None
        decimal = "," if "," in cell and _LOCAL[","].fullmatch(cell) else "."
    if _LOCAL[decimal].fullmatch(cell):
        return float(cell.translate(_TO_PLAIN[decimal]))
    return None


def is_ambiguous(cell: str, marks: str = ",") -> bool:
    """Whether one of the `marks` may stand for either decimals or thousands, as in 1,234."""
    has_mark = any(mark in cell for mark in marks)
    return has_mark and all(form.fullmatch(_tidy(cell)) for form in _LOCAL.values())


def decimal_marks(cells: Iterable[str]) -> list[str]:
    """The decimal mark of each cell that can be read in only one way."""
    readings = (
        [mark for mark, form in _LOCAL.items() if form.fullmatch(_tidy(cell))] for cell in cells
    )
    return [marks[0] for marks in readings if len(marks) == 1]


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark used by most of the cells that can be read in only one way."""
    marks = decimal_marks(cells)
    points, commas = marks.count("."), marks.count(",")
    return None if points == commas else "." if points > commas else ","


def _tidy(cell: str) -> str:
    # A spreadsheet keeps a cell as text by a leading apostrophe.
    return cell.strip().removeprefix("'").replace("\u2212", "-")
