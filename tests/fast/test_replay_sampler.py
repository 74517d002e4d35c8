"""The compiled sampler draws what SB3's buffers would, and leaves the generator as they would."""

import numpy as np
import pytest
from fast.twins import CASES, CHOICES, FORCES, NOISE, VECTORS, train
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.cpu.replay_sampler import ReplaySampler
from rlx.envs.vec_env import SpacesVecEnv

GAMMA = 0.9


def filled_buffer(observations, actions, n_envs, n_steps, n_added):
    """A buffer of 13 steps, in which episodes end both ways."""
    arguments = 13 * n_envs, observations, actions, "cpu", n_envs
    buffer = ReplayBuffer(*arguments)
    if n_steps > 1:
        buffer = NStepReplayBuffer(*arguments, n_steps=n_steps, gamma=GAMMA)
    rng = np.random.default_rng(0)
    for _ in range(n_added):
        obs, next_obs = rng.uniform(0, 4, (2, n_envs, *observations.shape))
        dones = rng.random(n_envs) < 0.25
        infos = [{"TimeLimit.truncated": done and rng.random() < 0.5} for done in dones]
        taken = rng.uniform(0, 4, (n_envs, *actions.shape))
        buffer.add(obs, next_obs, taken, rng.normal(size=n_envs), dones, infos)
    return buffer


def assert_same_samples(buffer, normalizer=None):
    np.random.seed(3)
    expected = buffer.sample(200, normalizer)
    next_draw = np.random.random()
    np.random.seed(3)
    assert ReplaySampler.supports(buffer)
    found = ReplaySampler(buffer, 200).sample(GAMMA, normalizer)

    assert np.random.random() == next_draw
    for name in "observations", "actions", "next_observations":
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), strict=True)
    np.testing.assert_allclose(found.rewards, expected.rewards, atol=1e-6, strict=True)
    discounts = (1 - expected.dones) * (GAMMA if expected.discounts is None else expected.discounts)
    np.testing.assert_allclose(found.discounts, discounts, rtol=1e-6, strict=True)


@pytest.mark.parametrize("n_added", [1, 8, 13, 31])
@pytest.mark.parametrize("n_steps", [1, 4, 20])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_buffers_that_are_nearly_empty_full_or_overwritten(n_envs, n_steps, n_added):
    assert_same_samples(filled_buffer(VECTORS, FORCES, n_envs, n_steps, n_added))


@pytest.mark.parametrize("observations", [NOISE, CHOICES, spaces.Box(0, 4, (2, 3))])
def test_other_kinds_of_observations(observations):
    assert_same_samples(filled_buffer(observations, CHOICES, 2, 3, 9))


@pytest.mark.parametrize("n_steps", [1, 3])
def test_each_reward_is_normalised_and_clipped_before_the_sum(n_steps):
    normalizer = VecNormalize(SpacesVecEnv(2, VECTORS, FORCES), clip_obs=2, clip_reward=1)
    normalizer.obs_rms.mean[:], normalizer.ret_rms.var = np.arange(5), 0.5
    assert_same_samples(filled_buffer(VECTORS, FORCES, 2, n_steps, 20), normalizer)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_agent_samples_from_an_array_that_has_been_replaced(dtype):
    agent = train(CASES["ddpg"].build(fast=True), 18)
    buffer = agent.model.replay_buffer
    buffer.rewards = np.full(buffer.rewards.shape, 7, dtype)
    assert (agent.sample_minibatch(16).rewards == 7).all()
