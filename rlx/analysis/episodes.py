"""Merging the Monitor files of one run into one sequence of episodes.

rlx's files record the run's step count and frame skip. For other tools' files, this module works
out the order of the episodes from their times, and whether their lengths count frames or steps.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rlx.analysis.options import ReadingOptions
from rlx.config.environments import SUCCESS_KEY
from rlx.monitor.columns import as_numbers, join_extras
from rlx.monitor.lines import Header
from rlx.monitor.reader import Section

_ATARI_ID = re.compile(r"ALE/(\w+?)(?:-v\d+)?|(\w+?)(?:NoFrameskip|Deterministic)-v\d+")
_ATARI_FRAME_SKIP = 4
# The unit of an Atari log is found by comparing its first games with those of a random player.
_FIRST_GAMES, _MIN_GAMES = 10, 3
_MAX_LENGTH_RATIO = 1.6


@dataclass(frozen=True)
class Units:
    """What the episode lengths in a log count."""

    frame_skip: int = 1  # emulator frames in an agent step
    lengths_are_frames: bool = False


class Assumption(NamedTuple):
    """A note on the unit that was assumed for a log that does not state one."""

    message: str
    is_guess: bool  # True if the lengths themselves gave no evidence


@dataclass(frozen=True)
class Episodes:
    """A run's episodes from all of its files, in the order in which they ended."""

    reward: np.ndarray
    length: np.ndarray  # as logged: see `units`
    walltime: np.ndarray  # seconds from the start of the run
    progress: np.ndarray  # the run's steps or frames so far, in the unit of `length`
    source: np.ndarray  # an index into `sources`
    sources: list[str]  # the names of the files, including files with no episode
    units: Units
    # Extra columns are bulky and seldom used, so they stay in file order until they are needed.
    extras: dict[str, pa.Array]
    extras_order: np.ndarray | None

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def timesteps(self) -> np.ndarray:
        """The run's count of agent steps at the end of each episode."""
        if self.units.lengths_are_frames:
            return self.progress // self.units.frame_skip
        return self.progress

    @property
    def frames(self) -> np.ndarray:
        """The run's count of frames at the end of each episode."""
        if self.units.lengths_are_frames:
            return self.progress
        return self.progress * self.units.frame_skip

    @property
    def successes(self) -> np.ndarray:
        """1 for a success and 0 for any other episode. All NaN if success was not logged."""
        values = self.extra_numbers(SUCCESS_KEY)
        return (np.nan_to_num(values) != 0).astype(float) if SUCCESS_KEY in self.extras else values

    def extra_numbers(self, name: str) -> np.ndarray:
        """Return an extra column as floats, with NaN where a cell holds no number."""
        if name not in self.extras or not len(self):
            return np.full(len(self), np.nan)
        return as_numbers(self.extras[name])[self.extras_order]


@dataclass(frozen=True)
class Part:
    """The episodes under one header of one Monitor file, ready to merge."""

    file_name: str
    header: Header
    size: int
    arrays: dict[str, np.ndarray]  # r, l and t; also step, if the file has the run's step count
    extras: dict[str, pa.Array]

    @classmethod
    def from_section(cls, file_name: str, section: Section) -> "Part":
        """Take the columns out of a section that the Monitor reader has parsed."""
        columns = section.columns
        arrays = {"r": columns.reward, "l": columns.length, "t": columns.seconds}
        extras = dict(columns.extras)
        if (steps := _step_counts(section)) is not None:
            arrays["step"] = steps
            extras.pop("step", None)
        return cls(file_name, section.header, len(columns), arrays, extras)


def _step_counts(section: Section) -> np.ndarray | None:
    """Return the `step` column if it is the run's step count. Other tools use that name too."""
    columns = section.columns
    if "step" not in columns.extras:
        return None if len(columns) else np.empty(0)
    steps = as_numbers(columns.extras["step"])
    if not ((steps >= 0) & (steps < 2**53)).all():
        return None
    is_from_rlx_run = section.header.by_rlx and section.header.frame_skip is not None
    is_step_count = is_from_rlx_run or (steps >= np.cumsum(columns.length)).all()
    return steps.astype(np.int64) if is_step_count else None


def is_shuffled(section: Section) -> bool:
    """Return True if the section's time runs backwards too often for restarts to explain."""
    reversals = np.count_nonzero(np.diff(section.columns.seconds) < 0)
    return bool(reversals >= 5 and reversals > len(section.columns) / 3)


