import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import psutil
import pytest
from commands import (
    QUICK,
    RLX,
    all_rows,
    assert_same_run,
    checkpoint_steps,
    contents,
    has_episodes,
    heartbeats,
    record,
    rows,
    scalars,
    toy,
    weights,
)
from stable_baselines3.common.monitor import load_results

from rlx.errors import InputError
from rlx.monitor.writer import MonitorWriter


def test_ppo_learns_cartpole_and_leaves_a_whole_run(start, tmp_path):
    command = start("train", "env=cartpole", "algo=ppo").wait()
    (run,) = tmp_path.glob("outputs/*/*")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d-\w{4}", f"{run.parent.name}/{run.name}")
    last = load_results(run / "monitor").sort_values("step", kind="stable")["r"][-100:]
    assert last.mean() > 475
    saved = record(run)
    assert (saved["format"], saved["state"], saved["timesteps"]) == (2, "finished", 100_096)
    assert saved["score"] == pytest.approx(last.mean())
    assert saved["command"] == "rlx train env=cartpole algo=ppo"
    assert f"{last.mean():.2f}" in command.stdout
    assert f"rlx plot {run.relative_to(tmp_path)}" in command.stdout
    assert re.search(r"Time: .*learning \d+%", command.stdout)
    for name in ".hydra/config.yaml", "train.log", "model.zip", "evaluations.csv", "curve.png":
        assert (run / name).stat().st_size > 0
    charts = scalars(run / "tensorboard")
    first_step = min(step for *_, step in all_rows(run))
    assert charts["rollout/ep_rew_mean"][0][0] == first_step
    assert charts["rollout/ep_rew_mean"][-1] == (100_096, pytest.approx(last.mean()))
    assert {f"env/0.{env}" for env in range(8)} | {"train/value_loss"} <= charts.keys()


