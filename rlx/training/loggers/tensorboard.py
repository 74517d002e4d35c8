"""TensorBoard scalars.

TensorBoard's own writer works from a queue, so it cannot say how far its file has got at a
checkpoint. This one frames the same records and appends each at once.
"""

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlx.runs.folder import RunFolder
from rlx.system.atomic import AppendOnlyFile
from rlx.training.loggers.base import Logger


class TensorBoardLogger(Logger):
    """Writes to the run's pooled curves, or with `rank` to that rank's own."""

    def __init__(self, run: RunFolder, step: int, rank: int | None = None) -> None:
        folder = run.tensorboard if rank is None else run.tensorboard / f"rank{rank}"
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._file = AppendOnlyFile(folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self._records = RecordWriter(self._file)
        self._lock = threading.Lock()
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A TensorBoard that is open drops the points from this step on. It passes over the first
        # such mark that it reads, and the earlier files may have none.
        start = SessionLog(status=SessionLog.START)
        for _ in range(2):
            self.add_event(Event(wall_time=time.time(), step=step and step + 1, session_log=start))

    def log_sizes(self) -> dict[Path, int]:
        return {self._file.path: self._file.size}

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if scalars:
            values = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in scalars.items()]
            self.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def close(self) -> None:
        self._file.close()

    def add_event(self, event: Event) -> None:
        """Append one event of any kind."""
        with self._lock:
            self._records.write(event.SerializeToString())
