"""The baselines of groups of runs: their scores, and the runs' paired differences from them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rlx.analysis.grouping import Group
from rlx.analysis.loading import LoadedRun, by_lineage
from rlx.analysis.text import printable
from rlx.runs.final_scores import Comparison, Estimate, Returns
from rlx.runs.record import SOURCE

Split = Literal["eval", "test"]  # the episodes of the final evaluation, or of the held-out test
_SPLITS: tuple[Split, ...] = ("eval", "test")

# Settings with these prefixes can change what a rule scores. Those of the algorithm cannot.
_TASK_PREFIXES = ("env.", "eval.kwargs", "eval.max_steps", "code.", SOURCE)


class Difference(NamedTuple):
    """A mean difference in return on the same episodes, with its 95% interval."""

    estimate: Estimate
    over: Literal["runs", "episodes"]  # what the interval takes as its sample
    size: int


@dataclass(frozen=True)
class Baseline:
    """One rule, with the groups of runs that scored it on the same task."""

    name: str
    groups: list[Group]
    is_shared: bool = True  # False if other groups scored the rule on another task

    @property
    def label(self) -> str:
        """The name to show beside those of groups."""
        owners = "" if self.is_shared else f" of {'; '.join(group.label for group in self.groups)}"
        return f"{printable(self.name)} (baseline{owners})"

    def comparisons(self, split: Split) -> dict[LoadedRun, Comparison]:
        """Return the final scores of each run that has played the rule."""
        found = {run: comparison_of(run, split) for group in self.groups for run in group.runs}
        return {run: own for run, own in found.items() if own and self.name in own.baselines}

    def returns(self, split: Split) -> dict[int, Returns]:
        """Return the rule's returns by seed. Runs with one seed have played the same episodes."""
        return {own.seed: own.baselines[self.name] for own in self.comparisons(split).values()}

    def means(self, split: Split) -> list[float]:
        """Return the rule's mean return for each seed."""
        return [returns.mean for returns in self.returns(split).values()]

    def difference_of(self, group: Group, split: Split) -> Difference | None:
        """Return a group's return minus the rule's. Runs that share a history count as one."""
        played = self.comparisons(split)
        samples = [
            _episode_means(played[run].differences(self.name) for run in sample)
            for sample in by_lineage([run for run in group.runs if run in played])
        ]
        return _difference(samples)

    def difference_from(self, other: "Baseline", split: Split) -> Difference | None:
        """Return this rule's return minus another's, over the episodes that both played."""
        by_seed = {
            own.seed: zip(
                own.baselines[self.name].returns, own.baselines[other.name].returns, strict=False
            )
            for run, own in self.comparisons(split).items()
            if run in other.comparisons(split)
        }
        return _difference(
            [[a - b for pairs in by_seed.values() for a, b in pairs]] if by_seed else []
        )


def comparison_of(run: LoadedRun, split: Split) -> Comparison | None:
    """Return the scores of a run's policy and of its baselines on one set of episodes."""
    return run.final_scores.test if split == "test" else run.final_scores.evaluation


def find_baselines(groups: Sequence[Group]) -> list[Baseline]:
    """Return the baselines of one environment's groups. Each task of a rule gets an entry."""
    parts: dict[str, list[Baseline]] = {}
    for group in groups:
        scored = [comparison_of(run, split) for run in group.runs for split in _SPLITS]
        for name in dict.fromkeys(name for own in scored if own for name in own.baselines):
            new, known = Baseline(name, [group]), parts.setdefault(name, [])
            if same := next((old for old in known if _is_same_task(old, new)), None):
                same.groups.append(group)
            else:
                known.append(new)
    return [
        Baseline(name, part.groups, is_shared=len(known) == 1)
        for name, known in parts.items()
        for part in known
    ]


def _is_same_task(first: Baseline, second: Baseline) -> bool:
    """Return True if a rule has equal returns on shared seeds, or else equal settings."""
    agreements = [
        all(a == b for a, b in zip(ours[seed].returns, theirs[seed].returns, strict=False))
        for ours, theirs in ((first.returns(split), second.returns(split)) for split in _SPLITS)
        for seed in ours.keys() & theirs.keys()
    ]
    return bool(agreements and all(agreements)) or _tasks(first) == _tasks(second)


def _tasks(baseline: Baseline) -> set[str]:
    def task(run: LoadedRun) -> str:
        settings = run.identity.experiment.settings if run.identity else {}
        test = run.final_scores.test
        own = sorted(key for key in settings if key.startswith(_TASK_PREFIXES))
        return repr([[(key, settings[key]) for key in own], test and test.kwargs])

    return {task(run) for group in baseline.groups for run in group.runs}


def _episode_means(runs: Iterable[list[float]]) -> list[float]:
    return list(map(statistics.fmean, zip(*runs, strict=False)))


def _difference(samples: Sequence[list[float]]) -> Difference | None:
    """Pool the differences in each episode of some independent runs."""
    if len(samples) > 1:
        # The episodes of one run share its policy, so only whole runs show what a seed changes.
        return Difference(Estimate.of(list(map(statistics.fmean, samples))), "runs", len(samples))
    return Difference(Estimate.of(samples[0]), "episodes", len(samples[0])) if samples else None
