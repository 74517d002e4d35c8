"""Simulators that are slow to build, or of which only one copy can exist at a time."""

import pytest
from commands import all_rows, odd, record

SHORT = "algo=a2c", "total_timesteps=200", "eval.episodes=10"


def copies(folder):
    return [line.split()[0] for line in (folder / "copies").read_text().splitlines()]


def test_only_the_copies_that_are_needed_are_built(train, run, tmp_path):
    train(*odd("Costly"), *SHORT, "n_envs=2", "eval.every=50").wait()
    assert len((run / "evaluations.csv").read_text().splitlines()) == 1 + 4
    # One is checked, two train, and one plays all the evaluations.
    assert len(copies(tmp_path)) == 4


@pytest.mark.parametrize("limit", ["process", pytest.param("ever", marks=pytest.mark.long)])
def test_a_simulator_that_fits_once_in_a_process_trains_on_four(train, run, limit):
    command = train(*odd("Costly", limit=limit), *SHORT, "n_envs=4", "eval.n_envs=2").wait()
    assert "in 4 worker processes" in command.stderr
    assert "Traceback" not in command.stderr
    assert (len(all_rows(run)), record(run)["evaluation"]) == (20, 10)


@pytest.mark.long
def test_a_simulator_that_fits_once_on_a_machine_is_evaluated_and_resumed(train, start, run):
    command = train(*odd("Costly", limit="machine"), *SHORT, "eval.every=50", "video.every=1e6")
    assert command.wait().stderr.count("Traceback") == 1
    assert "set eval.every=0" in command.stderr
    assert record(run)["evaluation"] == 10
    assert (run / "videos/200.mp4").exists()
    said = start("resume", run, "total_timesteps=300", "eval.every=0").wait().stderr
    assert "warning" not in said
    assert "Evaluation at 300 steps: 10.00" in said


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("env.kwargs.limit=machine", "use n_envs=1"),
        ("env.kwargs.limit=process hardware.vec=inline", "leave hardware.vec"),
    ],
)
@pytest.mark.long
def test_more_copies_than_can_be_built_leave_a_remedy_and_no_folder(train, run, words, remedy):
    errors = train(*odd("Costly"), *words.split(), *SHORT, "n_envs=2").wait(1).stderr
    assert remedy in errors
    assert errors.count("Traceback") == 1
    assert not run.exists()
