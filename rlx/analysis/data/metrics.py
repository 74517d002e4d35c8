"""The scalars that a run sent to TensorBoard, as a table."""

import pandas as pd

from rlx.runs.folder import RunFolder
from rlx.runs.scalars import read_points


def read_metrics(run: RunFolder) -> pd.DataFrame:
    """A row for each step at which anything was logged, with NaN for what was not."""
    rows = [{"step": point.step} | point.scalars for point in read_points(run)]
    tags = sorted({tag for row in rows for tag in row} - {"step"})
    return pd.DataFrame(rows, columns=["step", *tags])
