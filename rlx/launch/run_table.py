"""Runs as rows: a table that fits a terminal, or plain values for JSON."""

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlx.analysis.text import printable, rounded_numbers
from rlx.errors import InputError
from rlx.launch.slurm import is_queued
from rlx.runs.folder import RunFolder
from rlx.runs.record import read_record, true_state
from rlx.runs.sweep import Job
from rlx.system.console import short_path

COLUMNS = 100
_NARROWEST_SETTINGS = 32
_STYLES = {"steps": ",", "done": ".0%", "steps/s": ",.0f", "score": ".2f", "eval": ".2f"}
_STYLES |= {"success": ".0%"}


@dataclass(frozen=True)
class RunRow:
    """What `rlx status` knows of a run. Its fields are those of the JSON."""

    path: str
    state: str
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    timesteps: int | None = None
    total_timesteps: int | None = None
    steps_per_second: float | None = None
    score: float | None = None
    evaluation: float | None = None
    success_rate: float | None = None
    started: float | None = None
    command: str | None = None
    problem: str | None = None  # why it is unreadable
    overrides: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_run(cls, run: RunFolder) -> "RunRow":
        """The row of a run on disk."""
        try:
            record = read_record(run)
        except InputError as error:
            return cls(short_path(run.path), "unreadable", problem=str(error))
        state = true_state(run, record)
        if state in ("interrupted", "killed") and is_queued(record.slurm_job):
            state = "queued"
        copied = "timesteps", "total_timesteps", "steps_per_second", "score", "evaluation"
        copied_too = "success_rate", "started", "command", "overrides", "config"
        fields = {name: getattr(record, name) for name in (*copied, *copied_too)}
        return cls(short_path(run.path), state, **_names(record.config), **fields)

    @classmethod
    def of_job(cls, run: RunFolder, job: Job) -> "RunRow":
        """The row of a job that has no run yet."""
        planned: dict[str, Any] = {"overrides": job.overrides, "config": job.config}
        return cls(short_path(run.path), "not started", **_names(job.config), **planned)

    def numbers(self) -> dict[str, float | None]:
        """The numeric columns, by their headings."""
        done = None
        if self.timesteps is not None and self.total_timesteps:
            done = min(100, 100 * self.timesteps // self.total_timesteps) / 100
        values = self.timesteps, done, self.steps_per_second, self.score, self.evaluation
        return dict(zip(_STYLES, (*values, self.success_rate), strict=True))

    def words(self) -> list[str]:
        """The settings that were typed, with the name and the tags as they are now."""
        typed = [word for word in self.overrides if not word.startswith(("name=", "tags="))]
        name = [f"name={self.name}"] * bool(self.name)
        return [*name, *[f"tags=[{','.join(self.tags)}]"] * bool(self.tags), *typed]


def run_rows(
    runs: Sequence[RunFolder], unstarted: Sequence[tuple[RunFolder, Job]] = ()
) -> list[RunRow]:
    """The rows of some runs, and of the jobs of a sweep that have not started."""
    return [*map(RunRow.of_run, runs), *(RunRow.of_job(*each) for each in unstarted)]


def run_table(rows: Sequence[RunRow]) -> str:
    """A table of up to 100 columns. What all rows share stands once, below it."""
    words = [row.words() for row in rows if row.config]
    shared = [word for word in (words or [[]])[0] if all(word in each for each in words)]
    own = [[word for word in row.words() if word not in shared] for row in rows]
    short = rounded_numbers([word for each in own for word in each])
    settings = [" ".join(printable(short[word]) for word in each) for each in own]
    paths = [printable(row.path) for row in rows]
    lines, notes = _lines(rows, paths), []
    too_wide = len(lines[0]) + max(map(len, settings), default=0) > COLUMNS
    if too_wide and (folder := _shared_folder(paths)):
        lines = _lines(rows, [path.removeprefix(folder + os.sep) for path in paths])
        notes.append(f"In {folder}{os.sep}")
    if shared:
        label = "All have:" if len(rows) > 1 else "Settings:"
        notes += _wrapped(f"{label} ", printable(" ".join(shared)))
    notes += [row.problem for row in rows if row.problem]
    texts = ["settings" * (any(settings) and len(lines[0]) + len("settings") <= COLUMNS), *settings]
    table = [each for line, text in zip(lines, texts, strict=True) for each in _wrapped(line, text)]
    return "\n".join([*table, *notes])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text in aligned columns."""
    return "\n".join(line.rstrip() for line in _padded(rows))


def _shared_folder(paths: Sequence[str]) -> str:
    is_mixed = len(set(map(os.path.isabs, paths))) > 1
    return "" if is_mixed else os.path.commonpath(list(map(os.path.dirname, paths))).rstrip(os.sep)


def _names(config: dict[str, Any]) -> dict[str, Any]:
    return {"name": config.get("name"), "tags": config.get("tags", [])}


def _lines(rows: Sequence[RunRow], paths: Sequence[str]) -> list[str]:
    has_success = any(row.success_rate is not None for row in rows)
    styles = {name: style for name, style in _STYLES.items() if has_success or name != "success"}
    cells = [["run", "state", *styles]]
    for path, row in zip(paths, rows, strict=True):
        numbers = row.numbers()
        texts = ["-" if numbers[k] is None else format(numbers[k], styles[k]) for k in styles]
        cells.append([path, row.state, *texts])
    return _padded(cells)


def _padded(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)) for row in rows]


def _wrapped(start: str, text: str) -> list[str]:
    """`text` after `start`, wrapped; or below it, if little room is left."""
    is_beside = len(start) + min(len(text), _NARROWEST_SETTINGS) <= COLUMNS
    indent = " " * (len(start) if is_beside else 4)
    lines = textwrap.wrap(text, max(1, COLUMNS - len(indent)), break_on_hyphens=False)
    first = start + lines.pop(0) if is_beside and lines else start
    return [first.rstrip(), *(indent + line for line in lines)]
