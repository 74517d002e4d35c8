"""Merging the Monitor files of one run into its episodes, in order and on one clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rlx.runs.monitor_columns import as_numbers, join_extras
from rlx.runs.monitor_reader import Section


@dataclass(frozen=True)
class Units:
    frame_skip: int = 1  # emulator frames in an agent step
    lengths_are_frames: bool = False


@dataclass(frozen=True)
class Episodes:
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
        if self.units.lengths_are_frames:
            return self.progress // self.units.frame_skip
        return self.progress

    @property
    def frames(self) -> np.ndarray:
        if self.units.lengths_are_frames:
            return self.progress
        return self.progress * self.units.frame_skip

    def extra_numbers(self, name: str) -> np.ndarray:
        if name not in self.extras or not len(self):
            return np.full(len(self), np.nan)
        return as_numbers(self.extras[name])[self.order]


def logged_steps(section: Section) -> np.ndarray | None:
    """The `step` column, where it is the run's step count and not some other tool's extra."""
    columns = section.columns
    if "step" not in columns.extras:
        return None if len(columns) else np.empty(0)
    steps = as_numbers(columns.extras["step"])
    if not ((steps >= 0) & (steps < 2**53)).all():
        return None
    is_ours = section.header.by_rlx and section.header.frame_skip is not None
    return steps if is_ours or (steps >= np.cumsum(columns.length)).all() else None


def merge(sections: Sequence[tuple[str, Section]], units: Units) -> Episodes:
    """Merge sections, each given with the name of its file."""
    sources = list(dict.fromkeys(name for name, _ in sections))
    columns = [section.columns for _, section in sections]
    steps = None if units.lengths_are_frames else _true_steps([each for _, each in sections])
    extras = [dict(each.extras) for each in columns]
    if steps is None:
        walltime = _common_clock([section for _, section in sections])
        order = np.argsort(walltime, kind="stable")
    else:
        walltime = _joined([each.seconds for each in columns])
        # Episodes that end on one step stay in the order of their files, whatever the clock says.
        order = np.argsort(steps, kind="stable")
        for each in extras:
            each.pop("step", None)
    walltime = walltime[order]
    if steps is not None:
        # Ranks log one step at slightly different times; the axis must not fold back.
        np.minimum.accumulate(walltime[::-1], out=walltime[::-1])
    length = _joined([each.length for each in columns], np.int64)[order]
    places = np.array([sources.index(name) for name, _ in sections], np.int32)
    return Episodes(
        reward=_joined([each.reward for each in columns])[order],
        length=length,
        walltime=walltime,
        progress=np.cumsum(length) if steps is None else steps[order],
        source=np.repeat(places, np.array([len(each) for each in columns], int))[order],
        sources=sources,
        units=units,
        extras=join_extras(list(zip(map(len, columns), extras, strict=True))),
        order=order if any(extras) else None,
    )


def _joined(arrays: Sequence[np.ndarray], dtype: type = np.float64) -> np.ndarray:
    return np.concatenate([np.empty(0), *arrays], dtype=dtype, casting="unsafe")


def _true_steps(sections: Sequence[Section]) -> np.ndarray | None:
    found = []
    for section in sections:
        if (steps := logged_steps(section)) is None:
            return None
        found.append(steps)
    return _joined(found, np.int64)


def _common_clock(sections: Sequence[Section]) -> np.ndarray:
    starts = [section.header.t_start for section in sections]
    first = min((start for start in starts if start is not None), default=0.0)
    return _joined(
        [
            _steady(section.columns.seconds) + (0.0 if start is None else start - first)
            for section, start in zip(sections, starts, strict=True)
        ]
    )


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
