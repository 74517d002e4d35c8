"""The contents of run.json: what a run is, and how far it has got."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rlx.config.schema import traits_of
from rlx.config.settings import validator
from rlx.errors import InputError

T = TypeVar("T")

FORMAT = 2  # of run.json, sweep.json and checkpoints; `rlx.runs.migration` reads format 1

# The prefixes of the keys that describe the user's code. They stand beside the settings' keys.
SOURCE, ENV, CALLBACKS, NAMED = "source.", "code.env", "code.callbacks", "code.named"
# Marks a value as a digest. As the last part of a key, it stands for a function's own code.
DIGEST = "#"
# The key of the change that an old fork has in place of its lost parent's settings.
UNKNOWN_PARENT = "parent"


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


class IncidentCause(enum.StrEnum):
    """The cause of an incident, where rlx acts on it later."""

    DIVERGED = "diverged"  # a failure that a resume would repeat
    ENVIRONMENT = "environment"  # a failure that a resume would repeat until the user fixes it
    SOURCE_EDITED = "source edited"  # an inexact resume


@dataclass(frozen=True)
class Incident:
    """An event that a reader of the results should know of. `message` is only for display."""

    kind: IncidentKind
    step: int
    message: str
    cause: IncidentCause | None = None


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


# A shorter run gets no diagnosis.
MIN_JUDGED_STEPS, MIN_JUDGED_EPISODES = 2_000, 20
NO_PROGRESS = "no_better_than_random"  # the kind of diagnosis that comes before its likely causes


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
    demo_steps: int = 0  # of the demonstrations, which the budget does not count
    demo_digest: str | None = None  # of what `demos.source` held, unless that is a rule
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
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each of the user's modules
    code_unrecorded: bool = False  # `sources` and `python_code` are empty, as in a migrated run
    changes: list[Change] = field(default_factory=list)  # by resumes and forks, oldest first
    incidents: list[Incident] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    config: dict[str, Any]

    @property
    def steps_per_second(self) -> float | None:
        """The mean speed over the whole training time."""
        return self.timesteps / self.elapsed if self.elapsed > 0 else None

    @property
    def first_started(self) -> float:
        """When the first run in this line of forks started. It identifies the line anywhere."""
        return self.origin or self.started

    @property
    def scored_after(self) -> int:
        """The last step at which settings or code changed. Only later scores are the run's own."""
        steps = [change.step for change in self.changes if _resets_scores(change.key)]
        return max([*steps, self.parent.step if self.parent and self.parent.changed else 0])

    @property
    def evaluated_after(self) -> int:
        """Like `scored_after`, for evaluations, whose settings a resume may also change."""
        steps = [c.step for c in self.changes if traits_of(c.key).changes_evaluation]
        return max([*steps, self.scored_after])

    @property
    def last_failure(self) -> Incident | None:
        """The latest error that ended training, if there was one."""
        failures = (i for i in reversed(self.incidents) if i.kind is IncidentKind.FAILURE)
        return next(failures, None)

    def is_comparable(self, step: int) -> bool:
        """Return whether an evaluation at `step` had today's environment, code and `eval` keys."""
        later = [change.key for change in self.changes if change.step >= step]
        if self.parent and self.parent.step >= step:
            later += self.parent.changed
        return not any(
            key.startswith(("env.", SOURCE)) or traits_of(key).changes_evaluation for key in later
        )

    def is_fork_at(self, step: int) -> bool:
        """Return whether the run is a fork whose first checkpoint is the one at `step`."""
        return self.parent is not None and self.parent.step == step

    def forked_keys(self, step: int) -> list[str]:
        """Return the keys that a fork has changed since the checkpoint at `step` was made."""
        return self.parent.changed if self.parent and self.parent.step == step else []


def _resets_scores(key: str) -> bool:
    return key != UNKNOWN_PARENT and not traits_of(key).resumable


def check_format(folder: Path, stored_format: int) -> None:
    """Raise if a later release of rlx wrote a run or a sweep."""
    if stored_format > FORMAT:
        raise InputError(
            f"{folder} has format {stored_format}, and this rlx reads up to {FORMAT}. Upgrade rlx."
        )


def from_json(cls: type[T], values: object) -> T:
    """Build a dataclass from parsed JSON, ignoring unknown fields. Raises ValueError."""
    return validator(cls).validate_python(values)  # type: ignore[arg-type]
