"""`rlx status`."""

import contextlib
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlx.analysis.text import strict_json
from rlx.cli.arguments import parse_filtered_arguments
from rlx.config.overrides import masked_command
from rlx.config.validation import section, setting
from rlx.errors import InputError
from rlx.launch.run_table import RunRow, aligned, run_rows, run_table
from rlx.runs.filters import resolve_key, searchable, select
from rlx.runs.folder import RunFolder, find_runs, refuse_checkpoints
from rlx.runs.ranks import read_heartbeats
from rlx.runs.record import read_record
from rlx.runs.sweep import find_sweeps, unstarted_jobs

USAGE = """\
usage: rlx status [PATH...] [key=value...]

Lists the runs under PATH (by default, outputs). For one run it shows its command and ranks too."""
_LAST_INCIDENTS = 5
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
    print(run_table(rows))
    if len(rows) == 1 and (run := RunFolder(Path(rows[0].path))).exists():
        # The table has named any damage to the record.
        with contextlib.suppress(InputError):
            _show_details(run)
    return 0


def _settings(row: RunRow) -> dict[str, Any]:
    return searchable(row.config, row.overrides, row.state, row.python_code)


def _sorted(rows: list[RunRow], order: str) -> list[RunRow]:
    """Runs that have no value come last either way."""
    word = order.removeprefix("-")
    facts = [_settings(r) | r.numbers() | {"run": r.path, "started": r.started} for r in rows]
    key = resolve_key(word, dict.fromkeys(key for each in facts for key in each))[0]
    pairs = [(each.get(key), row) for each, row in zip(facts, rows, strict=True)]
    ranked = sorted(
        (pair for pair in pairs if pair[0] is not None),
        key=lambda pair: (0, pair[0]) if isinstance(pair[0], int | float) else (1, str(pair[0])),
        reverse=(word in _BEST_FIRST) != (word != order),
    )
    return [row for _, row in ranked] + [row for value, row in pairs if value is None]


def _show_details(run: RunFolder) -> None:
    record, heartbeats = read_record(run), read_heartbeats(run)
    if record.command:
        print(f"Command: {masked_command(record.command)}")
    if heartbeats:
        rows = [("rank", "host", "pid", "device", "stage", "own steps", "last sign of life")]
        for rank, each in heartbeats.items():
            age = f"{tqdm.format_interval(max(0.0, time.time() - each.time))} ago"
            name = "server" if each.is_server else str(rank)
            rows.append(
                (
                    name,
                    each.host,
                    str(each.pid),
                    each.device,
                    each.stage,
                    f"{each.own_steps:,}",
                    age,
                )
            )
        hardware = record.config["hardware"]
        absent = [
            rank for rank in range(hardware["ranks"] * hardware["nodes"]) if rank not in heartbeats
        ]
        rows += [(str(rank), "-", "-", "-", "never joined", "-", "-") for rank in absent]
        print("\n" + aligned(rows))
    if record.incidents:
        print()
    for incident in record.incidents[-_LAST_INCIDENTS:]:
        first, *rest = incident.message.splitlines() or [""]
        print(f"At step {incident.step:,}, {incident.kind}: {' '.join([first, *rest[-1:]])}")
    for diagnosis in record.diagnoses:
        print(f"Check: {diagnosis}")
