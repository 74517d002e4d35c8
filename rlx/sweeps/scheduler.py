"""The decisions of a search: which setting to train next, on which seed, and how far.

The scheduler trains nothing and reads no file. It is told scores and gives orders, so `rlx tune`
and benchmarks/tuning_replay.py drive the same object. Its answers depend only on what it has been
told, and not on the order, so a search that is resumed goes on as it would have.

A search has two stages.

1. Trials. A trial is one setting on the first seed. It pauses at each rung, and the best go on.
   The first trials are spread over the space, and a model of the scores proposes the others.
2. The race. One seed is too noisy to choose by, so the best trials are trained on further seeds,
   with fewer of them in each round.
"""

import bisect
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

# Higher is better. A later number only settles a tie in the earlier ones.
Score = tuple[float, ...]

_RACE_SHARE = 0.2  # of the budget
_SPREAD_SHARE = 1 / 3  # of the trials, which start before the model has a say
# The model is a Gaussian process. Its length scale is a share of the range of a key, and its noise
# is a share of the variance of the scores.
_LENGTH_SCALE, _NOISE = 0.4, 0.6
_MODEL_WEIGHT = 2.0  # of the model's opinion of a trial, beside the trial's own score
_ROUNDING = 1e-9


class Order(NamedTuple):
    """An order to train a setting up to a rung. A trial has the seed 0."""

    setting: int
    seed: int
    rung: int


@dataclass(frozen=True)
class Plan:
    """The shape and the limits of a search. Costs are counted in full runs."""

    rungs: Sequence[float]  # where trials are compared, as shares of a run. The last is 1.
    reduction: int  # One trial in this many goes on from a rung.
    runs: float = math.inf
    trials: int | None = None
    finalists: int | None = None  # how many trials enter the race. None follows the budget.
    seeds: int = 6  # the most for one setting. With 1 there is no race.

    def cost(self, order: Order) -> float:
        """Return what an order costs. A trial goes on from the rung before."""
        is_paused = order.seed == 0 and order.rung > 0
        return self.rungs[order.rung] - (self.rungs[order.rung - 1] if is_paused else 0)

    @property
    def has_race(self) -> bool:
        return self.seeds > 1 and self.finalists != 1

    @property
    def trial_cost(self) -> float:
        """The mean cost of a trial."""
        rungs = range(len(self.rungs))
        return sum(self.cost(Order(0, 0, rung)) / self.reduction**rung for rung in rungs)

    @property
    def n_trials(self) -> float:
        """How many trials the limits allow. Without any limit, that is infinite."""
        affordable = (1 - _RACE_SHARE * self.has_race) * self.runs / self.trial_cost
        return max(min(np.floor(affordable + _ROUNDING), self.trials or math.inf), 1)

    def race_runs(self, spent_on_trials: float) -> float:
        """Return how many runs the race may have."""
        runs = np.floor(self.runs - spent_on_trials + _ROUNDING)
        if self.trials:
            usual = math.ceil(self.trials * self.trial_cost * _RACE_SHARE / (1 - _RACE_SHARE))
            runs = min(runs, max(usual, self.finalists or 2))
        return runs if self.has_race else 0


def smoothed(scores: Iterable[Score]) -> Score:
    """Return the mean of several scores."""
    return tuple(map(statistics.fmean, zip(*scores, strict=True)))


