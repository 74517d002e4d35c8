"""A small process that outlives its parent just long enough to end the parent's descendants.

It is run as a script, with the name of an environment variable that only they carry. Unlike a
parent-death signal, this also reaches the simulators and encoders that the children start.
"""

import contextlib
import os
import select
import sys


def _wait_for_end_of(parent: int) -> None:
    # Input ends when the parent does, unless a forked copy of it holds the pipe open.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1.0)[0]:
        pass


def _end_marked_processes(mark: str) -> int:
    import psutil

    ended = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in process.environ():
                process.kill()
                ended += 1
    return ended


if __name__ == "__main__":
    _wait_for_end_of(int(sys.argv[1]))
    # One of them may have started another while we looked.
    for _ in range(5):
        if not _end_marked_processes(sys.argv[2]):
            break
