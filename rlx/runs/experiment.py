"""Which runs are repeats of one another, and which of the repeats are independent.

Two runs belong to one *experiment* if they differ only in their seed. Two runs belong to one
*lineage* if they share a history, as a fork and its parent do, and so count as a single sample.

Plots, reports, `rlx status` and `load_episodes` all call `identify`. It reads only the runs'
folders: it loads no torch and runs none of the user's code.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlx.config.schema import traits_of
from rlx.runs.history import comparable_value, may_follow_budget, settings_of
from rlx.runs.logs import read_evaluations
from rlx.runs.migration import describe_unrecorded_code
from rlx.runs.record import DIGEST, Change, RunRecord
from rlx.runs.run import Run
from rlx.system.user_code import digest

EARLIER = "earlier."  # earlier.KEY says what KEY was before a resume or a fork changed it
STEP_LIMIT = "eval.max_steps"


@dataclass(frozen=True, eq=False)
class Experiment:
    """Everything that decides a run's scores, except its seed.

    Beside the settings' own keys, `code.*` describes what was given from Python, `source.*` has a
    digest of each of the user's modules, and `earlier.KEY` has what KEY was before a change.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """A digest that is equal for equal experiments."""
        values = json.loads(json.dumps(self.settings), parse_int=_as_float_if_exact)
        return digest(json.dumps(values, sort_keys=True))

    def without(self, *keys: str) -> "Experiment":
        """Return the experiment without some keys and the keys under them."""
        prefixes = tuple(f"{key}." for key in keys)
        kept = [key for key in self.settings if not f"{key}.".startswith(prefixes)]
        return Experiment({key: self.settings[key] for key in kept})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


def _as_float_if_exact(text: str) -> int | float:
    """Parse an integer so that 1 and 1.0 become one value."""
    return float(text) if abs(int(text)) < 2**53 else int(text)


@dataclass(frozen=True)
class Identity:
    """A run's experiment and lineage, among the runs that were identified with it."""

    experiment: Experiment
    lineage: int  # the index of the lineage's first run
    settings: dict[str, Any]  # the experiment's, plus the seed and the keys that alter no score


@dataclass
class _Candidate:
    """A run while it is being identified. Several steps edit its `settings` in turn."""

    run: Run
    settings: dict[str, Any]
    first_seed: object  # before any fork changed it
    # The values of eval.max_steps that cut an episode, in this run or in a run like it.
    cutting_limits: set[object] = field(default_factory=set)


def identify(runs: Sequence[Run]) -> list[Identity]:
    """Return each run's identity. Where a record leaves doubt, runs are kept apart."""
    candidates = list(map(_candidate, runs, describe_unrecorded_code(runs)))
    _name_by_contents(candidates, "init", lambda record: record.init_weights)
    _name_by_contents(candidates, "demos.source", lambda record: record.demo_digest)
    _replace_seeds_in_code(candidates)
    _find_cutting_limits(candidates)
    experiments, links = [], []
    for candidate in candidates:
        candidate.settings |= _earlier_values(candidate)
        experiment = _experiment(candidate.settings, candidate.cutting_limits)
        experiments.append(experiment)
        # One seed trains the same run twice, however long it goes on and however it is evaluated.
        training = experiment.without("total_timesteps", "eval", "stop", "earlier.eval")
        record = candidate.run.record
        links.append([(training, candidate.first_seed), record.first_started, record.init_weights])
    settings = [candidate.settings for candidate in candidates]
    return list(map(Identity, experiments, _connected_components(links), settings))


def lineages(lineage_of_runs: Iterable[int | None]) -> list[list[int]]:
    """Group the indices of runs by lineage. Another tool's run has None, and stands alone."""
    groups = defaultdict(list)
    for index, lineage in enumerate(lineage_of_runs):
        groups[-1 - index if lineage is None else lineage].append(index)
    return list(groups.values())


def _candidate(run: Run, unrecorded_code: Mapping[str, Any]) -> _Candidate:
    record = run.record
    settings = {**settings_of(record), **unrecorded_code}
    earlier_seeds = (change.before for change in record.changes if change.key == "seed")
    return _Candidate(run, settings, next(earlier_seeds, settings.get("seed")))


