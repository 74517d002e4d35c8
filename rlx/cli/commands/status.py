"""The `rlx status` command."""

import contextlib
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlx.analysis.text import Table, strict_json
from rlx.cli.arguments import parse_filtered_arguments
from rlx.config.settings import section, setting
from rlx.config.words import masked_command
from rlx.errors import InputError
from rlx.launch.run_table import RunRow, format_run_table, run_rows
from rlx.runs.discovery import filterable, resolve_key, select
from rlx.runs.folder import find_runs, refuse_checkpoints
from rlx.runs.ranks import read_heartbeats
from rlx.runs.run import Run
from rlx.runs.sweep import find_sweeps, unstarted_jobs

USAGE = """\
usage: rlx status [PATH...] [key=value...]

Lists the runs under PATH (by default, outputs). For one run it shows its command and ranks too."""
_MAX_INCIDENTS_SHOWN = 5
_BEST_FIRST = ("score", "eval", "success")


@section
class StatusOptions:
    """The keys of `rlx status`."""

    sort: str | None = setting(
        None, "A column, started, or any key. Scores come best first; sort=-KEY reverses."
    )
    json: bool = setting(False, "Print a JSON list, with each run's command and settings.")


def main(arguments: list[str]) -> int:
    """List the runs under the paths."""
    paths, options, filters = parse_filtered_arguments(StatusOptions, arguments, USAGE)
    refuse_checkpoints(paths)
    folders = paths or [Path("outputs")]
    runs = [run for folder in folders for run in find_runs(folder)]
    sweeps = [sweep for folder in folders for sweep in find_sweeps(folder)]
    unstarted = [job for sweep in sweeps for job in unstarted_jobs(sweep)]
    rows = select(run_rows(runs, unstarted), _settings, filters)
    if not rows:
        message = f"No runs under {', '.join(map(str, folders))}. `rlx train` starts one."
        if paths:
            raise InputError(message)
        print("[]" if options.json else message)
        return 0
    if options.sort:
        rows = _sorted(rows, options.sort)
    if options.json:
        print(strict_json(rows))
        return 0
    print(format_run_table(rows))
    if len(rows) == 1:
        # The run may not have started. If its record is damaged, the table has said so.
        with contextlib.suppress(InputError):
            _print_details(Run.open(Path(rows[0].path)))
    return 0


def _settings(row: RunRow) -> dict[str, Any]:
    """Return the values by which a row can be filtered."""
    return filterable(row.config, row.state, row.python_code)


def _sorted(rows: list[RunRow], order: str) -> list[RunRow]:
    """Sort rows as `sort=` says. Rows that lack the value come last in either direction."""
    name, is_reversed = order.removeprefix("-"), order.startswith("-")
    columns = [
        _settings(row) | row.numbers() | {"run": row.path, "started": row.started} for row in rows
    ]
    key = resolve_key(name, dict.fromkeys(key for values in columns for key in values))[0]
    pairs = [(values.get(key), row) for values, row in zip(columns, rows, strict=True)]
    ranked = sorted(
        ((value, row) for value, row in pairs if value is not None),
        key=lambda pair: (0, pair[0]) if isinstance(pair[0], int | float) else (1, str(pair[0])),
        reverse=(name in _BEST_FIRST) != is_reversed,
    )
    return [row for _, row in ranked] + [row for value, row in pairs if value is None]


def _print_details(run: Run) -> None:
    """Print a run's command, ranks, latest incidents and diagnoses."""
    record = run.record
    if record.command:
        print(f"Command: {masked_command(record.command)}")
    if table := _ranks_table(run):
        print("\n" + table.as_text())
    if record.incidents:
        print()
    for incident in record.incidents[-_MAX_INCIDENTS_SHOWN:]:
        first, *rest = incident.message.splitlines() or [""]
        print(f"At step {incident.step:,}, {incident.kind}: {' '.join([first, *rest[-1:]])}")
    for diagnosis in record.diagnoses:
        print(f"Check: {diagnosis}")


def _ranks_table(run: Run) -> Table | None:
    """Return a table of the run's ranks, or None if no rank has a heartbeat."""
    heartbeats = read_heartbeats(run)
    if not heartbeats:
        return None
    rows = []
    for rank, beat in heartbeats.items():
        name = "server" if beat.is_server else str(rank)
        age = f"{tqdm.format_interval(max(0.0, time.time() - beat.time))} ago"
        steps = f"{beat.own_steps:,}"
        rows.append([name, beat.host, str(beat.pid), beat.device, str(beat.stage), steps, age])
    hardware = run.record.config["hardware"]
    for rank in range(hardware["ranks"] * hardware["nodes"]):
        if rank not in heartbeats:
            rows.append([str(rank), "-", "-", "-", "never joined", "-", "-"])
    return Table(["rank", "host", "pid", "device", "stage", "own steps", "last sign of life"], rows)
