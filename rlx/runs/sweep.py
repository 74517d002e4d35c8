"""The contents of sweep.json: every job of a sweep, and for a search also its trials and scores.

The file lists jobs before they start, so that a resume can start those that never did.
"""

import contextlib
import enum
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from natsort import natsorted

from rlx.config.schema import TrainConfig
from rlx.config.sweeps import TuneConfig
from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.logs import read_evaluations
from rlx.runs.record import FORMAT, DamagedRecord, from_json
from rlx.runs.run import current_format, describe_damage
from rlx.system import objects
from rlx.system.files import atomic_write

# A search scores a run by the mean of its evaluations over this share of `total_timesteps`.
_WINDOW_SHARE = 0.25

log = logging.getLogger(__name__)


def is_in_window(step: int, end: int, total_timesteps: int) -> bool:
    """Return whether an evaluation counts in a search's score of a run at the step `end`."""
    return step > max(end - _WINDOW_SHARE * total_timesteps, 0)


@dataclass(frozen=True)
class Job:
    """One run of a sweep, as it was planned."""

    folder: str  # relative to the sweep's folder
    overrides: list[str]
    config: dict[str, Any]


@dataclass(frozen=True)
class Score:
    """A run's score in a search: the mean of its last evaluations, or on a fresh seed the last."""

    step: int  # of the last of those evaluations
    value: float  # what tune.score chooses: the mean return, or the success rate
    mean_return: float


class TrialState(enum.StrEnum):
    """How far a trial has got."""

    UNFINISHED = "unfinished"  # on its way to a rung
    PAUSED = "paused"  # at a rung before the last
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(kw_only=True)
class Trial:
    """One choice of settings that a search tries."""

    params: dict[str, Any]  # string values are in Hydra's override grammar
    folder: str | None = None  # None if the settings are invalid, so that there is no run
    rung: int = 0  # the index of the last rung that the trial was told to train to
    scores: list[Score] = field(default_factory=list)  # one for each rung that it has reached
    failure: str | None = None
    excess_steps: int = 0  # how far its last update took it past its rung
    is_defaults: bool = False  # Its values are those that a run gets if none of the keys is typed.

    @property
    def is_pending(self) -> bool:
        """Whether the trial still has to train to `rung`."""
        return len(self.scores) <= self.rung and not self.failure

    @property
    def words(self) -> list[str]:
        """The trial's settings as key=value words."""
        return [f"{key}={value}" for key, value in self.params.items()]

    @property
    def overrides(self) -> list[str]:
        """The words that train the trial. The defaults have none, as typed keys sway the recipe."""
        return [] if self.is_defaults else self.words


@dataclass(kw_only=True)
class SeedRun:
    """A whole run of a trial's settings, or of the defaults, on another seed than the trials'."""

    trial: str | None  # the trial's folder, or None for the defaults
    seed: int
    folder: str
    scores: list[Score] = field(default_factory=list)  # empty, or the final score
    failure: str | None = None
    excess_steps: int = 0  # how far its last update took it past the last rung

    @property
    def is_pending(self) -> bool:
        """Whether the run still has to train."""
        return not self.scores and not self.failure


@dataclass(kw_only=True)
class SearchRecord:
    """The plan of a search, and its results so far."""

    fixed: list[str]  # the overrides that all runs share
    pinned: list[str] = field(
        default_factory=list
    )  # likewise, but left out of the winner's command
    space: dict[str, str]  # the values of each searched key, in Hydra's sweep syntax
    rungs: list[int]  # the steps at which trials are compared; the last is total_timesteps
    tune: TuneConfig
    minimize: bool = False  # whether a lower score is better
    # What `fixed` and `config_overrides` resolved to when the search began. A resume compares
    # against it, to notice edits of the YAML files.
    config: dict[str, Any]
    config_overrides: list[str] = field(default_factory=list)
    elapsed: float = 0.0  # seconds, summed over all resumes
    trials: list[Trial] = field(default_factory=list)
    race: list[SeedRun] = field(default_factory=list)  # the runs that choose among the best trials
    winner: str | None = None  # the folder of the trial that was chosen, once the race is over
    fresh: list[SeedRun] = field(default_factory=list)  # the runs that the verdict rests on

    @property
    def sign(self) -> int:
        """The factor that makes a better score higher."""
        return -1 if self.minimize else 1

    @property
    def tunes_success(self) -> bool:
        """Whether the scores are success rates, and not returns."""
        return self.tune.score == "success"

    @property
    def entries(self) -> list[Trial | SeedRun]:
        """The trials, and the runs on other seeds."""
        return [*self.trials, *self.race, *self.fresh]

    def state_of(self, trial: Trial) -> TrialState:
        """Return how far a trial has got."""
        if trial.failure:
            return TrialState.FAILED
        if trial.is_pending:
            return TrialState.UNFINISHED
        return TrialState.FINISHED if len(trial.scores) == len(self.rungs) else TrialState.PAUSED

    def score_key(self, score: Score) -> tuple[float, float]:
        """Return a sort key that is higher for a better score. The mean return breaks ties."""
        return self.sign * score.value, self.sign * score.mean_return

    def trial_key(self, trial: Trial) -> tuple[float, ...]:
        """Return a sort key that is higher for a better trial: rungs reached, then last score."""
        if trial.failure or not trial.scores:
            return (0,)
        return len(trial.scores), *self.score_key(trial.scores[-1])

    def ranked_trials(self) -> list[Trial]:
        """Return all trials, best first."""
        return sorted(self.trials, key=self.trial_key, reverse=True)

    def finished_trials(self) -> list[Trial]:
        """Return the trials that have reached the last rung, best first."""
        ranked = self.ranked_trials()
        return [trial for trial in ranked if self.state_of(trial) is TrialState.FINISHED]

    def trial_in(self, folder: str | None) -> Trial:
        """Return the trial that has a folder."""
        return next(trial for trial in self.trials if trial.folder == folder)


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """The fields of sweep.json."""

    format: int = FORMAT
    command: str
    working_dir: str
    parallel: int  # jobs at a time on one machine
    jobs: list[Job]  # a search adds jobs as it goes
    search: SearchRecord | None = None
    # For a sweep that was started from Python: the fields of these names in each job's run.json.
    python_code: dict[str, Any] = field(default_factory=dict)
    python_modules: list[str] = field(default_factory=list)


