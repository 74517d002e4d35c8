"""A trace: a CSV file with a row for each step of some episodes. See docs/run-format.md.

Observations and actions are the environment's own, beneath `env.wrappers`, the frame stack, the
adaptation and the normaliser. Each number has a column, named by the keys and indices that lead to
it: `observation/3`, `observation/arm/angle`, `observation/grid/1/2`. A row has the observation
*before* its action, so an episode's last row also has `final_observation/*`.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlx.errors import InputError
from rlx.system.files import atomic_write, decode_text

if TYPE_CHECKING:
    from gymnasium import Space

# A larger array is taken for an image, and gets no columns.
MAX_ARRAY_SIZE = 1_000

_REQUIRED = "episode", "step", "reward", "terminated", "truncated"
_ORDER = (
    *("episode", "step", "observation", "action", "reward", "terminated", "truncated"),
    *("info", "mask", "final_observation"),
)
_WORDS = {"": "nan", "true": "1", "false": "0"}
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
# Beside decimal commas, a point may group thousands. Swapping the two gets such a cell refused.
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_HEADER_BYTES = 1 << 16

Cells = dict[str, Any]  # numbers, by the names of their columns


class TraceStep(NamedTuple):
    """One step, to be written to a trace."""

    observation: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any] = {}
    mask: Any = None  # what `action_masks()` returned before the step
    final_observation: Any = None  # only in an episode's last step


def cells_of(name: str, value: Any) -> Cells:
    """Return the numbers in a nested value. Text, images and other objects are left out."""
    if isinstance(value, Mapping | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        nested = (cells_of(f"{name}/{key}", part) for key, part in parts)
        return {column: number for cells in nested for column, number in cells.items()}
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return {}
    if array.dtype.kind not in "biuf" or array.size > MAX_ARRAY_SIZE:
        return {}
    numbers = array.astype(int) if array.dtype.kind == "b" else array
    return dict(zip(_column_names(name, array.shape), numbers.flatten(), strict=True))


def _column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    if not shape and "/" not in name:
        shape = (1,)  # so that a Discrete action is action/0, and `action/*` matches every action
    return ["/".join([name, *map(str, index)]) for index in np.ndindex(shape)]


def write_trace(path: Path, episodes: Iterable[Sequence[TraceStep]]) -> None:
    """Write episodes to a trace, atomically."""
    rows = [
        _row(episode, number, step)
        for episode, steps in enumerate(episodes)
        for number, step in enumerate(steps)
    ]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    columns = sorted(names, key=lambda name: _ORDER.index(name.partition("/")[0]))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial, open(partial, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _row(episode: int, number: int, step: TraceStep) -> Cells:
    row: Cells = {
        "episode": episode,
        "step": number,
        "reward": step.reward,
        "terminated": int(step.terminated),
        "truncated": int(step.truncated),
    }
    for name in "observation", "action", "info", "mask", "final_observation":
        row |= cells_of(name, getattr(step, name))
    return row


@dataclass(frozen=True)
class Trace:
    """The rows of a trace, in the order of their episodes and steps. An empty cell is NaN."""

    path: Path
    columns: dict[str, np.ndarray]
    lines: np.ndarray  # where each row stands in the file

    def __len__(self) -> int:
        return len(self.lines)

    def names(self, group: str) -> list[str]:
        """Return the names of the columns in a group, such as "observation" or "info"."""
        return [name for name in self.columns if name.startswith(f"{group}/")]

    def episodes(self) -> dict[int, "Trace"]:
        """Return the rows of each episode, by its number."""
        numbers, starts = np.unique(self.columns["episode"], return_index=True)
        bounds = itertools.pairwise([*starts, len(self)])
        return {
            int(number): self.take(slice(*bound))
            for number, bound in zip(numbers, bounds, strict=True)
        }

    def take(self, rows: slice | np.ndarray) -> "Trace":
        """Return some of the rows."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Trace(self.path, columns, self.lines[rows])

    def values(self, group: str, space: "Space[Any]") -> Any:
        """Return a group of columns as a batch in a space, with its nesting, shapes and dtypes.

        The group is "observation" or "action", or "final_observation" for the last row of an
        episode. A part of the space that is text gives empty strings. Raises InputError, with the
        name of the column, if the trace does not fit the space.
        """
        expected = [name for names in _leaf_columns(group, space) for name in names]
        if missing := [name for name in expected if name not in self.columns]:
            raise InputError(
                f"{self.path} has no column {missing[0]}, which {space} needs. "
                "Make the trace in the same environment."
            )
        if surplus := [name for name in self.names(group) if name not in expected]:
            raise InputError(
                f"{self.path} has the column {surplus[0]}, for which {space} has no place. "
                "Make the trace in the same environment."
            )
        return self._batch(group, space)

    def _batch(self, name: str, space: "Space[Any]") -> Any:
        if (parts := _parts_of(space)) is not None:
            batches = {key: self._batch(f"{name}/{key}", part) for key, part in parts.items()}
            return batches if isinstance(space, Mapping) else tuple(batches.values())
        if _is_text(space):
            return np.full(len(self), "")
        shape, is_whole = space.shape or (), np.dtype(space.dtype).kind != "f"
        names = _column_names(name, shape)
        for column in names:
            self.require_numbers(column, whole=is_whole)
        table = np.column_stack([self.columns[column] for column in names])
        return table.reshape(len(self), *shape).astype(space.dtype)

    def require_numbers(self, name: str, *, whole: bool = False) -> None:
        """Raise InputError unless a column has a finite number in each row."""
        column = self.columns[name]
        is_wrong = ~np.isfinite(column) | (whole & (column != np.round(column)))
        if is_wrong.any():
            value, line = column[is_wrong][0], self.lines[is_wrong][0]
            found = "no number" if np.isnan(value) else f"{value:g}"
            wanted = "a whole number" if whole else "a finite number"
            raise InputError(f"{self.path}, line {line}: {name} has {found}. Give it {wanted}.")


