"""The report of a search: its ranking, its progress, and which settings mattered.

`summarise_search` computes the numbers, and `search_section` turns them into tables.
"""

import importlib.util
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.analysis.report.finalists import (
    Finals,
    compare_finalists,
    finalists_table,
    format_search_score,
    source_edit_warning,
)
from rlx.analysis.text import (
    CUT,
    Section,
    Table,
    counted,
    marked_cut,
    printable,
    rounded_numbers,
    short_number,
)
from rlx.config.words import key_of
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder
from rlx.runs.history import algo_label
from rlx.runs.sweep import (
    SearchRecord,
    Trial,
    TrialState,
    count_capped_episodes,
    find_sweeps,
    read_sweep,
)
from rlx.system.console import short_path

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

EXPLANATION = (
    "Trials are ranked by how far they got, and then by their last evaluations there. Importance: "
    "how much a setting sets the best third apart (PED-ANOVA); it is rough with few trials."
)
_MAX_TRIALS_SHOWN = 20
_MIN_TRIALS_FOR_IMPORTANCE = 9
# A numeric setting with more distinct values than this counts as continuous.
_MAX_CHOICES = 8


@dataclass(frozen=True)
class TrialSummary:
    """One trial, as far as it got."""

    trial: str | None  # its folder, or None if its settings were invalid
    order: int  # 1 for the first trial of the search
    state: TrialState
    step: int | None
    score: float | None
    settings: dict[str, Any]
    failure: str | None
    capped: int = 0  # the episodes behind `score` that eval.max_steps cut


@dataclass(frozen=True)
class Rung:
    """The trials that were compared at one step."""

    step: int
    trials: int
    best: float | None
    capped: int = 0  # the episodes behind `best` that eval.max_steps cut


@dataclass(frozen=True)
class Importance:
    """How much one setting separates the best third of the trials from the others."""

    key: str
    share: float
    best_values: list[Any]  # the setting's values in the best third, best trial first


@dataclass(frozen=True)
class SearchSummary:
    """Everything that a report says about one search. The fields are those of its JSON."""

    path: str
    title: str
    is_success: bool  # whether the scores are success rates
    trials: list[TrialSummary]  # best first
    rungs: list[Rung]
    progress: list[TrialSummary]  # each finished trial that beat all earlier ones
    importances: list[Importance]
    finals: Finals | None
    edits: str | None  # a warning, if source code was edited during the search


def find_searches(paths: Sequence[Path]) -> dict[SweepFolder, SearchRecord]:
    """Return the searches at or under some paths that have at least one trial."""
    found = {}
    for sweep in dict.fromkeys(sweep for path in paths for sweep in find_sweeps(path)):
        try:
            search = read_sweep(sweep).search
        except InputError:
            continue  # Its runs are reported like any others, and that report names the damage.
        if search and search.trials:
            found[sweep] = search
    return found


def summarise_search(sweep: SweepFolder, search: SearchRecord) -> SearchSummary:
    """Rank a search's trials by the score that it tunes."""
    order = {id(trial): number for number, trial in enumerate(search.trials, 1)}

    def summarise(trial: Trial) -> TrialSummary:
        last = trial.scores[-1] if trial.scores else None
        return TrialSummary(
            trial=trial.folder,
            order=order[id(trial)],
            state=search.state_of(trial),
            step=last.step if last else None,
            score=last.value if last else None,
            settings={key_of(key): value for key, value in trial.params.items()},
            failure=trial.failure,
            capped=count_capped_episodes(sweep, trial.folder, trial.scores[-1:]),
        )

    leaders: list[Trial] = []
    for trial in search.trials:
        is_best_so_far = not leaders or search.trial_key(trial) > search.trial_key(leaders[-1])
        if is_best_so_far and search.state_of(trial) is TrialState.FINISHED:
            leaders.append(trial)
    path, algo = short_path(sweep.path), algo_label(search.config)
    return SearchSummary(
        path=path,
        title=f"Search {path}: {algo} on {search.config['env']['name']}",
        is_success=search.tunes_success,
        trials=list(map(summarise, search.ranked_trials())),
        rungs=[_summarise_rung(sweep, search, rung) for rung in range(len(search.rungs))],
        progress=list(map(summarise, leaders)),
        importances=_importances(search),
        finals=compare_finalists(sweep, search) if search.winner else None,
        edits=source_edit_warning(sweep),
    )


def _summarise_rung(sweep: SweepFolder, search: SearchRecord, rung: int) -> Rung:
    reached = [trial for trial in search.trials if len(trial.scores) > rung]
    if not reached:
        return Rung(search.rungs[rung], 0, None)
    best = max(reached, key=lambda trial: search.score_key(trial.scores[rung]))
    capped = count_capped_episodes(sweep, best.folder, [best.scores[rung]])
    return Rung(search.rungs[rung], len(reached), best.scores[rung].value, capped)


