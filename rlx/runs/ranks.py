"""The files in ranks/, through which a run's processes watch each other on any number of hosts."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, TypeVar

from rlx.runs.folder import RunFolder
from rlx.runs.recent import Result
from rlx.system.files import atomic_write

T = TypeVar("T")


class Stage(StrEnum):
    """How far a rank has got. The values are stored in the heartbeat files."""

    STARTING = "starting"
    REPLAYING = "replaying episodes"  # to bring the environments back to a checkpoint's state
    JOINING = "joining"  # waiting for the other ranks
    CONNECTED = "connected"
    SERVING = "serving"  # a parameter server's stage while it trains
    TRAINING = "first update done"
    STOPPED = "stopped"


@dataclass(kw_only=True)
class Heartbeat:
    """A process's sign of life. A parameter server's rank is the number of workers."""

    rank: int
    attempt: str
    host: str
    pid: int
    is_server: bool = False
    time: float = 0.0
    stage: str = Stage.STARTING  # OLD: becomes Stage
    device: str = ""
    steps: int = 0  # the whole run's, as this rank knows them
    own_steps: int = 0  # taken by this rank since it started
    waiting: float = 0.0  # seconds spent in the current wait for other ranks
    stuck: float = 0.0  # seconds spent in the current call, unless that is a wait
    stuck_in: str = ""
    connection_error: str = ""  # with which it lost the others
    unheard: dict[str, float] = field(default_factory=dict)  # server: seconds, for each worker
    episodes: int = 0
    recent: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class Exit:
    """The exit code of a rank in one attempt."""

    attempt: str
    code: int


@dataclass(frozen=True)
class Directive:
    """What the leading node asks of all nodes. `beat` changes for as long as it lives."""

    attempt: str
    command: Literal["train", "save", "halt", "end"]
    beat: int = 0
    dropped: list[int] = field(default_factory=list)
    exit_code: int = 0


def write_heartbeat(run: RunFolder, heartbeat: Heartbeat) -> None:
    """Publish a rank's heartbeat."""
    _write(run.ranks / f"{heartbeat.rank}.json", heartbeat)


def read_heartbeats(run: RunFolder) -> dict[int, Heartbeat]:
    """The latest heartbeat of each rank."""
    paths = [path for path in run.ranks.glob("*.json") if path.stem.isdecimal()]
    found = [heartbeat for path in paths if (heartbeat := _read(path, Heartbeat))]
    return {each.rank: each for each in sorted(found, key=lambda each: each.rank)}


def write_exit(run: RunFolder, rank: int, notice: Exit) -> None:
    """Publish how a rank ended."""
    _write(run.ranks / f"{rank}.exit.json", notice)


def read_exit(run: RunFolder, rank: int) -> Exit | None:
    """How a rank ended, if it has."""
    return _read(run.ranks / f"{rank}.exit.json", Exit)


def write_directive(run: RunFolder, directive: Directive) -> None:
    """Publish the leading node's directive."""
    _write(run.ranks / "order.json", directive)


def read_directive(run: RunFolder) -> Directive | None:
    """The leading node's latest directive."""
    return _read(run.ranks / "order.json", Directive)


def store_file(run: RunFolder, attempt: str) -> Path:
    """Where the ranks of one attempt find each other's addresses."""
    return run.ranks / f"{attempt}.store"


def forget_ranks(run: RunFolder) -> None:
    """Delete the heartbeats and exit notices of earlier attempts."""
    for path in run.ranks.glob("*"):
        if path.name != "order.json":
            path.unlink(missing_ok=True)


def _write(path: Path, message: Any) -> None:
    # A full disk is reported by the writers that matter more.
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path, durable=False) as partial:
            partial.write_text(json.dumps(vars(message)))


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        values = json.loads(path.read_bytes())
        known = {each.name for each in dataclasses.fields(kind)}  # type: ignore[arg-type]
        return kind(**{key: value for key, value in values.items() if key in known})
    except (OSError, ValueError, TypeError, AttributeError):
        return None
