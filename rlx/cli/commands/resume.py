"""`rlx resume`: continue a run, a sweep or a search in its own folder."""

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config.schema import RESUMABLE_KEYS
from rlx.config.sweeps import RESUME_KEYS
from rlx.launch.start import prepare_resume, start
from rlx.runs.folder import SweepFolder, one_run
from rlx.sweeps.grid import resume_sweep
from rlx.system.console import ignore_broken_pipes
from rlx.system.signals import exit_on_stop_signals

USAGE = f"""\
usage: rlx resume RUN|SWEEP|SEARCH [total_timesteps=N] [key=value...]

Continues a run in its own folder, or every unfinished job of a sweep.
seed=3,4 adds those seeds to each configuration of a sweep, and parallel=N runs N jobs at a time.
A search takes {", ".join(RESUME_KEYS)} and hardware.
These keys may change: {", ".join(RESUMABLE_KEYS)}. For any other, see rlx fork."""


def main(arguments: list[str]) -> int:
    """Continue a run or a sweep."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, [*RESUMABLE_KEYS, *RESUME_KEYS])
    if len(paths) == 1:
        sweep = SweepFolder(paths[0].absolute())
        if sweep.exists() or sweep.has_lost_record():
            ignore_broken_pipes()
            return resume_sweep(sweep, texts)
    launch = prepare_resume(one_run(paths).path, texts)
    return start(launch) if launch else 0
