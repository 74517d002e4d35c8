"""The schedule of a search: new trials, promotions, and then the runs on fresh seeds.

Each decision is in sweep.json before it is carried out, and each score is read from its run's own
folder. So a search that is killed at any moment goes on with no score lost or counted twice.
"""

import dataclasses
import logging
import re
import time
from collections.abc import Callable

from rlx.analysis.text import format_score as score_text
from rlx.analysis.text import marked_cut
from rlx.config.limits import MOST_JOBS
from rlx.config.overrides import key_of
from rlx.errors import InputError, RlxError
from rlx.runs.creation import refuse_if_taken
from rlx.runs.evaluations import read_evaluations
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import RunRecord, update_record
from rlx.runs.search import FreshRun, Score, Trial
from rlx.runs.sweep import Job, SweepRecord, write_sweep
from rlx.sweeps.jobs import is_taken, prepare_run, readable_record
from rlx.sweeps.tuning.halving import expected_steps, next_promotion
from rlx.sweeps.tuning.study import Study
from rlx.sweeps.view import Progress

_SAVE_SECONDS = 10.0

log = logging.getLogger(__name__)

Entry = Trial | FreshRun


class SearchSchedule:
    """Decides what a search trains next, and keeps its record."""

    def __init__(
        self,
        sweep: SweepFolder,
        record: SweepRecord,
        study: Study,
        plan_job: Callable[[list[str], int], Job],
        *,
        retries: bool = True,
    ) -> None:
        """With `retries`, a run that is killed goes on once more from its checkpoint."""
        self._sweep, self._record, self._study, self._plan_job = sweep, record, study, plan_job
        self._search, self._retries = study.search, retries
        self._running: dict[RunFolder, Entry] = {}
        self._retried: set[RunFolder] = set()
        self._saved_at = time.monotonic()

    def next_run(self) -> RunFolder | None:
        while entry := self._next_entry():
            if run := self._prepare(entry):
                self._running[run] = entry
                return run
            log.info("%s", self._note(entry))
        return None

    def on_end(self, run: RunFolder, failure: str | None) -> str:
        entry = self._running.pop(run)
        if not self._take_score(entry, run):
            record = readable_record(run)
            cause = record and _recorded_failure(record)
            is_killed = not cause and (failure is None or failure.startswith("was killed"))
            if is_killed and self._retries and run not in self._retried:
                self._retried.add(run)
                return f"{_name(entry)} was cut short, and goes on from its checkpoint."
            entry.failure = cause or failure or "was stopped"
        self._settle(entry)
        return self._note(entry)

    def progress(self) -> Progress:
        search, tune = self._search, self._search.tune
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()
        entries: list[Entry] = [*search.trials, *search.fresh]
        fresh = sum(not each.is_due for each in search.fresh)
        done = len(search.complete_trials()) + sum(bool(each.scores) for each in search.fresh)
        failed = sum(bool(each.failure) for each in entries)
        paused = len(entries) - done - failed - sum(each.is_due for each in entries)
        counts = {"done": done, "paused": paused, "running": len(self._running), "failed": failed}
        if len(search.rungs) == 1:
            del counts["paused"]
        trials = len(search.trials) if self._is_closed or tune["minutes"] else tune["trials"]
        fresh_left = max((tune["finalists"] + 1) * tune["seeds"] - fresh, 0)
        steps = expected_steps(search, trials) + fresh_left * search.rungs[-1]
        seconds = 0.0 if self._is_closed else 60 * (tune["minutes"] or 0) - self._elapsed
        return Progress(counts, steps, max(seconds, 0.0))

    def save(self) -> None:
        """Write the record."""
        self._search.elapsed, self._saved_at = self._elapsed, time.monotonic()
        write_sweep(self._sweep, self._record)

    @property
    def has_given_up(self) -> bool:
        """Whether more trials have failed than `hydra.sweeper.max_failure_rate` allows."""
        sweeper, trials = self._search.sweeper, self._search.trials
        ended = [bool(each.failure) for each in trials if not each.is_due]
        if not sweeper or len(ended) < self._record.parallel:
            return False
        return bool(sum(ended) / len(ended) > sweeper["max_failure_rate"])

    @property
    def _elapsed(self) -> float:
        return self._search.elapsed + time.monotonic() - self._saved_at

    @property
    def _is_closed(self) -> bool:
        """Whether the budget for new trials is spent."""
        tune, count = self._search.tune, len(self._search.trials)
        is_late = count and self._search.is_late(self._elapsed)
        return bool(is_late or count >= (tune["trials"] or MOST_JOBS) or self.has_given_up)

    def _next_entry(self) -> Entry | None:
        search, is_closed = self._search, self._is_closed
        entries: list[Entry] = [*search.trials, *search.fresh]
        for entry in entries:
            if entry.is_due and not any(entry is each for each in self._running.values()):
                return entry
        if trial := next_promotion(search, is_closed):
            trial.rung += 1
            return trial
        return self._new_fresh_run() if is_closed else self._new_trial()

    def _new_trial(self) -> Trial:
        search, trial = self._search, self._study.ask()
        number = sum(each.folder is not None for each in search.trials)
        search.trials.append(trial)
        try:
            trial.folder = self._add_job([*search.fixed, *search.pinned, *trial.words], number)
        except InputError as error:
            trial.failure = " ".join(str(error).split())
        return trial

    def _new_fresh_run(self) -> FreshRun | None:
        search = self._search
        if not search.complete_trials():
            return None
        # The defaults need not wait until the finalists are known.
        finalists = [] if any(each.is_due for each in search.trials) else search.finalists()
        made = {(each.trial, each.seed) for each in search.fresh}
        fixed = [word for word in search.fixed if key_of(word) != "seed"]
        for offset in range(1, search.tune["seeds"] + 1):
            seed = (search.config["seed"] + offset) % 2**31
            for trial in None, *finalists:
                if (name := trial.folder if trial else None, seed) not in made:
                    words = [
                        *fixed,
                        *search.pinned,
                        *(trial.words if trial else []),
                        f"seed={seed}",
                    ]
                    folder = self._add_job(words, 0, f"seeds/{name or 'defaults'}/{seed}")
                    search.fresh.append(FreshRun(trial=name, seed=seed, folder=folder))
                    return search.fresh[-1]
        return None

    def _add_job(self, overrides: list[str], number: int, folder: str | None = None) -> str:
        job = self._plan_job(overrides, number)
        job = dataclasses.replace(job, folder=folder or job.folder)
        refuse_if_taken(RunFolder(self._sweep.path / job.folder))
        self._record.jobs.append(job)
        return job.folder

    def _prepare(self, entry: Entry) -> RunFolder | None:
        """Make an entry's run ready to start. None if its outcome is known without that."""
        self.save()
        try:
            if entry.folder is not None:
                job = next(each for each in self._record.jobs if each.folder == entry.folder)
                run = prepare_run(self._sweep, self._record, job)
                if not self._take_score(entry, run):
                    self._send(run, self._goal(entry))
                    return run
        except RlxError as error:
            entry.failure = str(error)
        self._settle(entry)
        return None

    def _send(self, run: RunFolder, step: int) -> None:
        record = readable_record(run)
        if record and record.state != "finished" and not is_taken(run):
            pause_at = step if step < self._search.rungs[-1] else None
            with run.lock():
                update_record(run, state="interrupted", pause_at=pause_at)

    def _goal(self, entry: Entry) -> int:
        return self._search.rungs[entry.rung if isinstance(entry, Trial) else -1]

    def _take_score(self, entry: Entry, run: RunFolder) -> bool:
        """Add the run's score at the entry's goal, if it has saved one."""
        record = readable_record(run)
        if record is None or record.state not in ("paused", "finished"):
            return False
        # A run that has finished early keeps its last score.
        goal = (
            min(self._goal(entry), record.timesteps) if record.finish_reason else self._goal(entry)
        )
        found = next((each for each in read_evaluations(run) if each.step >= goal), None)
        if found:
            by_success = self._search.tune["score"] == "success"
            value = (found.success_rate or 0.0) if by_success else found.mean
            entry.scores.append(Score(found.step, value, found.mean))
        return found is not None

    def _settle(self, entry: Entry) -> None:
        self.save()
        if isinstance(entry, Trial):
            self._study.tell(entry)

    def _note(self, entry: Entry) -> str:
        if entry.failure:
            return f"{_name(entry)} failed: {entry.failure.rstrip('.')}."
        last = entry.scores[-1]
        by_success = self._search.tune["score"] == "success"
        value = f"{last.value:.0%} success" if by_success else score_text(last.value)
        evaluations = read_evaluations(RunFolder(self._sweep.path / str(entry.folder)))
        is_cut = any(each.capped for each in evaluations if each.step == last.step)
        return f"{_name(entry)} scores {marked_cut(value, is_cut)} at {last.step:,} steps."


def _name(entry: Entry) -> str:
    if isinstance(entry, FreshRun):
        return f"Seed {entry.seed} of {f'trial {entry.trial}' if entry.trial else 'the defaults'}"
    return f"Trial {entry.folder}" if entry.folder else f"A trial with {' '.join(entry.words)}"


def _recorded_failure(record: RunRecord) -> str | None:
    """The fault that ended a run, which would end it again."""
    last = record.incidents[-1] if record.incidents else None
    kind = {"failed": "failure", "paused": "evaluation", "finished": "evaluation"}.get(record.state)
    if last is None or last.kind != kind:
        return None
    first, *rest = last.message.strip().splitlines() or ["an error in its train.log"]
    # Of a traceback, the line that names the exception says most.
    raised = [line for line in rest if re.match(r"[\w.]+(Error|Exception)\b", line)]
    return raised[-1] if raised else first.partition(". ")[0]
