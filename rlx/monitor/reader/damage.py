"""What the reader had to leave out of a Monitor file, and the likely cause."""

import enum
from dataclasses import dataclass, field

_LINES_NAMED = 5


class Fault(enum.Enum):
    """What can be wrong with a line, and its likely cause."""

    GLUED = "rows run together, likely from several writers on one file"
    TORN = "cut short, likely by a writer killed mid-row"
    ON_COLUMN_LINE = "episodes run on after the column names, likely because line ends were lost"
    HOLE = "NUL bytes, likely from a crash or a second run that truncated the file under a writer"
    MISSING = "a value is missing, likely from several writers on one file or an edit"
    NOT_FINITE = "a value is NaN, infinite or out of range, likely from the environment"
    NOT_A_NUMBER = "a value is not one number"
    AMBIGUOUS = "a mark may be for decimals or thousands; save it without thousands separators"
    SPLIT_NUMBERS = "too many fields, likely decimal commas without quotes; save it with points"


class BadRow(Exception):
    """A line is no whole episode."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


@dataclass
class Damage:
    """The lines of one file that have the same fault."""

    fault: Fault
    example: str
    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line_number: int) -> None:
        """Count more lines with this fault."""
        self.count += 1
        if self.count <= _LINES_NAMED:
            self.first_lines.append(line_number)

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.first_lines))
        if self.count > _LINES_NAMED:
            lines += f" and {self.count - _LINES_NAMED:,} more"
        where = f"line {lines}" if self.count == 1 else f"lines {lines}"
        if self.fault is Fault.HOLE:
            return f"lost the rows before {where}: {self.fault.value}"
        example = self.example if len(self.example) <= 50 else self.example[:47] + "..."
        return f"dropped {where} ({example!r}): {self.fault.value}"
