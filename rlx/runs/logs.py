"""A run's own logs: its evaluations, its latest episodes and its TensorBoard scalars.

These readers are quick and know only what rlx writes. `rlx.monitor` reads any tool's Monitor files.
"""

import contextlib
import csv
import dataclasses
import itertools
import statistics
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlx.config.environments import COPY_COLUMN, SUCCESS_KEY
from rlx.config.schema import TrainConfig
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder
from rlx.system.files import AppendOnlyFile

WINDOW = 100  # a run's score is the mean return of this many episodes

_EVALUATION_COLUMNS = {
    "step": int,
    "mean": float,
    "std": float,
    "ci_low": float,
    "ci_high": float,
    "episodes": int,
    "capped": int,
}
_SUCCESS_COLUMN = "success_rate"  # the last column, if the first evaluation had a success rate
_MONITOR_HEADER_LINES = 2
_EVENT_HEADER = struct.Struct("<QI")  # an event's length, and the checksum of that length
_EVENT_FOOTER_BYTES = 4


def log_name(run: RunFolder, path: Path) -> str:
    """Return a log's key in a checkpoint's manifest. It is relative, so that runs can be moved."""
    return path.relative_to(run.path).as_posix()


@dataclass(frozen=True)
class Evaluation:
    """A summary of the returns of one evaluation: a row of evaluations.csv."""

    step: int
    mean: float
    std: float
    ci_low: float  # the 95% interval of the mean; NaN for a single episode
    ci_high: float
    episodes: int
    capped: int  # the number of episodes that were cut at eval.max_steps
    success_rate: float | None = dataclasses.field(default=None, kw_only=True)


