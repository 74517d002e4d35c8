"""What a report says of a search: its ranking, its progress, and which settings mattered."""

import importlib.util
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.analysis.report.finalists import Finals, capped_episodes, compare_finalists, note_of_edits
from rlx.config.overrides import key_of, parse_value
from rlx.config.sweeps import TuneConfig
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.history import algo_label
from rlx.runs.record import read_record
from rlx.runs.search import Score, SearchRecord, Trial
from rlx.runs.sweep import find_sweeps, read_sweep
from rlx.system.console import short_path

FEWEST_FOR_IMPORTANCE = 9
_MOST_CHOICES = 8


@dataclass(frozen=True)
class TrialSummary:
    """One trial, as far as it got."""

    trial: str | None  # its folder; None if no run can have its settings
    order: int  # 1 for the first that was tried
    state: str  # finished, paused, unfinished or failed
    step: int | None
    score: float | None
    settings: dict[str, Any]
    failure: str | None
    capped: int = 0  # the episodes behind the score that eval.max_steps cut


@dataclass(frozen=True)
class Rung:
    """The trials that were compared at one step."""

    step: int
    trials: int
    best: float | None
    capped: int = 0  # likewise, of the best


@dataclass(frozen=True)
class Importance:
    """How much one setting sets the best third of the trials apart."""

    key: str
    share: float
    best_values: list[Any]  # those of the best third, best trial first


@dataclass(frozen=True)
class SearchSummary:
    """All that a report has found in one search."""

    path: str
    title: str
    is_success: bool
    trials: list[TrialSummary]  # best first
    rungs: list[Rung]
    progress: list[TrialSummary]  # each finished trial that beat all before it
    importances: list[Importance]
    finals: Finals | None
    edits: str | None  # a warning, if source was edited during the search


def find_searches(paths: Sequence[Path]) -> dict[SweepFolder, SearchRecord]:
    """The searches at or under some paths."""
    found = {}
    for sweep in dict.fromkeys(sweep for path in paths for sweep in find_sweeps(path)):
        try:
            record = read_sweep(sweep)
            search = record.search or (None if record.jobs else _from_runs(sweep, record.command))
        except InputError:
            continue  # its runs are reported as any others, and the damage is named with them
        if search and search.trials:
            found[sweep] = search
    return found


def summarise_search(sweep: SweepFolder, search: SearchRecord) -> SearchSummary:
    """Rank a search's trials by the score that it tunes."""
    order = {id(trial): at for at, trial in enumerate(search.trials, 1)}

    def summary(trial: Trial) -> TrialSummary:
        state = "finished" if len(trial.scores) == len(search.rungs) else "paused"
        state = "failed" if trial.failure else "unfinished" if trial.is_due else state
        step, value = (
            (trial.scores[-1].step, trial.scores[-1].value) if trial.scores else (None,) * 2
        )
        settings = {key_of(key): each for key, each in trial.params.items()}
        capped = capped_episodes(sweep, trial.folder, trial.scores[-1:])
        return TrialSummary(
            trial.folder, order[id(trial)], state, step, value, settings, trial.failure, capped
        )

    rungs, leaders = [], list[Trial]()
    for at, step in enumerate(search.rungs):
        reached = [trial for trial in search.trials if len(trial.scores) > at]
        if best := max(reached, key=lambda trial: search.merit(trial.scores[at]), default=None):
            capped = capped_episodes(sweep, best.folder, [best.scores[at]])
            rungs.append(Rung(step, len(reached), best.scores[at].value, capped))
        else:
            rungs.append(Rung(step, 0, None))
    for trial in (each for each in search.trials if len(each.scores) == len(search.rungs)):
        if not leaders or search.standing(trial) > search.standing(leaders[-1]):
            leaders.append(trial)
    path = short_path(sweep.path)
    resume, algo = f"rlx resume {shlex.quote(path)}", algo_label(search.config, search.fixed)
    has_finals = leaders and not search.sweeper and not any(t.is_due for t in search.trials)
    return SearchSummary(
        path=path,
        title=f"Search {path}: {algo} on {search.config['env']['name']}",
        is_success=search.tune["score"] == "success",
        trials=list(map(summary, search.ranked())),
        rungs=rungs,
        progress=list(map(summary, leaders)),
        importances=_importances(search),
        finals=compare_finalists(search, resume, sweep) if has_finals else None,
        edits=note_of_edits(sweep),
    )


def _importances(search: SearchRecord) -> list[Importance]:
    """By Optuna's PED-ANOVA, on the trials' ranks, in which paused and failed ones have a place."""
    trials = [each for each in search.ranked() if each.scores or each.failure]
    standings = [search.standing(each) for each in trials]
    is_enough = len(trials) >= FEWEST_FOR_IMPORTANCE and len(set(standings)) > 1
    if not is_enough or not importlib.util.find_spec("optuna"):
        return []
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    keys = [key for key in trials[0].params if all(key in each.params for each in trials)]
    space = {key: _observed([each.params[key] for each in trials]) for key in keys}
    study = optuna.create_study(direction="minimize")
    for trial, standing in zip(trials, standings, strict=True):
        params, rank = {key: trial.params[key] for key in keys}, standings.index(standing)
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=rank))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    best = trials[: len(trials) // 3]
    return [
        Importance(key_of(key), float(share), [each.params[key] for each in best])
        for key, share in shares.items()
    ]


def _observed(values: list[Any]) -> Any:
    """A distribution for the values that were tried, which a user's function may have drawn."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    distinct = list(dict.fromkeys(values))
    if len(distinct) <= _MOST_CHOICES or any(isinstance(each, str | None) for each in distinct):
        return CategoricalDistribution(distinct)
    low, high = min(distinct), max(distinct)
    return FloatDistribution(low, high, log=0 < 30 * low < high)


def _from_runs(sweep: SweepFolder, command: str) -> SearchRecord | None:
    """The record of a search whose sweep.json is of the time when it listed no trials."""
    records = {run.path.name: read_record(run) for run in find_runs(sweep.path)}
    if not records:
        return None
    first, trials = next(iter(records.values())), []
    shared = [w for w in first.overrides if all(w in each.overrides for each in records.values())]
    for name, record in records.items():
        own = dict(word.split("=", 1) for word in record.overrides if word not in shared)
        params = {key: _number(key, text) for key, text in own.items()}
        trials.append(Trial(params=params, folder=name))
        if record.state == "finished" and record.evaluation is not None:
            trials[-1].scores = [Score(record.timesteps, record.evaluation, record.evaluation)]
        elif record.state == "failed":
            trials[-1].failure = "see its train.log"
    return SearchRecord(
        fixed=shared,
        config=first.config,
        space={},
        rungs=[first.total_timesteps],
        tune=vars(TuneConfig()),
        sweeper={"direction": "minimize" if "direction=minimize" in command else "maximize"},
        trials=trials,
    )


def _number(key: str, text: str) -> Any:
    value = parse_value(key, text)
    return value if isinstance(value, int | float) else text
