"""run.json: what a run is, and how far it has got."""

import contextlib
import dataclasses
import json
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from rlx.config.changes import SAFE, with_factory
from rlx.config.environments import PythonConfig
from rlx.config.schema import TrainConfig, parse_config
from rlx.errors import InputError
from rlx.runs.folder import RunFolder
from rlx.system.atomic import AppendOnlyFile, replacing
from rlx.system.console import short_path
from rlx.system.redaction import redacted

FORMAT = 1
# Kinds of incident that reports repeat.
INEXACT_RESUME, LOST_LOG = "inexact resume", "lost episodes"

State = Literal["running", "finished", "interrupted", "failed", "paused"]


class DamagedRecord(InputError):
    """A run.json is missing or cannot be read."""


@dataclass(frozen=True)
class Incident:
    """Something a reader of the results should know: a resume, a replaced worker, a failure."""

    kind: str
    step: int
    message: str


@dataclass(frozen=True)
class Parent:
    """Where a fork comes from, and the keys that differ from its first checkpoint's."""

    path: str
    step: int
    changed: list[str]


@dataclass(frozen=True)
class Change:
    """A setting, or a piece of code, that had another value up to some step of the run."""

    step: int
    key: str
    before: Any


@dataclass(frozen=True)
class Diagnosis:
    """A sign of why a run did not learn: the evidence, and the keys to try."""

    kind: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}".strip()


@dataclass(kw_only=True)
class RunRecord:
    """The contents of run.json."""

    format: int = FORMAT
    state: State = "running"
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
    command: str = ""  # for a job of a sweep, the one that makes it alone
    sweep: str | None = None  # the name of the sweep that it is a job of
    overrides: list[str] = field(default_factory=list)
    working_dir: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    slurm_job: str | None = None
    pause_at: int | None = None  # the step of the rung at which a search wants it evaluated
    finish_reason: str | None = None  # why it finished before its budget
    parent: Parent | None = None
    python_callbacks: list[str] = field(default_factory=list)  # the classes given to rlx.train
    python_code: dict[str, Any] = field(default_factory=dict)  # what rlx.train was given, described
    python_modules: list[str] = field(default_factory=list)  # the user's modules that it comes from
    init_weights: str | None = None  # a digest of the policy that init= named
    origin: float | None = None  # `started` of the first run in its line of forks and init=
    # The next two are None in a run from before rlx recorded them.
    sources: dict[str, str] | None = None  # a digest of each of the user's modules
    changes: list[Change] | None = None  # what resumes and forks have changed, oldest first
    incidents: list[Incident] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    config: dict[str, Any]

    @property
    def steps_per_second(self) -> float | None:
        """The speed over all of the training time."""
        return self.timesteps / self.elapsed if self.elapsed > 0 else None

    @property
    def scored_after(self) -> int:
        """The step up to which episodes and evaluations were those of other settings or code."""
        steps = [each.step for each in self.changes or [] if not _may_change_at_resume(each.key)]
        return max([*steps, self.parent.step if self.parent and self.parent.changed else 0])

    @property
    def evaluated_after(self) -> int:
        """Likewise for evaluations alone, whose environment and manner a resume may change."""
        keys = "eval.kwargs", "eval.deterministic"
        steps = [each.step for each in self.changes or [] if each.key.startswith(keys)]
        return max([*steps, self.scored_after])


def _may_change_at_resume(key: str) -> bool:
    return key in SAFE or key.partition(".")[0] in SAFE


def write_record(run: RunFolder, record: RunRecord) -> None:
    """Replace run.json at one stroke."""
    with replacing(run.record) as partial:
        partial.write_text(json.dumps(record, default=vars, indent=2) + "\n")


def read_record(run: RunFolder) -> RunRecord:
    """Read run.json, with the incidents that have been noted since it was written."""
    try:
        values = json.loads(run.record.read_bytes())
        if values["format"] > FORMAT:
            raise InputError(
                f"{run.path} has format {values['format']}, and this rlx reads up to {FORMAT}. "
                "Upgrade rlx."
            )
        recorded = [Incident(**each) for each in values.get("incidents", [])]
        noted = noted_incidents(run)
        # Either file may have lost some.
        values["incidents"] = [each for each in recorded if each not in noted] + noted
        values["parent"] = values.get("parent") and Parent(**values["parent"])
        values["diagnoses"] = [Diagnosis(**each) for each in values.get("diagnoses", [])]
        if values.get("changes"):
            values["changes"] = [Change(**each) for each in values["changes"]]
        known = {each.name for each in dataclasses.fields(RunRecord)}
        return RunRecord(**{key: value for key, value in values.items() if key in known})
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
        if any(run.checkpoints.glob(f"[0-9]*/{run.record.name}")):
            folder = shlex.quote(short_path(run.path))
            remedy = f"This restores it from a checkpoint's copy: rlx resume {folder}"
        else:
            remedy = "If rlx wrote it, restore it from a backup or train again."
        raise DamagedRecord(f"{run.record} is {cause}. {remedy}") from None


def read_config(run: RunFolder) -> TrainConfig:
    """The run's settings, with the factory of an environment that was given from Python."""
    config = parse_config(read_record(run).config)
    if isinstance(config.env, PythonConfig) and run.env_factory.exists():
        return with_factory(config, run.env_factory.read_bytes())
    return config


def true_state(run: RunFolder, record: RunRecord) -> str:
    """The recorded state, or "starting", or "killed" for a run that could not record its end."""
    if run.is_starting():
        return "starting"
    return "killed" if record.state == "running" and not run.is_live() else record.state


def note_incident(run: RunFolder, kind: str, step: int, message: str) -> None:
    """Add to the run's incidents. Any rank may, whereas run.json has one writer."""
    line = json.dumps(dataclasses.asdict(Incident(kind, step, redacted(message)))) + "\n"
    with contextlib.suppress(OSError), contextlib.closing(AppendOnlyFile(run.incidents)) as file:
        is_torn = file.size and not run.incidents.read_bytes().endswith(b"\n")
        file.write(b"\n" * bool(is_torn) + line.encode())


def update_record(run: RunFolder, **changes: Any) -> RunRecord:
    """Change fields of run.json. Only the lock's holder may, or the rank that reports for it."""
    record = dataclasses.replace(read_record(run), **changes)
    write_record(run, record)
    return record


def noted_incidents(run: RunFolder) -> list[Incident]:
    """The whole lines of incidents.jsonl."""
    incidents = []
    with contextlib.suppress(FileNotFoundError):
        for line in run.incidents.read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError, TypeError):
                incidents.append(Incident(**json.loads(line)))
    return incidents