def best_of(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Return the evaluation with the highest mean; of ties, the latest.

    A short evaluation plays only some of the longest one's episodes, maybe easy ones, and
    is the luckiest of several. So it loses three standard errors of such a subset's mean.
    """
    largest = max(evaluations, key=lambda e: (e.episodes, e.step))

    def lower_bound(evaluation: Evaluation) -> float:
        error = largest.std * (1 / evaluation.episodes - 1 / largest.episodes) ** 0.5
        return evaluation.mean - 3 * error

    return max(evaluations, key=lambda e: (lower_bound(e), e.step))


def append_evaluation(run: RunFolder, evaluation: Evaluation) -> None:
    """Add a row to the run's evaluations.csv."""
    with contextlib.closing(AppendOnlyFile(run.evaluations)) as file:
        if file.size:
            has_success = _SUCCESS_COLUMN.encode() in run.evaluations.read_bytes()
        else:
            has_success = evaluation.success_rate is not None
        names = [*_EVALUATION_COLUMNS, _SUCCESS_COLUMN] if has_success else [*_EVALUATION_COLUMNS]
        header = "" if file.size else ",".join(names) + "\n"
        values = [getattr(evaluation, name) for name in names]
        row = ",".join("" if value is None else str(value) for value in values)
        file.write(f"{header}{row}\n".encode())


def read_evaluations(run: RunFolder) -> list[Evaluation]:
    """Return the undamaged rows of the run's evaluations.csv."""
    try:
        header, *lines = run.evaluations.read_text(errors="replace").splitlines() or [""]
    except FileNotFoundError:
        return []
    evaluations = []
    for cells in (line.split(",") for line in lines):
        with contextlib.suppress(ValueError):
            rate = cells.pop() if _SUCCESS_COLUMN in header else ""
            parsers = _EVALUATION_COLUMNS.values()
            values = [parse(cell) for parse, cell in zip(parsers, cells, strict=True)]
            evaluations.append(Evaluation(*values, success_rate=float(rate) if rate else None))
    return evaluations


def evaluations_size(run: RunFolder, step: int) -> int:
    """Return the size in bytes that evaluations.csv had at a step."""
    size = 0
    for line in run.evaluations.read_bytes().splitlines(keepends=True):
        first_cell = line.partition(b",")[0]
        if not line.endswith(b"\n") or (first_cell.isdigit() and int(first_cell) > step):
            break
        size += len(line)
    return size


def monitor_layout(config: TrainConfig, started: float) -> tuple[dict[str, object], list[str]]:
    """Return the header of a run's Monitor files, and their columns after r, l and t."""
    header = {
        "t_start": started,
        "env_id": config.env.env_id,
        "rlx": 1,
        "frame_skip": config.env.frames_per_step,
    }
    own_columns = ["step", COPY_COLUMN] if config.env.is_batched else ["step"]
    return header, [*own_columns, *config.env.info_columns]


# One episode: the run's step at its end, its return, its length, and is_success if that is logged.
# It is a plain tuple because heartbeats carry it as JSON.
Result = tuple[int, float, int, bool | None]


class Recent(NamedTuple):
    """The number of episodes so far, and the latest `WINDOW` of them."""

    episodes: int
    latest: list[Result]

    @property
    def score(self) -> float | None:
        """The mean return of the latest episodes."""
        return _mean([score for _, score, _, _ in self.latest])

    @property
    def length(self) -> float | None:
        """The mean length of the latest episodes."""
        return _mean([length for _, _, length, _ in self.latest])

    @property
    def success_rate(self) -> float | None:
        """The fraction of the latest episodes that succeeded."""
        return _mean([success for *_, success in self.latest if success is not None])


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def succeeded(value: object) -> bool:
    """Return whether a value of is_success, or its cell in a log, means success."""
    text = str(value.tolist() if hasattr(value, "tolist") else value).strip("[]")
    return text.lower() not in ("", "none", "false", "0", "0.0", "-0.0", "nan")


def pooled(parts: Iterable[Recent]) -> Recent:
    """Combine the recent episodes of several ranks or files."""
    parts = list(parts)
    latest = [episode for part in parts for episode in part.latest]
    latest.sort(key=lambda episode: episode[0])
    return Recent(sum(part.episodes for part in parts), latest[-WINDOW:])


def read_recent(run: RunFolder, after: int = 0) -> Recent:
    """Count a run's episodes, and read the latest of those that ended after step `after`."""
    paths = sorted(run.monitors.glob(f"*{MONITOR_SUFFIX}"), key=lambda p: (len(p.name), p.name))
    return pooled(_read_tail(path, after) for path in paths)


def _read_tail(path: Path, after: int) -> Recent:
    with open(path, errors="replace", newline="\n") as file:
        header = list(itertools.islice(file, _MONITOR_HEADER_LINES))
        numbered_lines = deque(enumerate(file, 1), WINDOW)
    columns, latest = _cells(header[-1] if header else ""), []
    for _, line in numbered_lines:
        with contextlib.suppress(ValueError):
            score, length, _, step, *_ = cells = _cells(line)
            cell = dict(zip(columns, cells, strict=False)).get(SUCCESS_KEY)
            success = None if cell is None else succeeded(cell)
            if int(step) > after:
                latest.append((int(step), float(score), int(length), success))
    return Recent(numbered_lines[-1][0] if numbered_lines else 0, latest)


def _cells(line: str) -> list[str]:
    try:
        return next(csv.reader([line]), [])
    except csv.Error:
        return line.split(",")[:4]  # A cell is too long for csv, or the row is damaged.


class Point(NamedTuple):
    """The TensorBoard scalars that were logged at one step."""

    step: int
    time: float  # seconds since the epoch
    scalars: dict[str, float]


def event_files(run: RunFolder) -> list[Path]:
    """Return the TensorBoard files with the curves of the whole run, oldest first."""
    return sorted(run.tensorboard.glob("events.out.tfevents.*"))


def read_points(run: RunFolder) -> list[Point]:
    """Return all scalars that a run has logged, with one point for each step."""
    return merged([point for path in event_files(run) for point, _ in read_events(path)])


def merged(points: list[Point]) -> list[Point]:
    """Sort points by step, and join the points of each step into one."""
    by_step: dict[int, Point] = {}
    for point in points:
        by_step.setdefault(point.step, point._replace(scalars={})).scalars.update(point.scalars)
    return [by_step[step] for step in sorted(by_step) if by_step[step].scalars]


def read_events(path: Path, start: int = 0, end: int | None = None) -> Iterator[tuple[Point, int]]:
    """Yield each complete event between two byte offsets, with the offset that follows it.

    TensorBoard's own loader can neither start nor stop at an offset, and is slow in pure Python.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(-1 if end is None else max(0, end - start))
    offset = 0
    checksum_of_length: dict[int, int] = {}
    while offset + _EVENT_HEADER.size <= len(data):
        length, checksum = _EVENT_HEADER.unpack_from(data, offset)
        if length not in checksum_of_length:
            checksum_of_length[length] = masked_crc32c(data[offset : offset + 8])
        body = offset + _EVENT_HEADER.size
        offset = body + length + _EVENT_FOOTER_BYTES
        if checksum != checksum_of_length[length] or offset > len(data):
            return
        try:
            event = Event.FromString(data[body : body + length])
        except DecodeError:
            return
        scalars = {v.tag: v.simple_value for v in event.summary.value if v.HasField("simple_value")}
        yield Point(event.step, event.wall_time, scalars), start + offset
