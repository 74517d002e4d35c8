"""The `rlx status` command."""

import contextlib
import time
from pathlib import Path

from tqdm import tqdm

from rlx.analysis.text import Table, strict_json
from rlx.api.analysis import DEFAULT_FOLDER, held_out_columns, list_runs, no_runs_message
from rlx.cli.arguments import parse_filtered_arguments
from rlx.config.settings import section, setting
from rlx.config.words import masked_command
from rlx.errors import InputError
from rlx.launch.run_table import format_run_table
from rlx.runs.ranks import read_heartbeats
from rlx.runs.run import Run

USAGE = """\
usage: rlx status [PATH...] [key=value...]

Lists the runs under PATH (by default, outputs). For one run it shows its command and ranks too."""
_MAX_INCIDENTS_SHOWN = 5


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
    rows = list_runs(paths, options.sort, filters)
    if options.json:
        print(strict_json([vars(row) | held_out_columns(row) for row in rows]))
        return 0
    if not rows:
        print(no_runs_message([DEFAULT_FOLDER]))
        return 0
    print(format_run_table(rows))
    if len(rows) == 1:
        # The run may not have started. If its record is damaged, the table has said so.
        with contextlib.suppress(InputError):
            _print_details(Run.open(Path(rows[0].path)))
    return 0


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
