"""Running an rlx command that is killed just before one of its writes."""

import itertools
import os
import signal
import sys

from commands import FORKS

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}


def run_until_write(number, arguments, run):
    """Run a command, with SIGKILL before its write `number` to `run`. Return the exit code."""
    process = FORKS.Process(target=_run, args=(number, list(map(str, arguments)), run))
    process.start()
    process.join()
    return process.exitcode


def _run(number, arguments, run):
    from rlx.cli.main import main

    writes, pid = itertools.count(), os.getpid()

    def kill_at_write(event, details):
        is_write = event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and str(details[0]).startswith(str(run)) and next(writes) == number:
            os.kill(pid, signal.SIGKILL)

    os.chdir(run.parent)
    sys.addaudithook(kill_at_write)
    sys.exit(main(arguments))
