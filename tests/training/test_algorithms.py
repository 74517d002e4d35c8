"""Each algorithm beyond SB3's first five resumes exactly, is scored and recorded, and loads."""

import json
import signal
import subprocess
import sys

import pytest
from commands import assert_same_run, checkpoint_steps, has_saved_past, record, toy

from rlx.config.algorithms import ALGORITHMS

SMALL = "algo.batch_size=16 algo.learning_starts=50 algo.buffer_size=150 total_timesteps=420"
PENDULUM = f"env=pendulum {SMALL} algo.policy_kwargs.net_arch=[16]"
CASES = {
    "ddpg": f"{PENDULUM} total_timesteps=2000",
    "tqc": f"{PENDULUM} algo.use_sde=true",
    "crossq": f"{PENDULUM} algo.learning_rate=cos_1e-3",
    "qrdqn": f"env=breakout {SMALL} algo.batch_size=4 algo.policy_kwargs.n_quantiles=5",
    "dqn": f"env=cartpole {SMALL} algo.replay_buffer_class=PrioritizedReplayBuffer algo.n_steps=2 "
    "algo.train_freq=1 algo.gradient_steps=1 total_timesteps=1500",
    "xqc": f"{PENDULUM} algo.n_steps=3 algo.learning_rate=lin_1e-3",
    "rainbow": f"env=breakout recipe=rlx {SMALL} algo.batch_size=4 algo.policy_kwargs.net_arch=[8]",
    "trpo": "env=cartpole algo.n_steps=64 algo.batch_size=128 total_timesteps=3000",
    "ars": "env=hopper algo.n_delta=2 algo.n_top=2 total_timesteps=8000",
    "recurrent_ppo": "env=cartpole algo.n_epochs=1 algo.policy_kwargs.lstm_hidden_size=8 "
    "total_timesteps=4000",
    # Long enough for the environments to get new seeds, each at a step of its own.
    "maskable_ppo": f"{' '.join(toy('Masked'))} n_envs=2 algo.n_steps=64 algo.n_epochs=1 "
    "total_timesteps=4500",
}
LOAD = """
import sys
if "{module}" != "rlx.agents":
    sys.modules["rlx"] = None
import {module}
model = {cls}.load(sys.argv[1])
action, _ = model.predict(model.observation_space.sample())
print(model.num_timesteps, model.action_space.contains(action[()]))
"""


@pytest.mark.long
@pytest.mark.parametrize("algo", CASES)
def test_an_algorithm_has_all_that_the_first_five_have(train, start, run, tmp_path, algo):
    overrides = f"algo={algo}", *CASES[algo].split(), "eval.episodes=2", "eval.max_steps=30"
    train(*overrides, "checkpoint.every=0", into=tmp_path / "reference").wait()
    total = record(tmp_path / "reference")["total_timesteps"]
    first = train(*overrides, f"checkpoint.every={total // 10}")
    first.until(lambda: has_saved_past(run, total // 2)).signal(signal.SIGKILL).wait(-9)
    assert checkpoint_steps(run)[-1] < total
    assert "not exact" not in start("resume", run).wait().stderr
    assert_same_run(run, tmp_path / "reference")

    scored = json.loads(start("eval", run, "json=true").wait().stdout)
    assert scored["mean"] == pytest.approx(record(run)["evaluation"], rel=1e-4)
    assert "2 steps" in start("record", run, "max_steps=2", "out=video.gif").wait().stdout
    assert not (tmp_path / "illegal action").exists()

    cls = ALGORITHMS[algo].stock_class
    script = LOAD.format(module=cls.rpartition(".")[0], cls=cls)
    loaded = subprocess.check_output([sys.executable, "-c", script, run / "model.zip"], text=True)
    assert loaded.split() == [str(record(run)["timesteps"]), "True"]


@pytest.mark.parametrize("backend", ["auto", "process"])
@pytest.mark.long
def test_no_illegal_action_is_ever_taken(train, start, run, tmp_path, backend):
    overrides = "algo=maskable_ppo", *CASES["maskable_ppo"].split(), f"hardware.vec={backend}"
    train(*overrides, "total_timesteps=2300", "eval.episodes=12").wait()
    assert record(run)["evaluation"] is not None
    assert "not exact" not in start("resume", run, "total_timesteps=2400").wait().stderr
    start("record", run, "out=video.gif", "deterministic=false").wait()
    assert not (tmp_path / "illegal action").exists()


@pytest.mark.long
@pytest.mark.parametrize("algo", ["recurrent_ppo", "maskable_ppo"])
def test_two_ranks_stay_in_step_under_a_kl_limit(train, run, algo):
    keys = "hardware.ranks=2", "algo.n_epochs=30", "algo.target_kl=1e-4", "total_timesteps=1024"
    train(f"algo={algo}", *CASES[algo].split(), *keys).wait()
    assert (record(run)["timesteps"], record(run)["incidents"]) == (1024, [])


@pytest.mark.parametrize("algo", ["qrdqn", "rainbow"])
def test_each_atari_frame_is_stored_once(train, run, algo):
    keys = "algo.buffer_size=100", "algo.learning_starts=200", "total_timesteps=100"
    train("env=breakout", f"algo={algo}", *keys).wait()
    assert sum(path.stat().st_size for path in run.glob("replay/*")) < 1.5 * 100 * 84 * 84


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=maskable_ppo", "Give it a method action_masks()"),
        ("algo=trpo hardware.ranks=2", "trpo cannot be distributed"),
        ("algo=trpo algo.ent_coef=0.1", "It belongs to algo=a2c"),
        ("env=pendulum algo=crossq algo.tau=0.1", "Unknown key algo.tau"),
        ("algo=ars n_envs=2", "Use n_envs=1"),
        ("algo=tqc", "tqc needs continuous actions"),
    ],
)
def test_what_an_algorithm_cannot_do_is_refused(start, overrides, message):
    assert message in start("train", *overrides.split()).wait(2).stderr
