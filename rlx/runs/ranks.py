"""The files in a run's ranks/ folder, through which its processes watch each other.

Each rank writes a heartbeat. Each node writes an exit notice for its ranks. The main node writes
the directive that all nodes follow. Only a shared file system is needed, on any number of hosts.
"""

import contextlib
import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

import pydantic

from rlx.runs.folder import RunFolder
from rlx.runs.logs import Result
from rlx.system.files import atomic_write

# The exit code of a rank that is healthy itself, but has lost the connection to another.
PEER_LOST = 75
_DIRECTIVE_FILE = "order.json"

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
    attempt: str  # identifies one start of all ranks; a restart gets a new one
    host: str
    pid: int
    is_server: bool = False
    time: float = 0.0
    stage: Stage = Stage.STARTING
    device: str = ""
    steps: int = 0  # the global step, as this rank knows it
    own_steps: int = 0  # the steps that this rank has taken since it started
    waiting: float = 0.0  # seconds spent in the current wait for other ranks
    stuck: float = 0.0  # seconds spent in the current call, unless that is such a wait
    stuck_in: str = ""  # the function, file and line of that call
    connection_error: str = ""  # the error with which it lost the other ranks
    # For a parameter server: the seconds since each worker's last message.
    unheard: dict[str, float] = field(default_factory=dict)
    episodes: int = 0
    recent: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class ExitNotice:
    """The exit code of a rank in one attempt."""

    attempt: str
    code: int


class Order(StrEnum):
    """What the nodes are to do with their ranks."""

    TRAIN = "train"  # start them, if they do not run in this attempt yet
    SAVE = "save"  # ask them to save and stop
    HALT = "halt"  # kill them
    END = "end"  # kill them, and exit


@dataclass(frozen=True)
class Directive:
    """The main node's instruction to all nodes."""

    attempt: str
    command: Order
    beat: int = 0  # rises for as long as the main node lives
    dropped: list[int] = field(default_factory=list)  # failed ranks, which are to be killed
    exit_code: int = 0  # the run's, with Order.END


_HEARTBEAT = pydantic.TypeAdapter(Heartbeat)
_EXIT_NOTICE = pydantic.TypeAdapter(ExitNotice)
_DIRECTIVE = pydantic.TypeAdapter(Directive)


def write_heartbeat(run: RunFolder, heartbeat: Heartbeat) -> None:
    """Publish a rank's heartbeat."""
    _write(run.ranks / f"{heartbeat.rank}.json", heartbeat)


def read_heartbeats(run: RunFolder) -> dict[int, Heartbeat]:
    """Return the latest heartbeat of each rank, in the order of the ranks."""
    ranks = sorted(int(path.stem) for path in run.ranks.glob("*.json") if path.stem.isdecimal())
    heartbeats = (_read(run.ranks / f"{rank}.json", _HEARTBEAT) for rank in ranks)
    return {heartbeat.rank: heartbeat for heartbeat in heartbeats if heartbeat}


def write_exit(run: RunFolder, rank: int, notice: ExitNotice) -> None:
    """Publish how a rank ended."""
    _write(run.ranks / f"{rank}.exit.json", notice)


def read_exit(run: RunFolder, rank: int) -> ExitNotice | None:
    """Return how a rank ended, or None if it has not."""
    return _read(run.ranks / f"{rank}.exit.json", _EXIT_NOTICE)


def write_directive(run: RunFolder, directive: Directive) -> None:
    """Publish the main node's directive."""
    _write(run.ranks / _DIRECTIVE_FILE, directive)


def read_directive(run: RunFolder) -> Directive | None:
    """Return the main node's latest directive, if there is one."""
    return _read(run.ranks / _DIRECTIVE_FILE, _DIRECTIVE)


def store_file(run: RunFolder, attempt: str) -> Path:
    """Return the file in which the ranks of one attempt exchange their addresses."""
    return run.ranks / f"{attempt}.store"


def forget_ranks(run: RunFolder) -> None:
    """Delete the heartbeats and exit notices of earlier attempts."""
    for path in run.ranks.glob("*"):
        if path.name != _DIRECTIVE_FILE:
            path.unlink(missing_ok=True)


def _write(path: Path, message: Heartbeat | ExitNotice | Directive) -> None:
    # If the disk is full, the writers of logs and checkpoints report it.
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path, durable=False) as partial:
            partial.write_text(json.dumps(vars(message)))


def _read(path: Path, adapter: pydantic.TypeAdapter[T]) -> T | None:
    try:
        return adapter.validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None
