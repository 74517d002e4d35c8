"""A run that is stopped and resumed ends bit for bit like one that never stopped."""

import shutil
import signal
import subprocess
import sys

import pytest
from commands import (
    all_rows,
    assert_same_run,
    checkpoint_steps,
    has_saved_past,
    record,
    scalars,
    toy,
)

from rlx.system.resources import available_cores

SMALL = "algo.policy_kwargs.net_arch=[32] algo.batch_size=32 algo.learning_starts=100"
ATARI = "env=breakout n_envs=2 env.sticky_actions=0.25 total_timesteps=600 hardware.threads=auto"
# Each replay buffer is small enough to wrap round.
CASES = {
    "a2c atari": f"{ATARI} algo=a2c",
    "ppo atari": f"{ATARI} algo=ppo algo.n_steps=16 algo.batch_size=16 algo.n_epochs=1",
    "dqn atari": f"{ATARI} algo=dqn algo.learning_starts=50 algo.buffer_size=150 algo.batch_size=8",
    "a2c mujoco": "env=hopper algo=a2c n_envs=2 total_timesteps=3000 hardware.vec=process",
    "ppo mujoco": "env=hopper algo=ppo algo.n_steps=64 total_timesteps=1500",
    "sac mujoco": f"env=hopper algo=sac {SMALL} algo.buffer_size=300 total_timesteps=900",
    "td3 mujoco": f"env=reacher algo=td3 {SMALL} n_envs=2 normalize.obs=true total_timesteps=1500 "
    "algo.action_noise=ornstein-uhlenbeck algo.buffer_size=300",
    "a2c classic gsde": "env=pendulum algo=a2c total_timesteps=10000",
    "ppo classic": "env=cartpole algo=ppo total_timesteps=15000",
    "dqn classic": "env=cartpole algo=dqn algo.buffer_size=1500 algo.n_steps=3 "
    "total_timesteps=3000",
    "sac classic gsde stock": f"env=pendulum algo=sac {SMALL} algo.use_sde=true algo.train_freq=4 "
    "total_timesteps=900 fast=false",
    "td3 classic shared rows": f"env=pendulum algo=td3 {SMALL} algo.buffer_size=300 "
    "algo.optimize_memory_usage=true algo.replay_buffer_kwargs.handle_timeout_termination=false "
    "total_timesteps=900",
    "sac dict": f"{' '.join(toy('Goal'))} algo=sac {SMALL} algo.buffer_size=200 "
    "total_timesteps=400",
    "sac her": f"{' '.join(toy('Goal'))} algo=sac {SMALL} algo.buffer_size=200 total_timesteps=400 "
    "algo.replay_buffer_class=HerReplayBuffer",
    "a3c lstm": "env=cartpole algo=a3c algo.lstm=true algo.policy_kwargs.lstm_hidden_size=16 "
    "total_timesteps=3000",
}


IN_MAKE_TEST = ["ppo classic"]


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in IN_MAKE_TEST else pytest.mark.long) for c in CASES]
)
def test_a_signal_then_a_kill_change_nothing(train, start, run, tmp_path, case):
    overrides = CASES[case].split()
    reference = tmp_path / "reference"
    train(*overrides, "checkpoint.every=0", into=reference).wait()
    total = record(reference)["total_timesteps"]

    first = train(*overrides, f"checkpoint.every={total // 10}")
    first.until(lambda: has_saved_past(run, total // 5)).signal(signal.SIGTERM).wait(143)
    stopped_at = checkpoint_steps(run)[-1]
    second = start("resume", run).until(lambda: has_saved_past(run, max(stopped_at, total // 2)))
    second.signal(signal.SIGKILL).wait(-9)
    assert checkpoint_steps(run)[-1] < total
    third = start("resume", run).wait()

    assert "not exact" not in second.stderr + third.stderr
    if "atari" in case:
        assert f"cpu, {available_cores()} thread" in third.stderr
    assert_same_run(run, reference)


@pytest.mark.long
def test_evaluation_and_video_do_not_alter_training(train, run, tmp_path):
    overrides = "env=pendulum", "algo=a2c", "total_timesteps=2000"
    train(*overrides, into=tmp_path / "plain").wait()
    watched = "eval.episodes=2", "eval.every=700", "eval.deterministic=false", "video.every=1500"
    train(*overrides, *watched, "video.max_steps=5", "hardware.vec=inline").wait()
    assert_same_run(run, tmp_path / "plain")
    assert len((run / "evaluations.csv").read_text().splitlines()) == 4
    assert sorted(path.name for path in run.glob("videos/*")) == ["1536.mp4", "2048.mp4"]


@pytest.mark.long
def test_a_moved_run_goes_on_to_a_larger_budget_as_one_curve(train, start, run, tmp_path):
    train("algo=a2c", "total_timesteps=4000", into=tmp_path / "reference").wait()
    train("algo=a2c", "total_timesteps=2000", into=tmp_path / "before").wait()
    shutil.move(tmp_path / "before", run)
    assert "has finished" in start("resume", run).wait().stdout
    start("resume", run, "total_timesteps=4e3", "checkpoint.keep=1").wait()

    assert_same_run(run, tmp_path / "reference")
    assert checkpoint_steps(run) == [4000]
    steps = [step for step, _ in scalars(run / "tensorboard")["rollout/ep_rew_mean"]]
    assert steps == sorted(set(steps))
    assert steps[0] < 2000 < steps[-1] == 4000
    in_order = sorted(all_rows(run, ("step", "t")))
    assert [t for _, t in in_order] == sorted(t for _, t in in_order)
    assert in_order[-1][1] <= record(run)["elapsed"]


@pytest.mark.long
def test_a_run_resumes_where_the_c_code_is_not_built_and_says_so(train, run):
    train("env=pacman", "algo=a2c", "n_envs=1", "total_timesteps=10").wait()
    script = (
        "import sys; sys.modules['rlx.algorithms.cpu.networks._kernels'] = None\n"
        "from rlx.cli.main import console; console()"
    )
    command = [sys.executable, "-c", script, "resume", run, "total_timesteps=20"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "install gcc or clang" in said
    assert "not exact" in said
    assert "the fast paths changed from True to False" in said
    assert record(run)["timesteps"] == 20


def test_an_environment_that_does_not_replay_says_so(train, start, run):
    train(*toy("Unrepeatable", length=7), "algo=a2c", "total_timesteps=100").wait()
    assert "not exact" in start("resume", run, "total_timesteps=200").wait().stderr
    # The episode under way at step 100 is neither finished nor logged.
    expected = [*range(7, 100, 7), *range(107, 200, 7)]
    assert all_rows(run) == [(7, 7, step) for step in expected]
    assert "inexact resume" in [each["kind"] for each in record(run)["incidents"]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algo.learning_rate=0.1", "algo.learning_rate cannot change"),
        ("env=pendulum", "env cannot change"),
        ("total_timestep=9", "Did you mean total_timesteps?"),
        ("total_timesteps=40", "less than the 80 steps"),
    ],
)
def test_unsafe_overrides_are_refused_by_name(train, start, run, override, message):
    train("algo=a2c", "total_timesteps=80").wait()
    before = record(run)
    assert message in start("resume", run, override).wait(2).stderr
    assert record(run) == before
