"""The verdict of a search: its finalists against the defaults, on seeds that no trial had."""

import contextlib
import math
import shlex
import statistics
from collections import defaultdict
from dataclasses import dataclass

from rlx.analysis.report.statistics import SIGNIFICANCE, p_value, probability_of_improvement
from rlx.analysis.text import CUT, Table, counted, format_score, marked_cut
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.history import settings_of
from rlx.runs.record import SOURCE
from rlx.runs.run import Run
from rlx.runs.sweep import FreshRun, SearchRecord, Trial, count_capped_episodes
from rlx.system.console import short_path

_MAX_SEEDS_SHOWN = 6


@dataclass(frozen=True)
class Candidate:
    """A finalist, or the defaults, with its scores on the fresh seeds."""

    trial: str | None  # None for the defaults
    search_score: float | None  # on the seed that selected the trial, so it tends to be too high
    seeds: list[int]
    scores: list[float | None]  # None where the run failed
    mean: float | None
    std: float | None
    search_capped: int = 0  # the episodes behind `search_score` that eval.max_steps cut
    capped: int = 0  # likewise, behind `scores`


@dataclass(frozen=True)
class Finals:
    """Which finalist is best, and whether it beats the defaults."""

    is_success: bool  # whether the scores are success rates
    candidates: list[Candidate]  # best first
    winner: str | None
    beats_defaults: bool | None  # None if the seeds cannot tell
    p_value: float | None  # multiplied by the number of finalists
    verdict: str


def format_search_score(value: float | None, is_success: bool) -> str:
    """Format a success rate as a percentage, and a return as usual."""
    return f"{value:.0%}" if is_success and value is not None else format_score(value)


def compare_finalists(sweep: SweepFolder, search: SearchRecord) -> Finals:
    """Choose the winner of a search that has a finished trial, and test it against the defaults."""
    ended = [run for run in search.fresh if not run.is_pending]
    entrants: dict[str | None, Trial | None] = {None: None}
    entrants |= {trial.folder: trial for trial in search.finalists()}
    runs = {name: [run for run in ended if run.trial == name] for name in entrants}
    candidates = [_candidate(sweep, trial, runs[name]) for name, trial in entrants.items()]
    candidates.sort(key=lambda candidate: _rank_key(search, runs[candidate.trial]), reverse=True)
    finalists = [candidate for candidate in candidates if candidate.trial]
    winner, (defaults,) = finalists[0], (c for c in candidates if not c.trial)

    resume, name = f"rlx resume {shlex.quote(short_path(sweep.path))}", f"trial {winner.trial}"
    more_seeds = f"More seeds may tell: {resume} tune.seeds={max(2 * search.tune.seeds, 5)}"
    is_success = search.tunes_success
    if not (winner.scores and defaults.scores):
        verdict = f"Trial {winner.trial} is best on the search's one seed, which may be luck."
        return Finals(is_success, finalists, winner.trial, None, None, f"{verdict} {more_seeds}")

    finalists_tried = len({run.trial for run in ended if run.trial})
    beats_defaults, p = _significance_test(search, winner, defaults, finalists_tried)
    means = [format_search_score(candidate.mean, is_success) for candidate in (winner, defaults)]
    seeds = counted(len(winner.scores), "fresh seed")
    evidence = f"{means[0]} against {means[1]} on {seeds} (p = {p:.2g})"
    if beats_defaults is None:
        lines = [f"Cannot tell whether {name} beats the defaults: {evidence}.", more_seeds]
    elif beats_defaults:
        lines = [f"Trial {winner.trial} beats the defaults: {evidence}."]
    else:
        lines = [f"The best finalist, {name}, is worse than the defaults: {evidence}. Keep them."]
    if failed := [run for run in ended if run.failure and run.trial in entrants]:
        lines.append(
            f"{len(failed)} failed: such a run counts as worse than any score, and is not in the "
            f"mean. {resume} tries again."
        )
    if winner.capped or defaults.capped:
        lines.append(f"Some of those episodes were {CUT}, so the scores are incomplete.")
    if warning := source_edit_warning(sweep):
        lines.append(warning)
    return Finals(is_success, candidates, winner.trial, beats_defaults, p, "\n".join(lines))


