"""Reading the scalars in a run's TensorBoard files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlx.runs.folder import RunFolder

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
_FOOTER_BYTES = 4


class Point(NamedTuple):
    """The scalars that were logged at one step."""

    step: int
    time: float  # seconds since the epoch
    scalars: dict[str, float]


def event_files(run: RunFolder) -> list[Path]:
    """The files with the whole run's curves, oldest first."""
    return sorted(run.tensorboard.glob("events.out.tfevents.*"))


def read_points(run: RunFolder) -> list[Point]:
    """All that a run has logged, with one point for each step."""
    return merged([point for path in event_files(run) for point, _ in read_events(path)])


def merged(points: list[Point]) -> list[Point]:
    """Points in the order of their steps, with those of one step joined."""
    by_step: dict[int, Point] = {}
    for point in points:
        by_step.setdefault(point.step, point._replace(scalars={})).scalars.update(point.scalars)
    return [by_step[step] for step in sorted(by_step) if by_step[step].scalars]


def read_events(path: Path, start: int = 0, end: int | None = None) -> Iterator[tuple[Point, int]]:
    """Each whole event between two offsets, with the offset after it.

    TensorBoard's own loader can neither start nor stop at an offset, and is slow in pure Python.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    with open(path, "rb") as file:
        file.seek(start)
        data, at = file.read(-1 if end is None else max(0, end - start)), 0
    checksums: dict[int, int] = {}
    while at + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, at)
        if length not in checksums:
            checksums[length] = masked_crc32c(data[at : at + 8])
        body = at + _HEADER.size
        at = body + length + _FOOTER_BYTES
        if checksum != checksums[length] or at > len(data):
            return
        try:
            event = Event.FromString(data[body : body + length])
        except DecodeError:
            return
        values = [each for each in event.summary.value if each.HasField("simple_value")]
        scalars = {each.tag: each.simple_value for each in values}
        yield Point(event.step, event.wall_time, scalars), start + at
