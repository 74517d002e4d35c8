"""A replay buffer on disk: files of consecutive rows, which the checkpoints share."""

import pickle
import secrets
from collections.abc import Iterator
from typing import Any

from rlx.runs.checkpoints import checksum
from rlx.runs.folder import RunFolder
from rlx.system.files import atomic_write


def write_segment(run: RunFolder, last_row: int, pieces: list[Any]) -> dict[str, int]:
    """Write pieces of a replay buffer to a new file, and return the manifest's entry for it."""
    run.replay.mkdir(exist_ok=True)
    path = run.replay / f"{last_row}.{secrets.token_hex(4)}.pkl"
    with atomic_write(path) as partial, open(partial, "wb") as file:
        pickle.dump(pieces, file, protocol=5)
    return {path.name: checksum(path)}


def read_segments(run: RunFolder, segments: dict[str, int]) -> Iterator[Any]:
    """The pieces in some segment files, oldest first."""
    for name in sorted(segments, key=last_row_of):
        with open(run.replay / name, "rb") as file:
            yield from pickle.load(file)


def last_row_of(name: str) -> int:
    """The number of the last row in a segment file."""
    return int(name.partition(".")[0])
