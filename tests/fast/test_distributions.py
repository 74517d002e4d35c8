"""What the comparisons with SB3 do not reach: long rollouts, extreme logits and bad actions."""

import contextlib

import numpy as np
import pytest
import torch
from fast.twins import CHOICES, FORCES, LEVERS, VECTORS, Case
from stable_baselines3 import PPO


def network_for(actions):
    return Case(PPO, VECTORS, actions).build(fast=True).network


@pytest.mark.parametrize("rows", [1, 7, 8, 3000])
@pytest.mark.parametrize("actions", [FORCES, CHOICES, LEVERS])
def test_noise_that_is_drawn_ahead_is_the_same(actions, rows):
    network, features = network_for(actions), np.ones((rows, 5), np.float32)
    n_steps, results = 2500 // rows + 2, []
    for block in contextlib.nullcontext(), network.drawing_ahead(n_steps, rows):
        torch.manual_seed(0)
        with block:
            drawn = [network.sample_actions(features, None) for _ in range(n_steps)]
        drawn.append(network.sample_actions(features, None))
        results.append(np.array(drawn))
    np.testing.assert_array_equal(*results)


def test_logits_that_lie_far_apart():
    network, taken = network_for(CHOICES), np.arange(4)[:, None]
    actor = network.actor.forward(np.zeros((4, 5), np.float32))
    actor.outputs[:] = [300, 299, 250, -1000]
    logits = torch.tensor(actor.outputs, dtype=torch.float64, requires_grad=True)
    expected = torch.distributions.Categorical(logits=logits)
    log_probs, entropy = expected.log_prob(torch.arange(4)), expected.entropy().mean()
    (log_probs.sum() + 0.5 * entropy).backward()

    found = network.distribution.evaluate(actor, taken, None)
    np.testing.assert_allclose(found.log_probs, log_probs.detach(), rtol=1e-6)
    assert found.mean_entropy == pytest.approx(entropy.item(), rel=1e-6)
    np.testing.assert_allclose(found.backward(np.ones(4), 0.5), logits.grad, atol=1e-6)


@pytest.mark.parametrize("action", [-1, 4])
def test_an_action_outside_the_space_is_refused(action):
    network = network_for(CHOICES)
    actor = network.actor.forward(np.zeros((2, 5), np.float32))
    with pytest.raises(ValueError, match="outside the action space"):
        network.distribution.evaluate(actor, np.array([[0], [action]]), None)
