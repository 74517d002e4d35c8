"""From paths to runs with their episodes, and word of whatever was left out."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlx.analysis.data.environments import Assumption, task_name, units_of
from rlx.analysis.data.episodes import Episodes, Part, is_shuffled, merge, part_of
from rlx.analysis.data.step_logs import Evaluations, evaluations_of, scalars_of
from rlx.analysis.options import ReadingOptions
from rlx.analysis.text import counted, printable
from rlx.config.validation import flatten
from rlx.errors import InputError
from rlx.monitor.reader.file import read_monitor
from rlx.monitor.reader.layout import Header
from rlx.monitor.reader.text import UnreadableLog
from rlx.runs.discovery import LogFolder, find_logs
from rlx.runs.evaluations import read_evaluations
from rlx.runs.experiment import Identity, identify, lineages
from rlx.runs.filters import Filter
from rlx.runs.folder import MONITOR_SUFFIX
from rlx.runs.record import LOST_LOG, RunRecord, true_state

_PROBLEMS_SHOWN = 10
_FIRST_EPISODES = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Run:
    """One run's episodes and state, and whatever was wrong with its logs."""

    name: str
    folder: LogFolder
    environment: str | None
    state: str | None  # None for another tool's run
    episodes: Episodes
    problems: list[str]
    assumption: Assumption | None = None
    identity: Identity | None = None  # None for another tool's run

    @property
    def has_logs(self) -> bool:
        """False for a folder in which only unrelated files had a Monitor file's name."""
        return bool(self.episodes.sources or self.state)

    @cached_property
    def evaluations(self) -> Evaluations:
        """The evaluations during training."""
        return evaluations_of(self.folder)

    @cached_property
    def logged(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The steps and values of what went to TensorBoard, by its name there."""
        return scalars_of(self.folder)

    @property
    def settings(self) -> dict[str, Any]:
        """The run's dotted keys and their values; empty for another tool's run."""
        return self.identity.settings if self.identity else {}

    @property
    def scored_after(self) -> int:
        """The step up to which its logs are of other settings, as a fork's are its parent's."""
        return self.folder.record.scored_after if self.folder.record else 0

    @property
    def evaluated_after(self) -> int:
        """The same for its evaluations."""
        return self.folder.record.evaluated_after if self.folder.record else 0

    @property
    def inherited_episodes(self) -> int:
        """How many of its episodes had ended by the step `scored_after`."""
        if not self.scored_after:
            return 0
        return int(np.searchsorted(self.episodes.timesteps, self.scored_after, "right"))


def independent(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs, in a list for each independent sample: those in one list share a history."""
    found = lineages(run.identity.lineage if run.identity else None for run in runs)
    return [[runs[at] for at in places] for places in found]


def load_runs(
    paths: Sequence[Path],
    options: ReadingOptions | None = None,
    filters: Sequence[Filter] = (),
    *,
    by_step: bool = False,
) -> list[Run]:
    """The runs under the paths. Damage is logged, and `by_step` is as in `require_episodes`."""
    options = options or ReadingOptions()
    runs = read_runs(find_logs(paths, filters), options)
    report_problems(problems_of(runs), options.strict)
    require_episodes(runs, paths, by_step)
    report_assumptions(runs)
    return [run for run in runs if run.has_logs]


def read_runs(folders: Sequence[LogFolder], options: ReadingOptions | None = None) -> list[Run]:
    """Read the runs in some folders, and give each a short name."""
    runs = [run for folder in folders for run in _read_folder(folder, options or ReadingOptions())]
    # Names start below the folder that all runs share.
    paths = [Path(os.path.abspath(run.folder.path)) for run in runs if run.has_logs]
    shared = Path(os.path.commonpath(paths or [Path(os.sep)]))
    base = shared.parent if shared in paths else shared
    ours = {run: (run.folder.run, run.folder.record) for run in runs if run.folder.record}
    identities = dict(zip(ours, identify(list(ours.values())), strict=True))
    return [
        dataclasses.replace(
            run,
            name=printable(os.path.relpath(run.folder.path, base)) + run.name,
            identity=identities.get(run),
        )
        for run in runs
    ]


def problems_of(runs: Sequence[Run]) -> list[str]:
    """The damage in the runs' logs, each piece once."""
    return list(dict.fromkeys(problem for run in runs for problem in run.problems))


def report_problems(problems: Sequence[str], strict: bool) -> None:
    """Log the first few problems, or with `strict` raise them."""
    lines = list(problems[:_PROBLEMS_SHOWN])
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more; name fewer paths to see them")
    if strict and lines:
        remedy = "strict=true refuses damaged logs. Mend them, or leave it out to keep whole rows."
        raise InputError("\n".join([*lines, remedy]))
    for line in lines:
        log.warning("%s", line)


def report_assumptions(runs: Sequence[Run]) -> None:
    """Say what the lengths in other tools' logs were taken to count."""
    for message, is_guess in dict.fromkeys(run.assumption for run in runs if run.assumption):
        log.log(logging.WARNING if is_guess else logging.INFO, "%s", message)


def require_episodes(runs: Sequence[Run], paths: Sequence[Path], by_step: bool = False) -> None:
    """Raise, with the reason, unless some run has an episode.

    For what is measured `by_step`, an evaluation or a logged value will do: some tasks never end.
    """
    if any(len(run.episodes) for run in runs):
        return
    if by_step and any(len(run.evaluations.steps) or run.logged for run in runs):
        return
    named = ", ".join(map(printable, paths))
    if not runs:
        raise InputError(
            f"No Monitor logs (*monitor.csv, *monitor.json) under {named}. "
            "Name a run's folder, a folder above it, or the files themselves."
        )
    reasons = dict.fromkeys(map(why_empty, runs))
    raise InputError(f"No episodes in {named}: {'; '.join(list(reasons)[:3])}.")


def why_empty(run: Run) -> str:
    """The reason that a run has no episodes."""
    record = run.folder.record
    if run.problems:
        return "no whole row could be read from its logs"
    if record is None:
        return "no episode has ended yet, and a Monitor log gets a row only when one does"
    steps = counted(record.timesteps, "step")
    if run.state in ("starting", "running"):
        return f"the run is at {steps} and no episode has ended yet; wait, or use follow=true"
    if run.state == "finished":
        return f"the run finished after {steps}, before any episode ended; raise total_timesteps"
    return f"the run stopped ({run.state}) after {steps}, before any episode ended; see its log"


def _read_folder(folder: LogFolder, options: ReadingOptions) -> list[Run]:
    """A folder's runs, named only by what tells them from each other."""
    state = true_state(folder.run, folder.record) if folder.record else None
    problems = list(folder.problems)
    live = state == "running"
    parts = [part for file in folder.files for part in _read_file(file, live, problems)]
    if folder.record:
        problems += _losses(folder, folder.record, sum(part.size for part in parts), problems)
    by_environment = _split_environments(parts)
    runs = []
    for environment, found in by_environment.items():
        headers = [part.header for part in found]
        header = next((each for each in headers if each.env_id or each.frame_skip), Header())
        first = [part.arrays["l"][:_FIRST_EPISODES] for part in found]
        units, assumption = units_of(header, np.concatenate([np.empty(0), *first]), options)
        runs.append(
            Run(
                name="" if len(by_environment) == 1 else f" ({environment or 'unknown'})",
                folder=folder,
                environment=environment or _configured_environment(folder),
                state=state,
                episodes=merge(found, units),
                assumption=assumption,
                problems=[printable(problem) for problem in problems],
            )
        )
    return runs


def _losses(folder: LogFolder, record: RunRecord, rows: int, known: list[str]) -> list[str]:
    """What one of rlx's runs once logged, and no longer holds."""
    run = folder.run
    found = [f"{run.path}: {each.message}" for each in record.incidents if each.kind == LOST_LOG]
    on_disk = list(run.monitors.glob(f"*{MONITOR_SUFFIX}"))
    if record.state == "running" or len(folder.files) < len(on_disk):
        return found
    if rows < record.episodes and not known:
        found.append(
            f"{run.monitors}: it holds {rows:,} of the run's {record.episodes:,} episodes, so a "
            "file was deleted or cut"
        )
    if record.evaluation is not None and record.evaluation not in (
        each.mean for each in read_evaluations(run)
    ):
        found.append(f"{run.evaluations}: it lacks the last evaluation; `rlx resume` restores it")
    return found


def _read_file(file: Path, live: bool, problems: list[str]) -> list[Part]:
    try:
        monitor = read_monitor(file, live=live)
    except UnreadableLog as reason:
        problems.append(f"{file}: skipped, because {reason}")
        return []
    problems += [f"{file}: {damage}" for damage in monitor.damage]
    if any(not each.header.by_rlx and is_shuffled(each) for each in monitor.sections):
        problems.append(
            f"{file}: t often runs backwards, likely from several writers on one file or rows "
            "sorted in a spreadsheet; the rows are taken in file order"
        )
    return [part_of(printable(file.name), section) for section in monitor.sections]


def _split_environments(parts: list[Part]) -> dict[str | None, list[Part]]:
    """Logs of different environments in one folder are different runs."""
    found: dict[str | None, list[Part]] = {}
    for part in parts:
        env_id = part.header.env_id
        found.setdefault(env_id and printable(task_name(env_id)), []).append(part)
    known = [environment for environment in found if environment]
    return found if len(known) > 1 else {next(iter(known), None): parts}


def _configured_environment(folder: LogFolder) -> str | None:
    settings = flatten(folder.record.config) if folder.record else {}
    if game := settings.get("env.game"):
        return printable(task_name(f"ALE/{game}"))
    name = settings.get("env.id") or settings.get("env.name")
    return printable(task_name(str(name))) if name else None
