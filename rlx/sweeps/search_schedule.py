"""Carrying out a search: the scheduler's orders, and then the runs that the verdict rests on.

Each decision is saved to sweep.json before it is carried out, and each score is read from the run's
own folder. So a search that is killed at any moment resumes with no score lost or counted twice.
"""

import dataclasses
import logging
import math
import re
import time
from collections.abc import Callable

from rlx.analysis.text import format_score, marked_cut
from rlx.config.schema import parse_config
from rlx.config.words import key_of
from rlx.errors import InputError, RlxError
from rlx.launch.creation import refuse_if_taken
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.logs import Evaluation, read_evaluations
from rlx.runs.record import IncidentKind, RunRecord, RunState
from rlx.runs.run import Run
from rlx.runs.sweep import (
    Job,
    Score,
    SeedRun,
    SweepRecord,
    Trial,
    count_capped_episodes,
    is_in_window,
    write_sweep,
)
from rlx.sweeps.jobs import Failure, is_taken, prepare_run
from rlx.sweeps.scheduler import Order, Scheduler, smoothed
from rlx.sweeps.search_budget import Budget, Pace, budget_of, check_update_fits, steps_per_update
from rlx.sweeps.search_space import Params, Space
from rlx.sweeps.view import JobState, Progress

# The scheduler chooses among at least this many settings, and this many for each trial so far.
_MIN_CANDIDATES, _CANDIDATES_PER_TRIAL = 256, 2
# The race's seeds start this far above the search's own, and so never meet the verdict's.
_RACE_SEED_OFFSET = 1_000_000
# rlx cannot tell how long some updates are, such as those of ARS. An evaluation still counts if it
# is this share of the steps late.
_LATENESS = 0.01
# How often the elapsed time is saved while nothing else changes.
_SAVE_SECONDS = 10.0
# Of `tune.minutes`, for stopping the jobs and announcing the winner.
_CLOSING_SECONDS = 2.0

log = logging.getLogger(__name__)

Entry = Trial | SeedRun


