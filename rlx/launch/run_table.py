"""The table of runs that `rlx status` and a sweep print, and the rows of `rlx status json=true`."""

import enum
import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rlx.analysis.grouping import ALGO, experiment_labels
from rlx.analysis.text import CUT, Table, marked_cut, printable, rounded_numbers
from rlx.config.secrets import masked
from rlx.config.words import key_of, masked_command, masked_word
from rlx.errors import InputError
from rlx.launch.slurm import is_queued
from rlx.runs.experiment import Identity, identify
from rlx.runs.folder import RunFolder
from rlx.runs.logs import read_recent
from rlx.runs.record import RunState
from rlx.runs.recovery import last_evaluation
from rlx.runs.run import Run
from rlx.runs.sweep import Job
from rlx.system.console import short_path
from rlx.system.objects import with_short_handles

_WIDTH = 100
# With less room than this beside a row, the row's settings go below it.
_MIN_SETTINGS_WIDTH = 32
_NUMBER_FORMATS = {
    "steps": ",",
    "done": ".0%",
    "steps/s": ",.0f",
    "score": ".2f",
    "eval": ".2f",
    "success": ".0%",
}


class ListedState(enum.StrEnum):
    """The states that a row can have besides a `RunState`."""

    NOT_STARTED = "not started"  # a job of a sweep that has no run yet
    QUEUED = "queued"  # waiting in SLURM's queue
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class RunRow:
    """What `rlx status` shows of one run. The fields are those of the JSON."""

    path: str
    state: RunState | ListedState
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    timesteps: int | None = None
    total_timesteps: int | None = None
    steps_per_second: float | None = None
    score: float | None = None
    evaluation: float | None = None
    evaluation_capped: int | None = None  # the episodes of that evaluation that eval.max_steps cut
    success_rate: float | None = None
    started: float | None = None
    command: str | None = None
    problem: str | None = None  # why the run is unreadable
    overrides: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    python_code: dict[str, Any] = field(default_factory=dict)
    experiment: str | None = None  # equal for runs that are repeats of one another
    lineage: int | None = None  # equal for runs that share a history
    differences: str = ""  # what distinguishes the run from others with the same overrides

    @classmethod
    def of_run(cls, run: Run, identity: Identity, differences: str) -> Self:
        """Return the row of a run on disk."""
        record = run.record
        state: RunState | ListedState = run.state
        if state in (RunState.INTERRUPTED, RunState.KILLED) and is_queued(record.slurm_job):
            state = ListedState.QUEUED
        score, success_rate, evaluation = record.score, record.success_rate, record.evaluation
        if record.evaluated_after:
            # The settings have changed, and the record may still hold scores from before that.
            recent = read_recent(run, record.scored_after)
            score, success_rate, evaluation = recent.score, recent.success_rate, None
        last = last_evaluation(run)
        return cls(
            path=short_path(run.path),
            state=state,
            timesteps=record.timesteps,
            total_timesteps=record.total_timesteps,
            steps_per_second=record.steps_per_second,
            score=score,
            evaluation=last.mean if last else evaluation,
            evaluation_capped=last.capped if last else None,
            success_rate=success_rate,
            started=record.started,
            command=masked_command(record.command),
            python_code=record.python_code,
            experiment=identity.experiment.id,
            lineage=identity.lineage,
            differences=differences,
            **_settings_fields(record.overrides, record.config),
        )

    @classmethod
    def of_job(cls, folder: RunFolder, job: Job) -> Self:
        """Return the row of a job that has no run yet."""
        settings = _settings_fields(job.overrides, job.config)
        return cls(short_path(folder.path), ListedState.NOT_STARTED, **settings)

    def numbers(self) -> dict[str, float | None]:
        """Return the numeric columns, by their headings."""
        done = None
        if self.timesteps is not None and self.total_timesteps:
            done = min(100, 100 * self.timesteps // self.total_timesteps) / 100  # rounded down
        return {
            "steps": self.timesteps,
            "done": done,
            "steps/s": self.steps_per_second,
            "score": self.score,
            "eval": self.evaluation,
            "success": self.success_rate,
        }

    def settings(self) -> list[str]:
        """Return the overrides to show, with the name and the tags as they are now."""
        words = [f"name={self.name}"] if self.name else []
        if self.tags:
            words.append(f"tags=[{','.join(self.tags)}]")
        overrides = map(with_short_handles, self.overrides)
        words += [word for word in overrides if not word.startswith(("name=", "tags="))]
        return [*words, self.differences] if self.differences else words


def _settings_fields(overrides: list[str], config: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": config.get("name"),
        "tags": config.get("tags", []),
        "overrides": list(map(masked_word, overrides)),
        "config": masked(config),
    }


def run_rows(
    folders: Sequence[RunFolder], unstarted: Sequence[tuple[RunFolder, Job]] = ()
) -> list[RunRow]:
    """Return a row for each run, followed by a row for each job that has not started."""
    rows, runs = {}, []
    for folder in folders:
        try:
            runs.append(Run.open(folder.path))
        except InputError as error:
            path = short_path(folder.path)
            rows[folder.path] = RunRow(path, ListedState.UNREADABLE, problem=str(error))
    identities = dict(zip(runs, identify(runs), strict=True))
    differences = _differences(identities)
    for run in runs:
        rows[run.path] = RunRow.of_run(run, identities[run], differences.get(run, ""))
    return [rows[folder.path] for folder in folders] + [RunRow.of_job(*job) for job in unstarted]


def _differences(identities: Mapping[Run, Identity]) -> dict[Run, str]:
    """Return labels for runs that have the same overrides, yet are different experiments."""
    look_alikes = defaultdict(list)
    for run in identities:
        # A resume can change the budget without changing the overrides, so the record's counts.
        ignored = "seed", "name", "tags", "total_timesteps"
        words = frozenset(word for word in run.record.overrides if key_of(word) not in ignored)
        look_alikes[words, run.record.total_timesteps].append(run)
    differences = {}
    for runs in look_alikes.values():
        if len({identities[run].experiment for run in runs}) > 1:
            labels = experiment_labels([identities[run] for run in runs], [0] * len(runs), [])
            for run, label in zip(runs, labels, strict=True):
                if label != identities[run].settings[ALGO]:
                    differences[run] = f"({label})"
    return differences


def format_run_table(rows: Sequence[RunRow]) -> str:
    """Format rows as a table of up to 100 columns. What all rows share is shown once, below it."""
    shared, own = _split_settings(rows)
    paths = [printable(row.path) for row in rows]
    header, *lines = _aligned_columns(rows, paths)
    notes = []
    is_too_wide = len(header) + max(map(len, own), default=0) > _WIDTH
    if is_too_wide and (folder := _shared_folder(paths)):
        header, *lines = _aligned_columns(rows, [path.removeprefix(folder) for path in paths])
        notes.append(f"In {folder}")
    if shared:
        notes += _wrap("All have: " if len(rows) > 1 else "Settings: ", shared)
    if any(row.evaluation_capped for row in rows):
        notes.append(f"(cut): episodes of that evaluation were {CUT}, so its score is incomplete.")
    notes += [row.problem for row in rows if row.problem]
    if any(own) and len(header + "settings") <= _WIDTH:
        header += "settings"
    body = [line for start, text in zip(lines, own, strict=True) for line in _wrap(start, text)]
    return "\n".join([header.rstrip(), *body, *notes])


def _split_settings(rows: Sequence[RunRow]) -> tuple[str, list[str]]:
    """Return the settings that all rows share, and each row's other settings."""
    known = [row.settings() for row in rows if row.config]
    shared = [word for word in known[0] if all(word in words for words in known)] if known else []
    own = [[word for word in row.settings() if word not in shared] for row in rows]
    rounded = rounded_numbers([word for words in own for word in words])
    own_texts = [printable(" ".join(rounded[word] for word in words)) for words in own]
    return printable(" ".join(shared)), own_texts


def _aligned_columns(rows: Sequence[RunRow], paths: Sequence[str]) -> list[str]:
    """Return the header and the rows without their settings, padded to where those begin."""
    formats = dict(_NUMBER_FORMATS)
    if all(row.success_rate is None for row in rows):
        del formats["success"]
    cells = []
    for path, row in zip(paths, rows, strict=True):
        numbers = row.numbers()
        texts = {
            name: "-" if numbers[name] is None else format(numbers[name], spec)
            for name, spec in formats.items()
        }
        texts["eval"] = marked_cut(texts["eval"], row.evaluation_capped)
        cells.append([path, str(row.state), *texts.values()])
    lines = Table(["run", "state", *formats], cells).as_text().splitlines()
    width = max(map(len, lines)) + 2
    return [line.ljust(width) for line in lines]


def _shared_folder(paths: Sequence[str]) -> str:
    """Return the folder that holds all paths, with a final separator, or else an empty string."""
    if len(set(map(os.path.isabs, paths))) > 1:
        return ""
    folder = os.path.commonpath(list(map(os.path.dirname, paths))).rstrip(os.sep)
    return folder + os.sep if folder else ""


def _wrap(start: str, text: str) -> list[str]:
    """Return lines with `text` wrapped beside `start`, or below it if there is little room."""
    fits_beside = len(start) + min(len(text), _MIN_SETTINGS_WIDTH) <= _WIDTH
    indent = " " * (len(start) if fits_beside else 4)
    lines = textwrap.wrap(text, max(1, _WIDTH - len(indent)), break_on_hyphens=False)
    first = start + lines.pop(0) if fits_beside and lines else start
    return [first.rstrip(), *(indent + line for line in lines)]
