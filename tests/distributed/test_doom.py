import importlib.util
import json
import signal
from pathlib import Path

import pytest
from commands import all_end, assert_same_run, has_saved_past, record, wait_for

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vizdoom"), reason="needs [doom]")


@pytest.mark.long
def test_doom_leaves_nothing_behind_and_resumes_scores_and_records_with_its_lstm(
    train, start, run, tmp_path
):
    shared_memory = set(Path("/dev/shm").glob("ViZDoom*"))
    overrides = "env=doom", "algo=a3c", "n_envs=1", "total_timesteps=600", "checkpoint.every=90"
    train(*overrides, into=tmp_path / "reference").wait()
    command = train(*overrides).until(lambda: has_saved_past(run, 100))
    children = command.descendants()
    assert command.descendants("vizdoom")
    command.signal(signal.SIGKILL).wait(-9)
    assert all_end(children)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "reference"}
    assert record(run)["config"]["algo"]["lstm"]

    assert "not exact" not in start("resume", run).wait().stderr
    assert_same_run(run, tmp_path / "reference")
    assert (
        len(json.loads(start("eval", run, "episodes=2", "json=true").wait().stdout)["returns"]) == 2
    )
    start("record", run, "max_steps=10").wait()
    assert (run / "videos/600.mp4").stat().st_size > 1000
    assert {path.name for path in tmp_path.iterdir()} == {"run", "reference"}
    # Another test's engine may be starting at this moment.
    wait_for(lambda: set(Path("/dev/shm").glob("ViZDoom*")) <= shared_memory, 10)


@pytest.mark.slow
def test_a3c_learns_doom(start, run):
    start("train", "env=doom", "algo=a3c", "hardware.ranks=2", f"hydra.run.dir={run}").wait(0, 3600)
    assert record(run)["score"] > 0
