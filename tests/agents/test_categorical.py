"""Distributions of returns, against values worked out by hand, in torch and in C."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from rlx.agents import XQC
from rlx.agents.categorical import Support, cross_entropy, discounted_returns
from rlx.algorithms.cpu.networks import categorical

SUPPORT = Support(n_atoms=5, v_max=2.0)  # -2, -1, 0, 1, 2
ATOMS = SUPPORT.atoms.numpy()


def project_in_torch(probabilities, rewards, discounts):
    return SUPPORT.project(*map(torch.tensor, (probabilities, rewards, discounts))).numpy()


def project_in_c(probabilities, rewards, discounts):
    return categorical.project(probabilities, ATOMS, rewards, discounts)


@pytest.mark.parametrize("project", [project_in_torch, project_in_c])
@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.1, 0.2, 0.3, 0.15, 0.25]),  # Every value lies exactly on an atom.
        (1, 1, [0, 0.1, 0.2, 0.3, 0.4]),  # The value 3 goes to the last atom.
        (0.25, 0.5, [0, 0.125, 0.4375, 0.375, 0.0625]),  # -0.75, -0.25, 0.25, 0.75, 1.25
        (-1.3, 0, [0.3, 0.7, 0, 0, 0]),  # The episode has ended.
        (-70, 0.9, [1, 0, 0, 0, 0]),
        (math.inf, 0.9, [0, 0, 0, 0, 1]),
        (math.nan, 0.9, None),
    ],
)
def test_the_projection(project, reward, discount, expected):
    probabilities = np.float32([[0.1, 0.2, 0.3, 0.15, 0.25], [0, 0, 1, 0, 0]])
    projected = project(probabilities, np.float32([[reward], [0]]), np.float32([[discount], [1]]))
    assert projected[1].tolist() == [0, 0, 1, 0, 0]
    if expected is None:
        assert np.isnan(projected[0]).any()
    else:
        assert projected[0] == pytest.approx(expected, abs=1e-6)


def test_the_mean_and_the_cross_entropy():
    logits = np.log(np.float32([[1, 1, 2, 4, 8]])) + 100  # of 1/16, 1/16, 1/8, 1/4 and 1/2
    targets = np.float32([[0, 0, 0.5, 0.5, 0]])
    mean, loss = (-2 - 1 + 4 + 16) / 16, 2.5 * math.log(2)
    assert SUPPORT.mean(torch.tensor(logits)).item() == pytest.approx(mean, rel=1e-4)
    assert cross_entropy(*map(torch.tensor, (logits, targets))).item() == pytest.approx(
        loss, rel=1e-4
    )
    assert categorical.softmax_and_mean(logits, ATOMS)[1] == pytest.approx([mean], rel=1e-4)
    losses, grad = categorical.cross_entropy(logits, targets)
    assert losses == pytest.approx([loss], rel=1e-4)
    assert grad[0] == pytest.approx([1 / 16, 1 / 16, -3 / 8, -1 / 4, 1 / 2], rel=1e-4)


def add(buffer, reward, end=""):
    zeros, infos = np.zeros((1, *buffer.obs_shape)), [{"TimeLimit.truncated": end == "limit"}]
    buffer.add(zeros, zeros, np.zeros((1, 1)), np.array([reward]), np.array([bool(end)]), infos)


def test_returns_end_at_a_termination_and_go_on_past_a_time_limit():
    buffer = ReplayBuffer(5, spaces.Box(-1, 1), spaces.Box(-1, 1), "cpu")
    for step in (99, ""), (1, ""), (2, "terminal"), (4, "limit"), (8, ""), (16, ""):
        add(buffer, *step)
    assert discounted_returns(buffer, 0.5).ravel().tolist() == [2, 2, 12, 16, 16]


def test_the_reward_scale_keeps_the_largest_return_among_the_atoms_and_never_shrinks():
    model = XQC("MlpPolicy", "Pendulum-v1", gamma=0, buffer_size=4, device="cpu")

    def scale_after(*rewards):
        for reward in rewards:
            add(model.replay_buffer, reward)
        return model.policy.support.fit_reward_scale(model)

    assert scale_after(0, 0, 0, 0) == 1
    assert scale_after(-3e-4, 3e-4, -3e-4, 3e-4) == pytest.approx(3e-4)  # their deviation
    assert scale_after(100, 100, 100, 101) == pytest.approx(101 / 4)  # 0.8 of the atoms' 5
    assert scale_after(1, 1, 1, 1) == pytest.approx(101 / 4)
