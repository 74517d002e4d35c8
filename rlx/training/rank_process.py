"""The process of one rank, or of a parameter server, when a run has several."""

import logging
import os
import sys
from pathlib import Path

from rlx.runs.folder import RunFolder
from rlx.system.children import guarding_descendants
from rlx.system.console import log_to_console
from rlx.system.signals import StopRequest
from rlx.training.log_file import logging_to
from rlx.training.vitals import Vitals


def main(run: RunFolder, rank: int, attempt: str, role: str, owns_terminal: bool) -> int:
    stop = StopRequest()
    if role == "rank" and rank > 0:
        log_to_console(f"rank {rank}: ", logging.WARNING)
    else:
        log_to_console()
    with logging_to(run.log(0 if role == "server" else rank)), guarding_descendants():
        # The heartbeat starts first, since importing torch from a shared disk can take minutes.
        vitals = Vitals(run, rank, attempt)
        from rlx.training.session import run_session

        return run_session(run, stop, vitals, owns_terminal=owns_terminal)


if __name__ == "__main__":
    folder, number, token, part, terminal = sys.argv[1:]
    code = main(RunFolder(Path(folder)), int(number), token, part, terminal == "True")
    sys.stdout.flush()
    # A normal exit would wait for gloo's threads, and they for peers that may be gone.
    os._exit(code)