def _candidate(sweep: SweepFolder, trial: Trial | None, runs: list[FreshRun]) -> Candidate:
    scores = [run.scores[0].value if run.scores else None for run in runs]
    known = [score for score in scores if score is not None]
    return Candidate(
        trial=trial.folder if trial else None,
        search_score=trial.scores[-1].value if trial else None,
        seeds=[run.seed for run in runs],
        scores=scores,
        mean=statistics.mean(known) if known else None,
        std=statistics.stdev(known) if len(known) > 1 else None,
        search_capped=count_capped_episodes(sweep, trial.folder, trial.scores[-1:]) if trial else 0,
        capped=sum(count_capped_episodes(sweep, run.folder, run.scores) for run in runs),
    )


def _rank_key(search: SearchRecord, runs: list[FreshRun]) -> tuple[float, ...]:
    """Return a sort key that is higher for fewer failures, and then for a better mean score."""
    keys = [search.score_key(run.scores[0]) for run in runs if run.scores]
    if not keys:
        return (0.0,)
    return len(keys) / len(runs), *map(statistics.mean, zip(*keys, strict=True))


def _significance_test(
    search: SearchRecord, winner: Candidate, defaults: Candidate, finalists_tried: int
) -> tuple[bool | None, float]:
    """Return whether the winner beats the defaults (None if that is unclear), and the p-value."""
    winner_scores, default_scores = (
        [-math.inf if score is None else search.sign * score for score in candidate.scores]
        for candidate in (winner, defaults)
    )
    # Bonferroni's correction: these seeds chose the winner, so each finalist could have been lucky.
    p = min(1.0, finalists_tried * p_value(winner_scores, default_scores))
    if p >= SIGNIFICANCE:
        return None, p
    return probability_of_improvement(winner_scores, default_scores).value > 0.5, p


def source_edit_warning(sweep: SweepFolder) -> str | None:
    """Return a warning if the runs of a search were not all trained with the same source code."""
    digests = defaultdict(set)
    for folder in find_runs(sweep.path):
        with contextlib.suppress(InputError):
            record = Run.open(folder.path).record
            earlier = [(change.key, change.before) for change in record.changes]
            for key, value in *settings_of(record).items(), *earlier:
                if key.startswith(SOURCE):
                    digests[key.removeprefix(SOURCE)].add(value)
    edited = [module for module, versions in digests.items() if len(versions) > 1]
    if not edited:
        return None
    return (
        f"The source of {', '.join(edited)} was edited during the search, so its runs belong to "
        "different experiments, and their scores may not be comparable."
    )


def finalists_table(finals: Finals) -> Table:
    """Return a table with one row for each candidate."""

    def text(value: float | None) -> str:
        return format_search_score(value, finals.is_success)

    rows = []
    for candidate in finals.candidates:
        spread = "" if candidate.std is None else f" ± {text(candidate.std)}"
        per_seed = ["failed" if score is None else text(score) for score in candidate.scores]
        if len(per_seed) > _MAX_SEEDS_SHOWN:
            per_seed[_MAX_SEEDS_SHOWN:] = ["..."]
        name = f"trial {candidate.trial}" if candidate.trial else "defaults"
        in_search = marked_cut(text(candidate.search_score), candidate.search_capped)
        on_fresh_seeds = marked_cut(text(candidate.mean) + spread, candidate.capped)
        rows.append([name, in_search, on_fresh_seeds, " / ".join(per_seed)])
    return Table(["Settings", "In the search", "On fresh seeds", "Each seed"], rows, numeric=[1, 2])
