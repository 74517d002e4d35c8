"""Fast agents resume bit for bit, and what they save belongs to stock SB3."""

import copy
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fast.twins import CASES, IMAGES, Wander, state, train
from stable_baselines3 import SAC

from rlx.algorithms.resources import use_threads
from rlx.algorithms.sb3.weights import copy_weights, read_weights, save_policy
from rlx.runs.folder import PolicyFolder

RESUMED = ["a2c", "a2c-images", "ppo-wide-relu", "ppo-images", "dqn-images", "sac-wide", "td3"]
RESUMED += ["ppo-sde", "maskable-levers", "tqc", "qrdqn", "ppo-own-extractor", "ppo-elu-adamw"]
RESUMED += ["xqc", "rainbow-tiles"]
COUNTERS = ["num_timesteps", "_n_updates", "_n_calls", "exploration_rate", "action_noise"]
CARRIED = [*COUNTERS, "_last_obs", "_last_episode_starts", "action_space", "replay_buffer"]


def snapshot(agent):
    model = agent.model
    return copy.deepcopy(
        {
            "parameters": model.get_parameters(),
            "log_ent_coef": getattr(model, "log_ent_coef", None),
            "attributes": {name: getattr(model, name) for name in CARRIED if hasattr(model, name)},
            "envs": model.env.envs,
            "generators": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
        }
    )


def restore(agent, saved):
    model, saved = agent.model, copy.deepcopy(saved)
    model.set_parameters(saved["parameters"])
    if saved["log_ent_coef"] is not None:
        model.log_ent_coef.data.copy_(saved["log_ent_coef"])
    vars(model).update(saved["attributes"])
    model.env.envs = saved["envs"]
    model.env._reset_seeds()
    random.setstate(saved["generators"][0])
    np.random.set_state(saved["generators"][1])
    torch.set_rng_state(saved["generators"][2])
    return agent


@pytest.fixture
def two_threads():
    with use_threads(2):
        yield


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", RESUMED)
def test_a_restored_model_continues_bit_for_bit(name):
    agent = train(CASES[name].build(fast=True), 18)
    saved = snapshot(agent)
    expected = state(train(agent, 18))

    for resumed in (CASES[name].build(fast=True, seed=2), agent):
        restore(resumed, saved)
        resumed.policy.predict(resumed.last_obs, deterministic=True)
        torch.testing.assert_close(state(train(resumed, 18)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["a2c", "a2c-images", "ppo", "sac-wide", "ppo-own-extractor"])
@pytest.mark.parametrize("first_fast", [True, False])
def test_checkpoints_pass_between_fast_and_stock(name, first_fast):
    agent = train(CASES[name].build(fast=first_fast), 18)
    saved = snapshot(agent)
    expected = state(train(agent, 18))
    other = restore(CASES[name].build(fast=not first_fast, seed=2), saved)
    torch.testing.assert_close(state(train(other, 18)), expected, rtol=1e-3, atol=1e-5)


def test_a_checkpoint_from_before_the_first_step_clears_the_optimiser():
    case = CASES["a2c-images"]
    untrained = case.build(fast=False).model.get_parameters()
    agent = train(case.build(fast=True), 12)
    agent.model.set_parameters(untrained)
    torch.testing.assert_close(state(agent), state(case.build(fast=True)), rtol=0, atol=0)


WITHOUT_RLX = """
import pathlib, sys
sys.modules["rlx"] = None
import gymnasium as gym, numpy as np, sb3_contrib, stable_baselines3, torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

class Noise(gym.Env):
    def __init__(self, model):
        self.observation_space, self.action_space = model.observation_space, model.action_space
    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}
    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}

for path in sorted(pathlib.Path().glob("*.zip")):
    algorithm = (vars(stable_baselines3) | vars(sb3_contrib))[path.stem.split("-")[0].upper()]
    model = algorithm.load(path)
    expected = np.load(path.with_suffix(".npz"))
    actions, _ = model.predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-6)
    model = algorithm.load(path, DummyVecEnv([lambda: Noise(model)] * model.n_envs))
    model.set_logger(Logger(None, []))
    before = model.policy.parameters_to_vector()
    model.learn(8, reset_num_timesteps=False)
    assert 0 < np.abs(model.policy.parameters_to_vector() - before).max() < 1, path
    print(path.stem)
"""


@pytest.mark.long
def test_model_zip_acts_and_learns_without_rlx(tmp_path, monkeypatch):
    monkeypatch.setattr(Wander, "stacks_frames", True, raising=False)
    names = ["a2c-images", "dqn-images", "ppo-sde", "qrdqn", "sac-wide", "td3", "tqc-sde"]
    for name in names:
        case = copy.deepcopy(CASES[name])
        case.arguments["learning_rate"] = 1e-3  # The schedule is a function of this test suite.
        model = train(case.build(fast=True), 18).model
        if name == "dqn-images":
            assert model.replay_buffer.frames.shape[2:] == IMAGES.shape[1:]
        model.save(tmp_path / name)
        actions, _ = model.predict(model._last_obs, deterministic=True)
        np.savez(tmp_path / name, observations=model._last_obs, actions=actions)

    command = [sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_RLX]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == names, result.stderr


@pytest.mark.long
def test_training_and_saving_leave_torchs_compiler_unloaded(tmp_path):
    script = """
import sys
from fast.twins import CASES, train
for name in "ppo", "sac":
    model = train(CASES[name].build(fast=True)).model
    model.save(name)
    model.set_parameters(name)
assert "torch._dynamo" not in sys.modules
train(CASES["ppo"].build(fast=False))
assert "torch._dynamo" in sys.modules
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)


def test_a_policy_is_saved_with_the_weights_that_it_is_given(tmp_path):
    class Nested(SAC):
        def _get_torch_save_params(self):
            modules, variables = super()._get_torch_save_params()
            return modules, [*variables, "extras.scale"]

    model = Nested("MlpPolicy", "Pendulum-v1", buffer_size=50, learning_starts=2, batch_size=2)
    model.extras = SimpleNamespace(scale=torch.ones(1))
    earlier = copy_weights(model.learn(3))
    model.learn(3).extras.scale += 1
    later = copy_weights(model)
    save_policy(model, PolicyFolder(tmp_path), earlier, None, None)

    saved = read_weights(PolicyFolder(tmp_path))
    for found, expected in (saved, earlier), (copy_weights(model), later):
        torch.testing.assert_close(found["variables"], expected["variables"], rtol=0, atol=0)
        torch.testing.assert_close(*(side["parameters"]["policy"] for side in (found, expected)))
    assert (earlier["variables"]["extras.scale"], later["variables"]["extras.scale"]) == (1, 2)
