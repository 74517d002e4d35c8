"""The verdict of a search: its winner against the defaults, on seeds that did not choose it."""

import contextlib
import shlex
import statistics
from collections import defaultdict
from dataclasses import dataclass

from rlx.analysis.report.statistics import SIGNIFICANCE, p_value, probability_of_improvement
from rlx.analysis.text import CUT, Table, counted, format_score, marked_cut
from rlx.config.sweeps import DEFAULT_SEEDS
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.history import settings_of
from rlx.runs.record import SOURCE
from rlx.runs.run import Run
from rlx.runs.sweep import SearchRecord, SeedRun, Trial, count_capped_episodes
from rlx.system.console import short_path

_MAX_SEEDS_SHOWN = 6


@dataclass(frozen=True)
class Candidate:
    """A finalist, or the defaults, with its scores on the fresh seeds."""

    trial: str | None  # None for the defaults
    # The mean over the seeds that chose the winner, which therefore tends to be too high.
    search_score: float | None
    search_seeds: int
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
    candidates: list[Candidate]  # the winner first, and the defaults last
    winner: str | None
    beats_defaults: bool | None  # None if the seeds cannot tell
    p_value: float | None  # multiplied by the number of trials that had fresh seeds
    verdict: str


def format_search_score(value: float | None, is_success: bool) -> str:
    """Format a success rate as a percentage, and a return as usual."""
    return f"{value:.0%}" if is_success and value is not None else format_score(value)


def compare_finalists(sweep: SweepFolder, search: SearchRecord) -> Finals:
    """Test the winner of a search against the defaults."""
    ended = [run for run in search.fresh if not run.is_pending]
    names = dict.fromkeys(
        [search.winner, *(run.trial for run in [*search.race, *ended] if run.trial)]
    )
    runs = {name: [run for run in ended if run.trial == name] for name in [*names, None]}
    winner, *others, defaults = (_candidate(sweep, search, name, runs[name]) for name in runs)
    others.sort(
        key=lambda each: (each.search_seeds, search.sign * (each.search_score or 0)), reverse=True
    )
    finalists, is_success = [winner, *others], search.tunes_success

    resume, name = f"rlx resume {shlex.quote(short_path(sweep.path))}", f"trial {winner.trial}"
    seeds = max(2 * len(winner.seeds), DEFAULT_SEEDS)
    more_seeds = f"More seeds may tell: {resume} tune.seeds={seeds}"
    if search.trial_in(search.winner).is_defaults:
        verdict = f"No other trial beat the defaults, which are {name}. Keep them."
        return Finals(is_success, finalists, winner.trial, False, None, verdict)
    if not (winner.scores and defaults.scores):
        own_seeds = counted(winner.search_seeds, "seed")
        verdict = f"Trial {winner.trial} is best on the search's {own_seeds}, which may be luck."
        return Finals(is_success, finalists, winner.trial, None, None, f"{verdict} {more_seeds}")

    pair = runs[winner.trial], runs[None]
    beats_defaults, p = _significance_test(
        search, *pair, len({run.trial for run in ended} - {None})
    )
    means = [format_search_score(candidate.mean, is_success) for candidate in (winner, defaults)]
    if is_success and means[0] == means[1] and winner.mean is not None:
        returns = (
            statistics.fmean(run.scores[0].mean_return for run in each if run.scores)
            for each in pair
        )
        means = [f"{means[0]} with a return of {format_score(value)}" for value in returns]
    fresh_seeds = counted(len(winner.scores), "fresh seed")
    evidence = f"{means[0]} against {means[1]} on {fresh_seeds} (p = {p:.2g})"
    if beats_defaults is None:
        lines = [f"Cannot tell whether {name} beats the defaults: {evidence}.", more_seeds]
    elif beats_defaults:
        lines = [f"Trial {winner.trial} beats the defaults: {evidence}."]
    else:
        lines = [
            f"The best of the search, {name}, is worse than the defaults: {evidence}. Keep them."
        ]
    if failed := [run for each in pair for run in each if run.failure]:
        lines.append(
            f"{len(failed)} failed: such a run counts as worse than any score, and is not in the "
            f"mean. {resume} tries again."
        )
    if winner.capped or defaults.capped:
        lines.append(f"Some of those episodes were {CUT}, so the scores are incomplete.")
    if warning := source_edit_warning(sweep):
        lines.append(warning)
    return Finals(
        is_success, [*finalists, defaults], winner.trial, beats_defaults, p, "\n".join(lines)
    )


def _candidate(
    sweep: SweepFolder, search: SearchRecord, name: str | None, runs: list[SeedRun]
) -> Candidate:
    scores = [run.scores[0].value if run.scores else None for run in runs]
    known = [score for score in scores if score is not None]
    raced = [run for run in search.race if run.trial == name and run.scores]
    choosing: list[Trial | SeedRun] = [search.trial_in(name), *raced] if name else []
    return Candidate(
        trial=name,
        search_score=statistics.fmean(each.scores[-1].value for each in choosing) if name else None,
        search_seeds=len(choosing),
        seeds=[run.seed for run in runs],
        scores=scores,
        mean=statistics.mean(known) if known else None,
        std=statistics.stdev(known) if len(known) > 1 else None,
        search_capped=sum(count_capped_episodes(sweep, x.folder, x.scores[-1:]) for x in choosing),
        capped=sum(count_capped_episodes(sweep, run.folder, run.scores) for run in runs),
    )


def _significance_test(
    search: SearchRecord, winner: list[SeedRun], defaults: list[SeedRun], trials_tested: int
) -> tuple[bool | None, float]:
    """Return whether the winner beats the defaults (None if that is unclear), and the p-value."""
    # The test needs only the order of the runs, in which returns settle equal success rates. A
    # failed run has the empty key, which comes before all others.
    keys = [
        [search.score_key(run.scores[0]) if run.scores else () for run in runs]
        for runs in (winner, defaults)
    ]
    order = sorted({*keys[0], *keys[1]})
    ranks = [[float(order.index(key)) for key in each] for each in keys]
    # Bonferroni's correction: if resumes have tested several winners, each could have been lucky.
    p = min(1.0, trials_tested * p_value(*ranks))
    if p >= SIGNIFICANCE:
        return None, p
    return probability_of_improvement(*ranks).value > 0.5, p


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
        seeds = str(candidate.search_seeds or "-")
        rows.append([name, in_search, seeds, on_fresh_seeds, " / ".join(per_seed)])
    header = ["Settings", "In the search", "Seeds", "On fresh seeds", "Each seed"]
    return Table(header, rows, numeric=[1, 2, 3])
