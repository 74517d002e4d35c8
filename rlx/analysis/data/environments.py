"""What an environment's id tells: which task it is, and what its logs count."""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlx.analysis.data.episodes import Units
from rlx.analysis.options import ReadingOptions
from rlx.monitor.reader.layout import Header

ATARI_FRAME_SKIP = 4
_FEWEST_EPISODES = 3
_TOLERANCE = 1.6

_ATARI = re.compile(r"ALE/(\w+?)(?:-v\d+)?|(\w+?)(?:NoFrameskip|Deterministic)-v\d+")


def task_name(env_id: str) -> str:
    """One name for the ids of an Atari game, so that every tool's runs of it share a panel."""
    atari = _ATARI.fullmatch(env_id)
    if not atari:
        return env_id.rpartition(":")[2]
    return "".join(word[:1].upper() + word[1:] for word in (atari[1] or atari[2]).split("_"))


class Assumption(NamedTuple):
    """What a log's lengths were taken to count, since it does not say."""

    message: str
    is_guess: bool  # the lengths themselves give no evidence either


def units_of(
    header: Header, first_lengths: np.ndarray, told: ReadingOptions
) -> tuple[Units, Assumption | None]:
    """What a log's lengths count, and how many frames make a step.

    `first_lengths` are those of each file's first episodes. `told` has the user's word.
    """
    if header.frame_skip is not None:
        return Units(header.frame_skip), None
    env_id = header.env_id or ""
    if not _ATARI.fullmatch(env_id):
        return Units(told.frame_skip or 1, told.lengths == "frames"), None
    frame_skip = told.frame_skip or ATARI_FRAME_SKIP
    if told.lengths:
        return Units(frame_skip, told.lengths == "frames"), None
    # SB3 puts Monitor inside the wrapper that skips frames, and OpenAI baselines outside it.
    evidence = _look_like_frames(task_name(env_id), first_lengths)
    are_frames = "NoFrameskip" in env_id if evidence is None else evidence
    if not len(first_lengths) or frame_skip == 1 or (told.frame_skip and evidence is None):
        return Units(frame_skip, are_frames), None
    taken, other = ("frames", "steps") if are_frames else ("agent steps", "frames")
    if evidence is None:
        reason = "The log cannot tell: SB3 counts frames, and OpenAI baselines agent steps"
    else:
        reason = "By that count, the first games last as long as a random player's"
    message = f"{env_id}: l is taken to count {taken}. {reason}. If not, add lengths={other}."
    return Units(frame_skip, are_frames), Assumption(message, evidence is None)


def _look_like_frames(game: str, first_lengths: np.ndarray) -> bool | None:
    """Whether a log's first games fit random play in frames, in agent steps, or (None) neither."""
    typical = _random_game_frames().get(game)
    if typical is None or len(first_lengths) < _FEWEST_EPISODES:
        return None
    for are_frames, expected in (True, typical), (False, typical / ATARI_FRAME_SKIP):
        if 1 / _TOLERANCE < np.median(first_lengths) / expected < _TOLERANCE:
            return are_frames
    return None


@functools.cache
def _random_game_frames() -> dict[str, int]:
    """The median frames in a game of random play, from benchmarks/atari_lengths.py."""
    return json.loads(Path(__file__).with_name("atari_lengths.json").read_bytes())
