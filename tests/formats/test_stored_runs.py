"""Everything that a release stored still opens. Never edit an archive: add one with freeze.py."""

import json
import re
import shutil
from pathlib import Path

import pytest
from commands import all_rows, contents, record, rows
from formats.freeze import RUNS, outcome

from rlx.algorithms.cpu.networks.kernels import ROUNDING

HERE = Path(__file__).parent
pytestmark = pytest.mark.long


@pytest.fixture
def expected(tmp_path):
    """Unpacks format 1 into the test's folder, and gives what that release made of each run."""
    shutil.unpack_archive(HERE / "format-1.tar.xz", tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


def inexact_reasons(said):
    """Why a resume was not exact, but for what differs from the machine that stored the run."""
    reasons = re.findall("not exact: (.*)", said)
    return [reason for reason in reasons if not re.match(r"(the processor's|python) ", reason)]


@pytest.mark.parametrize("name", [*RUNS, "fork", "from-python"])
def test_a_run_is_scored_and_resumed_as_its_release_did(start, tmp_path, expected, name):
    run, wanted = tmp_path / name, expected[name]
    stored = contents(run)
    result = json.loads(start("eval", run, "json=true").wait().stdout)
    assert result["returns"] == pytest.approx(wanted["evaluation"], rel=1e-4)
    assert contents(run) == stored

    said = start("resume", run, "total_timesteps=384").wait().stderr
    is_fast = not record(run)["config"]["algo"]["_target_"]
    rounding = f"the version of rlx's rounding changed from 2 to {ROUNDING}."
    assert set(inexact_reasons(said)) == ({rounding} if is_fast else set())
    # Today's kernels and another processor round differently, so the numbers are close, not equal.
    for key, value in outcome(run).items():
        assert value == pytest.approx(wanted["resumed"][key], rel=1e-3, abs=1e-4), key


def test_all_runs_are_listed_plotted_and_reported_without_a_change(start, tmp_path, expected):
    stored = contents(tmp_path)
    listed = json.loads(start("status", ".", "json=true").wait().stdout)
    assert {row["state"] for row in listed} == {"finished", "paused"}
    assert {row["path"] for row in listed} >= {*expected, "sweep/3", "sweeper-search/1"}
    report = start("report", *expected, "sweep").wait().stdout
    assert all(env in report for env in ("CartPole-v1", "Pendulum-v1", "MsPacman", "Heater"))
    start("plot", *expected, "csv=episodes.csv", "out=curves.png").wait()
    episodes = sum(len(all_rows(tmp_path / name)) for name in expected)
    assert len((tmp_path / "episodes.csv").read_text().splitlines()) == 1 + episodes
    assert stored.items() <= contents(tmp_path).items()


def test_a_sweep_takes_another_seed(start, tmp_path, expected):
    start("resume", "sweep", "seed=2").wait()
    configs = [record(path.parent)["config"] for path in tmp_path.glob("sweep/*/run.json")]
    jobs = sorted((config["algo"]["gamma"], config["seed"]) for config in configs)
    assert jobs == [(gamma, seed) for gamma in (0.9, 0.99) for seed in (0, 1, 2)]
    assert json.loads(start("eval", "sweep/0", "json=true").wait().stdout)["step"] == 128


@pytest.mark.parametrize(("name", "count"), [("search", 3), ("sweeper-search", 2)])
def test_a_search_keeps_its_trials_and_takes_another(start, tmp_path, expected, name, count):
    def trials():
        return json.loads((tmp_path / name / "sweep.json").read_text())["search"]["trials"]

    before = trials()
    assert len(before) == count
    assert f"{before[0]['scores'][-1]['value']:g}" in start("report", name).wait().stdout
    first = tmp_path / name / before[0]["folder"]
    result = json.loads(start("eval", first, "json=true").wait().stdout)
    assert result["mean"] == before[0]["scores"][-1]["value"]

    start("resume", name, f"tune.trials={count + 1}").wait()
    *old, new = trials()
    assert [(trial["params"], trial["scores"][0]) for trial in old] == [
        (trial["params"], trial["scores"][0]) for trial in before
    ]
    assert new["scores"]


def test_a_run_from_before_the_release_is_plotted_scored_and_resumed(start, run):
    shutil.unpack_archive(HERE / "format-1-early.zip", run)
    before = rows(run)
    assert record(run)["format"] == 1

    start("plot", run, "csv=episodes.csv").wait()
    assert len((run.parent / "episodes.csv").read_text().splitlines()) == 1 + len(all_rows(run))
    start("plot", run, "y=train/loss", "csv=losses.csv", "tags=[]").wait()
    assert '"train/loss",200,' in (run.parent / "losses.csv").read_text()
    assert json.loads(start("eval", run, "json=true").wait().stdout)["step"] == 200

    said = start("resume", run, "total_timesteps=400").wait().stderr
    assert re.findall("not exact: (.*)", said) == [
        f"the version of rlx's rounding changed from 1 to {ROUNDING}."
    ]
    assert record(run)["timesteps"] == 400
    for name, later in rows(run).items():
        assert later[: len(before[name])] == before[name]
        # Episodes that were under way have gone on: their lengths add up to their steps.
        assert 2 * sum(length for _, length, _ in later) == later[-1][2] > 200
