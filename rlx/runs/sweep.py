"""sweep.json: every job of a sweep, so that those that never started can be started later."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import FORMAT
from rlx.runs.search import SearchRecord
from rlx.system.atomic import replacing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One run of a sweep, as it was planned."""

    folder: str
    overrides: list[str]
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """The contents of sweep.json."""

    format: int = FORMAT
    command: str
    working_dir: str
    parallel: int  # jobs at a time on one machine
    jobs: list[Job]  # a search adds to them as it goes
    search: SearchRecord | None = None


def write_sweep(sweep: SweepFolder, record: SweepRecord) -> None:
    """Replace sweep.json at one stroke."""
    with replacing(sweep.record) as partial:
        partial.write_text(json.dumps(record, default=vars, indent=2) + "\n")


def read_sweep(sweep: SweepFolder) -> SweepRecord:
    """Read sweep.json."""
    try:
        values = json.loads(sweep.record.read_bytes())
        jobs = [Job(**job) for job in values["jobs"]]
        search = values.get("search") and SearchRecord.from_dict(values["search"])
        return SweepRecord(**values | {"jobs": jobs, "search": search})
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
        raise InputError(
            f"{sweep.record} is {cause}, so any jobs that had not started are unknown. "
            "The others are not affected."
        ) from None


def unstarted_jobs(sweep: SweepFolder) -> Iterator[tuple[RunFolder, Job]]:
    """The jobs that have no run yet, with the folder that each will have."""
    try:
        jobs = read_sweep(sweep).jobs
    except InputError as error:
        log.warning("%s", error)
        return
    for job in jobs:
        run = RunFolder(sweep.path / job.folder)
        if not run.exists() and not run.has_lost_record():
            yield run, job


def run_with_init(sweep: SweepFolder, record: SweepRecord, config: TrainConfig) -> RunFolder | None:
    """An earlier job that has a copy of the policy that `init=` names.

    Later jobs start from that copy, since the original may have moved, or trained on.
    """
    wanted = config.init, config.vecnormalize
    for job in record.jobs if config.init else []:
        if (job.config.get("init"), job.config.get("vecnormalize")) == wanted:
            run = RunFolder(sweep.path / job.folder)
            if run.exists() and run.init.model.exists():
                return run
    return None


def find_sweeps(path: Path) -> Iterator[SweepFolder]:
    """The sweeps at or under a folder."""
    for folder, children, _ in os.walk(path):
        sweep = SweepFolder(Path(folder))
        if sweep.exists() or sweep.has_lost_record():
            yield sweep
        if sweep.exists() or RunFolder(sweep.path).exists():
            children.clear()
        children[:] = sorted(name for name in children if not name.startswith("."))
