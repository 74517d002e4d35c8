"""The decisions of a search, on made-up scores."""

import collections
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlx.sweeps.scheduler import Order, Plan, Scheduler

REPLAY = Path(__file__).parents[2] / "benchmarks/tuning_replay.py"
SEEDED = {"derandomize": True, "deadline": None, "database": None}
POINTS = np.random.default_rng(0).random((100, 3))


def search(scheduler, score, parallel=1, rng=None):
    """Carry out all orders, which end in a random order. Return them with their scores."""
    running, told = [], {}
    while True:
        while len(running) < parallel and (order := scheduler.ask()):
            running.append(order)
        if not running:
            return told
        order = running.pop(rng.randrange(len(running)) if rng else 0)
        assert order not in told
        told[order] = score(order)
        scheduler.tell(order, told[order])


def peak(order):
    return (-abs(POINTS[order.setting, 0] - 0.7),)


@settings(max_examples=60, **SEEDED)
@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 3), st.integers(0, 999))
def test_a_search_keeps_to_its_runs_and_to_the_order_of_its_stages(runs, parallel, n_rungs, seed):
    rng, rungs = random.Random(seed), [0.25, 0.5, 1][-n_rungs:]
    scheduler = Scheduler(Plan(rungs, 2, runs), POINTS)
    failure_rate = rng.choice([0, 0.2])
    told = search(
        scheduler,
        lambda _: (rng.random(),) if rng.random() >= failure_rate else None,
        parallel,
        rng,
    )
    reached = {(order.setting, order.seed): rungs[order.rung] for order in sorted(told)}
    assert sum(reached.values()) <= runs
    for setting, seed, rung in told:
        if seed or rung:  # It follows an order that has succeeded.
            assert told[Order(setting, 0, rung if seed else rung - 1)]
    if not failure_rate:
        assert told[Order(scheduler.winner(), 0, n_rungs - 1)]
        assert sum(reached.values()) > min(0.8 * runs - 1, 0.75 * len(POINTS))


def test_half_of_the_trials_go_on_and_the_race_halves_its_runs():
    told = search(Scheduler(Plan([0.5, 1], 2, runs=50), POINTS), peak)
    counts = collections.Counter((order.seed, order.rung) for order in told)
    assert counts == {(0, 0): 53, (0, 1): 26, (1, 1): 5, (2, 1): 3, (3, 1): 2}


def test_a_scheduler_that_is_told_the_same_in_any_order_answers_the_same():
    rng, plan = random.Random(0), Plan([0.5, 1], 2, runs=12)
    told = list(search(Scheduler(plan, POINTS), lambda _: (rng.randrange(4),)).items())
    for count, (expected, _) in enumerate(told):
        resumed = Scheduler(plan, POINTS)
        for order, score in rng.sample(told[:count], count):
            resumed.start(order)
            resumed.tell(order, score)
        assert resumed.ask() == expected


def test_later_trials_are_near_the_best_so_far():
    scheduler = Scheduler(Plan([0.5, 1], 2, trials=24), POINTS)
    misses = [-score[0] for order, score in search(scheduler, peak).items() if order.rung == 0]
    assert np.mean(misses[-8:]) < np.mean(misses[:8]) / 2
    assert -peak(Order(scheduler.winner(), 0, 0))[0] == min(misses)


def test_the_race_unmasks_a_lucky_seed_and_is_not_swayed_by_a_hard_one():
    def score(order):
        quality = [5, 9, 1, 0][order.setting] if order.seed else [12, 9, 1, 0][order.setting]
        return (quality - 100 * (order.seed == 1),)

    scheduler = Scheduler(Plan([1], 2, runs=12), POINTS[:4])
    search(scheduler, score)
    assert scheduler.winner() == 1


def test_the_winner_rests_on_the_race_even_if_the_budget_has_shrunk_since():
    told = search(
        Scheduler(Plan([1], 2, runs=8), POINTS[:2]), lambda o: (o.setting * (o.seed - 0.5),)
    )
    shrunk = Scheduler(Plan([1], 2, runs=1), POINTS[:2])
    for order, score in told.items():
        shrunk.start(order)
        shrunk.tell(order, score)
    assert (shrunk.ask(), shrunk.winner()) == (None, 1)


def test_a_finalist_that_fails_on_a_seed_loses():
    scheduler = Scheduler(Plan([1], 2, trials=2, finalists=2), POINTS)
    search(scheduler, lambda order: None if order[:2] == (0, 1) else (9 - order.setting,))
    assert scheduler.winner() == 1


@pytest.mark.parametrize("seeds", [1, 6])
def test_the_return_settles_equal_success_rates_at_every_stage(seeds):
    scheduler = Scheduler(Plan([0.5, 1], 2, runs=20, seeds=seeds), POINTS)
    by_return = search(scheduler, peak)
    tied = Scheduler(scheduler.plan, POINTS)
    assert list(search(tied, lambda order: (1.0, *peak(order)))) == list(by_return)
    assert tied.winner() == scheduler.winner()


def test_the_incumbent_reaches_the_end_and_races_despite_a_bad_first_seed():
    def score(order):
        return (-9 if order.seed == 0 else 20,) if order.setting == 0 else peak(order)

    scheduler = Scheduler(Plan([0.5, 1], 2, runs=20), POINTS, incumbent=0)
    search(scheduler, score)
    assert scheduler.winner() == 0


def test_the_replay_finds_the_scheduler_ahead_on_noisy_curves(tmp_path):
    rng = np.random.default_rng(1)
    points = rng.random((128, 4))
    quality = -np.abs(points[:, 0] - 0.7) - np.abs(points[:, 1] - 0.2)
    scores = quality[:, None, None] * np.linspace(0.1, 1, 10) + rng.normal(0, 0.3, (128, 10, 10))
    scores[5], points[::2, 3] = np.nan, np.nan
    np.savez(tmp_path / "made.npz", scores=scores, settings=points)
    command = [sys.executable, REPLAY, tmp_path, "--runs", "20", "--repeats", "30"]
    result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert 0.2 < result["plain"] < result["rlx"] - 0.05 < 0.9