@pytest.mark.long
def test_eight_workers_ending_on_the_same_step_write_eight_clean_files(train, run):
    overrides = "env=reacher", "algo=a2c", "n_envs=8", "total_timesteps=2000"
    train(*overrides, "hardware.vec=process", "hardware.workers=8").wait()
    expected = [(50, 400 * episode) for episode in range(1, 6)]
    assert rows(run, ("l", "step")) == {f"0.{env}.monitor.csv": expected for env in range(8)}
    assert len({score for score, *_ in all_rows(run)}) == 40
    assert len(load_results(run / "monitor")) == 40

    # The model and its statistics need nothing of rlx.
    script = (
        "import sys, pickle; sys.modules['rlx'] = None; from stable_baselines3 import A2C; "
        "statistics = pickle.load(open('vecnormalize.pkl', 'rb')); model = A2C.load('model.zip'); "
        "action, _ = model.predict(statistics.normalize_obs(model.observation_space.sample())); "
        "print(action.shape, round(statistics.obs_rms.count))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=run) == b"(2,) 2008\n"


@pytest.mark.long
def test_the_seed_alone_fixes_a_run(train, run, tmp_path):
    overrides = "algo=ppo", "total_timesteps=1000"
    train(*overrides, "hardware.vec=inline").wait()
    train(*overrides, "hardware.vec=process", into=tmp_path / "again").wait()
    train(*overrides, "seed=1", into=tmp_path / "other").wait()
    assert_same_run(tmp_path / "again", run)
    assert rows(tmp_path / "other") != rows(run)
    assert weights(tmp_path / "other") != weights(run)


def test_a_linear_schedule_falls_to_zero(train, run):
    train(
        *toy(delay=0.001), "algo=a2c", "algo.learning_rate=lin_0.01", "total_timesteps=500"
    ).wait()
    rates = scalars(run / "tensorboard")["train/learning_rate"]
    assert len(rates) > 2
    # A point may be taken part-way through the next rollout of five steps.
    assert all(0 <= rate - 0.01 * (1 - step / 500) + 1e-8 < 1.1e-4 for step, rate in rates)


def test_intervals_are_kept_to_the_step_however_short_the_iterations(train, run):
    intervals = "checkpoint.every=700", "checkpoint.keep=9", "eval.every=900", "eval.episodes=1"
    train(*toy(), "algo=a2c", "total_timesteps=2003", *intervals).wait()
    evaluations = (run / "evaluations.csv").read_text().splitlines()[1:]
    assert [int(line.split(",")[0]) for line in evaluations] == [900, 1800, 2005]
    # An evaluation that is as good as the best so far is saved too.
    assert checkpoint_steps(run) == [700, 900, 1400, 1800, 2005]


def test_a_resumed_process_does_not_count_replayed_steps_as_its_own(train, start, run):
    train(*toy(), "algo=a2c", "n_envs=2", "total_timesteps=300").wait()
    start("resume", run, "total_timesteps=400").wait()
    heartbeat = heartbeats(run)[0]
    assert (heartbeat.stage, heartbeat.steps, heartbeat.own_steps) == ("stopped", 400, 100)


def test_an_environment_beside_the_user_trains_in_workers_with_extra_columns(train, run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium, toy_envs\ngymnasium.register('Mine-v0', toy_envs.Toy)\n"
    )
    overrides = "env=gym", "env.id=mine:Mine-v0", "env.info_keys=[note,won]", "hardware.vec=process"
    train(*overrides, "algo=a2c", "n_envs=2", "total_timesteps=40").wait()
    episodes = load_results(run / "monitor")
    assert episodes["note"].tolist() == ['a,"b"\\nc'] * 4
    assert episodes["won"].tolist() == [True] * 4


@pytest.mark.long
def test_a_folder_in_use_or_used_is_refused_untouched(train, start, run):
    first = train(*toy(delay=0.01), "algo=a2c").until(lambda: has_episodes(run))
    hydra_record = contents(run / ".hydra")
    assert "in use" in train("algo=ppo").wait(2).stderr
    assert "still training" in start("resume", run).wait(2).stderr
    assert contents(run / ".hydra") == hydra_record
    with pytest.raises(InputError, match="Another writer"):
        MonitorWriter(run / "monitor/0.0.monitor.csv", {"t_start": 0})
    assert "running" in start("status", run).wait().stdout
    first.until(lambda: "rollout/ep_rew_mean" in scalars(run / "tensorboard"))
    first.until(lambda: re.search(r"steps/s, ETA [\d:]+, score 10.00\n", first.stderr))
    assert "\r" not in first.stderr

    first.end()
    assert "killed" in start("status", run).wait().stdout
    before = contents(run)
    assert "holds a run already" in train("algo=ppo").wait(2).stderr
    assert contents(run) == before


def test_runs_started_together_get_folders_of_their_own(start, tmp_path):
    commands = [start("train", *QUICK, "total_timesteps=10") for _ in range(3)]
    for command in commands:
        command.wait()
    assert [record(run)["state"] for run in tmp_path.glob("outputs/*/*")] == ["finished"] * 3


def test_a_folder_may_have_any_name(train, tmp_path):
    run = tmp_path / "l'été $HOME (1)"
    command = train("total_timesteps=10", into=run).wait()
    assert json.loads((run / "run.json").read_text())["state"] == "finished"
    next_command = command.stdout.split("Next:")[1].replace("rlx plot", "ls -d")
    listed = subprocess.check_output(next_command, shell=True, cwd=tmp_path, text=True)
    assert listed.strip() == run.name


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = [*RLX, "train", *QUICK, "algo=a2c", "total_timesteps=300", *toy(delay=0.005)]
    variables = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    subprocess.run(command, cwd=tmp_path, stderr=theirs, env=variables, check=True)
    shown = os.read(ours, 100_000).decode()
    assert re.search(r"\r *\d+%\|.*\| \d+/300 steps, \d+ steps/s, ETA [\d:]+, score 10.00", shown)


def test_a_finished_run_can_be_named_and_tagged(train, start, run):
    train(*toy(), "algo=a2c", "total_timesteps=10", "tags=draft").wait()
    assert record(run)["config"]["tags"] == ["draft"]
    start("resume", run, "name=the best", "tags=[paper,2]").wait()
    assert "name=the best tags=[paper,2]" in start("status", ".", "tags=2").wait().stdout


@pytest.mark.long
def test_a_replay_buffer_takes_memory_only_as_it_fills(train, tmp_path):
    resident = []
    for size in 1000, 1_000_000:
        run, keys = tmp_path / str(size), (f"algo.buffer_size={size}", "total_timesteps=1e6")
        command = train("env=gym", "env.id=Pendulum-v1", "recipe=sb3", "algo=ddpg", *keys, into=run)
        command.until(lambda: has_episodes(run))  # noqa: B023
        resident.append(psutil.Process(command.pid).memory_info().rss)
        command.end()
    assert resident[1] - resident[0] < 20e6  # The full one takes 40 MB.
