"""The contents of final_scores.json: a finished run against its baselines, and its held-out test.

scores = read_final_scores(run)
scores.evaluation.baselines["random"].mean, scores.evaluation.difference("random").low
scores.test.policy.mean
"""

import enum
import json
import logging
import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlx.config.schema import TrainConfig
from rlx.runs.folder import RunFolder
from rlx.runs.record import from_json
from rlx.runs.run import describe_damage
from rlx.runs.sweep import is_run_of_search
from rlx.system.files import atomic_write
from rlx.system.objects import without_digests

log = logging.getLogger(__name__)


class Verdict(enum.StrEnum):
    """How a policy compares with a baseline. The value reads "the policy ... the baseline"."""

    BEATS = "beats"
    LOSES = "loses to"
    UNCLEAR = "is not clearly different from"


def margin_of_error(std: float, count: int) -> float:
    """Return half the width of Student's 95% interval of a mean, or NaN for a single value."""
    from scipy.special import stdtrit  # scipy.stats is far slower to import

    return float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count) if count > 1 else math.nan


class Estimate(NamedTuple):
    """A mean with Student's 95% interval. The interval of a single value is NaN."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Estimate":
        """Return the estimate from independent values."""
        mean, count = statistics.fmean(values), len(values)
        margin = margin_of_error(statistics.stdev(values) if count > 1 else 0.0, count)
        return cls(mean, mean - margin, mean + margin)

    @property
    def verdict(self) -> Verdict:
        """For the difference between a policy and a baseline: which side of 0 it is clearly on."""
        if self.low > 0:
            return Verdict.BEATS
        return Verdict.LOSES if self.high < 0 else Verdict.UNCLEAR


@dataclass(frozen=True)
class Returns:
    """The return of each episode, in the order of the episodes' seeds."""

    returns: list[float]
    capped: int = 0  # how many of the episodes were cut at eval.max_steps

    @property
    def mean(self) -> float:
        """The mean return."""
        return statistics.fmean(self.returns)

    @property
    def estimate(self) -> Estimate:
        """The mean return, with its interval."""
        return Estimate.of(self.returns)


@dataclass(frozen=True)
class Comparison:
    """One policy of a run and the run's baselines, on the same episodes."""

    step: int  # of the policy's checkpoint
    seed: int  # as `rlx eval seed=` takes it
    kwargs: dict[str, Any]  # eval.kwargs or test.kwargs
    policy: Returns
    baselines: dict[str, Returns] = field(default_factory=dict)

    def differences(self, baseline: str) -> list[float]:
        """Return the policy's return minus a baseline's, for each episode that both played."""
        # An evaluation ends early once it meets an endless episode, so one list may be shorter.
        pairs = zip(self.policy.returns, self.baselines[baseline].returns, strict=False)
        return [ours - theirs for ours, theirs in pairs]

    def difference(self, baseline: str) -> Estimate:
        """Return the mean paired difference from a baseline, with its interval."""
        return Estimate.of(self.differences(baseline))


@dataclass(frozen=True)
class FinalScores:
    """What is scored once, when a run has finished. A part that has not been scored is None."""

    evaluation: Comparison | None = None  # the final policy; only for a run with baselines
    test: Comparison | None = None  # the chosen policy, `checkpoint=best`, under test.kwargs


def baseline_names(config: TrainConfig) -> dict[str, str]:
    """Return each entry of `baselines`, by the name under which its returns are stored."""
    named: dict[str, str] = {}
    for source in dict.fromkeys(config.baselines):
        name = without_digests(source)
        # Two objects from Python may have one name, such as those of one class.
        named[f"{name} #{len(named) + 1}" if name in named else name] = source
    return named


def lacks_final_scores(run: RunFolder, config: TrainConfig) -> bool:
    """Return whether a finished run lacks a score that `config` asks for."""
    scores, names = read_final_scores(run), baseline_names(config).keys()

    def is_incomplete(part: Comparison | None, kwargs: dict[str, Any]) -> bool:
        return part is None or part.kwargs != kwargs or part.baselines.keys() != names

    if names and config.eval.episodes and is_incomplete(scores.evaluation, config.eval.kwargs):
        return True
    has_test = bool(config.test.kwargs) and not is_run_of_search(run)
    return has_test and is_incomplete(scores.test, config.test.kwargs)


def write_final_scores(run: RunFolder, scores: FinalScores) -> None:
    """Replace final_scores.json atomically."""
    with atomic_write(run.final_scores) as partial:
        partial.write_text(json.dumps(scores, default=vars, indent=2) + "\n")


def read_final_scores(run: RunFolder) -> FinalScores:
    """Return a run's final scores. They are empty if the file is missing or damaged."""
    try:
        return from_json(FinalScores, json.loads(run.final_scores.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return FinalScores()
    except (OSError, ValueError) as error:
        log.warning("%s is %s, and is left out.", run.final_scores, describe_damage(error))
        return FinalScores()
