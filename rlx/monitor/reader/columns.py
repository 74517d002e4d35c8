"""Episodes as columns, and the vectorised parser for stretches of clean rows.

Arrow imports pandas as soon as it converts a Python or NumPy object, which would add a third to
the time of a plot. So arrays cross over as buffers here.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rlx.monitor.reader.layout import LARGEST, Layout, Row
from rlx.monitor.reader.numbers import PRINTED_FORMS, parse_number
from rlx.monitor.reader.text import CUT_MARK, HOLE

_TRUTH = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Columns:
    """The episodes of a stretch of a log, column by column."""

    reward: np.ndarray
    length: np.ndarray
    seconds: np.ndarray
    extras: dict[str, pa.Array]  # as text, null where empty

    def __len__(self) -> int:
        return len(self.reward)


def from_rows(rows: Sequence[Row]) -> Columns:
    """Turn rows into columns."""
    reward, length, seconds = (np.array([row[at] for row in rows], float) for at in range(3))
    names = dict.fromkeys(name for row in rows for name in row.extras)
    extras = {name: _text_array([row.extras.get(name, "") for row in rows]) for name in names}
    return Columns(reward, length, seconds, extras)


def join(pieces: Sequence[Columns]) -> Columns:
    """Put stretches of a log end to end."""
    if len(pieces) <= 1:
        return pieces[0] if pieces else from_rows([])
    return Columns(
        np.concatenate([piece.reward for piece in pieces]),
        np.concatenate([piece.length for piece in pieces]),
        np.concatenate([piece.seconds for piece in pieces]),
        join_extras([(len(piece), piece.extras) for piece in pieces]),
    )


def join_extras(pieces: Sequence[tuple[int, dict[str, pa.Array]]]) -> dict[str, pa.Array]:
    """Each extra column over all pieces, given with their row counts; null where one lacks it."""
    return {
        name: pa.concat_arrays(
            [
                extras[name] if name in extras else pa.nulls(rows, pa.large_string())
                for rows, extras in pieces
            ]
        )
        for name in dict.fromkeys(name for _, extras in pieces for name in extras)
    }


def parse_block(block: bytes, layout: Layout) -> Columns | None:
    """Parse whole lines at once. None unless `Layout.parse` would take every one of them."""
    if HOLE.encode() in block or (b"<" in block and CUT_MARK.encode() in block):
        return None
    if b"#" in block and b'"t_start"' in block:
        return None
    if b'"' in block and not _well_quoted(layout.delimiter).fullmatch(block):
        return None
    if layout.points_may_group and b"." in block:
        return None
    reward_at, length_at, seconds_at = layout.core
    printed = re.match(rb'"?[\[A-Za-z]', block) is not None and reward_at == 0
    numeric = layout.core[1:] if printed else layout.core
    try:
        table = _read_csv(block, layout, numeric)
        reward = _unwrap(table[reward_at]) if printed else table[reward_at]
    except pa.ArrowInvalid:
        return None
    extras = {name: table[at] for name, at in layout.extras.items()}
    return _checked([reward, table[length_at], table[seconds_at]], extras)


def parse_json_block(block: bytes) -> Columns | None:
    """The same for JSON lines that hold r, l and t and nothing else."""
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
    one_row_a_line = table.num_rows == block.count(b"\n") == block.count(b"}\n")
    return _checked(_arrays(table), {}) if one_row_a_line else None


def _checked(core: list[pa.Array], extras: dict[str, pa.Array]) -> Columns | None:
    if any(column.null_count for column in core):
        return None
    reward, length, seconds = map(_to_numpy, core)
    in_range = np.isfinite(reward) & (length >= 0) & (length < LARGEST) & (abs(seconds) < LARGEST)
    if not (in_range & (length == np.floor(length))).all():
        return None
    return Columns(reward, length, seconds, extras)


def _read_csv(block: bytes, layout: Layout, numeric: Sequence[int]) -> list[pa.Array]:
    types = {
        str(at): pa.float64() if at in numeric else pa.large_string()
        for at in range(len(layout.names))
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
        # Unlike Arrow's own pool, this one hands freed memory on to NumPy.
        memory_pool=pa.system_memory_pool(),
    )
    if not table.num_rows:
        raise pa.ArrowInvalid("only blank lines")
    return _arrays(table)


def _arrays(table: pa.Table) -> list[pa.Array]:
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table
    ]


@functools.cache
def _well_quoted(delimiter: str) -> re.Pattern[bytes]:
    # Arrow forgives a stray quote, and would take two glued rows for one.
    edge = re.escape(delimiter) + r"\n"
    return re.compile(rf'(?:[^"]*+(?<![^{edge}])"(?:[^"]++|"")*+"(?=[{edge}]))*+[^"]*+'.encode())


def _unwrap(printed: pa.Array) -> pa.Array:
    from pyarrow.compute import extract_regex

    for form in PRINTED_FORMS:
        found = extract_regex(printed, form)
        if not found.null_count:
            return found.field("number").cast(pa.float64())
    raise pa.ArrowInvalid("rewards in several forms")


def _to_numpy(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array)


def _text_array(cells: Sequence[str]) -> pa.Array:
    encoded = [cell.encode(errors="replace") for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    present = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = [pa.py_buffer(each) for each in (present, offsets, b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(cells), buffers)


def as_numbers(column: pa.Array) -> np.ndarray:
    """An extra column as floats: True and False are 1 and 0, and any other text is NaN."""
    try:
        if len(column) and not column.null_count:
            return _to_numpy(column.cast(pa.float64()))
    except pa.ArrowInvalid:
        pass
    coded = column.dictionary_encode(null_encoding="encode")
    values = [cell_number(cell or "") for cell in coded.dictionary.to_pylist()]
    return np.array(values, float)[_to_numpy(coded.indices)]


def cell_number(cell: str) -> float | None:
    """The number in a cell of an extra column, where True and False are 1 and 0."""
    word = cell.strip("[] ").lower()
    return _TRUTH[word] if word in _TRUTH else parse_number(cell, None)
