"""The curve that a run leaves in its folder."""

from rlx.analysis.data.loading import read_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.analysis.plot.figure import render
from rlx.runs.discovery import find_logs
from rlx.runs.evaluations import read_evaluations
from rlx.runs.folder import RunFolder
from rlx.system.atomic import replacing


def save_run_curve(run: RunFolder) -> bool:
    """Write `run.curve`, or return False when no episode has ended yet."""
    runs = read_runs(find_logs([run.path]))
    if not any(len(each.episodes) for each in runs):
        return False
    options = PlotOptions(eval=bool(read_evaluations(run)))
    image = render(build_chart(runs, options), options, run.curve.suffix)
    with replacing(run.curve) as partial:
        partial.write_bytes(image)
    return True
