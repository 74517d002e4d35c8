import csv
import pickle
import signal

import psutil
import pytest
import torch
from commands import (
    all_end,
    all_rows,
    assert_same_run,
    checkpoint_steps,
    has_saved_past,
    heartbeats,
    is_training,
    record,
    rows,
    scalars,
    toy,
)

TWO = "hardware.ranks=2"


@pytest.mark.long
def test_two_ranks_learn_cartpole_and_each_shows_its_own_curve(train, start, run):
    overrides = "n_envs=4", "algo.batch_size=128", "total_timesteps=60_160"
    command = train("algo=ppo", TWO, *overrides, "algo.learning_rate=0.001", "algo.clip_range=0.2")
    command.until(lambda: is_training(run))
    listening = [
        connection.laddr.ip
        for process in [psutil.Process(command.pid), *command.descendants()]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    status = start("status", run).wait().stdout
    assert status.count("first update done") == 2
    command.wait(seconds=600)  # two ranks and another test share two cores

    assert (
        sum(score for score, *_ in sorted(all_rows(run), key=lambda row: row[2])[-20:]) > 20 * 400
    )
    assert sorted(rows(run)) == [f"{rank}.{env}.monitor.csv" for rank in (0, 1) for env in range(4)]
    assert 56_000 < sum(length for _, length, _ in all_rows(run)) <= 60_160
    for rank, name in enumerate(["train.log", "train.1.log"]):
        text = (run / name).read_text()
        assert all(word in text for word in ("joining", "connected", "first update", "cpu"))
        assert scalars(run / f"tensorboard/rank{rank}")["rollout/ep_rew_mean"][-1][0] == 60_160
    start("plot", run, "by=rank", "csv=ranks.csv").wait()
    assert len(list(csv.DictReader((run.parent / "ranks.csv").open()))) == len(all_rows(run))


@pytest.mark.cluster
def test_a_stop_a_dead_rank_and_a_frozen_rank_change_nothing(train, start, run, tmp_path):
    overrides = "algo=a2c", TWO, "n_envs=2", "normalize.obs=true", "total_timesteps=8000"
    train(*overrides, into=tmp_path / "reference").wait()

    command = train(*overrides, "checkpoint.every=400", "hardware.timeout=8")
    children = command.until(lambda: has_saved_past(run, 400)).descendants()
    command.signal_group(signal.SIGINT).wait(130)
    assert command.stdout.count("rlx resume") == 1
    assert "Traceback" not in command.stderr
    assert all_end(children)

    command = start("resume", run)
    for fault, named in (
        (signal.SIGKILL, "was killed by SIGKILL"),
        (signal.SIGSTOP, "has been frozen"),
    ):
        reached = checkpoint_steps(run)[-1]
        command.until(lambda at=reached: has_saved_past(run, at + 400) and is_training(run))
        pid = heartbeats(run)[1].pid
        psutil.Process(pid).send_signal(fault)
        command.until(lambda pid=pid: f"Rank 1 (pid {pid} on " in command.stderr)
        assert named in command.stderr
    command.wait()
    assert_same_run(run, tmp_path / "reference")

    # Both ranks ended with the same statistics, of all observations.
    last = run / "checkpoints/8000"
    states = [torch.load(last / f"state.{rank}.pt", weights_only=False) for rank in (0, 1)]
    own = [state["trainer"]["agent"]["counters"]["normalizer"]["obs_rms"] for state in states]
    assert pickle.dumps(own[0].mean) == pickle.dumps(own[1].mean)
    assert own[0].count == pytest.approx(8004, abs=0.01)

    command = start("resume", run, "hardware.ranks=1", "total_timesteps=9000").wait()
    assert "not exact: the ranks have changed" in command.stderr
    assert record(run)["timesteps"] == 9000


@pytest.mark.cluster
def test_restarts_are_bounded(train, run):
    overrides = *toy(fault="segfault", at=30), "algo=a2c", "hardware.vec=inline"
    command = train(*overrides, TWO, "hardware.max_restarts=1").wait(1)
    assert "was killed by SIGSEGV" in command.stderr
    assert command.stderr.count("Restarting all ranks") == 1
    assert record(run)["state"] == "failed"


@pytest.mark.cluster
def test_an_evaluation_longer_than_the_timeout_stalls_no_rank(train, run):
    overrides = *toy(length=100, delay=0.1), "algo=a2c", "total_timesteps=10", "eval.episodes=1"
    train(*overrides, TWO, "hardware.timeout=7").wait()
    assert (record(run)["evaluation"], record(run)["incidents"]) == (100, [])


@pytest.mark.long
def test_ba3c_trains_breakout_on_two_ranks_and_nothing_outlives_a_kill(train, run):
    command = train("env=breakout", "algo=ba3c", TWO, "n_envs=2", "checkpoint.every=200")
    children = command.until(lambda: has_saved_past(run, 200)).descendants()
    command.signal(signal.SIGKILL).wait(-9)
    assert all_end(children)
    saved = record(run)["config"]["algo"]["policy_kwargs"]
    assert saved["optimizer_kwargs"]["betas"] == [0.8, 0.75]
