"""The part of sweep.json that a search adds: its trials, and the runs on fresh seeds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Score:
    """An evaluation as a search counts it."""

    step: int
    value: float  # the mean return, or the success rate
    mean_return: float


@dataclass(kw_only=True)
class Trial:
    """One choice of settings, trained up to some rung."""

    params: dict[str, Any]  # text among them is in Hydra's grammar
    folder: str | None = None  # None if no run can have these settings
    rung: int = 0  # the furthest that it was sent to
    scores: list[Score] = field(default_factory=list)  # at each rung that it has reached
    failure: str | None = None
    study_number: int | None = None  # in an Optuna database

    @property
    def is_due(self) -> bool:
        """Whether it has yet to reach the rung that it was sent to."""
        return len(self.scores) <= self.rung and not self.failure

    @property
    def words(self) -> list[str]:
        """Its settings, as the command line takes them."""
        return [f"{key}={value}" for key, value in self.params.items()]


@dataclass(kw_only=True)
class FreshRun:
    """A finalist's settings, or the defaults, on a seed that the trials did not have."""

    trial: str | None  # the finalist's folder; None for the defaults
    seed: int
    folder: str
    scores: list[Score] = field(default_factory=list)  # the final one, once there is one
    failure: str | None = None

    @property
    def is_due(self) -> bool:
        """Whether it has yet to end."""
        return not self.scores and not self.failure


@dataclass(kw_only=True)
class SearchRecord:
    """What a search is to do, and all that it has found."""

    fixed: list[str]  # the overrides that all runs share
    config: dict[str, Any]  # the defaults' settings, by which a change of the files is noticed
    space: dict[str, str]  # in Hydra's sweep syntax
    rungs: list[int]  # steps; the last is the whole budget
    tune: dict[str, Any]  # the tune keys
    pinned: list[str] = field(default_factory=list)  # overrides that the winner need not keep
    sweeper: dict[str, Any] | None = None  # the hydra.sweeper keys, if Hydra's sweeper asked for it
    elapsed: float = 0.0  # seconds, over all resumes
    trials: list[Trial] = field(default_factory=list)
    fresh: list[FreshRun] = field(default_factory=list)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "SearchRecord":
        """Build the record from its JSON."""
        lists: dict[str, Any] = {
            name: [
                kind(**each | {"scores": [Score(**score) for score in each["scores"]]})
                for each in values[name]
            ]
            for name, kind in (("trials", Trial), ("fresh", FreshRun))
        }
        return cls(**values | lists)

    @property
    def sign(self) -> int:
        """1 where a high score is good, and -1 where a low one is."""
        return -1 if self.sweeper and self.sweeper["direction"] == "minimize" else 1

    def is_late(self, elapsed: float) -> bool:
        """Whether `tune.minutes` is spent after this many seconds."""
        return bool(self.tune["minutes"] and elapsed >= 60 * self.tune["minutes"])

    def merit(self, score: Score) -> tuple[float, float]:
        """A sort key that is higher for a better score. The return settles equal success rates."""
        return self.sign * score.value, self.sign * score.mean_return

    def standing(self, trial: Trial) -> tuple[float, ...]:
        """A sort key that is higher for a better trial: by how far it got, then by its score."""
        if trial.failure or not trial.scores:
            return (0,)
        return len(trial.scores), *self.merit(trial.scores[-1])

    def ranked(self) -> list[Trial]:
        """The trials, best first."""
        return sorted(self.trials, key=self.standing, reverse=True)

    def complete_trials(self) -> list[Trial]:
        """Those that have reached the end, best first."""
        return [trial for trial in self.ranked() if len(trial.scores) == len(self.rungs)]

    def finalists(self) -> list[Trial]:
        """The best of the complete trials, each with settings of its own."""
        distinct: dict[tuple[str, ...], Trial] = {}
        for trial in self.complete_trials():
            distinct.setdefault(tuple(trial.words), trial)
        return list(distinct.values())[: self.tune["finalists"]]
