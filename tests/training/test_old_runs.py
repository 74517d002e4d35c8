"""Runs of every released format open, whole. Never rewrite these archives: add one."""

import json
import re
import shutil
from pathlib import Path

from commands import all_rows, record, rows


def test_a_run_of_format_1_is_plotted_scored_and_resumed(start, run):
    shutil.unpack_archive(Path(__file__).parent / "format-1.zip", run)
    before = rows(run)
    assert record(run)["format"] == 1

    start("plot", run, "csv=episodes.csv").wait()
    assert len((run.parent / "episodes.csv").read_text().splitlines()) == 1 + len(all_rows(run))
    start("plot", run, "y=train/loss", "csv=losses.csv", "tags=[]").wait()
    assert '"train/loss",200,' in (run.parent / "losses.csv").read_text()
    assert json.loads(start("eval", run, "json=true").wait().stdout)["step"] == 200

    said = start("resume", run, "total_timesteps=400").wait().stderr
    assert re.findall("not exact: (.*)", said) == [
        "the version of rlx's rounding changed from 1 to 2."
    ]
    assert record(run)["timesteps"] == 400
    for name, later in rows(run).items():
        assert later[: len(before[name])] == before[name]
        # Episodes that were under way have gone on: their lengths add up to their steps.
        assert 2 * sum(length for _, length, _ in later) == later[-1][2] > 200
