"""A subclass's own defaults give way to the user's keys and to no others."""

import dataclasses
import io
import json
import sys
import zipfile

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv

from rlx.algorithms.building import build_agent
from rlx.algorithms.sb3.subclass import subclass_values
from rlx.config import resolve
from rlx.config.changes import changed_config

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

TUNED_GAMMA, TUNED_LAMBDA = 0.98, 0.8  # RL Zoo's, for PPO on CartPole


class OwnBuffer(RolloutBuffer):
    pass


class InSignature(PPO):
    def __init__(self, *args, gamma=0.6, rollout_buffer_class=OwnBuffer, **kwargs):
        super().__init__(*args, gamma=gamma, rollout_buffer_class=rollout_buffer_class, **kwargs)


class Grandchild(InSignature):
    def __init__(self, policy, env, **kwargs):
        super().__init__(policy, env, **kwargs)


class BySetdefault(PPO):
    def __init__(self, *args, **kwargs):
        kwargs.setdefault("gamma", 0.6)
        kwargs.setdefault("policy_kwargs", {"net_arch": [7], "activation_fn": torch.nn.ELU})
        super().__init__(*args, **kwargs)


class HardCoded(PPO):
    def __init__(self, *args, **kwargs):
        super().__init__("MlpPolicy", *args, gamma=0.6, seed=99, device="cpu", **kwargs)


class Overwriting(PPO):
    def __init__(self, environment, **kwargs):
        kwargs["gamma"] = 0.6
        PPO.__init__(self, "MlpPolicy", environment, **kwargs)


class OnlyEnv(PPO):
    def __init__(self, env, /):
        super().__init__("MlpPolicy", env, gamma=0.6)


class OnlyPositional(PPO):
    def __init__(self, *args):
        super().__init__(*args, gamma=0.6)


class Deriving(PPO):
    def __init__(self, policy, env, learning_rate=0.01, **kwargs):
        self.horizon = kwargs["n_steps"]
        super().__init__(policy, env, lambda remaining: 2 * learning_rate, **kwargs)


class Noisy(TD3):
    def __init__(self, env, **kwargs):
        super().__init__("MlpPolicy", env, action_noise=NormalActionNoise([0], [0.3]), **kwargs)


class Trading(PPO):
    def __init__(self, *args, api_key, **kwargs):
        self.headers, self.venue = {"Authorization": f"Bearer {api_key}"}, "paper"
        self.api_key = api_key
        super().__init__(*args, **kwargs)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "subclasses", sys.modules[__name__])


def configured(*words):
    return resolve([*words])


def under(config, cls, **keys):
    """Quicker than composing, and what a fork does."""
    keys = {f"algo.{key.replace('__', '.')}": value for key, value in keys.items()}
    return changed_config(config, {"algo._target_": f"subclasses.{cls.__name__}", **keys})


def environment(name="CartPole-v1"):
    return DummyVecEnv([lambda: gym.make(name)])


def built(config, name="CartPole-v1"):
    return build_agent(config, environment(name), torch.device("cpu")).model


@pytest.fixture(scope="module")
def cartpole():
    return configured("env=cartpole", "seed=3", "normalize.reward=true")


@pytest.fixture(scope="module")
def with_gamma():
    return configured("env=cartpole", "algo.gamma=0.99")  # SB3's default, and still the user's


SHAPES = InSignature, Grandchild, BySetdefault, HardCoded, Overwriting, OnlyEnv, OnlyPositional


@pytest.mark.parametrize("cls", SHAPES)
def test_its_own_default_beats_a_tuned_value_and_not_the_users(cls, cartpole, with_gamma):
    config = under(cartpole, cls)
    model = built(config)
    assert (model.gamma, model.get_vec_normalize_env().gamma) == (0.6, 0.6)
    assert (model.gae_lambda, model.seed) == (TUNED_LAMBDA, 3)
    assert subclass_values(config.algo, environment())["gamma"] == 0.6
    config = under(with_gamma, cls)
    assert built(config).gamma == 0.99
    assert "gamma" not in subclass_values(config.algo, environment())


def test_a_file_of_the_users_counts_as_the_user(tmp_path):
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/mine.yaml").write_text(
        "defaults: [ppo, _self_]\n_target_: subclasses.InSignature\ngamma: 0.99\n"
    )
    config = configured("--config-dir", str(tmp_path), "algo=mine")
    model = built(config)
    assert (config.algo.label, model.gamma, type(model.rollout_buffer)) == ("mine", 0.99, OwnBuffer)

    (tmp_path / "zoo.yml").write_text("CartPole-v1: {n_timesteps: 10, gamma: 0.9}\n")
    assert built(under(configured(f"zoo={tmp_path / 'zoo.yml'}"), InSignature)).gamma == 0.9


def test_the_user_changes_one_of_its_policy_kwargs_and_it_keeps_the_others(cartpole):
    config = under(cartpole, BySetdefault, policy_kwargs__activation_fn="ReLU")
    policy = built(config).policy
    assert (policy.net_arch, policy.activation_fn) == ([7], torch.nn.ReLU)
    recorded = subclass_values(config.algo, environment())["policy_kwargs"]
    assert recorded == {"net_arch": [7], "activation_fn": "ReLU"}


def test_what_it_derives_from_a_value_is_kept_and_is_not_derived_twice(cartpole):
    config = under(cartpole, Deriving)
    recorded = dataclasses.replace(config.algo, **subclass_values(config.algo, environment()))
    assert recorded.learning_rate.endswith("Deriving.__init__.lambda")
    model = built(dataclasses.replace(config, algo=recorded))
    assert (model.lr_schedule(1), model.horizon) == (0.02, 32)
    assert built(under(cartpole, Deriving, learning_rate=0.2)).lr_schedule(1) == 0.4


def test_its_own_noise_is_used_and_recorded():
    config = under(configured("env=pendulum", "algo=td3", "algo.buffer_size=10"), Noisy)
    assert built(config, "Pendulum-v1").action_noise._sigma == [0.3]
    recorded = subclass_values(config.algo, environment("Pendulum-v1"))
    assert (recorded["action_noise"], recorded["action_noise_std"]) == ("normal", 0.3)
    config = under(config, Noisy, action_noise_std=0.7)
    assert built(config, "Pendulum-v1").action_noise._sigma == [0.7]


def test_a_run_from_before_user_keys_keeps_the_values_that_it_trained_with(cartpole):
    old = dataclasses.replace(cartpole, algo=dataclasses.replace(cartpole.algo, user_keys=None))
    model = built(under(old, InSignature))
    assert (model.gamma, type(model.rollout_buffer)) == (TUNED_GAMMA, RolloutBuffer)


def test_an_attribute_with_a_secret_is_not_saved(cartpole, monkeypatch):
    monkeypatch.setenv("VENUE_KEY", "k3y-of-mine")
    model = built(under(cartpole, Trading, kwargs__api_key="${oc.env:VENUE_KEY}"))
    assert model.headers == {"Authorization": "Bearer k3y-of-mine"}
    model.save(archive := io.BytesIO())
    saved = json.loads(zipfile.ZipFile(archive).read("data"))
    assert saved["venue"] == "paper" and not {"headers", "api_key"} & saved.keys()