def write_sweep(sweep: SweepFolder, record: SweepRecord) -> None:
    """Replace sweep.json atomically."""
    with atomic_write(sweep.record_file) as partial:
        partial.write_text(json.dumps(record, default=vars, indent=2) + "\n")


def read_sweep(sweep: SweepFolder, *, for_resume: bool = False) -> SweepRecord:
    """Read sweep.json, and migrate it in memory if it has an older format.

    Pass `for_resume` if the record will be written back. Only then may the migration compose the
    user's YAML files, to find the values that are made from `${seed}`.
    """
    if os.path.isdir(sweep.objects):
        objects.look_in(sweep.objects)
    try:
        values = json.loads(sweep.record_file.read_bytes())
        return from_json(
            SweepRecord, current_format(sweep.record_file, values, for_resume=for_resume)
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedRecord(
            f"{sweep.record_file} is {describe_damage(error)}, so any jobs that had not started "
            "are unknown. The others are not affected."
        ) from None


def find_sweeps(path: Path) -> Iterator[SweepFolder]:
    """Yield the sweeps at or under a folder, in natural order."""
    for folder, children, _ in os.walk(path):
        sweep = SweepFolder(Path(folder))
        if sweep.exists() or sweep.has_lost_record():
            yield sweep
        if sweep.exists() or RunFolder(sweep.path).exists():
            children.clear()
        children[:] = natsorted(name for name in children if not name.startswith("."))


def is_run_of_search(run: RunFolder) -> bool:
    """Return whether a run is a trial of a search, or one of its runs on another seed."""
    path = Path(os.path.realpath(run.path))
    for sweep in filter(SweepFolder.exists, map(SweepFolder, path.parents)):
        with contextlib.suppress(InputError):
            record = read_sweep(sweep)
            if record.search and any(sweep.path / job.folder == path for job in record.jobs):
                return True
    return False


def unstarted_jobs(sweep: SweepFolder) -> Iterator[tuple[RunFolder, Job]]:
    """Yield each job that has no run yet, with the folder that its run will have."""
    try:
        jobs = read_sweep(sweep).jobs
    except InputError as error:
        log.warning("%s", error)
        return
    for job in jobs:
        run = RunFolder(sweep.path / job.folder)
        if not run.exists() and not run.has_lost_record():
            yield run, job


def run_with_init(sweep: SweepFolder, record: SweepRecord, config: TrainConfig) -> RunFolder | None:
    """Return a run of the sweep that holds a copy of the policy that `config.init` names.

    Later jobs start from that copy, because the original may have moved or trained further.
    """
    if not config.init:
        return None
    for job in record.jobs:
        run = RunFolder(sweep.path / job.folder)
        init = job.config.get("init"), job.config.get("vecnormalize")
        if init == (config.init, config.vecnormalize) and run.exists() and run.init.model.exists():
            return run
    return None


def count_capped_episodes(sweep: SweepFolder, folder: str | None, scores: list[Score]) -> int:
    """Count the episodes that eval.max_steps cut in the evaluations behind some scores of a run."""
    if folder is None:
        return 0
    steps = {score.step for score in scores}
    evaluations = read_evaluations(RunFolder(sweep.path / folder))
    return sum(evaluation.capped for evaluation in evaluations if evaluation.step in steps)
