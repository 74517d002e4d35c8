import itertools
import signal
import time

import pytest
from commands import (
    all_end,
    all_rows,
    assert_same_run,
    checkpoint_steps,
    has_episodes,
    record,
    toy,
)

WORKERS = "algo=a2c", "n_envs=2", "hardware.vec=process", "hardware.workers=2"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_every_process_saves_and_says_how_to_go_on(train, run, name):
    number = signal.Signals[name]
    command = train(*toy(delay=0.001), *WORKERS).until(lambda: has_episodes(run, 4))
    children = command.descendants()
    command.signal_group(number)
    # As scancel does.
    for child in children:
        child.send_signal(number)
    command.wait(128 + number)
    assert "rlx resume run" in command.stdout
    assert "Traceback" not in command.stderr
    assert "warning" not in command.stderr
    assert (record(run)["state"], [record(run)["timesteps"]]) == (
        "interrupted",
        checkpoint_steps(run),
    )
    assert record(run)["timesteps"] >= max(step for *_, step in all_rows(run))
    assert (run / "model.zip").exists()
    assert all_end(children)


@pytest.mark.parametrize("vec", ["inline", "process"])
@pytest.mark.long
def test_a_stop_does_not_wait_for_a_rollout_that_never_ends(train, start, run, tmp_path, vec):
    once = tmp_path / "hang once"
    overrides = *toy(fault="hang", at=215, once=once), "algo=ppo", "algo.n_steps=64"
    overrides = *overrides, "total_timesteps=400", f"hardware.vec={vec}"
    train(*overrides, into=tmp_path / "reference").wait()
    once.touch()
    train(*overrides).until(lambda: not once.exists()).signal(signal.SIGTERM).wait(143, seconds=60)
    assert 0 < record(run)["timesteps"] < 215
    start("resume", run).wait()
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.long
def test_a_second_ctrl_c_stops_at_once_and_damages_nothing(train, start, run, tmp_path):
    once = tmp_path / "once"
    once.touch()
    overrides = *toy(fault="hang", at=125, once=once), "total_timesteps=400", "checkpoint.every=100"
    command = train(*overrides, *WORKERS).until(lambda: not once.exists())
    children = command.descendants()
    command.signal_group(signal.SIGINT)
    time.sleep(0.5)
    command.signal_group(signal.SIGINT).wait(130)
    # Waiting for the hung step would have ended in a newer checkpoint.
    assert checkpoint_steps(run) == [100, 200]
    assert record(run)["state"] == "interrupted"
    assert all_end(children)
    start("resume", run).wait()
    assert all_rows(run) == [(10, 10, step) for step in range(20, 401, 20)] * 2


@pytest.mark.long
def test_a_pause_is_neither_a_stall_nor_training_time(train, run):
    command = train(*toy(delay=0.01), *WORKERS, "hardware.timeout=3", "total_timesteps=300")
    command.until(lambda: has_episodes(run))
    workers = command.descendants("rlx.envs.vector.workers")
    for worker in workers:
        worker.suspend()
    command.signal_group(signal.SIGSTOP)
    time.sleep(6)
    command.signal_group(signal.SIGCONT)
    time.sleep(0.3)
    for worker in workers:
        worker.resume()
    command.wait()
    assert record(run)["incidents"] == []
    times = [t for (t,) in all_rows(run, ("t",))][:15]
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 5


def test_nothing_outlives_a_killed_trainer(train, run):
    command = train(*toy(engine=True, fault="hang", at=25), *WORKERS)
    command.until(lambda: has_episodes(run, 2))
    children = command.descendants()
    assert len(command.descendants("toy engine")) == 2
    command.signal(signal.SIGKILL).wait(-9)
    assert all_end(children)
