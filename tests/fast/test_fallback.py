"""What the fast paths do not cover trains on stock SB3."""

import logging
import os

import pytest
import torch
from fast.twins import CHOICES, FORCES, IMAGES, VECTORS, Case, Wander, train
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from rlx.algorithms.acceleration import build_fast_agent, choose_buffers
from rlx.algorithms.buffers.frame_buffer import FrameBuffer
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.host_memory import PinnedReplayBuffer, PinnedRolloutBuffer
from rlx.algorithms.resources import use_threads
from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.config.algorithms import ALGORITHMS

CPU = torch.device("cpu")


class OwnAdam(torch.optim.Adam):
    pass


def ppo(observations=VECTORS, **policy_kwargs):
    return Case(PPO, observations, CHOICES, {"policy_kwargs": policy_kwargs})


UNCOVERED = {
    "this policy class": Case(PPO, VECTORS, FORCES, {"policy": ActorCriticPolicy}),
    "rollout buffer": Case(A2C, VECTORS, FORCES, {"rollout_buffer_class": RolloutBuffer}),
    "this action space": Case(PPO, VECTORS, spaces.MultiDiscrete([[2, 3], [4, 5]])),
    "this activation": ppo(activation_fn=torch.nn.GELU),
    "this optimiser": ppo(optimizer_class=OwnAdam),
    "squash_output": ppo(squash_output=True),
    "full_std": ppo(full_std=False),
    "share_features_extractor": ppo(IMAGES, share_features_extractor=False),
}


@pytest.mark.parametrize("name", UNCOVERED)
def test_uncovered_configurations_stay_stock_and_say_so(name, caplog):
    case = UNCOVERED[name]
    with caplog.at_level(logging.INFO, logger="rlx.algorithms.acceleration"):
        assert case.fast_agent_class() is None
    assert "stock SB3" in caplog.text
    assert name in caplog.text


def test_other_algorithms_stay_stock():
    entry = ALGORITHMS["trpo"]
    agent = build_fast_agent(entry, {"policy": "MlpPolicy"}, ppo().env(), seed=0, device=CPU)
    assert (type(agent), type(agent.model)) == (OnPolicyAgent, TRPO)


@pytest.mark.parametrize(
    ("stacked", "arguments", "expected"),
    [
        (True, {}, FrameBuffer),
        (True, {"policy_kwargs": {"activation_fn": torch.nn.GELU}}, FrameBuffer),
        (True, {"n_steps": 3}, None),
        (True, {"optimize_memory_usage": True}, None),
        (True, {"replay_buffer_class": ReplayBuffer}, ReplayBuffer),
        (False, {}, None),
    ],
)
def test_frames_are_stored_once_only_where_they_stack(stacked, arguments, expected, monkeypatch):
    monkeypatch.setattr(Wander, "stacks_frames", stacked, raising=False)
    case = Case(DQN, IMAGES, CHOICES, arguments)
    chosen = arguments | choose_buffers(case.entry, case.all_arguments(), case.env(), CPU)
    assert chosen.get("replay_buffer_class") is expected


@pytest.mark.parametrize(
    ("algorithm", "key", "buffer"),
    [
        (PPO, "rollout_buffer_class", PinnedRolloutBuffer),
        (DQN, "replay_buffer_class", PinnedReplayBuffer),
    ],
)
def test_a_gpu_gets_stock_updates_and_pinned_buffers(algorithm, key, buffer):
    case = Case(algorithm, IMAGES, CHOICES)
    assert case.fast_agent_class("cuda") is None
    chosen = choose_buffers(case.entry, case.all_arguments(), case.env(), torch.device("cuda"))
    assert chosen == {key: buffer}


def test_the_model_names_sb3s_buffer_class_so_that_it_loads_without_rlx(monkeypatch):
    monkeypatch.setattr(Wander, "stacks_frames", True, raising=False)
    model = Case(DQN, IMAGES, CHOICES).build(fast=True).model
    assert (type(model.replay_buffer), model.replay_buffer_class) == (FrameBuffer, ReplayBuffer)


@pytest.mark.parametrize(
    ("age", "reason"),
    [(None, "install gcc or clang"), (-60, "has changed since"), (60, "does not load")],
)
def test_without_the_c_code_models_train_on_stock_sb3(age, reason, tmp_path, monkeypatch, caplog):
    built = tmp_path / "foreign.so"
    if age:
        built.write_text("no library of this machine")
        edited = max(source.stat().st_mtime for source in kernels.editable_sources())
        os.utime(built, (edited + age,) * 2)
    monkeypatch.setattr(kernels, "_built_library", lambda: built if age else None)
    monkeypatch.setattr(kernels, "library", kernels.library.__wrapped__)
    with caplog.at_level(logging.INFO, logger="rlx.algorithms.acceleration"):
        assert ppo(IMAGES).fast_agent_class() is None
    assert reason in caplog.text
    with use_threads(2):
        assert train(ppo().build(fast=False)).has_updated
