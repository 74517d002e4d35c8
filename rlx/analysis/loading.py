"""Loading the runs under some paths, and reporting any damage in their logs."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlx.analysis import sb3_logs
from rlx.analysis.episodes import (
    Assumption,
    Episodes,
    Part,
    find_units,
    is_shuffled,
    merge,
    task_name,
)
from rlx.analysis.options import ReadingOptions
from rlx.analysis.text import counted, printable
from rlx.errors import InputError
from rlx.monitor.lines import UnreadableLog
from rlx.monitor.reader import read_monitor
from rlx.runs.discovery import Filter, LogFolder, find_logs
from rlx.runs.experiment import Identity, identify, lineages
from rlx.runs.final_scores import FinalScores, read_final_scores
from rlx.runs.folder import MONITOR_SUFFIX
from rlx.runs.logs import read_evaluations, read_points
from rlx.runs.record import IncidentKind, RunRecord, RunState

_MAX_PROBLEMS_SHOWN = 10

log = logging.getLogger(__name__)


class Evaluations(NamedTuple):
    """A run's evaluations, as columns. A value that was not recorded is NaN."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray  # `low` and `high` bound the 95% interval of the mean
    high: np.ndarray
    success: np.ndarray
    capped: np.ndarray  # the number of episodes that were cut at eval.max_steps


@dataclass(frozen=True, eq=False)
class LoadedRun:
    """The logs of one run in memory. A run of another tool has no record, state or identity."""

    name: str
    folder: LogFolder
    environment: str | None
    state: RunState | None
    episodes: Episodes
    problems: list[str]  # the damage that was found in the logs
    assumption: Assumption | None = None
    identity: Identity | None = None
    # Another tool's scalars, if they were read at once because the run has no episodes.
    early_scalars: sb3_logs.Scalars | None = None
    saved_evaluations: sb3_logs.EvaluationRows | None = None  # from SB3's evaluations.npz

    @property
    def record(self) -> RunRecord | None:
        """The contents of the run's run.json."""
        return self.folder.record

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings by dotted key. Empty for another tool's run."""
        return self.identity.settings if self.identity else {}

    @property
    def has_logs(self) -> bool:
        """False for a folder whose files only had the names of logs."""
        return bool(
            self.episodes.sources or self.state or self.early_scalars or self.saved_evaluations
        )

    @property
    def has_running_means(self) -> bool:
        """True if SB3's logged means of the latest returns stand in for the run's episodes."""
        return sb3_logs.RUNNING_MEANS["reward"] in (self.early_scalars or {})

    @property
    def has_only_evaluations(self) -> bool:
        """True for another tool's logs of evaluations, with no log of the training episodes."""
        has_training_log = self.record or self.episodes.sources or self.has_running_means
        return not has_training_log and len(self.evaluations.steps) > 0

    @property
    def last_step(self) -> int:
        """The last step that the run is known to have reached."""
        if self.record or self.episodes:
            recorded = self.record.timesteps if self.record else 0
            return max(recorded, int(self.episodes.timesteps.max(initial=0)))
        logged = [self.evaluations.steps, *(steps for steps, _ in self.scalars.values())]
        return int(np.concatenate(logged).max(initial=0))

    @cached_property
    def evaluations(self) -> Evaluations:
        """The evaluations during training: rlx's, or those of SB3's EvalCallback."""
        if not self.record:
            rows = self.saved_evaluations or sb3_logs.logged_evaluations(self.scalars)
        else:
            rows = {
                row.step: (row.mean, row.ci_low, row.ci_high, row.success_rate, row.capped)
                for row in read_evaluations(self.folder.run)
            }
        table = np.array([(step, *rows[step]) for step in sorted(rows)], float).reshape(-1, 6)
        return Evaluations(*table[np.isfinite(table[:, 1])].T)

    @cached_property
    def final_scores(self) -> FinalScores:
        """The scores of the run's baselines and of its held-out test."""
        return read_final_scores(self.folder.run) if self.record else FinalScores()

    @cached_property
    def scalars(self) -> sb3_logs.Scalars:
        """The steps and values of each scalar in TensorBoard's files or progress.csv, by tag."""
        if self.early_scalars is not None:
            return self.early_scalars
        if not self.record:
            scalars, problems = sb3_logs.read_scalars(self.folder.scalar_files)
            for problem in problems:
                log.warning("%s", printable(problem))
            return scalars
        series = defaultdict(list)
        for point in read_points(self.folder.run):
            for tag, value in point.scalars.items():
                series[tag].append((point.step, value))
        return {tag: tuple(np.array(pairs, float).T) for tag, pairs in series.items()}

    @property
    def scored_after(self) -> int:
        """The step of the last change of settings or code, by a fork or a resume; 0 if none."""
        return self.record.scored_after if self.record else 0

    @property
    def inherited_episodes(self) -> int:
        """The number of episodes from before that change. They are no part of the run's score."""
        if not self.scored_after:
            return 0
        return int(np.searchsorted(self.episodes.timesteps, self.scored_after, "right"))