def _parts_of(space: "Space[Any]") -> Mapping[Any, "Space[Any]"] | None:
    """Return the parts of a Dict or a Tuple space, by their keys. Any other space gives None."""
    parts = getattr(space, "spaces", None)
    return dict(enumerate(parts)) if isinstance(parts, tuple) else parts


def _is_text(space: "Space[Any]") -> bool:
    return np.dtype(space.dtype).kind == "U"


def _leaf_columns(name: str, space: "Space[Any]") -> Iterator[list[str]]:
    if (parts := _parts_of(space)) is not None:
        for key, part in parts.items():
            yield from _leaf_columns(f"{name}/{key}", part)
    elif not _is_text(space):
        yield _column_names(name, space.shape or ())


def is_trace(path: Path) -> bool:
    """Return whether a path is a CSV file whose header names an observation or an action."""
    if path.suffix.lower() != ".csv" or not path.is_file():
        return False
    with open(path, "rb") as file:
        start = file.read(_HEADER_BYTES).replace(b"\0", b"")  # UTF-16 then reads as ASCII
    return _find_header(start.decode(errors="replace").splitlines()) is not None


def _find_header(lines: Sequence[str]) -> int | None:
    """Return the index of the header. A spreadsheet may have put a title above it."""
    for index, line in enumerate(lines[:10]):
        if re.search(r"(?i)\bepisode\b", line) and re.search(r"(?i)\b(observation|action)/", line):
            return index
    return None


def read_trace(path: Path) -> Trace:
    """Read a trace, even one that a spreadsheet has saved again. Raises InputError."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    lines = io.StringIO(text, newline=None).readlines()
    if (first := _find_header(lines)) is None:
        raise InputError(
            f"{path} is not a trace: it has no header with episode and observation/*. "
            "`rlx eval RUN trace=FILE.csv` writes one."
        )
    delimiter = max(",;\t|", key=lines[first].count)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    try:
        names = [_column_name(cell) for cell in next(reader)]
        rows = {}
        for row in reader:
            if "".join(row).strip():
                rows[first + reader.line_num] = row
    except csv.Error as error:
        raise InputError(f"{path}, line {first + reader.line_num}: {error}. Mend it.") from None
    _check_layout(path, names, rows)
    cells = itertools.chain.from_iterable(rows.values())
    has_commas = delimiter != "," and any(map(_DECIMAL_COMMA.fullmatch, cells))
    columns = {
        name: _parse_column(path, name, {line: row[at] for line, row in rows.items()}, has_commas)
        for at, name in enumerate(names)
        if name.partition("/")[0] in _ORDER
    }
    return _in_order(Trace(path, columns, np.array(list(rows))))


def _column_name(cell: str) -> str:
    group, slash, rest = cell.strip().partition("/")
    return group.lower() + slash + rest


def _check_layout(path: Path, names: list[str], rows: Mapping[int, list[str]]) -> None:
    for name in _REQUIRED:
        if name not in names:
            raise InputError(f"{path} has no column {name}. A trace needs {', '.join(_REQUIRED)}.")
    if len(set(named := list(filter(None, names)))) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise InputError(f"{path} has two columns named {twice}. Remove one.")
    if not rows:
        raise InputError(f"{path} has no rows. `rlx eval RUN trace=FILE.csv` writes a trace.")
    for line, row in rows.items():
        if len(row) < len(names) or "".join(row[len(names) :]).strip():
            raise InputError(
                f"{path}, line {line} does not have the header's {len(names)} cells. "
                "Mend or remove that line."
            )


def _parse_column(path: Path, name: str, cells: Mapping[int, str], has_commas: bool) -> np.ndarray:
    """Return the numbers in some cells, which are given by line. `info` may also hold text."""
    numbers = []
    for line, cell in cells.items():
        text = cell.strip().lower()
        text = _WORDS.get(text, text.translate(_SWAPPED_MARKS) if has_commas else text)
        try:
            numbers.append(float(text))
        except ValueError:
            if not name.startswith("info/") or re.fullmatch(r"[-+]?\d[\d.,]*", text):
                example = "1234,5, as other cells do" if has_commas else "1234.5"
                raise InputError(
                    f"{path}, line {line}: {name} is {cell!r}. Write a plain number: {example}."
                ) from None
            numbers.append(np.nan)
    return np.array(numbers)


def _in_order(trace: Trace) -> Trace:
    """Sort the rows by episode and step, and raise if a step is missing or repeated."""
    for name in _REQUIRED:
        trace.require_numbers(name, whole=name != "reward")
    trace = trace.take(np.lexsort((trace.columns["step"], trace.columns["episode"])))
    episodes, steps = trace.columns["episode"], trace.columns["step"]
    for row in np.flatnonzero((np.diff(episodes) == 0) & (np.diff(steps) != 1)):
        raise InputError(
            f"{trace.path}, line {trace.lines[row + 1]}: in episode {episodes[row]:.0f}, step "
            f"{steps[row + 1]:.0f} follows step {steps[row]:.0f}. Give each step one row, and "
            "each episode a number of its own."
        )
    return trace