class SearchSchedule:
    """The `Schedule` of a search. It keeps sweep.json up to date as runs start and end."""

    def __init__(
        self,
        sweep: SweepFolder,
        record: SweepRecord,
        plan_job: Callable[[list[str], int], Job],
    ) -> None:
        """`plan_job` makes the job for a list of overrides and a job number."""
        assert record.search is not None
        self._sweep, self._record, self._search = sweep, record, record.search
        self._plan_job = plan_job
        self._space = Space(self._search.space)
        self._spreads: dict[int, list[Params]] = {}
        self._running: dict[RunFolder, Entry] = {}
        self._retried: set[RunFolder] = set()
        self._pace = Pace(record.parallel)
        self._saved_at = time.monotonic()

    def next_run(self) -> RunFolder | None:
        while not self.is_out_of_time() and (entry := self._next_entry()):
            self.save()
            if run := self._prepare(entry):
                self._running[run] = entry
                self._pace.start(run)
                return run
            self.save()
            log.info("%s", self._describe_result(entry))
        return None

    def on_end(self, run: RunFolder, failure: Failure | None) -> str:
        entry, opened = self._running.pop(run), Run.try_open(run.path)
        has_result = opened is not None and self._collect_score(entry, opened)
        self._pace.end(run, self._cost(entry) if has_result else None)
        if not has_result:
            cause = _recorded_failure(opened.record) if opened else None
            was_cut_short = not cause and (failure is None or failure.was_killed)
            if was_cut_short and run not in self._retried:
                self._retried.add(run)
                return f"{_name(entry)} was cut short, and goes on from its checkpoint."
            entry.failure = cause or (failure.message if failure else "was stopped")
        self.save()
        return self._describe_result(entry)

    def is_out_of_time(self) -> bool:
        return self._seconds_left <= 0

    def progress(self) -> Progress:
        search = self._search
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()
        whole_runs = [*search.race, *search.fresh]
        done = len(search.finished_trials()) + sum(bool(run.scores) for run in whole_runs)
        failed = sum(bool(entry.failure) for entry in search.entries)
        pending = sum(entry.is_pending for entry in search.entries)
        counts = {
            JobState.DONE: done,
            JobState.PAUSED: len(search.entries) - done - failed - pending,
            JobState.RUNNING: len(self._running),
            JobState.FAILED: failed,
        }
        if len(search.rungs) == 1:
            del counts[JobState.PAUSED]
        if search.tune.minutes and not (search.tune.runs or search.tune.trials):
            return Progress(counts, 0, max(self._seconds_left, 0))
        runs_left = budget_of(search).total_runs - self._runs_ended
        return Progress(counts, max(runs_left, 0) * search.rungs[-1])

    def save(self) -> None:
        """Write sweep.json, with the elapsed time brought up to date."""
        self._search.elapsed, self._saved_at = self._elapsed, time.monotonic()
        write_sweep(self._sweep, self._record)

    def choose_winner(self) -> None:
        """Take the best trial so far as the winner, unless one is chosen or none has finished."""
        search = self._search
        if search.winner is None and search.trials:
            best = self._scheduler(self._budget(), self._settings()).winner()
            search.winner = None if best is None else search.trials[best].folder

    # The budget.

    @property
    def _elapsed(self) -> float:
        return self._search.elapsed + time.monotonic() - self._saved_at

    @property
    def _seconds_left(self) -> float:
        return 60 * (self._search.tune.minutes or math.inf) - self._elapsed - _CLOSING_SECONDS

    @property
    def _runs_ended(self) -> float:
        """What the jobs that have ended have cost, in full runs."""
        steps = sum(entry.scores[-1].step for entry in self._search.entries if entry.scores)
        return steps / self._search.rungs[-1]

    def _cost(self, entry: Entry) -> float:
        """Return the share of a full run that an entry's latest job trains."""
        if isinstance(entry, SeedRun):
            return 1.0
        return budget_of(self._search).plan.cost(Order(0, 0, entry.rung))

    def _budget(self) -> Budget:
        """Return the budget, with the time that is left counted in runs."""
        search, ended = self._search, self._runs_ended
        if not (search.tune.minutes and ended):
            return budget_of(search)
        runs = ended + self._pace.runs_in(self._seconds_left, self._elapsed / ended)
        budget = budget_of(search, runs)
        if search.finished_trials():
            return budget
        # Until a trial has reached the end, nothing else matters.
        started = sum(search.rungs[trial.rung] for trial in search.trials) / search.rungs[-1]
        least = min(started + 1, budget_of(search).plan.runs)
        plan = dataclasses.replace(budget.plan, runs=max(budget.plan.runs, least))
        return Budget(plan, budget.seeds)

    # Choosing what trains next.

    def _next_entry(self) -> Entry | None:
        """Choose what trains next. Work that was decided on earlier comes first."""
        search, running = self._search, list(map(id, self._running.values()))
        for entry in search.fresh if search.winner else search.entries:
            if entry.is_pending and id(entry) not in running:
                return entry
        budget = self._budget()
        if search.winner is None:
            settings = self._settings()
            if order := self._scheduler(budget, settings).ask():
                return self._carry_out(order, settings[order.setting])
            choosing: list[Entry] = [*search.trials, *search.race]
            if not any(entry.is_pending for entry in choosing):
                self.choose_winner()
        return self._add_fresh_run(budget)

    def _settings(self) -> list[Params]:
        """Return the settings of the trials so far, and then those that may follow."""
        search = self._search
        tried = [trial.params for trial in search.trials]
        count = max(_MIN_CANDIDATES, 2 ** (_CANDIDATES_PER_TRIAL * len(tried)).bit_length())
        if count not in self._spreads:
            self._spreads[count] = self._space.spread(count, search.config["seed"])
        if not tried and (defaults := self._space.find(search.config)):
            return [defaults, *self._spreads[count]]
        return [*tried, *(params for params in self._spreads[count] if params not in tried)]

    def _scheduler(self, budget: Budget, settings: list[Params]) -> Scheduler:
        """Return a scheduler that has been told all that the record holds."""
        search = self._search
        incumbent = 0 if search.trials and search.trials[0].is_defaults else None
        scheduler = Scheduler(budget.plan, self._space.positions(settings), incumbent)

        def replay(order: Order, scores: list[Score], failure: str | None) -> None:
            scheduler.start(order)
            if scores or failure:
                scheduler.tell(order, search.score_key(scores[0]) if scores else None)

        for index, trial in enumerate(search.trials):
            for rung in range(trial.rung + 1):
                replay(Order(index, 0, rung), trial.scores[rung:], trial.failure)
        folders, first_seed = (
            [trial.folder for trial in search.trials],
            self._seed(_RACE_SEED_OFFSET),
        )
        for run in search.race:
            seed = (run.seed - first_seed) % 2**31
            replay(
                Order(folders.index(run.trial), seed, len(search.rungs) - 1),
                run.scores,
                run.failure,
            )
        return scheduler

    def _seed(self, offset: int) -> int:
        return (self._search.config["seed"] + offset) % 2**31

    def _carry_out(self, order: Order, params: Params) -> Entry:
        """Add an order to the record, and return the entry that has to train for it."""
        search = self._search
        if order.setting >= len(search.trials):
            return self._add_trial(params)
        trial = search.trials[order.setting]
        if order.seed == 0:
            trial.rung = order.rung
            return trial
        seed = self._seed(_RACE_SEED_OFFSET + order.seed)
        search.race.append(self._new_seed_run("race", trial, seed))
        return search.race[-1]

    def _add_trial(self, params: Params) -> Trial:
        search = self._search
        is_defaults = not search.trials and params == self._space.find(search.config)
        trial = Trial(params=params, is_defaults=is_defaults)
        number = sum(other.folder is not None for other in search.trials)
        search.trials.append(trial)
        try:
            job = self._plan_job([*search.fixed, *search.pinned, *trial.overrides], number)
            check_update_fits(parse_config(job.config), search.rungs[0], "these settings")
            trial.folder = self._add_job(job)
        except InputError as error:
            trial.failure = " ".join(str(error).split())
        return trial

    def _add_fresh_run(self, budget: Budget) -> SeedRun | None:
        """Add the next missing run of the defaults or of the winner on a fresh seed."""
        search = self._search
        winner = search.trial_in(search.winner) if search.winner else None
        if not search.finished_trials() or (winner and winner.is_defaults):
            return None
        if search.tune.minutes and self._pace.seconds_per_run(0.0) > self._seconds_left:
            return None
        # The defaults need not wait for the winner. Once that is known, any time left is theirs.
        n_seeds = budget_of(search).seeds if winner else budget.seeds
        existing = {(run.trial, run.seed) for run in search.fresh}
        for seed in map(self._seed, range(1, n_seeds + 1)):
            for trial in [None, winner] if winner else [None]:
                if (trial and trial.folder, seed) not in existing:
                    search.fresh.append(self._new_seed_run("seeds", trial, seed))
                    return search.fresh[-1]
        return None

    def _new_seed_run(self, parent: str, trial: Trial | None, seed: int) -> SeedRun:
        """Add the job of a trial's settings, or of the defaults, on another seed."""
        search = self._search
        shared = [word for word in [*search.fixed, *search.pinned] if key_of(word) != "seed"]
        name, overrides = (trial.folder, trial.overrides) if trial else (None, [])
        folder = f"{parent}/{name or 'defaults'}/{seed}"
        job = self._plan_job([*shared, *overrides, f"seed={seed}"], 0)
        self._add_job(dataclasses.replace(job, folder=folder))
        return SeedRun(trial=name, seed=seed, folder=folder)

    def _add_job(self, job: Job) -> str:
        """Add a job to the record, and return its folder."""
        refuse_if_taken(RunFolder(self._sweep.path / job.folder))
        self._record.jobs.append(job)
        return job.folder

    # Runs and their scores.

    def _prepare(self, entry: Entry) -> RunFolder | None:
        """Make an entry's run ready to train. Return None if its result is known already."""
        if entry.folder is None:
            return None
        try:
            run = prepare_run(self._sweep, self._record, self._job_of(entry))
            if self._collect_score(entry, run):
                return None
            if run.record.state != RunState.FINISHED and not is_taken(run):
                with run.lock():
                    run.update(state=RunState.INTERRUPTED, pause_at=self._pause_step(entry))
        except RlxError as error:
            entry.failure = str(error)
            return None
        return RunFolder(run.path)

    def _job_of(self, entry: Entry) -> Job:
        return next(job for job in self._record.jobs if job.folder == entry.folder)

    def _pause_step(self, entry: Entry) -> int | None:
        """Return the step from which an entry's next update would pass its rung, if it has one."""
        if not isinstance(entry, Trial) or entry.rung == len(self._search.rungs) - 1:
            return None
        update = steps_per_update(parse_config(self._job_of(entry).config))
        return max(self._search.rungs[entry.rung] - update + 1, 1)

    def _collect_score(self, entry: Entry, run: Run) -> bool:
        """Give the entry its score or a failure. Return False if the run has not got that far."""
        record, search, pause_step = run.record, self._search, self._pause_step(entry)
        if record.state not in (RunState.PAUSED, RunState.FINISHED):
            return False
        end = pause_step or record.total_timesteps
        if record.finish_reason:  # A run that has finished early keeps its last score.
            end = min(end, record.timesteps)
        evaluations = read_evaluations(run)
        if not any(evaluation.step >= end for evaluation in evaluations):
            return False

        rung = search.rungs[entry.rung if isinstance(entry, Trial) else -1]
        entry.excess_steps = max(record.timesteps - rung, 0)
        # The last evaluation of a run follows its last update, wherever that ends.
        update = steps_per_update(run.config)
        limit = max((1 + _LATENESS) * rung, 0 if pause_step else math.ceil(end / update) * update)
        if not (in_time := [each for each in evaluations if 0 < each.step <= limit]):
            entry.failure = (
                f"it has no evaluation within {rung:,} steps, since each waits for an update. "
                "Raise total_timesteps, or lower eval.every"
            )
            return True
        *earlier, last = in_time
        if record.finish_reason or any(entry is other for other in search.fresh):
            earlier = []
        window = [
            each
            for each in earlier
            if is_in_window(each.step, rung, search.rungs[-1]) and each.episodes == last.episodes
        ]
        entry.scores.append(
            Score(last.step, *smoothed(map(self._value_and_return, [*window, last])))
        )
        return True

    def _value_and_return(self, evaluation: Evaluation) -> tuple[float, float]:
        value = (evaluation.success_rate or 0.0) if self._search.tunes_success else evaluation.mean
        return value, evaluation.mean

    def _describe_result(self, entry: Entry) -> str:
        if entry.failure:
            return f"{_name(entry)} failed: {entry.failure.rstrip('.')}."
        last = entry.scores[-1]
        text = (
            f"{last.value:.0%} success" if self._search.tunes_success else format_score(last.value)
        )
        capped = count_capped_episodes(self._sweep, entry.folder, [last])
        return f"{_name(entry)} scores {marked_cut(text, capped)} at {last.step:,} steps."


def _name(entry: Entry) -> str:
    if isinstance(entry, SeedRun):
        settings = f"trial {entry.trial}" if entry.trial else "the defaults"
        return f"Seed {entry.seed} of {settings}"
    name = f"Trial {entry.folder}" if entry.folder else f"A trial with {' '.join(entry.words)}"
    return f"{name} (the defaults)" if entry.is_defaults else name


def _recorded_failure(record: RunRecord) -> str | None:
    """Return a one-line summary of the error that ended a run, which a retry would meet again."""
    ending_incident = {
        RunState.FAILED: IncidentKind.FAILURE,
        RunState.PAUSED: IncidentKind.EVALUATION_FAILED,
        RunState.FINISHED: IncidentKind.EVALUATION_FAILED,
    }.get(record.state)
    if not record.incidents or record.incidents[-1].kind != ending_incident:
        return None
    first, *rest = record.incidents[-1].message.strip().splitlines() or [
        "an error in its train.log"
    ]
    # In a traceback, the line that names the exception says the most.
    raised = [line for line in rest if re.match(r"[\w.]+(Error|Exception)\b", line)]
    return raised[-1] if raised else first.partition(". ")[0]
