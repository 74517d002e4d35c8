"""The scalars that a run sent to TensorBoard, as a table."""

from collections import defaultdict

import pandas as pd
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rlx.runs.folder import RunFolder


def read_metrics(run: RunFolder) -> pd.DataFrame:
    """A row for each step at which anything was logged, with NaN for what was not."""
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for path in sorted(run.tensorboard.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.WhichOneof("value") == "simple_value":
                    by_step[event.step][value.tag] = value.simple_value
    rows = [{"step": step} | by_step[step] for step in sorted(by_step)]
    return pd.DataFrame(
        rows, columns=["step", *sorted({tag for r in rows for tag in r} - {"step"})]
    )