def _importances(search: SearchRecord) -> list[Importance]:
    """Run Optuna's PED-ANOVA on the trials' ranks, so that paused and failed trials count too."""
    trials = [trial for trial in search.ranked_trials() if trial.scores or trial.failure]
    sort_keys = [search.trial_key(trial) for trial in trials]
    has_enough = len(trials) >= _MIN_TRIALS_FOR_IMPORTANCE and len(set(sort_keys)) > 1
    if not has_enough or not importlib.util.find_spec("optuna"):
        return []
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    keys = [key for key in trials[0].params if all(key in trial.params for trial in trials)]
    space = {key: _observed_distribution([trial.params[key] for trial in trials]) for key in keys}
    study = optuna.create_study(direction="minimize")
    for trial, sort_key in zip(trials, sort_keys, strict=True):
        params, rank = {key: trial.params[key] for key in keys}, sort_keys.index(sort_key)
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=rank))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    best_third = trials[: len(trials) // 3]
    return [
        Importance(key_of(key), float(share), [trial.params[key] for trial in best_third])
        for key, share in shares.items()
    ]


def _observed_distribution(values: list[Any]) -> "BaseDistribution":
    """Return a distribution that covers the values that were tried."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    distinct = list(dict.fromkeys(values))
    if len(distinct) <= _MAX_CHOICES or any(isinstance(value, str | None) for value in distinct):
        return CategoricalDistribution(distinct)
    low, high = min(distinct), max(distinct)
    return FloatDistribution(low, high, log=0 < 30 * low < high)


def search_section(search: SearchSummary, max_trials: int | None = _MAX_TRIALS_SHOWN) -> Section:
    """Return the tables and the notes of a search. With `max_trials=None`, list every trial."""
    trials = search.trials[:max_trials]
    tables = [
        _trials_table(search, trials),
        _rungs_table(search),
        _progress_table(search),
        _importances_table(search),
    ]
    notes = []
    if search.finals:
        tables.insert(0, finalists_table(search.finals))
        notes += search.finals.verdict.splitlines()
    if search.edits and search.edits not in notes:
        notes.append(search.edits)
    if len(trials) < len(search.trials):
        notes.append(f"These are the best {len(trials)} of {len(search.trials)} trials.")
    failures = Counter(trial.failure for trial in search.trials if trial.failure)
    notes += [f"{counted(count, 'trial')} failed: {cause}" for cause, count in failures.items()]
    if any(trial.capped for trial in search.trials) or any(rung.capped for rung in search.rungs):
        notes.append(f"(cut): episodes were {CUT}, so the score is incomplete.")
    if not search.importances:
        notes.append(
            f"Importances need {_MIN_TRIALS_FOR_IMPORTANCE} trials that do not all score the same, "
            "and the [tune] extra."
        )
    tables = [table for table in tables if table.rows]
    return Section(printable(search.title), tables, list(map(printable, notes)))


def _trials_table(search: SearchSummary, trials: list[TrialSummary]) -> Table:
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    columns = [_format_values([trial.settings.get(key, "-") for trial in trials]) for key in keys]
    rows = [
        [
            printable(trial.trial or "-"),
            str(trial.state),
            short_number(trial.step) if trial.step else "-",
            _score_cell(search, trial.score, trial.capped),
            *(column[index] for column in columns),
        ]
        for index, trial in enumerate(trials)
    ]
    header = ["Trial", "State", "Steps", "Success" if search.is_success else "Eval"]
    header += [printable(key.removeprefix("algo.")) for key in keys]
    return Table(header, rows, numeric=range(2, len(header)))


def _rungs_table(search: SearchSummary) -> Table:
    rungs = search.rungs if len(search.rungs) > 1 else []
    rows = [
        [f"{rung.step:,}", str(rung.trials), _score_cell(search, rung.best, rung.capped)]
        for rung in rungs
    ]
    return Table(["Rung", "Trials", "Best"], rows, numeric=range(3))


def _progress_table(search: SearchSummary) -> Table:
    rows = [
        [
            f"{trial.order} of {len(search.trials)}",
            _score_cell(search, trial.score, trial.capped),
            printable(trial.trial),
        ]
        for trial in search.progress
    ]
    return Table(["After trials", "Best so far", "Trial"], rows, numeric=range(3))


def _importances_table(search: SearchSummary) -> Table:
    rows = [
        [printable(setting.key), f"{setting.share:.0%}", _describe_values(setting.best_values)]
        for setting in search.importances
    ]
    return Table(["Setting", "Importance", "In the best third"], rows, numeric=[1])


def _describe_values(values: list[Any]) -> str:
    """Return the range of numbers that mostly differ, or else the three commonest values."""
    are_numbers = all(type(value) in (int, float) for value in values)
    distinct = len(set(values))
    if are_numbers and (distinct > 3 or distinct == len(values)):
        return " to ".join(_format_values([min(values), max(values)]))
    commonest = Counter(_format_values(values)).most_common(3)
    return ", ".join(f"{value} ({count})" for value, count in commonest)


def _score_cell(search: SearchSummary, score: float | None, capped: int) -> str:
    return marked_cut(format_search_score(score, search.is_success), capped)


def _format_values(values: list[Any]) -> list[str]:
    texts = [
        str(value).lower() if isinstance(value, bool) else printable(value) for value in values
    ]
    rounded = rounded_numbers(texts)
    return [rounded[text] for text in texts]