def by_lineage(runs: Sequence[LoadedRun]) -> list[list[LoadedRun]]:
    """Split runs into independent samples. Runs that share a history, as forks do, are one."""
    samples = lineages(run.identity.lineage if run.identity else None for run in runs)
    return [[runs[index] for index in indices] for indices in samples]


def load_runs(
    paths: Sequence[Path],
    options: ReadingOptions | None = None,
    filters: Sequence[Filter] = (),
    *,
    by_step: bool = False,
) -> list[LoadedRun]:
    """Load the runs under the paths, and log any damage. Raise InputError if none has data.

    With `by_step`, evaluations and logged scalars count as data, as well as episodes.
    """
    options = options or ReadingOptions()
    runs = read_runs(find_logs(paths, filters), options)
    report_problems(runs, options.strict)
    require_data(runs, paths, by_step)
    report_assumptions(runs)
    return [run for run in runs if run.has_logs]


def read_runs(
    folders: Sequence[LogFolder], options: ReadingOptions | None = None
) -> list[LoadedRun]:
    """Read the runs in some folders without reporting anything. A run's name is its short path."""
    runs = [run for folder in folders for run in _read_folder(folder, options or ReadingOptions())]
    paths = [Path(os.path.abspath(run.folder.path)) for run in runs if run.has_logs]
    common = Path(os.path.commonpath(paths or [Path(os.sep)]))
    base = common.parent if common in paths else common
    recorded = {run: opened for run in runs if (opened := run.folder.opened)}
    identities = dict(zip(recorded, identify(list(recorded.values())), strict=True))
    return [
        dataclasses.replace(
            run,
            name=printable(_short_name(run.folder.path, base)) + run.name,
            identity=identities.get(run),
        )
        for run in runs
    ]


def _short_name(path: Path, base: Path) -> str:
    name = os.path.relpath(path, base)
    return os.path.splitext(name)[0] if os.path.isfile(path) else name


def report_problems(
    runs: Sequence[LoadedRun], strict: bool, already_reported: Container[str] = ()
) -> None:
    """Log the first few problems in the runs' logs, or with `strict` raise an InputError."""
    found = dict.fromkeys(problem for run in runs for problem in run.problems)
    problems = [problem for problem in found if problem not in already_reported]
    lines = problems[:_MAX_PROBLEMS_SHOWN]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more; name fewer paths to see them")
    if strict and lines:
        remedy = "strict=true refuses damaged logs. Mend them, or leave it out to keep whole rows."
        raise InputError("\n".join([*lines, remedy]))
    for line in lines:
        log.warning("%s", line)


def report_assumptions(runs: Sequence[LoadedRun]) -> None:
    """Log what the lengths in other tools' logs were taken to count."""
    for message, is_guess in dict.fromkeys(run.assumption for run in runs if run.assumption):
        log.log(logging.WARNING if is_guess else logging.INFO, "%s", message)


def has_returns(run: LoadedRun) -> bool:
    """Return True if a run has episodes, or else what other tools log in their place."""
    return bool(run.episodes) or run.has_running_means or run.has_only_evaluations


def require_data(runs: Sequence[LoadedRun], paths: Sequence[Path], by_step: bool) -> None:
    """Raise InputError, with the reason, unless some run has episodes or a stand-in for them.

    With `by_step`, an evaluation or a logged scalar is enough, since some tasks never end.
    """
    if any(map(has_returns, runs)):
        return
    if by_step and any(
        len(run.evaluations.steps) or run.scalars or run.final_scores.test for run in runs
    ):
        return
    named = ", ".join(map(printable, paths))
    if not runs:
        raise InputError(
            f"No Monitor logs (*monitor.csv, *monitor.json), progress.csv, TensorBoard files or "
            f"evaluations.npz under {named}. "
            "Name a run's folder, a folder above it, or the files themselves."
        )
    reasons = list(dict.fromkeys(map(why_no_episodes, runs)))
    raise InputError(f"No episodes in {named}: {'; '.join(reasons[:3])}.")


