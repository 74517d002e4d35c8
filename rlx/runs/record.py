"""The contents of run.json: what a run is, and how far it has got."""

import enum
from dataclasses import dataclass, field
from typing import Any

from rlx.config.changes import SAFE
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.folder import RunFolder

FORMAT = 1


class DamagedRecord(InputError):
    """A run.json is missing or cannot be read."""


class RunState(enum.StrEnum):
    """Where a run is in its life."""

    RUNNING = "running"
    FINISHED = "finished"
    PAUSED = "paused"  # at a rung of a search
    INTERRUPTED = "interrupted"  # also the state of a run that has not started
    FAILED = "failed"
    # The last two are never stored. `Run.state` derives them from the run's locks.
    STARTING = "starting"
    KILLED = "killed"


class IncidentKind(enum.StrEnum):
    """What an incident is about. The values are stored, so they must not be reworded."""

    RESUME = "resume"
    INEXACT_RESUME = "inexact resume"
    UNSAVED_STATE = "unsaved state"  # replaying the episodes did not restore an attribute
    REPAIR = "repair"
    LOST_EPISODES = "lost episodes"
    LOST_METRICS = "lost metrics"
    WORKER_REPLACED = "worker"
    RANK_FAILED = "rank"
    EVALUATION_FAILED = "evaluation"
    DETERMINISTIC_POLICY = "deterministic policy"  # it scores far below the sampled policy
    FAILURE = "failure"  # an error ended training
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> "IncidentKind":
        # A kind that a later release adds does not make the run unreadable.
        return cls.OTHER


class FailureCause(enum.StrEnum):
    """The cause of a failure that a plain resume would repeat."""

    DIVERGED = "diverged"
    ENVIRONMENT = "environment"


@dataclass(frozen=True)
class Incident:
    """An event that a reader of the results should know of. `message` is only for display."""

    kind: IncidentKind
    step: int
    message: str
    cause: FailureCause | None = None


class FinishCause(enum.Enum):
    """What finished a run before its budget."""

    MINUTES = enum.auto()
    SCORE = enum.auto()
    PATIENCE = enum.auto()
    CALLBACK = enum.auto()
    LEARN_RETURNED = enum.auto()
    MAIN_RANK = enum.auto()  # another rank follows the main rank, which knows the real cause


@dataclass(frozen=True)
class FinishReason:
    """Why a run finished before its budget. `str()` gives the clause that follows "because"."""

    cause: FinishCause
    limit: float = 0.0  # the value of the `stop` key
    score: float = 0.0  # the evaluation that reached stop.score, or the best one
    name: str = ""  # the class of the callback or the algorithm

    def __str__(self) -> str:
        match self.cause:
            case FinishCause.MINUTES:
                return f"it had trained for stop.minutes={self.limit:g}"
            case FinishCause.SCORE:
                return f"its evaluation of {self.score:.2f} reached stop.score={self.limit:g}"
            case FinishCause.PATIENCE:
                return f"stop.patience={self.limit:.0f} evaluations did not beat {self.score:.2f}"
            case FinishCause.CALLBACK:
                return f"{self.name} returned False"
            case FinishCause.LEARN_RETURNED:
                return f"{self.name}.learn returned"
            case FinishCause.MAIN_RANK:
                return "the main rank finished"


@dataclass(frozen=True)
class Parent:
    """The run that a fork comes from."""

    path: str
    step: int
    changed: list[str]  # the keys that differ from those of the checkpoint at `step`


@dataclass(frozen=True)
class Change:
    """A setting, or a piece of the user's code, that had the value `before` up to `step`."""

    step: int
    key: str
    before: Any


@dataclass(frozen=True)
class Diagnosis:
    """A likely reason why a run did not learn: the evidence, and the keys to try."""

    kind: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}".strip()


