"""What a search trains next: new trials, promotions to the next rung, and then fresh seeds.

Promotions follow asynchronous successive halving (ASHA; Li et al., 2020). A rung is a step at
which trials are evaluated and compared. The best `1 / tune.reduction` of them train on to the next.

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
from rlx.config.rules import MOST_JOBS
from rlx.config.words import key_of
from rlx.errors import InputError, RlxError
from rlx.launch.creation import refuse_if_taken
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.logs import read_evaluations
from rlx.runs.record import IncidentKind, RunRecord, RunState
from rlx.runs.run import Run
from rlx.runs.sweep import (
    FreshRun,
    Job,
    Score,
    SearchRecord,
    SweepRecord,
    Trial,
    count_capped_episodes,
    write_sweep,
)
from rlx.sweeps.jobs import Failure, is_taken, prepare_run
from rlx.sweeps.search_space import sample_trial
from rlx.sweeps.view import JobState, Progress

# See `_near_misses`.
_NEAR_MISS_FRACTION = 0.05
# How often the elapsed time is saved while nothing else changes.
_SAVE_SECONDS = 10.0

log = logging.getLogger(__name__)

Entry = Trial | FreshRun


def rung_steps(total_timesteps: int, rungs: int, reduction: int) -> list[int]:
    """Return the step of each rung. Each is `reduction` times the one before."""
    return sorted({math.ceil(total_timesteps / reduction**power) for power in range(rungs)})


def next_promotion(search: SearchRecord, is_closed: bool) -> Trial | None:
    """Return a paused trial that should train on to its next rung, if there is one.

    `is_closed` says that no new trial will start. Enough trials are then promoted to give the
    search its `tune.finalists`.
    """
    rungs = range(len(search.rungs) - 1)
    for rung in reversed(rungs):
        ranking = _ranking(search, rung)
        quota = _count_arrivals(search, rung) // search.tune.reduction
        if trial := _first_paused(ranking[:quota] + _near_misses(search, rung, quota), rung):
            return trial
    if not is_closed:
        return None
    for rung in rungs:
        if any(trial.is_pending and trial.rung <= rung for trial in search.trials):
            return None  # That trial may still become one of the best.
        if trial := _first_paused(_ranking(search, rung)[: search.tune.finalists], rung):
            return trial
    return None


def _count_arrivals(search: SearchRecord, rung: int) -> int:
    """Count the trials that have reached a rung, or have failed on their way to it."""
    return sum(
        len(trial.scores) > rung or (trial.rung == rung and bool(trial.failure))
        for trial in search.trials
    )


def _ranking(search: SearchRecord, rung: int) -> list[Trial]:
    """Return the trials with a score at a rung, best first, without those that failed later."""
    scored = [trial for trial in search.trials if len(trial.scores) > rung and not trial.failure]
    return sorted(scored, key=lambda trial: search.score_key(trial.scores[rung]), reverse=True)


def _first_paused(trials: list[Trial], rung: int) -> Trial | None:
    return next((trial for trial in trials if trial.rung == rung), None)


def _near_misses(search: SearchRecord, rung: int, quota: int) -> list[Trial]:
    """Return the trials that miss a rung's cut-off, but whose scores are close to it.

    Until a task shows progress, all trials score about the same and chance would choose. So a trial
    also goes on if `score >= cutoff - 0.05 * (best - cutoff)`, where `best` is the best score of
    the whole search. This must hold for both the tuned score and the mean return.
    """
    ranking = _ranking(search, rung)
    if not 0 < quota < len(ranking) or search.is_out_of_time(search.elapsed):
        return []
    all_scores = [search.score_key(score) for trial in search.trials for score in trial.scores]
    bests = [max(column) for column in zip(*all_scores, strict=True)]
    cutoffs = search.score_key(ranking[quota - 1].scores[rung])

    def is_close(trial: Trial) -> bool:
        scores = search.score_key(trial.scores[rung])
        return all(
            score >= cutoff - _NEAR_MISS_FRACTION * (best - cutoff)
            for score, cutoff, best in zip(scores, cutoffs, bests, strict=True)
        )

    return list(filter(is_close, ranking[quota:]))


def _estimate_steps_left(search: SearchRecord, total_trials: int) -> float:
    """Estimate the steps still to train, if the search ends with `total_trials` trials."""
    tune, steps = search.tune, 0.0
    for rung, (start, end) in enumerate(zip([0, *search.rungs], search.rungs, strict=False)):
        sent = sum(trial.rung >= rung for trial in search.trials)
        expected = max(
            total_trials // tune.reduction**rung, min(tune.finalists, total_trials), sent
        )
        steps += (expected - _count_arrivals(search, rung)) * (end - start)
    fresh_ended = sum(not run.is_pending for run in search.fresh)
    return steps + max((tune.finalists + 1) * tune.seeds - fresh_ended, 0) * search.rungs[-1]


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
        self._running: dict[RunFolder, Entry] = {}
        self._retried: set[RunFolder] = set()
        self._saved_at = time.monotonic()

    def next_run(self) -> RunFolder | None:
        while entry := self._next_entry():
            self.save()
            if run := self._prepare(entry):
                self._running[run] = entry
                return run
            self.save()
            log.info("%s", self._describe_result(entry))
        return None

    def on_end(self, run: RunFolder, failure: Failure | None) -> str:
        entry, opened = self._running.pop(run), Run.try_open(run.path)
        if not (opened and self._collect_score(entry, opened)):
            cause = _recorded_failure(opened.record) if opened else None
            was_cut_short = not cause and (failure is None or failure.was_killed)
            if was_cut_short and run not in self._retried:
                self._retried.add(run)
                return f"{_name(entry)} was cut short, and goes on from its checkpoint."
            entry.failure = cause or (failure.message if failure else "was stopped")
        self.save()
        return self._describe_result(entry)

    def progress(self) -> Progress:
        search, tune = self._search, self._search.tune
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()
        done = len(search.finished_trials()) + sum(bool(run.scores) for run in search.fresh)
        failed = sum(bool(entry.failure) for entry in self._entries)
        pending = sum(entry.is_pending for entry in self._entries)
        counts = {
            JobState.DONE: done,
            JobState.PAUSED: len(self._entries) - done - failed - pending,
            JobState.RUNNING: len(self._running),
            JobState.FAILED: failed,
        }
        if len(search.rungs) == 1:
            del counts[JobState.PAUSED]
        total_trials, seconds_left = len(search.trials), 0.0
        if not self._is_closed and tune.minutes:
            seconds_left = max(60 * tune.minutes - self._elapsed, 0.0)
        elif not self._is_closed and tune.trials:
            total_trials = tune.trials
        return Progress(counts, _estimate_steps_left(search, total_trials), seconds_left)

    def save(self) -> None:
        """Write sweep.json, with the elapsed time brought up to date."""
        self._search.elapsed, self._saved_at = self._elapsed, time.monotonic()
        write_sweep(self._sweep, self._record)

    @property
    def _entries(self) -> list[Entry]:
        return [*self._search.trials, *self._search.fresh]

    @property
    def _elapsed(self) -> float:
        return self._search.elapsed + time.monotonic() - self._saved_at

    @property
    def _is_closed(self) -> bool:
        """Whether the budget for new trials is used up. A search has at least one trial."""
        count = len(self._search.trials)
        is_out_of_time = count > 0 and self._search.is_out_of_time(self._elapsed)
        return is_out_of_time or count >= (self._search.tune.trials or MOST_JOBS)

    def _next_entry(self) -> Entry | None:
        """Choose what trains next. Work that was decided on earlier comes first."""
        for entry in self._entries:
            if entry.is_pending and not any(entry is other for other in self._running.values()):
                return entry
        is_closed = self._is_closed
        if trial := next_promotion(self._search, is_closed):
            trial.rung += 1
            return trial
        return self._add_fresh_run() if is_closed else self._add_trial()

    def _add_trial(self) -> Trial:
        search, trial = self._search, sample_trial(self._search)
        number = sum(other.folder is not None for other in search.trials)
        search.trials.append(trial)
        try:
            trial.folder = self._add_job([*search.fixed, *search.pinned, *trial.overrides], number)
        except InputError as error:
            trial.failure = " ".join(str(error).split())
        return trial

    def _add_fresh_run(self) -> FreshRun | None:
        """Add the next missing run of the defaults or of a finalist on a fresh seed."""
        search = self._search
        if not search.finished_trials():
            return None
        # The defaults need not wait until the finalists are known.
        candidates: dict[str | None, list[str]] = {None: []}
        if not any(trial.is_pending for trial in search.trials):
            candidates |= {trial.folder: trial.overrides for trial in search.finalists()}
        existing = {(run.trial, run.seed) for run in search.fresh}
        shared = [word for word in [*search.fixed, *search.pinned] if key_of(word) != "seed"]
        for offset in range(1, search.tune.seeds + 1):
            seed = (search.config["seed"] + offset) % 2**31
            for name, overrides in candidates.items():
                if (name, seed) not in existing:
                    folder = f"seeds/{name or 'defaults'}/{seed}"
                    self._add_job([*shared, *overrides, f"seed={seed}"], 0, folder)
                    search.fresh.append(FreshRun(trial=name, seed=seed, folder=folder))
                    return search.fresh[-1]
        return None

    def _add_job(self, overrides: list[str], number: int, folder: str | None = None) -> str:
        """Add a job to the record, and return its folder."""
        job = self._plan_job(overrides, number)
        job = dataclasses.replace(job, folder=folder or job.folder)
        refuse_if_taken(RunFolder(self._sweep.path / job.folder))
        self._record.jobs.append(job)
        return job.folder

    def _prepare(self, entry: Entry) -> RunFolder | None:
        """Make an entry's run ready to train. Return None if its result is known already."""
        if entry.folder is None:
            return None
        job = next(job for job in self._record.jobs if job.folder == entry.folder)
        try:
            run = prepare_run(self._sweep, self._record, job)
            if self._collect_score(entry, run):
                return None
            if run.record.state != RunState.FINISHED and not is_taken(run):
                target = self._target_step(entry)
                pause_at = target if target < self._search.rungs[-1] else None
                with run.lock():
                    run.update(state=RunState.INTERRUPTED, pause_at=pause_at)
        except RlxError as error:
            entry.failure = str(error)
            return None
        return RunFolder(run.path)

    def _target_step(self, entry: Entry) -> int:
        return self._search.rungs[entry.rung if isinstance(entry, Trial) else -1]

    def _collect_score(self, entry: Entry, run: Run) -> bool:
        """Add the run's score at its target step to the entry. Return False if it has none."""
        if run.record.state not in (RunState.PAUSED, RunState.FINISHED):
            return False
        target = self._target_step(entry)
        if run.record.finish_reason:  # A run that has finished early keeps its last score.
            target = min(target, run.record.timesteps)
        for evaluation in read_evaluations(run):
            if evaluation.step >= target:
                success_rate = evaluation.success_rate or 0.0
                value = success_rate if self._search.tunes_success else evaluation.mean
                entry.scores.append(Score(evaluation.step, value, evaluation.mean))
                return True
        return False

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
    if isinstance(entry, FreshRun):
        settings = f"trial {entry.trial}" if entry.trial else "the defaults"
        return f"Seed {entry.seed} of {settings}"
    return f"Trial {entry.folder}" if entry.folder else f"A trial with {' '.join(entry.overrides)}"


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