def merge(parts: Sequence[Part], units: Units) -> Episodes:
    """Merge the parts of a run, by step count if they all have one and otherwise by time.

    This removes the arrays from the parts as it goes, so that no column is in memory twice.
    """
    has_steps = not units.lengths_are_frames and all("step" in part.arrays for part in parts)
    if has_steps:
        # Episodes that end on the same step stay in file order, whatever their times.
        order, steps = _stable_sort(_pop_column(parts, "step", np.int64))
        walltime = _pop_column(parts, "t")[order]
        # Ranks log the same step at slightly different times, and the axis must not run backwards.
        np.minimum.accumulate(walltime[::-1], out=walltime[::-1])
    else:
        order, walltime = _stable_sort(_pop_times_on_common_clock(parts))
    length = _pop_column(parts, "l", np.int64)[order]
    sources = list(dict.fromkeys(part.file_name for part in parts))
    part_sources = np.array([sources.index(part.file_name) for part in parts], np.int32)
    extras = join_extras([(part.size, part.extras) for part in parts])
    return Episodes(
        reward=_pop_column(parts, "r")[order],
        length=length,
        walltime=walltime,
        progress=steps if has_steps else np.cumsum(length),
        source=np.repeat(part_sources, np.array([part.size for part in parts], int))[order],
        sources=sources,
        units=units,
        extras=extras,
        extras_order=order if extras else None,
    )


def _pop_column(parts: Sequence[Part], name: str, dtype: type = np.float64) -> np.ndarray:
    arrays = [np.empty(0), *(part.arrays.pop(name) for part in parts)]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")


def _stable_sort(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(keys, kind="stable")
    return order, keys[order]


def _pop_times_on_common_clock(parts: Sequence[Part]) -> np.ndarray:
    """Return the times of all episodes, in seconds since the earliest file began."""
    starts = [part.header.t_start for part in parts]
    earliest = min((start for start in starts if start is not None), default=0.0)
    for part, start in zip(parts, starts, strict=True):
        offset = 0.0 if start is None else start - earliest
        part.arrays["t"] = _monotonic(part.arrays["t"]) + offset
    return _pop_column(parts, "t")


def _monotonic(seconds: np.ndarray) -> np.ndarray:
    """Return a file's times adjusted never to fall, so that sorting keeps its rows in order."""
    before, after = seconds[:-1], seconds[1:]
    if (after >= before).all():
        return seconds
    # A large fall means that a restarted script appended to the file, with its clock back at 0.
    # A small fall comes from a change to the system clock, or from a second writer.
    restarts = np.where(after < before / 2, before, 0.0)
    return np.maximum.accumulate(seconds + np.concatenate([[0.0], np.cumsum(restarts)]))


def task_name(env_id: str) -> str:
    """Return the task behind an environment id. All ids of one Atari game give the same name."""
    atari = _ATARI_ID.fullmatch(env_id)
    if not atari:
        return env_id.rpartition(":")[2]
    return "".join(word[:1].upper() + word[1:] for word in (atari[1] or atari[2]).split("_"))


def find_units(parts: Sequence[Part], options: ReadingOptions) -> tuple[Units, Assumption | None]:
    """Work out what a run's lengths count: from its headers, the options, or else the lengths."""
    headers = (part.header for part in parts if part.header.env_id or part.header.frame_skip)
    header = next(headers, Header())
    if header.frame_skip is not None:
        return Units(header.frame_skip), None
    env_id = header.env_id or ""
    is_atari = _ATARI_ID.fullmatch(env_id)
    frame_skip = options.frame_skip or (_ATARI_FRAME_SKIP if is_atari else 1)
    if options.lengths or not is_atari:
        return Units(frame_skip, options.lengths == "frames"), None

    # SB3 puts Monitor inside the wrapper that skips frames, and OpenAI baselines outside it.
    first_lengths = np.concatenate([part.arrays["l"][:_FIRST_GAMES] for part in parts])
    evidence = _look_like_frames(task_name(env_id), first_lengths)
    is_guess = evidence is None
    units = Units(frame_skip, "NoFrameskip" in env_id if evidence is None else evidence)
    if not len(first_lengths) or frame_skip == 1 or (options.frame_skip and is_guess):
        return units, None
    taken, other = ("frames", "steps") if units.lengths_are_frames else ("agent steps", "frames")
    if is_guess:
        reason = "The log cannot tell: SB3 counts frames, and OpenAI baselines agent steps"
    else:
        reason = "By that count, the first games last as long as a random player's"
    message = f"{env_id}: l is taken to count {taken}. {reason}. If not, add lengths={other}."
    return units, Assumption(message, is_guess)


def _look_like_frames(game: str, first_lengths: np.ndarray) -> bool | None:
    """Return True if the lengths fit random play in frames, False if in steps, None if neither."""
    frames = _random_game_frames().get(game)
    if frames is None or len(first_lengths) < _MIN_GAMES:
        return None
    for are_frames, expected in (True, frames), (False, frames / _ATARI_FRAME_SKIP):
        if 1 / _MAX_LENGTH_RATIO < np.median(first_lengths) / expected < _MAX_LENGTH_RATIO:
            return are_frames
    return None


@functools.cache
def _random_game_frames() -> dict[str, int]:
    """Return the median frames of a random player's game, from benchmarks/atari_lengths.py."""
    return json.loads(Path(__file__).with_name("atari_lengths.json").read_bytes())
