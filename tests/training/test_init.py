"""Starting from trained weights, and scoring a model that plain SB3 saved."""

import json
import pickle
import shutil

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from commands import record, weights
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

FROZEN = "algo=a2c", "algo.learning_rate=0", "total_timesteps=5", "n_envs=1"


def policy_of(folder):
    return {name: tensor for name, tensor in weights(folder).items() if "/policy/" in name}


@pytest.fixture
def plain(tmp_path):
    """A policy that balances the pole, but only on observations that its normaliser has shifted."""
    env = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=1e3)
    env.obs_rms.mean, env.obs_rms.count = np.array([0, 0, 0, -100.0]), 1e12
    model = sb3.PPO("MlpPolicy", env, policy_kwargs={"net_arch": []})
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[0.0, 0, 0, 0], [0, 0, 5, 1]])
        model.policy.action_net.bias[:] = torch.tensor([0, -100.0])
    (tmp_path / "plain").mkdir()
    model.save(tmp_path / "plain/model.zip")
    env.save(tmp_path / "plain/vec_normalize.pkl")
    return tmp_path / "plain"


@pytest.mark.long
def test_a_run_starts_at_step_0_from_a_run_or_a_checkpoint(train, start, run, tmp_path):
    source = tmp_path / "source"
    train(
        "total_timesteps=512", "checkpoint.every=256", "algo.learning_rate=1e-3", into=source
    ).wait()
    train(*FROZEN, f"init={source}").wait()
    assert (policy_of(run), record(run)["timesteps"]) == (policy_of(source), 5)
    earlier = policy_of(source / "checkpoints/256")
    train(*FROZEN, "init=source/checkpoints/256", into=tmp_path / "earlier").wait()
    assert policy_of(tmp_path / "earlier") == earlier != policy_of(source)

    shutil.rmtree(source)
    start("resume", "earlier", "total_timesteps=10").wait()
    start("fork", "earlier", "checkpoint=0", "hydra.run.dir=again").wait()
    assert policy_of(tmp_path / "again") == earlier


def test_a_plain_model_brings_the_normaliser_beside_it(train, run, plain):
    keys = "init=plain/model.zip", "algo.policy_kwargs.net_arch=[]", "eval.episodes=2"
    train(*FROZEN, *keys, "eval.max_steps=100").wait()
    assert record(run)["evaluation"] == 100
    normalizer = pickle.loads((run / "vecnormalize.pkl").read_bytes())
    assert normalizer.obs_rms.mean[3] == pytest.approx(-100)


@pytest.mark.parametrize("place", ["vec_normalize.pkl", "model/vecnormalize.pkl", None])
def test_a_plain_model_is_scored_with_its_normaliser(start, plain, place):
    (plain / "model").mkdir()
    (plain / "vec_normalize.pkl").rename(plain / (place or "unrelated.pkl"))
    keys = "env=cartpole", "episodes=2", "max_steps=100", "json=true"
    mean = json.loads(start("eval", "plain/model.zip", *keys).wait().stdout)["mean"]
    assert mean == 100 if place else mean < 12


@pytest.mark.parametrize("cls", [sb3.SAC, sb3.DDPG, sb3.A2C])
def test_the_algorithm_of_a_plain_model_is_recognised(start, tmp_path, cls):
    cls("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}).save(tmp_path / "mine.zip")
    keys = "env=gym", "env.id=Pendulum-v1", "recipe=sb3", "env.max_episode_steps=3"
    assert "3 steps" in start("record", "mine.zip", *keys).wait().stdout
    assert (tmp_path / "mine-0.mp4").stat().st_size


@pytest.mark.long
def test_a_model_that_does_not_fit_is_refused_with_the_reason(train, start, run, plain, tmp_path):
    sb3.PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "raw.zip")
    (tmp_path / "notes.zip").write_text("no archive")
    linear = "init=plain/model.zip algo.policy_kwargs.net_arch=[]"
    for keys, message in {
        "init=raw.zip algo.policy_kwargs.net_arch=[8,64]": "policy_net.0.weight is [64, 4] there",
        "init=raw.zip algo.policy_kwargs.activation_fn=ReLU": "is Tanh there and ReLU here",
        "init=raw.zip env=pendulum": "its action space is Discrete(2)",
        "init=raw.zip algo=dqn": "is [64, 4] there and absent here",
        "init=raw.zip normalize.obs=true": "add normalize.obs=false",
        f"{linear} normalize.obs=false": "Leave out normalize.obs=false",
        "init=notes.zip": "no zip archive",
        "init=nowhere": "there is no such run",
    }.items():
        assert message in train(*keys.split()).wait(2).stderr
    assert not run.exists()
    assert "Add env=NAME" in start("eval", "raw.zip").wait(2).stderr
    assert "its observation space is" in start("eval", "raw.zip", "env=pendulum").wait(2).stderr
    shutil.copy(plain / "vec_normalize.pkl", plain / "vecnormalize.pkl")
    assert "Several normalisers" in start("eval", "plain/model.zip", "env=cartpole").wait(2).stderr
