"""Successive halving without waiting for a rung to fill (ASHA; Li et al., 2020)."""

import math
import operator

from rlx.runs.search import SearchRecord, Trial

# A trial is level with a better one if it trails by at most this fraction of the gap between that
# one and the search's best score.
_LEVEL_FRACTION = 0.05


def rung_steps(total: int, rungs: int, reduction: int) -> list[int]:
    """The steps at which trials are compared, each `reduction` times as far as the one before."""
    return sorted({math.ceil(total / reduction**power) for power in range(rungs)})


def next_promotion(search: SearchRecord, is_closed: bool) -> Trial | None:
    """A paused trial that is among the best at its rung, or level with them, if there is one.

    Once the search `is_closed` to new trials, enough go on to fill the places of the finalists.
    """
    rungs, reduction = range(len(search.rungs) - 1), search.tune["reduction"]
    for rung in reversed(rungs):
        ranking, places = _ranking(search, rung), _arrivals(search, rung) // reduction
        if trial := _first_paused(ranking[:places] + _level(search, rung, ranking, places), rung):
            return trial
    for rung in rungs if is_closed else []:
        if any(each.is_due and each.rung <= rung for each in search.trials):
            return None  # it may yet be one of them
        if trial := _first_paused(_ranking(search, rung)[: search.tune["finalists"]], rung):
            return trial
    return None


def expected_steps(search: SearchRecord, trials: int) -> float:
    """The steps that are still to come if the search ends with this many trials."""
    steps, reduction, finalists = 0.0, search.tune["reduction"], search.tune["finalists"]
    for rung, (start, end) in enumerate(zip([0, *search.rungs], search.rungs, strict=False)):
        sent = sum(each.rung >= rung for each in search.trials)
        expected = max(trials // reduction**rung, min(finalists, trials), sent)
        steps += (expected - _arrivals(search, rung)) * (end - start)
    return steps


def _arrivals(search: SearchRecord, rung: int) -> int:
    """The trials that have reached a rung, or failed on their way to it."""
    return sum(
        len(each.scores) > rung or (each.rung == rung and bool(each.failure))
        for each in search.trials
    )


def _ranking(search: SearchRecord, rung: int) -> list[Trial]:
    """The trials by their score at a rung, best first. One that fails later gives up its place."""
    scored = [each for each in search.trials if len(each.scores) > rung and not each.failure]
    return sorted(scored, key=lambda each: search.merit(each.scores[rung]), reverse=True)


def _first_paused(trials: list[Trial], rung: int) -> Trial | None:
    return next((each for each in trials if each.rung == rung), None)


def _level(search: SearchRecord, rung: int, ranking: list[Trial], places: int) -> list[Trial]:
    """The trials below a rung's places that are level with the last place.

    Before a task shows any progress all trials score about the same, and chance would choose.
    """
    if not 0 < places < len(ranking) or search.is_late(search.elapsed):
        return []
    merits = [search.merit(score) for each in search.trials for score in each.scores]
    bests = map(max, zip(*merits, strict=True))
    lasts = search.merit(ranking[places - 1].scores[rung])
    floors = [
        last - _LEVEL_FRACTION * (best - last) for best, last in zip(bests, lasts, strict=True)
    ]
    return [
        trial
        for trial in ranking[places:]
        if all(map(operator.ge, search.merit(trial.scores[rung]), floors))
    ]
