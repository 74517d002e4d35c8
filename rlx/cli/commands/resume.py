"""`rlx resume`."""

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config.changes import SAFE
from rlx.config.sweeps import RESUME_KEYS
from rlx.errors import InputError
from rlx.launch.caller import Caller
from rlx.launch.ending import python_resume_call
from rlx.launch.repair import restore_record
from rlx.launch.resuming import (
    check_resumable,
    describe_completion,
    is_complete,
    resume_finished,
    resumed_config,
)
from rlx.launch.starting import start, tune_process
from rlx.runs.folder import RunFolder, SweepFolder, one_run
from rlx.runs.record import read_record
from rlx.sweeps.resuming import resume_sweep
from rlx.system.console import ignore_broken_pipes, print_result
from rlx.system.signals import exit_on_stop_signals

USAGE = f"""\
usage: rlx resume RUN|SWEEP|SEARCH [total_timesteps=N] [key=value...]

Continues a run in its own folder, or every unfinished job of a sweep.
seed=3,4 adds those seeds to each configuration of a sweep, and parallel=N runs N jobs at a time.
A search takes {", ".join(RESUME_KEYS)} and hardware.
These keys may change: {", ".join(SAFE)}. For any other, see rlx fork."""


def main(arguments: list[str]) -> int:
    """Continue a run or a sweep."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, [*SAFE, *RESUME_KEYS])
    if len(paths) == 1:
        sweep = SweepFolder(paths[0].absolute())
        if sweep.exists() or sweep.has_lost_record():
            ignore_broken_pipes()
            return resume_sweep(sweep, texts)
    run = RunFolder(one_run(paths).path.absolute())
    restore_record(run)
    record, config = read_record(run), resumed_config(run, texts)
    if is_complete(record, config):
        resume_finished(run, config)
        print_result(describe_completion(run, record))
        return 0
    if record.python_callbacks:
        raise InputError(
            "This run's callbacks were given from Python, so it goes on from there: "
            + python_resume_call(run, record)
        )
    tune_process(config)
    check_resumable(run, config)
    return start(run, config, Caller())
