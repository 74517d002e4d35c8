"""Runs as rows of text."""

from collections.abc import Sequence

from rlx.errors import InputError
from rlx.launch.slurm import is_queued
from rlx.runs.folder import RunFolder
from rlx.runs.record import read_record, true_state
from rlx.runs.sweep import Job
from rlx.system.console import short_path

_HEADER = ("run", "state", "steps", "done", "steps/s", "score", "eval", "success", "settings")


def run_table(runs: Sequence[RunFolder], unstarted: Sequence[tuple[RunFolder, Job]] = ()) -> str:
    """A table of runs, and of the jobs of a sweep that have not started."""
    waiting = [
        (short_path(run.path), "not started", *"------", " ".join(job.overrides))
        for run, job in unstarted
    ]
    rows, at = [_HEADER, *map(_row, runs), *waiting], _HEADER.index("success")
    has_success = any(row[at] != "-" for row in rows[1:])
    return aligned(rows if has_success else [row[:at] + row[at + 1 :] for row in rows])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(run: RunFolder) -> tuple[str, ...]:
    try:
        record = read_record(run)
    except InputError as error:
        return short_path(run.path), "unreadable", *"------", str(error)
    state = true_state(run, record)
    if state in ("interrupted", "killed") and is_queued(record.slurm_job):
        state = "queued"
    return (
        short_path(run.path),
        state,
        f"{record.timesteps:,}",
        f"{min(100, 100 * record.timesteps // record.total_timesteps)}%",
        _number(record.steps_per_second, ",.0f"),
        _number(record.score, ".2f"),
        _number(record.evaluation, ".2f"),
        _number(record.success_rate, ".0%"),
        " ".join(record.overrides),
    )


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
