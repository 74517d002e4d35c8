"""The process of one rank, or of a parameter server, when a run has several."""

import logging
import os
import sys
from pathlib import Path

from rlx.launch.caller import Caller
from rlx.runs.folder import RunFolder
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import ignore_broken_pipes, log_to_console, log_to_file
from rlx.system.resources import keep_freed_memory
from rlx.system.signals import StopRequest
from rlx.training.heartbeat import HeartbeatThread


def main(
    stop: StopRequest, run: RunFolder, rank: int, attempt: str, role: str, owns_terminal: bool
) -> int:
    """Train as one rank, and return the exit code."""
    keep_freed_memory()
    ignore_broken_pipes()
    if role == "rank" and rank > 0:
        log_to_console(f"rank {rank}: ", logging.WARNING)
    else:
        log_to_console()
    with log_to_file(run.log(0 if role == "server" else rank)), kill_descendants_on_exit():
        # The heartbeat starts first, since importing torch from a shared disk can take minutes.
        heartbeat = HeartbeatThread(run, rank, attempt)
        from rlx.launch.rank import run_rank

        return run_rank(run, stop, heartbeat, Caller(owns_terminal)).exit_code


if __name__ == "__main__":
    folder, number, token, part, terminal = sys.argv[1:]
    with StopRequest().listening() as request:
        code = main(request, RunFolder(Path(folder)), int(number), token, part, terminal == "True")
        sys.stdout.flush()
        # A normal exit would wait for gloo's threads, and they for peers that may be gone.
        os._exit(code)
