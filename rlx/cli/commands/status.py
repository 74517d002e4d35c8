"""`rlx status`."""

import contextlib
import time
from pathlib import Path

from tqdm import tqdm

from rlx.cli.arguments import parse_arguments
from rlx.config.validation import section
from rlx.errors import InputError
from rlx.launch.run_table import aligned, run_table
from rlx.runs.folder import RunFolder, find_runs, refuse_checkpoints
from rlx.runs.ranks import read_heartbeats
from rlx.runs.record import read_record
from rlx.runs.sweep import find_sweeps, unstarted_jobs

USAGE = """\
usage: rlx status [PATH...]

Lists the runs under PATH (by default, outputs). For one run it shows every rank too."""
_LAST_INCIDENTS = 5


@section
class StatusOptions:
    """`rlx status` has no keys."""


def main(arguments: list[str]) -> int:
    """List the runs under the paths."""
    paths, _ = parse_arguments(StatusOptions, arguments, USAGE)
    refuse_checkpoints(paths)
    folders = paths or [Path("outputs")]
    runs = [run for folder in folders for run in find_runs(folder)]
    sweeps = [sweep for folder in folders for sweep in find_sweeps(folder)]
    unstarted = [job for sweep in sweeps for job in unstarted_jobs(sweep)]
    if not runs and not unstarted:
        message = f"No runs under {', '.join(map(str, folders))}. `rlx train` starts one."
        if paths:
            raise InputError(message)
        print(message)
        return 0
    print(run_table(runs, unstarted))
    if len(runs) == 1 and not unstarted and runs[0].exists():
        # The table has named any damage to the record.
        with contextlib.suppress(InputError):
            _show_details(runs[0])
    return 0


def _show_details(run: RunFolder) -> None:
    record, heartbeats = read_record(run), read_heartbeats(run)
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