@dataclass(kw_only=True)
class RunRecord:
    """The fields of run.json. docs/run-format.md describes each one."""

    format: int = FORMAT
    state: RunState = RunState.RUNNING
    timesteps: int = 0
    total_timesteps: int
    episodes: int = 0
    score: float | None = None  # the mean return of the last 100 episodes
    evaluation: float | None = None  # the mean return of the last evaluation
    success_rate: float | None = None  # of the last 100 episodes, if `info` has is_success
    evaluation_success_rate: float | None = None
    started: float = 0.0  # seconds since the epoch
    elapsed: float = 0.0  # seconds of training, without the time spent stopped
    time_spent: dict[str, float] = field(default_factory=dict)
    command: str = ""  # for a job of a sweep, the command that trains this job alone
    sweep: str | None = None  # the name of the sweep that the run is a job of
    overrides: list[str] = field(default_factory=list)
    working_dir: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    slurm_job: str | None = None
    pause_at: int | None = None  # the step at which a search wants the run evaluated and paused
    finish_reason: str | None = None  # a `FinishReason` as text; None unless it finished early
    parent: Parent | None = None
    python_callbacks: list[str] = field(default_factory=list)  # the classes given to rlx.train
    python_code: dict[str, Any] = field(default_factory=dict)  # describes what rlx.train was given
    python_modules: list[str] = field(default_factory=list)  # the user's modules that define it
    init_weights: str | None = None  # a digest of the policy that init= named
    origin: float | None = None  # `started` of the first run in this line of forks and init=
    sources: dict[str, str] | None = None  # a digest of each of the user's modules
    changes: list[Change] | None = None  # what resumes and forks have changed, oldest first
    incidents: list[Incident] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    config: dict[str, Any]

    @property
    def steps_per_second(self) -> float | None:
        """The mean speed over the whole training time."""
        return self.timesteps / self.elapsed if self.elapsed > 0 else None

    @property
    def scored_after(self) -> int:
        """The last step at which settings or code changed. Only later scores are the run's own."""
        steps = [change.step for change in self.changes or [] if not _may_change(change.key)]
        return max([*steps, self.parent.step if self.parent and self.parent.changed else 0])

    @property
    def evaluated_after(self) -> int:
        """Like `scored_after`, for evaluations, whose settings a resume may also change."""
        keys = "eval.kwargs", "eval.deterministic"
        steps = [change.step for change in self.changes or [] if change.key.startswith(keys)]
        return max([*steps, self.scored_after])

    @property
    def last_failure(self) -> Incident | None:
        """The latest error that ended training, if there was one."""
        failures = (i for i in reversed(self.incidents) if i.kind is IncidentKind.FAILURE)
        return next(failures, None)


def _may_change(key: str) -> bool:
    return key in SAFE or key.partition(".")[0] in SAFE


# OLD: everything below. Use rlx.runs.run.Run.
INEXACT_RESUME, LOST_LOG = IncidentKind.INEXACT_RESUME, IncidentKind.LOST_EPISODES


def _run(folder: RunFolder, record: RunRecord | None = None) -> Any:
    from rlx.runs.run import Run

    if record is None and isinstance(folder, Run):
        return folder.reload()
    return Run(folder.path, record) if record else Run.open(folder.path)


def write_record(run: RunFolder, record: RunRecord) -> None:  # OLD
    _run(run, record).save()


def read_record(run: RunFolder) -> RunRecord:  # OLD
    return _run(RunFolder(run.path)).record


def read_config(run: RunFolder) -> TrainConfig:  # OLD
    return _run(run).config


def true_state(run: RunFolder, record: RunRecord) -> str:  # OLD
    return str(_run(run, record).state)


def note_incident(run: RunFolder, kind: str, step: int, message: str) -> None:  # OLD
    _run(run, RunRecord(total_timesteps=0, config={})).note(IncidentKind(kind), step, message)


def update_record(run: RunFolder, **changes: Any) -> RunRecord:  # OLD
    opened = _run(run)
    opened.update(**changes)
    return opened.record
