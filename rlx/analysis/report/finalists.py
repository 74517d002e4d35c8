"""A search's finalists against the defaults, on seeds that played no part in finding them."""

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlx.analysis.report.statistics import SIGNIFICANCE, p_value, probability_of_improvement
from rlx.analysis.text import CUT, Table, counted, format_score, marked_cut
from rlx.errors import InputError
from rlx.runs.evaluations import read_evaluations
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.history import SOURCE, settings_of
from rlx.runs.record import read_record
from rlx.runs.search import FreshRun, Score, SearchRecord, Trial

_MOST_SEEDS_SHOWN = 6


@dataclass(frozen=True)
class Candidate:
    """A finalist, or the defaults, with its scores on the fresh seeds."""

    trial: str | None  # None for the defaults
    search_score: float | None  # on the seed that chose it, so it tends to be too high
    seeds: list[int]
    scores: list[float | None]  # None where the run failed
    mean: float | None
    std: float | None
    search_capped: int = 0  # the episodes that eval.max_steps cut: on that seed, and on the others
    capped: int = 0


@dataclass(frozen=True)
class Finals:
    """Which finalist is best, and whether it beats the defaults."""

    is_success: bool
    candidates: list[Candidate]  # best first
    winner: str | None
    beats_defaults: bool | None  # None if the seeds cannot tell
    p_value: float | None  # multiplied by the number of finalists
    verdict: str


def score_format(is_success: bool) -> Callable[[float | None], str]:
    """How a search's scores are written."""
    return lambda value: f"{value:.0%}" if is_success and value is not None else format_score(value)


def capped_episodes(sweep: SweepFolder | None, folder: str | None, scores: Sequence[Score]) -> int:
    """How many episodes eval.max_steps cut, in the evaluations behind some scores of a run."""
    if sweep is None or folder is None:
        return 0
    evaluations, steps = read_evaluations(RunFolder(sweep.path / folder)), [s.step for s in scores]
    return sum(each.capped for each in evaluations if each.step in steps)


def note_of_edits(sweep: SweepFolder | None) -> str | None:
    """A warning if a search's runs were not all trained with the same source."""
    digests = defaultdict(set)
    for run in find_runs(sweep.path) if sweep else []:
        with contextlib.suppress(InputError):
            record = read_record(run)
            earlier = [(each.key, each.before) for each in record.changes or []]
            for key, value in *settings_of(record).items(), *earlier:
                if key.startswith(SOURCE):
                    digests[key.removeprefix(SOURCE)].add(value)
    if not (edited := [module for module, found in digests.items() if len(found) > 1]):
        return None
    return (
        f"The source of {', '.join(edited)} was edited during the search, so its runs are of "
        "different experiments, and their scores may not compare."
    )


def compare_finalists(
    search: SearchRecord, resume: str, sweep: SweepFolder | None = None
) -> Finals:
    """Rank the finalists of a search that has some. `resume` is the command that continues it."""
    ended = [run for run in search.fresh if not run.is_due]
    entrants: list[Trial | None] = [None, *search.finalists()]
    runs = {(name := t and t.folder): [r for r in ended if r.trial == name] for t in entrants}
    candidates = [_candidate(trial, runs[trial and trial.folder], sweep) for trial in entrants]
    candidates.sort(key=lambda each: _merit(runs[each.trial]), reverse=True)
    winner = next(each for each in candidates if each.trial)
    defaults = next(each for each in candidates if not each.trial)
    is_success = search.tune["score"] == "success"
    more = f"More seeds may tell: {resume} tune.seeds={max(2 * search.tune['seeds'], 5)}"
    if not (winner.scores and defaults.scores):
        verdict = (
            f"Trial {winner.trial} is best on the search's one seed, which may be luck. {more}"
        )
        shown = [each for each in candidates if each.trial]
        return Finals(is_success, shown, winner.trial, None, None, verdict)
    ours, theirs = ([_or_worst(x) for x in each.scores] for each in (winner, defaults))
    # The winner was picked on these seeds, so each finalist that was tried is a chance to be lucky.
    tried = len({run.trial for run in ended if run.trial})
    p = min(1.0, tried * p_value(ours, theirs))
    beats = probability_of_improvement(ours, theirs).value > 0.5 if p < SIGNIFICANCE else None
    show, name = score_format(is_success), f"trial {winner.trial}"
    evidence = f"{show(winner.mean)} against {show(defaults.mean)}"
    evidence += f" on {counted(len(ours), 'fresh seed')} (p = {p:.2g})"
    verdict = {
        True: f"{name.capitalize()} beats the defaults: {evidence}.",
        False: f"The best finalist, {name}, is worse than the defaults: {evidence}. Keep them.",
        None: f"Cannot tell whether {name} beats the defaults: {evidence}.\n{more}",
    }[beats]
    if failed := [each for each in ended if each.failure and each.trial in runs]:
        verdict += (
            f"\n{len(failed)} failed: such a run counts as worse than any score, and is not in the "
            f"mean. {resume} tries again."
        )
    if winner.capped or defaults.capped:
        verdict += f"\nSome of those episodes were {CUT}, so the scores lack their rest."
    if edits := note_of_edits(sweep):
        verdict += f"\n{edits}"
    return Finals(is_success, candidates, winner.trial, beats, p, verdict)


def finalists_table(finals: Finals) -> Table:
    """One row for each candidate."""
    show, rows = score_format(finals.is_success), []
    for each in finals.candidates:
        spread = "" if each.std is None else f" ± {show(each.std)}"
        seeds = ["failed" if value is None else show(value) for value in each.scores]
        seeds[_MOST_SEEDS_SHOWN:] = ["..."] * (len(seeds) > _MOST_SEEDS_SHOWN)
        name = f"trial {each.trial}" if each.trial else "defaults"
        in_search = marked_cut(show(each.search_score), each.search_capped)
        fresh = marked_cut(show(each.mean) + spread, each.capped)
        rows.append([name, in_search, fresh, " / ".join(seeds)])
    return Table(["Settings", "In the search", "On fresh seeds", "Each seed"], rows, range(1, 3))


def _candidate(trial: Trial | None, runs: list[FreshRun], sweep: SweepFolder | None) -> Candidate:
    scores = [run.scores[0].value if run.scores else None for run in runs]
    known = [each for each in scores if each is not None]
    return Candidate(
        trial=trial.folder if trial else None,
        search_score=trial.scores[-1].value if trial else None,
        seeds=[run.seed for run in runs],
        scores=scores,
        mean=statistics.mean(known) if known else None,
        std=statistics.stdev(known) if len(known) > 1 else None,
        search_capped=capped_episodes(sweep, trial.folder, trial.scores[-1:]) if trial else 0,
        capped=sum(capped_episodes(sweep, run.folder, run.scores) for run in runs),
    )


def _merit(runs: list[FreshRun]) -> tuple[float, ...]:
    """Fewer failures come first, then the higher score, then the higher return."""
    scores = [run.scores[0] for run in runs if run.scores]
    if not scores:
        return (0.0,)
    values, returns = [each.value for each in scores], [each.mean_return for each in scores]
    return len(scores) / len(runs), statistics.mean(values), statistics.mean(returns)


def _or_worst(value: float | None) -> float:
    return -math.inf if value is None else value
