"""A process that mirrors a run while it trains, so that no fault of a tracker reaches training."""

import io
import os
import sys
import time
from pathlib import Path

from rlx.runs.folder import RunFolder
from rlx.runs.record import read_record
from rlx.trackers.base import without_login
from rlx.trackers.mirror import Mirror, brief

_POLL_SECONDS, _RETRY_SECONDS = 0.5, 60.0


class _Log(io.TextIOWrapper):
    """The stream of the tracker's own messages, which may repeat its address."""

    def write(self, text: str) -> int:
        super().write(without_login(text))
        return len(text)


def main(run: RunFolder, name: str) -> int:
    """Send until the run stops. What the trainer is to say goes to standard output, by the line."""
    to_trainer = open(os.dup(1), "w", buffering=1, errors="replace")  # noqa: SIM115
    os.dup2(2, 1)
    stream = open(2, "wb", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = _Log(stream, errors="backslashreplace", line_buffering=True)
    os.nice(5)
    while True:
        was_training = _is_training(run)
        try:
            with Mirror(run, name, read_record(run).config["logger"][name]) as mirror:
                while _is_training(run):
                    if not mirror.tracker.writes_once:
                        mirror.update()
                    time.sleep(_POLL_SECONDS)
                was_training = False
                to_trainer.write(f"sent {mirror.finish(read_record(run).state)}\n")
                return 0
        except Exception as error:
            to_trainer.write(f"failed {brief(error)}\n")
        if not was_training:
            return 1
        retry = time.monotonic() + _RETRY_SECONDS
        while _is_training(run) and time.monotonic() < retry:
            time.sleep(_POLL_SECONDS)


def _is_training(run: RunFolder) -> bool:
    return read_record(run).state == "running"


if __name__ == "__main__":
    # A library's threads could keep this process waiting for a server.
    os._exit(main(RunFolder(Path(sys.argv[1])), sys.argv[2]))
