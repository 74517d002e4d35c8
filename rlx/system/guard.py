"""The guard: a process that outlives its parent just long enough to kill the parent's descendants.

`kill_descendants_on_exit` runs this file as `guard.py PARENT_PID MARK`, where MARK is an
environment variable that only those descendants have. It is a bare script instead of a `Child`
because every run starts one, and importing nothing of rlx nearly halves its processor time.
"""

import contextlib
import os
import select
import sys


def _wait_for_parent(parent_pid: int) -> None:
    """Wait until the parent closes standard input or dies."""
    # The input alone is not enough: a fork of the parent may hold the pipe open.
    while os.getppid() == parent_pid and not select.select([sys.stdin], [], [], 1.0)[0]:
        pass


def _kill_marked(mark: str) -> int:
    """Kill the processes that have the environment variable `mark`, and return their number."""
    import psutil

    killed = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in process.environ():
                process.kill()
                killed += 1
    return killed


if __name__ == "__main__":
    _wait_for_parent(int(sys.argv[1]))
    # A marked process may start another one during the search.
    for _ in range(5):
        if not _kill_marked(sys.argv[2]):
            break