class Scheduler:
    """Chooses the best of some settings within a budget."""

    def __init__(self, plan: Plan, settings: np.ndarray, incumbent: int | None = None) -> None:
        """
        :param settings: A row for each setting, with a number for each key. Only the order of the
            numbers in a column matters, and NaN is a key that does not apply. The first trials
            take the rows from the top.
        :param incumbent: A setting that is known to be good. It reaches the end, and races.
        """
        self.plan, self._incumbent = plan, incumbent
        self._points = _column_quantiles(settings)
        self._last_rung = len(plan.rungs) - 1
        self.spent = 0.0  # on all orders, including those that have no score yet
        self._orders: set[Order] = set()
        self._scores: dict[Order, Score | None] = {}
        self._sent: list[list[int]] = [[] for _ in plan.rungs]  # the trials ordered to each rung
        self._similarities: dict[int, np.ndarray] = {}
        self._fits: dict[int, _Fit] = {}

    def ask(self) -> Order | None:
        """Return the next order. Return None if there is none until more scores are told."""
        order = self._next_trial_order() or self._next_race_order()
        if order:
            self.start(order)
        return order

    def start(self, order: Order) -> None:
        """Note an order that was given earlier."""
        self._orders.add(order)
        self.spent += self.plan.cost(order)
        if order.seed == 0:
            self._sent[order.rung].append(order.setting)

    def tell(self, order: Order, score: Score | None) -> None:
        """Note the score of an order, or None if its run has failed."""
        self._scores[order] = None if score is None or np.isnan(score).any() else score
        if order.seed == 0:
            self._fits.pop(order.rung, None)

    def winner(self) -> int | None:
        """Return the best setting so far, or None if no trial has reached the end."""
        leaders = self._by_mean_score(self._ranking(self._last_rung), n_seeds=1)
        for seed in range(1, self.plan.seeds):
            raced = [each for each in leaders if Order(each, seed, self._last_rung) in self._scores]
            # A round that was cut short counts only if the leader has run in it.
            if not raced or raced[0] != leaders[0]:
                break
            leaders = self._by_mean_score(raced, n_seeds=seed + 1)
        return leaders[0] if leaders else None

    def _can_afford(self, order: Order) -> bool:
        return self.spent + self.plan.cost(order) <= self.plan.runs + _ROUNDING

    # The trials.

    def _next_trial_order(self) -> Order | None:
        n_trials, started = min(self.plan.n_trials, len(self._points)), self._sent[0]
        is_spreading = len(started) < _SPREAD_SHARE * n_trials
        if not is_spreading:
            for rung in reversed(range(self._last_rung)):
                order = self._promotion(rung, is_closed=len(started) >= n_trials)
                if order and self._can_afford(order):
                    return order
        if len(started) >= n_trials:
            return None
        # Of equal values `argmax` takes the first.
        promise = np.zeros(len(self._points)) if is_spreading else self._predictions()
        promise[started] = -np.inf
        order = Order(int(promise.argmax()), 0, 0)
        return order if self._can_afford(order) else None

    def _promotion(self, rung: int, is_closed: bool) -> Order | None:
        """Return the order for the best trial that is paused at a rung, if one may go on."""
        promoted, scores = self._sent[rung + 1], self._scores
        arrived = [each for each in self._sent[rung] if Order(each, 0, rung) in scores]
        paused = {each for each in arrived if scores[Order(each, 0, rung)]}.difference(promoted)
        if self._incumbent in paused:
            return Order(self._incumbent, 0, rung + 1)
        if not paused:
            return None
        has_room = len(promoted) < len(arrived) // self.plan.reduction
        if is_closed and not self._is_waiting_for_trials(rung):
            # The best trial goes on even if it came last. So do enough others to be the finalists.
            failed = {order.setting for order, score in scores.items() if not (score or order.seed)}
            n_finalists = self.plan.finalists or (2 if self.plan.has_race else 1)
            best = next(each for each in self._ranking(rung) if each not in failed)
            has_room |= best in paused or len(set(promoted) - failed) < n_finalists
        if not has_room:
            return None
        return Order(next(each for each in self._ranking(rung) if each in paused), 0, rung + 1)

    def _is_waiting_for_trials(self, rung: int) -> bool:
        """Return whether a trial is on its way to this rung, or to an earlier one."""
        pending = self._orders - self._scores.keys()
        return any(order.seed == 0 and order.rung <= rung for order in pending)

    def _ranking(self, rung: int) -> list[int]:
        """Return the trials that have a score at a rung, best first.

        The scores of similar settings count too, which evens out the luck of a single run. But the
        highest score stays first, since a task may have little noise and a sharp optimum.
        """
        fit = self._fit(rung)
        merits = fit.normal_scores + _MODEL_WEIGHT * self._predictions()[fit.settings]
        is_highest = fit.normal_scores == fit.normal_scores.max(initial=-np.inf)
        best_first = (fit.settings[index] for index in np.lexsort((-merits, ~is_highest)))
        return [each for each in best_first if self._scores[Order(each, 0, rung)]]

    # The model.

    def _predictions(self) -> np.ndarray:
        """Return how good each setting is expected to be: the mean over the rungs' models."""
        return np.mean([self._fit(rung).predictions for rung in range(self._last_rung + 1)], axis=0)

    def _fit(self, rung: int) -> "_Fit":
        if rung not in self._fits:
            orders = (Order(setting, 0, rung) for setting in sorted(self._sent[rung]))
            scores = {
                order.setting: self._scores[order] for order in orders if order in self._scores
            }
            settings, normal_scores = list(scores), _normal_scores(list(scores.values()))
            # How bad the worse half is says nothing about where the best settings are.
            targets, predictions = np.maximum(normal_scores, 0), np.zeros(len(self._points))
            if targets.any():
                targets = (targets - targets.mean()) / targets.std()
                kernel = np.array([self._similarity(setting) for setting in settings])
                noisy = kernel[:, settings] + _NOISE * np.eye(len(settings))
                predictions = np.linalg.solve(noisy, targets) @ kernel
            self._fits[rung] = _Fit(settings, normal_scores, predictions)
        return self._fits[rung]

    def _similarity(self, setting: int) -> np.ndarray:
        """Return the kernel between a setting and all others.

        It is a mean over the keys, so each key adds an effect of its own. A few dozen noisy scores
        are too few to learn how keys interact.
        """
        if setting not in self._similarities:
            distances = (self._points - self._points[setting]) / _LENGTH_SCALE
            self._similarities[setting] = np.exp(-0.5 * distances**2).mean(axis=1)
        return self._similarities[setting]

    # The race.

    def _next_race_order(self) -> Order | None:
        """Go through the race as far as its scores are known, and return what it lacks there.

        A round gives all its settings the same new seed, so one with easy episodes favours none.
        """
        if self._is_waiting_for_trials(self._last_rung):
            return None
        leaders = self._ranking(self._last_rung)
        if self._incumbent is not None and self._incumbent in leaders[2:]:
            leaders.remove(self._incumbent)
            leaders.insert(1, self._incumbent)
        trial_orders = (order for order in self._orders if order.seed == 0)
        runs_left = self.plan.race_runs(math.fsum(map(self.plan.cost, trial_orders)))
        for seed in range(1, self.plan.seeds):
            # Each round takes half of the runs that are left.
            size = (self.plan.finalists if seed == 1 else None) or max(np.ceil(runs_left / 2), 2)
            if (size := int(min(size, runs_left, len(leaders)))) < 2:
                break
            leaders, runs_left = leaders[:size], runs_left - size
            orders = [Order(setting, seed, self._last_rung) for setting in leaders]
            if any(order not in self._scores for order in orders):
                new = (order for order in orders if order not in self._orders)
                return next(filter(self._can_afford, new), None)
            leaders = self._by_mean_score(leaders, n_seeds=seed + 1)
        return None

    def _by_mean_score(self, settings: list[int], n_seeds: int) -> list[int]:
        """Sort settings by how few of their runs have failed, and then by their mean score."""

        def merit(setting: int) -> tuple[int, Score]:
            told = (self._scores[Order(setting, seed, self._last_rung)] for seed in range(n_seeds))
            scores = [score for score in told if score]
            return len(scores), smoothed(scores)

        return sorted(settings, key=merit, reverse=True)


class _Fit(NamedTuple):
    """The model of the scores at one rung."""

    settings: list[int]  # those that have reached the rung, or have failed on their way to it
    normal_scores: np.ndarray  # of those settings
    predictions: np.ndarray  # for all settings


def _normal_scores(scores: list[Score | None]) -> np.ndarray:
    """Replace each score by the standard normal quantile of its rank. A failure ranks last.

    So the search does not depend on the scale of the rewards, or on how far off a diverged run is.
    """
    return ndtri(_rank_quantiles([score or () for score in scores]))


def _column_quantiles(settings: np.ndarray) -> np.ndarray:
    """Replace each number by its quantile in its column, and NaN by the middle."""
    points = np.full(settings.shape, 0.5)
    for column, quantiles in zip(settings.T, points.T, strict=True):
        is_known = ~np.isnan(column)
        quantiles[is_known] = _rank_quantiles(column[is_known].tolist())
    return points


def _rank_quantiles(values: Sequence[Any]) -> np.ndarray:
    """Return the share of the values that lie below each one. Equal values count half."""
    ranked = sorted(values)
    places = [bisect.bisect_left(ranked, x) + bisect.bisect_right(ranked, x) for x in values]
    return np.array(places) / (2 * len(values) or 1)