def _experiment(settings: Mapping[str, Any], cutting_limits: Collection[object]) -> Experiment:
    """Keep the settings that decide a run's scores."""
    stops_on_score = any(settings.get(key) is not None for key in ("stop.score", "stop.patience"))

    def decides_scores(key: str, value: object) -> bool:
        if key == "seed" or (value is not None and comparable_value(value) is None):
            return False
        if key == STEP_LIMIT:
            return value in cutting_limits
        if key in ("eval.every", "eval.episodes"):
            return stops_on_score
        return traits_of(key).affects_scores

    return Experiment({key: value for key, value in settings.items() if decides_scores(key, value)})


def _name_by_contents(
    candidates: Sequence[_Candidate], key: str, digest_in: Callable[[RunRecord], str | None]
) -> None:
    """Give `key` one path for equal contents, and add a digest if one path held several."""
    # A fork may have dropped the key.
    digests = [(c, digest_in(c.run.record)) for c in candidates if c.settings.get(key)]
    path_of: dict[str, str] = {}
    for candidate, contents in digests:
        if contents:
            path_of.setdefault(contents, candidate.settings[key])
    for candidate, contents in digests:
        if contents:
            path = path_of[contents]
            is_ambiguous = list(path_of.values()).count(path) > 1
            candidate.settings[key] = f"{path} {DIGEST}{contents[:6]}" if is_ambiguous else path


def _replace_seeds_in_code(candidates: Sequence[_Candidate]) -> None:
    """Treat a value in the user's code as ${seed} if it equals the seed in every run.

    A script that loops over seeds often hands each seed to its environment's factory too.
    """
    holders = defaultdict(list)
    for candidate in candidates:
        for key in candidate.settings:
            if key.startswith("code.") and key.rstrip("'").lower().endswith("seed"):
                holders[key].append(candidate)
    for key, group in holders.items():
        values = [candidate.settings[key] for candidate in group]
        if values == [candidate.first_seed for candidate in group] and len(set(values)) > 1:
            for candidate in group:
                candidate.settings[key] = "${seed}"


def _find_cutting_limits(candidates: Sequence[_Candidate]) -> None:
    """Fill in `cutting_limits`. A step limit that has cut no episode alters no score."""
    limits_of: dict[Experiment, set[object]] = defaultdict(set)
    for candidate in candidates:
        # Runs that are alike apart from the limit share one set.
        candidate.cutting_limits = limits_of[_experiment(candidate.settings, ())]
        changes = [change for change in candidate.run.record.changes if change.key == STEP_LIMIT]
        for evaluation in read_evaluations(candidate.run):
            if evaluation.capped:
                replaced = (change.before for change in changes if change.step >= evaluation.step)
                candidate.cutting_limits.add(next(replaced, candidate.settings[STEP_LIMIT]))


def _earlier_values(candidate: _Candidate) -> dict[str, str]:
    """Return `earlier.KEY` for each key whose change has affected the run's scores."""
    settings, changes = candidate.settings, candidate.run.record.changes
    at_start = settings | {change.key: change.before for change in reversed(changes)}
    follows_budget = may_follow_budget(settings) or may_follow_budget(at_start)

    def affects_scores(change: Change) -> bool:
        if change.key == "total_timesteps":
            return follows_budget
        if change.key == STEP_LIMIT:
            return not candidate.cutting_limits.isdisjoint([change.before, settings[STEP_LIMIT]])
        return change.key != "seed"

    texts = defaultdict(list)
    for change in filter(affects_scores, changes):
        before = change.before if isinstance(change.before, str) else json.dumps(change.before)
        texts[EARLIER + change.key].append(f"{before} until step {change.step:,}")
    return {key: ", ".join(parts) for key, parts in texts.items()}


def _connected_components(links: Sequence[Sequence[Hashable]]) -> list[int]:
    """For each run, return the index of the first run that shared links connect it to."""
    parents = list(range(len(links)))  # a union-find forest

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_holder: dict[Hashable, int] = {}
    for index, own_links in enumerate(links):
        for link in filter(None, own_links):
            low, high = sorted((root(index), root(first_holder.setdefault(link, index))))
            parents[high] = low
    return [root(index) for index in range(len(links))]
