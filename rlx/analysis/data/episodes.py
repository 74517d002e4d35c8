"""Merging the Monitor files of one run into its episodes, in order and on one clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rlx.config.environments import SUCCESS_KEY
from rlx.monitor.reader.columns import as_numbers, join_extras
from rlx.monitor.reader.file import Section
from rlx.monitor.reader.layout import Header


@dataclass(frozen=True)
class Units:
    """What a log's lengths count, and how many frames make an agent step."""

    frame_skip: int = 1  # emulator frames in an agent step
    lengths_are_frames: bool = False


@dataclass(frozen=True)
class Episodes:
    """A run's episodes from all of its files, in the order in which they ended."""

    reward: np.ndarray
    length: np.ndarray  # as logged: see `units`
    walltime: np.ndarray  # seconds from the start of the run
    progress: np.ndarray  # the run's count when the episode ended, in the unit of `length`
    source: np.ndarray  # places in `sources`
    sources: list[str]  # file names, also of files with no episode
    units: Units
    # Text is bulky and seldom wanted, so it stays in file order; `order` sorts it.
    extras: dict[str, pa.Array]
    order: np.ndarray | None

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def timesteps(self) -> np.ndarray:
        """The run's agent steps when each episode ended."""
        if self.units.lengths_are_frames:
            return self.progress // self.units.frame_skip
        return self.progress

    @property
    def frames(self) -> np.ndarray:
        """The run's frames when each episode ended."""
        if self.units.lengths_are_frames:
            return self.progress
        return self.progress * self.units.frame_skip

    @property
    def successes(self) -> np.ndarray:
        """1 or 0 for each episode, 0 for an empty cell; all NaN in a log without the column."""
        values = self.extra_numbers(SUCCESS_KEY)
        return (np.nan_to_num(values) != 0) * 1.0 if SUCCESS_KEY in self.extras else values

    def extra_numbers(self, name: str) -> np.ndarray:
        """An extra column as floats, with NaN where it has no number."""
        if name not in self.extras or not len(self):
            return np.full(len(self), np.nan)
        return as_numbers(self.extras[name])[self.order]


@dataclass(frozen=True)
class Part:
    """One section of one file, ready to merge."""

    source: str
    header: Header
    size: int
    arrays: dict[str, np.ndarray]  # r, l, t, and step where it is the run's step count
    extras: dict[str, pa.Array]


def part_of(source: str, section: Section) -> Part:
    """Get one section of a file ready to merge."""
    columns = section.columns
    arrays = {"r": columns.reward, "l": columns.length, "t": columns.seconds}
    extras = dict(columns.extras)
    if (steps := _logged_steps(section)) is not None:
        arrays["step"] = steps
        extras.pop("step", None)
    return Part(source, section.header, len(columns), arrays, extras)


def _logged_steps(section: Section) -> np.ndarray | None:
    """The `step` column, unless it is some other tool's extra."""
    columns = section.columns
    if "step" not in columns.extras:
        return None if len(columns) else np.empty(0)
    steps = as_numbers(columns.extras["step"])
    if not ((steps >= 0) & (steps < 2**53)).all():
        return None
    is_ours = section.header.by_rlx and section.header.frame_skip is not None
    is_count = is_ours or (steps >= np.cumsum(columns.length)).all()
    return steps.astype(np.int64) if is_count else None


def merge(parts: Sequence[Part], units: Units) -> Episodes:
    """Merge the parts of a run into one sequence of episodes.

    Takes the arrays out of the parts as it goes, so that no column is held twice for long.
    """
    has_steps = not units.lengths_are_frames and all("step" in part.arrays for part in parts)
    if has_steps:
        # Episodes that end on one step stay in the order of their files, whatever the clock says.
        order, steps = _sort(_take(parts, "step", np.int64))
        walltime = _take(parts, "t")[order]
        # Ranks log one step at slightly different times; the axis must not fold back.
        np.minimum.accumulate(walltime[::-1], out=walltime[::-1])
    else:
        order, walltime = _sort(_common_clock(parts))
    length = _take(parts, "l", np.int64)[order]
    sources = list(dict.fromkeys(part.source for part in parts))
    places = np.array([sources.index(part.source) for part in parts], np.int32)
    extras = join_extras([(part.size, part.extras) for part in parts])
    return Episodes(
        reward=_take(parts, "r")[order],
        length=length,
        walltime=walltime,
        progress=steps if has_steps else np.cumsum(length),
        source=np.repeat(places, np.array([part.size for part in parts], int))[order],
        sources=sources,
        units=units,
        extras=extras,
        order=order if extras else None,
    )


def _take(parts: Sequence[Part], name: str, dtype: type = np.float64) -> np.ndarray:
    arrays = [np.empty(0), *(part.arrays.pop(name) for part in parts)]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")


def _sort(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(keys, kind="stable")
    return order, keys[order]


def _common_clock(parts: Sequence[Part]) -> np.ndarray:
    starts = [part.header.t_start for part in parts]
    first = min((start for start in starts if start is not None), default=0.0)
    for part, start in zip(parts, starts, strict=True):
        part.arrays["t"] = _steady(part.arrays["t"]) + (0.0 if start is None else start - first)
    return _take(parts, "t")


def _steady(seconds: np.ndarray) -> np.ndarray:
    """A file's times made to rise, so that its rows keep their order."""
    before, after = seconds[:-1], seconds[1:]
    if (after >= before).all():
        return seconds
    # A script that appends starts its clock again. A small step back is the clock being set, or
    # a second writer.
    restarts = np.where(after < before / 2, before, 0.0)
    return np.maximum.accumulate(seconds + np.concatenate([[0.0], np.cumsum(restarts)]))


def is_shuffled(section: Section) -> bool:
    """Whether time runs backwards too often for restarts to explain."""
    falls = np.count_nonzero(np.diff(section.columns.seconds) < 0)
    return bool(falls >= 5 and falls > len(section.columns) / 3)
