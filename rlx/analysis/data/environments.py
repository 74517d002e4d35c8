"""What an environment's id tells: which task it is, and what its logs count."""

import re

from rlx.analysis.data.episodes import Units
from rlx.monitor.reader.layout import Header

ATARI_FRAME_SKIP = 4

_ATARI = re.compile(r"ALE/(\w+?)(?:-v\d+)?|(\w+?)(?:NoFrameskip|Deterministic)-v\d+")


def task_name(env_id: str) -> str:
    """One name for the ids of an Atari game, so that every tool's runs of it share a panel."""
    atari = _ATARI.fullmatch(env_id)
    if not atari:
        return env_id.rpartition(":")[2]
    return "".join(word[:1].upper() + word[1:] for word in (atari[1] or atari[2]).split("_"))


def units_of(header: Header, frame_skip: int | None) -> Units:
    """What a log's lengths count, and how many frames make a step.

    `frame_skip` is the user's word on logs that do not record theirs.
    """
    if header.frame_skip is not None:
        return Units(header.frame_skip)
    if not _ATARI.fullmatch(header.env_id or ""):
        return Units(frame_skip or 1)
    # SB3 and baselines put Monitor inside the wrapper that skips frames.
    return Units(frame_skip or ATARI_FRAME_SKIP, "NoFrameskip" in (header.env_id or ""))
