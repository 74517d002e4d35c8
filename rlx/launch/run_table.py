"""Runs as rows: a table that fits a terminal, or plain values for JSON."""

import dataclasses
import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlx.analysis.data.labels import ALGO, experiment_labels
from rlx.analysis.text import CUT, marked_cut, printable, rounded_numbers
from rlx.config.overrides import key_of, masked_command, masked_word
from rlx.config.secrets import masked
from rlx.errors import InputError
from rlx.launch.slurm import is_queued
from rlx.runs.experiment import Identity, identify
from rlx.runs.folder import RunFolder
from rlx.runs.recent import read_recent
from rlx.runs.record import RunRecord, read_record, true_state
from rlx.runs.recovery import last_evaluation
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
    evaluation_capped: int | None = None  # the episodes of it that eval.max_steps cut
    success_rate: float | None = None
    started: float | None = None
    command: str | None = None
    problem: str | None = None  # why it is unreadable
    overrides: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    python_code: dict[str, Any] = field(default_factory=dict)
    experiment: str | None = None  # equal for runs that are repeats of one another
    lineage: int | None = None  # equal for runs that share a history
    differences: str = ""  # what sets it apart from runs for which the same words were typed

    @classmethod
    def of_run(cls, run: RunFolder, record: RunRecord, identity: Identity) -> "RunRow":
        """The row of a run on disk."""
        state = true_state(run, record)
        if state in ("interrupted", "killed") and is_queued(record.slurm_job):
            state = "queued"
        copied = "timesteps", "total_timesteps", "steps_per_second", "score", "evaluation"
        copied_too = "success_rate", "started", "python_code"
        fields = {name: getattr(record, name) for name in (*copied, *copied_too)}
        fields |= _without_secrets(record.overrides, record.config)
        fields["command"] = masked_command(record.command)
        if record.evaluated_after:  # The record of an older fork has its parent's scores.
            recent = read_recent(run, record.scored_after)
            fields |= {
                "score": recent.score,
                "success_rate": recent.success_rate,
                "evaluation": None,
            }
        if evaluation := last_evaluation(run, record):
            fields |= {"evaluation": evaluation.mean, "evaluation_capped": evaluation.capped}
        fields |= {"experiment": identity.experiment.id, "lineage": identity.lineage}
        return cls(short_path(run.path), state, **_names(record.config), **fields)

    @classmethod
    def of_job(cls, run: RunFolder, job: Job) -> "RunRow":
        """The row of a job that has no run yet."""
        planned = _without_secrets(job.overrides, job.config)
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
        return [
            *name,
            *[f"tags=[{','.join(self.tags)}]"] * bool(self.tags),
            *typed,
            *filter(None, [self.differences]),
        ]


def run_rows(
    runs: Sequence[RunFolder], unstarted: Sequence[tuple[RunFolder, Job]] = ()
) -> list[RunRow]:
    """The rows of some runs, and of the jobs of a sweep that have not started."""
    rows, records = {}, {}
    for run in runs:
        try:
            records[run] = read_record(run)
        except InputError as error:
            rows[run] = RunRow(short_path(run.path), "unreadable", problem=str(error))
    identities = dict(zip(records, identify(list(records.items())), strict=True))
    differences = _differences(records, identities)
    for run, record in records.items():
        row = RunRow.of_run(run, record, identities[run])
        rows[run] = dataclasses.replace(row, differences=differences.get(run, ""))
    return [*(rows[run] for run in runs), *(RunRow.of_job(*each) for each in unstarted)]


def _differences(
    records: Mapping[RunFolder, RunRecord], identities: Mapping[RunFolder, Identity]
) -> dict[RunFolder, str]:
    """A label for each run that its typed words do not tell from a run of another experiment."""
    alike = defaultdict(list)
    for run, record in records.items():
        # A resume can change the budget, and leaves the typed words as they were.
        ignored = "seed", "name", "tags", "total_timesteps"
        words = frozenset(word for word in record.overrides if key_of(word) not in ignored)
        alike[words, record.total_timesteps].append(run)
    found: dict[RunFolder, str] = {}
    for runs in alike.values():
        if len({identities[run].experiment for run in runs}) > 1:
            labels = experiment_labels([identities[run] for run in runs], [0] * len(runs), [])
            for run, label in zip(runs, labels, strict=True):
                found[run] = "" if label == identities[run].settings[ALGO] else f"({label})"
    return found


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
    if any(row.evaluation_capped for row in rows):
        notes.append(f"(cut): episodes of that evaluation were {CUT}, so it lacks their rest.")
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


def _without_secrets(overrides: list[str], config: dict[str, Any]) -> dict[str, Any]:
    return {"overrides": list(map(masked_word, overrides)), "config": masked(config)}


def _names(config: dict[str, Any]) -> dict[str, Any]:
    return {"name": config.get("name"), "tags": config.get("tags", [])}


def _lines(rows: Sequence[RunRow], paths: Sequence[str]) -> list[str]:
    has_success = any(row.success_rate is not None for row in rows)
    styles = {name: style for name, style in _STYLES.items() if has_success or name != "success"}
    cells = [["run", "state", *styles]]
    for path, row in zip(paths, rows, strict=True):
        numbers = row.numbers()
        texts = {k: "-" if numbers[k] is None else format(numbers[k], styles[k]) for k in styles}
        texts["eval"] = marked_cut(texts["eval"], row.evaluation_capped)
        cells.append([path, row.state, *texts.values()])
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
