"""Episodes as columns, and the fast parser for blocks of clean rows.

Arrow imports pandas as soon as it converts a Python or NumPy object, which would add a third to
the time of a plot. So this module passes arrays to and from Arrow as raw buffers.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rlx.monitor.lines import CUT_MARK, HOLE, MAX_VALUE, PRINTED_FORMS, Layout, Row, parse_number

_BOOLEANS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Columns:
    """Consecutive episodes of a log, with one array for each column."""

    reward: np.ndarray
    length: np.ndarray
    seconds: np.ndarray
    extras: dict[str, pa.Array]  # the other columns, as text; an empty cell is null

    def __len__(self) -> int:
        return len(self.reward)

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> "Columns":
        """Turn rows into columns."""
        reward, length, seconds = (np.array([row[i] for row in rows], float) for i in range(3))
        names = dict.fromkeys(name for row in rows for name in row.extras)
        extras = {name: _text_array([row.extras.get(name, "") for row in rows]) for name in names}
        return cls(reward, length, seconds, extras)

    @classmethod
    def concatenate(cls, blocks: Sequence["Columns"]) -> "Columns":
        """Join blocks of episodes end to end."""
        if len(blocks) <= 1:
            return blocks[0] if blocks else cls.from_rows([])
        return cls(
            np.concatenate([block.reward for block in blocks]),
            np.concatenate([block.length for block in blocks]),
            np.concatenate([block.seconds for block in blocks]),
            join_extras([(len(block), block.extras) for block in blocks]),
        )


def join_extras(blocks: Sequence[tuple[int, dict[str, pa.Array]]]) -> dict[str, pa.Array]:
    """Join the extra columns of (row count, extras) blocks, with nulls where a block lacks one."""
    return {
        name: pa.concat_arrays(
            [
                extras[name] if name in extras else pa.nulls(rows, pa.large_string())
                for rows, extras in blocks
            ]
        )
        for name in dict.fromkeys(name for _, extras in blocks for name in extras)
    }


def as_numbers(column: pa.Array) -> np.ndarray:
    """Return an extra column as floats. True and False are 1 and 0, and any other text is NaN."""
    try:
        if len(column) and not column.null_count:
            return _to_numpy(column.cast(pa.float64()))
    except pa.ArrowInvalid:
        pass
    # Parse each distinct cell once.
    encoded = column.dictionary_encode(null_encoding="encode")
    values = [cell_number(cell or "") for cell in encoded.dictionary.to_pylist()]
    return np.array(values, float)[_to_numpy(encoded.indices)]


def cell_number(cell: str) -> float | None:
    """Return the number in a cell of an extra column, or None. True and False are 1 and 0."""
    word = cell.strip("[] ").lower()
    return _BOOLEANS[word] if word in _BOOLEANS else parse_number(cell, None)


def parse_csv_block(block: bytes, layout: Layout) -> Columns | None:
    """Parse whole lines at once. Return None unless `Layout.parse` would accept every line."""
    # Each search for one byte is quick, and mostly spares the slower search that follows it.
    if HOLE.encode() in block or (b"<" in block and CUT_MARK.encode() in block):
        return None
    if b"#" in block and b'"t_start"' in block:
        return None
    if b'"' in block and not _well_quoted(layout.delimiter).fullmatch(block):
        return None
    if layout.points_are_ambiguous and b"." in block:
        return None
    # A return may be a printed array or tensor, such as [1.5].
    is_printed = layout.required[0] == 0 and re.match(rb'"?[\[A-Za-z]', block) is not None
    try:
        columns = _read_csv(block, layout, layout.required[1:] if is_printed else layout.required)
        reward, length, seconds = (columns[i] for i in layout.required)
        if is_printed:
            reward = _parse_printed(reward)
    except pa.ArrowInvalid:
        return None
    extras = {name: columns[i] for name, i in layout.extras.items()}
    return _columns_if_valid([reward, length, seconds], extras)


def parse_json_block(block: bytes) -> Columns | None:
    """Parse JSON lines at once. Return None unless each holds r, l and t and nothing else."""
    from pyarrow import json

    schema = pa.schema([(name, pa.float64()) for name in "rlt"])
    try:
        table = json.read_json(
            pa.BufferReader(block),
            json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except pa.ArrowInvalid:
        return None
    has_one_row_per_line = table.num_rows == block.count(b"\n") == block.count(b"}\n")
    return _columns_if_valid(_arrays_of(table), {}) if has_one_row_per_line else None


def _columns_if_valid(required: list[pa.Array], extras: dict[str, pa.Array]) -> Columns | None:
    if any(column.null_count for column in required):
        return None
    reward, length, seconds = map(_to_numpy, required)
    is_count = (length >= 0) & (length < MAX_VALUE) & (length == np.floor(length))
    if not (np.isfinite(reward) & is_count & (abs(seconds) < MAX_VALUE)).all():
        return None
    return Columns(reward, length, seconds, extras)


def _read_csv(block: bytes, layout: Layout, numeric: Sequence[int]) -> list[pa.Array]:
    """Read the `numeric` columns as floats, and the others as text."""
    types = {
        str(i): pa.float64() if i in numeric else pa.large_string()
        for i in range(len(layout.names))
    }
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(
            column_names=list(types), use_threads=False, block_size=len(block) + 1
        ),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            null_values=[""],
            strings_can_be_null=True,
            decimal_point=layout.decimal or ".",
        ),
        # Unlike Arrow's own pool, this one lets NumPy reuse freed memory.
        memory_pool=pa.system_memory_pool(),
    )
    if not table.num_rows:
        raise pa.ArrowInvalid("only blank lines")
    return _arrays_of(table)


def _arrays_of(table: pa.Table) -> list[pa.Array]:
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table
    ]


@functools.cache
def _well_quoted(delimiter: str) -> re.Pattern[bytes]:
    """Return a pattern for text in which every quote opens or closes a whole cell."""
    # Arrow forgives a stray quote, and would read two glued rows as one.
    edge = re.escape(delimiter) + r"\n"
    return re.compile(rf'(?:[^"]*+(?<![^{edge}])"(?:[^"]++|"")*+"(?=[{edge}]))*+[^"]*+'.encode())


def _parse_printed(cells: pa.Array) -> pa.Array:
    from pyarrow.compute import extract_regex

    for form in PRINTED_FORMS:
        matches = extract_regex(cells, form)
        if not matches.null_count:
            return matches.field("number").cast(pa.float64())
    raise pa.ArrowInvalid("returns in several forms")


def _to_numpy(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array)


def _text_array(cells: Sequence[str]) -> pa.Array:
    encoded = [cell.encode(errors="replace") for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    is_present = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = [pa.py_buffer(data) for data in (is_present, offsets, b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(cells), buffers)
