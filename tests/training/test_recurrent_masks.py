"""Recurrent PPO keeps to action masks wherever it acts. `Doors` fails at an illegal action."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
from commands import REAL_GPU, assert_same_run, record, stand_in_gpus
from memory_task import Doors

import rlx
from rlx.errors import InputError

DOORS = "env=memory_task:Doors-v0", "algo=recurrent_ppo"
SMALL = "algo.use_masks=true", "n_envs=2", "algo.n_steps=16", "algo.batch_size=12"
SMALL += "hardware.vec=inline", "algo.n_epochs=1", "algo.policy_kwargs.lstm_hidden_size=8"
LOAD = """
import sys; sys.modules["rlx"] = None
from sb3_contrib import RecurrentPPO
model = RecurrentPPO.load(sys.argv[1])
assert model.action_space.contains(model.predict(model.observation_space.sample())[0][()])
"""


def mean_return(policy, episodes=50):
    env, total = Doors(), 0.0
    for seed in range(episodes):
        (observation, _), state, is_last = env.reset(seed=seed), None, False
        while not is_last:
            action, state = policy.predict(observation, state, action_masks=env.action_masks())
            observation, reward, is_last, _, _ = env.step(action)
            total += reward
    return total / episodes


def test_by_default_it_learns_a_task_that_needs_memory_and_masks(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    keys = "total_timesteps=3000", "hardware.threads=1", "hardware.vec=inline"
    rlx.train(*DOORS, *keys, f"hydra.run.dir={run}")
    assert record(run)["evaluation"] > 0.95
    policy = rlx.load(run).policy()
    assert mean_return(policy) > 0.9
    with pytest.raises(InputError, match="action_masks="):
        policy.predict(np.zeros(2, np.float32))


@pytest.mark.long
@pytest.mark.parametrize(("device", "kind"), [("cpu", "MultiDiscrete"), ("gpu", "MultiBinary")])
def test_it_resumes_exactly_and_is_evaluated(train, start, run, tmp_path, device, kind):
    gpu = stand_in_gpus(1) if device == "gpu" and not REAL_GPU else {}
    keys = f"hardware={device}", f"env.kwargs.kind={kind}"
    words = *DOORS, *SMALL, *keys, "eval.episodes=4", "eval.deterministic=false"
    train(*words, "total_timesteps=128", into=tmp_path / "reference", **gpu).wait()
    train(*words, "total_timesteps=64", **gpu).wait()
    assert "not exact" not in start("resume", run, "total_timesteps=128", **gpu).wait().stderr
    assert_same_run(run, tmp_path / "reference")
    assert record(run)["evaluation"] is not None
    assert not (tmp_path / "illegal action").exists()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["Discrete", "MultiBinary"])
def test_its_saved_policy_keeps_to_the_masks(train, start, run, tmp_path, kind):
    env = DOORS[0], f"env.kwargs.kind={kind}"
    train(*env, DOORS[1], *SMALL, "total_timesteps=32").wait()
    start("record", run, "out=video.gif", "deterministic=false").wait()
    (tmp_path / "alone.zip").write_bytes((run / "model.zip").read_bytes())
    scored = start("eval", "alone.zip", *env, "episodes=9", "json=true").wait()
    assert 0 <= json.loads(scored.stdout)["mean"] <= 1
    if importlib.util.find_spec("onnxruntime"):
        assert "action_masks" in start("export", run).wait().stdout
    assert not (tmp_path / "illegal action").exists()
    if kind == "Discrete":
        subprocess.run([sys.executable, "-c", LOAD, run / "model.zip"], check=True)


@pytest.mark.long
@pytest.mark.parametrize(
    "key",
    [
        "callbacks.scores._target_=memory_task.masked_evaluation",
        "algo._target_=memory_task.OwnLoop",
    ],
)
def test_user_code_keeps_to_the_masks(train, tmp_path, key):
    assert "stock SB3" not in train(*DOORS, *SMALL, key, "total_timesteps=96").wait().stderr
    assert not (tmp_path / "illegal action").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [("env=cartpole", "or set algo.use_masks=false"), ("env=pendulum", "algo.use_masks=false")],
)
def test_masks_are_refused_where_there_are_none(train, env, message):
    assert message in train(env, "algo=recurrent_ppo", "algo.use_masks=true").wait(2).stderr
