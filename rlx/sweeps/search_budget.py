"""The budget of a search: sharing it out among the stages, and keeping each run within it."""

import math
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from rlx.analysis.text import counted
from rlx.config.algorithms import OffPolicyConfig, OnPolicyConfig
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.sweeps import DEFAULT_SEEDS
from rlx.config.words import key_of
from rlx.errors import InputError
from rlx.runs.sweep import Job, SearchRecord
from rlx.sweeps.scheduler import Plan

# Unless `tune.seeds` is set, the verdict gets a seed for every so many runs of the budget.
_RUNS_PER_SEED = 5
# The share of the time left that a search plans to fill, since its runs differ in speed.
_TIME_SHARE = 0.95


def rung_steps(total_timesteps: int, rungs: int, reduction: int) -> list[int]:
    """Return the step of each rung. Each is `reduction` times the one before."""
    return sorted({math.ceil(total_timesteps / reduction**power) for power in range(rungs)})


class Budget(NamedTuple):
    """What a search may spend."""

    plan: Plan  # on choosing the winner
    seeds: int  # on the verdict, for the winner and for the defaults each

    @property
    def race_runs(self) -> float:
        """The most runs that the race will have."""
        return self.plan.race_runs(self.plan.n_trials * self.plan.trial_cost)

    @property
    def total_runs(self) -> float:
        """The expected cost of the whole search, in full runs."""
        return self.plan.n_trials * self.plan.trial_cost + self.race_runs + 2 * self.seeds


def budget_of(search: SearchRecord, runs_in_time: float = math.inf) -> Budget:
    """Return a search's budget, if `tune.minutes` leaves time for `runs_in_time` runs in all."""
    tune = search.tune
    runs, seeds = min(tune.runs or math.inf, runs_in_time), tune.seeds
    if seeds is None:
        seeds = int(min(DEFAULT_SEEDS, max(runs, 0) / _RUNS_PER_SEED))
    # A resume with a larger budget may choose another winner, which then needs runs of its own.
    earlier = sum(run.trial not in (None, search.winner) for run in search.fresh)
    # Steps past a rung leave fewer for further trials, but one trial has to reach the end.
    excess = sum(entry.excess_steps for entry in search.entries) if search.finished_trials() else 0
    plan = Plan(
        rungs=[step / search.rungs[-1] for step in search.rungs],
        reduction=tune.reduction,
        runs=runs - 2 * seeds - earlier - excess / search.rungs[-1],
        trials=tune.trials,
        finalists=tune.finalists,
        seeds=1 if tune.seeds == 0 else Plan.seeds,
    )
    return Budget(plan, seeds)


def check_budget(search: SearchRecord) -> None:
    """Raise InputError if the verdict would leave no run for a trial."""
    tune = search.tune
    if tune.runs and tune.seeds and tune.runs <= 2 * tune.seeds:
        raise InputError(
            f"tune.seeds={tune.seeds} takes {2 * tune.seeds} runs for the verdict, and leaves none "
            f"of tune.runs={tune.runs} for trials. Raise tune.runs, or leave out tune.seeds."
        )


def describe_budget(search: SearchRecord, n_settings: int) -> list[str]:
    """Return the lines that give the plan and its cost. The space has `n_settings` or more."""
    tune, budget, steps = search.tune, budget_of(search), search.rungs[-1]
    plan, is_counted = budget.plan, bool(tune.runs or tune.trials)
    trials = counted(int(min(plan.n_trials, n_settings)), "trial") if is_counted else "trials"
    stages = [f"{trials} to {search.rungs[0]:,} steps"]
    stages += [f"the best 1 in {tune.reduction} on to {step:,}" for step in search.rungs[1:]]
    if plan.has_race and not is_counted:
        stages.append("the best on further seeds, to choose the winner")
    elif plan.has_race and budget.race_runs > 1:
        stages.append(f"up to {budget.race_runs:.0f} runs on further seeds, to choose the winner")
    if budget.seeds:
        stages.append(f"the winner and the defaults on {counted(budget.seeds, 'fresh seed')}")
    limits = [f"at most {tune.minutes:g} minutes"] if tune.minutes else []
    if is_counted:
        runs, word = math.ceil(round(budget.total_runs, 6)), "about"
        if tune.runs and (not tune.trials or runs >= tune.runs):
            runs = tune.runs
            word = "at most" if _known_steps_per_update(parse_config(search.config)) else "about"
        limits.append(f"{word} {runs * steps:,} steps, which is {counted(runs, 'full run')}")
    return [f"Plan: {'; then '.join(stages)}.", f"Cost: {', and '.join(limits)}."]


class Pace:
    """How long a search's jobs take, which turns `tune.minutes` into a number of runs."""

    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        self._started_at: dict[Hashable, float] = {}
        self._seconds = self._runs = 0.0  # of the jobs that have ended with a result

    def start(self, job: Hashable) -> None:
        """Note that a job starts."""
        self._started_at[job] = time.monotonic()

    def end(self, job: Hashable, runs: float | None) -> None:
        """Note that a job has ended, after a share `runs` of a full run, or None if it failed."""
        seconds = time.monotonic() - self._started_at.pop(job)
        if runs:
            self._seconds, self._runs = self._seconds + seconds, self._runs + runs

    def seconds_per_run(self, if_unknown: float) -> float:
        """Return how long a full run takes."""
        return self._seconds / self._runs if self._runs else if_unknown

    def runs_in(self, seconds: float, earlier_seconds_per_run: float) -> float:
        """Return how many full runs can end within some time, counting those under way.

        Until a job has ended, the search's pace before a resume counts, over all its jobs at once.
        """
        now = time.monotonic()
        work = _TIME_SHARE * seconds * self._parallel + sum(
            now - at for at in self._started_at.values()
        )
        # At the end of each stage, the other workers wait for the last run.
        waiting = self._parallel - 1
        return work / self.seconds_per_run(earlier_seconds_per_run * self._parallel) - waiting


def steps_per_update(config: TrainConfig) -> int:
    """Return the steps from one update to the next, or 1 if they depend on the episodes."""
    return _known_steps_per_update(config) or 1


def _known_steps_per_update(config: TrainConfig) -> int | None:
    algo, copies = config.algo, config.n_envs * config.hardware.world_size
    if isinstance(algo, OnPolicyConfig):
        return algo.n_steps * copies
    if isinstance(algo, OffPolicyConfig):
        count, unit = (
            algo.train_freq if isinstance(algo.train_freq, tuple) else (algo.train_freq, "step")
        )
        return count * copies if unit == "step" else None
    return None


def check_update_fits(config: TrainConfig, steps: int, subject: str) -> None:
    """Raise InputError if a run could not make one update before it is compared, at `steps`."""
    if (update := steps_per_update(config)) > steps:
        raise InputError(
            f"One update of {subject} takes {update:,} steps, and the comparison is at {steps:,}. "
            "Raise total_timesteps, or set a lower algo.n_steps or n_envs."
        )


def plan_within_budget(plan_job: Callable[[list[str]], Job], overrides: list[str]) -> Job:
    """Plan a job whose `total_timesteps` is a whole number of updates, and no more than was given.

    A run ends only after an update. One with a long rollout would otherwise train further than the
    others, and could win by that alone.
    """
    while True:
        job = plan_job(overrides)
        config = parse_config(job.config)
        total, update = config.total_timesteps, steps_per_update(config)
        if total % update == 0 or total < update:
            return job
        # The recipe follows the budget, so the job is planned anew.
        others = [word for word in overrides if key_of(word) != "total_timesteps"]
        overrides = [*others, f"total_timesteps={total - total % update}"]