def why_no_episodes(run: LoadedRun) -> str:
    """Return the reason that a run has no episodes, with a remedy if there is one."""
    if run.has_running_means:
        return "these logs hold running means; episodes are in the files that Monitor writes"
    if run.has_only_evaluations:
        return "these logs hold only evaluations, which y=eval and score=eval use"
    if run.early_scalars and not run.episodes.sources:
        return (
            f"the logs lack {sb3_logs.RUNNING_MEANS['reward']}, which SB3 writes once Monitor has "
            f"seen an episode end; rlx plot y={next(iter(run.early_scalars))} draws what they have"
        )
    if run.problems:
        return "no whole row could be read from its logs"
    if run.record is None:
        return "no episode has ended yet, and a Monitor log gets a row only when one does"
    steps = counted(run.record.timesteps, "step")
    if run.state in (RunState.STARTING, RunState.RUNNING):
        return f"the run is at {steps} and no episode has ended yet; wait, or use follow=true"
    if run.state is RunState.FINISHED:
        return f"the run finished after {steps}, before any episode ended; raise total_timesteps"
    return f"the run stopped ({run.state}) after {steps}, before any episode ended; see its log"


def _read_folder(folder: LogFolder, options: ReadingOptions) -> list[LoadedRun]:
    """Return one run for each environment in a folder. `read_runs` completes their names."""
    state = folder.opened.state if folder.opened else None
    parts, problems = [], list(folder.problems)
    for file in folder.files:
        file_parts, file_problems = _read_monitor_file(file, is_live=state is RunState.RUNNING)
        parts += file_parts
        problems += file_problems
    if folder.record:
        rows = sum(part.size for part in parts)
        problems += _missing_data(folder, folder.record, rows, is_damaged=bool(problems))
    scalars = evaluations = None
    if not folder.record and not any(part.size for part in parts):
        # Beside episodes, scalars are read only when they are asked for, since that is slow.
        scalars, scalar_problems = sb3_logs.read_scalars(folder.scalar_files)
        problems += scalar_problems
    if folder.evaluation_file:
        evaluations, evaluation_problems = sb3_logs.read_evaluation_file(folder.evaluation_file)
        problems += evaluation_problems
    by_environment = _split_by_environment(parts)
    runs = []
    for environment, run_parts in by_environment.items():
        units, assumption = find_units(run_parts, options)
        runs.append(
            LoadedRun(
                name="" if len(by_environment) == 1 else f" ({environment or 'unknown'})",
                folder=folder,
                environment=environment or _configured_environment(folder.record),
                state=state,
                episodes=merge(run_parts, units),
                assumption=assumption,
                problems=[printable(problem) for problem in problems],
                early_scalars=scalars,
                saved_evaluations=evaluations,
            )
        )
    return runs


def _read_monitor_file(file: Path, is_live: bool) -> tuple[list[Part], list[str]]:
    """Return the parts of a Monitor file, and its problems."""
    try:
        monitor = read_monitor(file, live=is_live)
    except UnreadableLog as reason:
        return [], [f"{file}: skipped, because {reason}"]
    problems = [f"{file}: {damage}" for damage in monitor.damage]
    if any(not section.header.by_rlx and is_shuffled(section) for section in monitor.sections):
        problems.append(
            f"{file}: t often runs backwards, likely from several writers on one file or rows "
            "sorted in a spreadsheet; the rows are taken in file order"
        )
    name = printable(file.name)
    return [Part.from_section(name, section) for section in monitor.sections], problems


def _missing_data(folder: LogFolder, record: RunRecord, rows: int, is_damaged: bool) -> list[str]:
    """Return a problem for whatever an rlx run once logged and its files no longer hold."""
    run = folder.run
    problems = [
        f"{run.path}: {incident.message}"
        for incident in record.incidents
        if incident.kind is IncidentKind.LOST_EPISODES
    ]
    is_read_in_part = len(folder.files) < len(list(run.monitors.glob(f"*{MONITOR_SUFFIX}")))
    if record.state is RunState.RUNNING or is_read_in_part:
        return problems
    if rows < record.episodes and not is_damaged:
        problems.append(
            f"{run.monitors}: it holds {rows:,} of the run's {record.episodes:,} episodes, so a "
            "file was deleted or cut"
        )
    means = [evaluation.mean for evaluation in read_evaluations(run)]
    if record.evaluation is not None and record.evaluation not in means:
        problems.append(
            f"{run.evaluations}: it lacks the last evaluation; `rlx resume` restores it"
        )
    return problems


def _split_by_environment(parts: list[Part]) -> dict[str | None, list[Part]]:
    """Split a folder's parts if they name several environments, since those are different runs."""
    by_environment: dict[str | None, list[Part]] = {}
    for part in parts:
        env_id = part.header.env_id
        by_environment.setdefault(env_id and printable(task_name(env_id)), []).append(part)
    named = [environment for environment in by_environment if environment]
    return by_environment if len(named) > 1 else {named[0] if named else None: parts}


def _configured_environment(record: RunRecord | None) -> str | None:
    env = record.config.get("env", {}) if record else {}
    name = f"ALE/{env['game']}" if env.get("game") else env.get("id") or env.get("name")
    return printable(task_name(str(name))) if name else None
