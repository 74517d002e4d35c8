"""Prioritised replay: draws, weights and n-step returns by hand, and DQN and QR-DQN on it."""

import functools

import numpy as np
import pytest
import torch
from fast.twins import CASES, CHOICES, PARTS, VECTORS, Case, state, train
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from rlx.agents import PrioritizedReplayBuffer, Rainbow
from rlx.agents.prioritized_replay import Priorities, prioritized_buffer_class
from rlx.config import resolve
from rlx.errors import InputError

PRIORITIES = "algo.replay_buffer_class=PrioritizedReplayBuffer"


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def filled(steps, size=10, **options):
    """Return a buffer whose step k goes from the observation k to k + 0.5."""
    buffer = PrioritizedReplayBuffer(size, spaces.Box(0, 99), CHOICES, "cpu", **options)
    for index, (reward, end) in enumerate(steps):
        observation, infos = np.float32([[index]]), [{"TimeLimit.truncated": end == "limit"}]
        buffer.add(
            observation, observation + 0.5, np.zeros(1), np.array([reward]), [bool(end)], infos
        )
    return buffer


def learner(**values):
    model = Rainbow("MlpPolicy", None, _init_setup_model=False)
    vars(model).update(values)
    return model


def test_indices_are_drawn_in_proportion_to_their_priorities():
    priorities, size = Priorities(1000), 200
    priorities.set(np.arange(size), 1e-9)
    priorities.set(np.array([0, 63, 64, 199]), np.array([1.0, 2.0, 3.0, 4.0]))
    counts = np.bincount(np.concatenate([priorities.draw(7, size) for _ in range(3000)]))
    assert counts[[0, 63, 64, 199]] / counts.sum() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    # Ten equal parts of the total are exactly those shares.
    assert priorities.draw(10, size).tolist() == [0, 63, 63, 64, 64, 64, 199, 199, 199, 199]


@pytest.mark.parametrize(("remaining", "weight"), [(1.0, 0.25**0.4), (0.5, 0.25**0.7), (0, 0.25)])
def test_errors_set_priorities_and_the_weights_undo_them_by_the_end(remaining, weight):
    buffer = filled([(0, "")] * 2)
    buffer.update_priorities(np.array([0, 1]), np.array([-1.0, 16.0]))  # The priorities are 1, 4.
    indices, batch = buffer.sample_by_priority(5, learner(_current_progress_remaining=remaining))
    assert indices.tolist() == [0, 1, 1, 1, 1]
    assert batch.weights.ravel() == pytest.approx([1, *[weight] * 4], rel=1e-5)


def test_a_new_transition_gets_the_highest_priority_so_far():
    buffer = filled([(0, "")] * 2, size=2)
    buffer.update_priorities(np.array([1]), np.array([9.0]))
    buffer.update_priorities(np.array([0, 1]), np.array([np.nan, 4.0]))
    assert buffer.priorities.values[:2] == pytest.approx([1, 2])
    buffer.add(np.zeros((1, 1)), np.zeros((1, 1)), np.zeros(1), np.zeros(1), [False], [{}])
    assert buffer.priorities.values[:2] == pytest.approx([3, 2])


def test_n_step_returns_stop_at_an_episodes_end_and_at_the_newest_step():
    steps = [(50, ""), (1, ""), (2, "terminal"), (4, ""), (8, ""), (16, ""), (32, "limit")]
    buffer = filled([*steps, (64, ""), (128, "")], size=8)  # The last step overwrites the first.
    _, batch = buffer.sample_by_priority(8, learner(n_steps=3, gamma=0.5))
    columns = batch.observations, batch.rewards, batch.discounts, batch.next_observations
    assert sorted(np.hstack(columns).tolist()) == [
        [1, 1 + 2 / 2, 0, 2.5],
        [2, 2, 0, 2.5],
        [3, 4 + 8 / 2 + 16 / 4, 1 / 8, 5.5],
        [4, 8 + 16 / 2 + 32 / 4, 1 / 8, 6.5],
        [5, 16 + 32 / 2, 1 / 4, 6.5],  # After a time limit, the last observation has a value.
        [6, 32, 1 / 2, 6.5],
        [7, 64 + 128 / 2, 1 / 4, 8.5],
        [8, 128, 1 / 2, 8.5],
    ]


def trained_by_agent(case, fast):
    agent = case.build(fast=fast)
    agent.model.train = functools.partial(type(agent).train, agent)  # which SB3's `learn` calls
    return train(agent)


@pytest.mark.filterwarnings("ignore:`n_steps=2` is ignored")
@pytest.mark.parametrize(("algorithm", "observations"), [(DQN, PARTS), (QRDQN, VECTORS)])
def test_dqn_learns_the_same_by_priority_on_the_fast_path(algorithm, observations):
    arguments = {"replay_buffer_class": prioritized_buffer_class(observations), "n_steps": 2}
    case = Case(algorithm, observations, CHOICES, arguments)
    plain, fast = (trained_by_agent(case, fast) for fast in (False, True))
    torch.testing.assert_close(state(fast), state(plain), rtol=2e-3, atol=2e-5)
    priorities = [agent.replay_buffer.priorities.values[:30] for agent in (plain, fast)]
    assert priorities[0] == pytest.approx(priorities[1], rel=1e-3) and priorities[0].std() > 0.1


@pytest.mark.parametrize("name", ["dqn", "qrdqn"])
def test_with_equal_priorities_a_loss_is_that_of_sb3(name):
    options = {"replay_buffer_class": PrioritizedReplayBuffer, "learning_starts": 99}
    options |= {"replay_buffer_kwargs": {"alpha": 0}, "learning_rate": 0}
    case = Case(CASES[name].algorithm, VECTORS, CHOICES, CASES[name].arguments | options)
    agent = train(case.build(fast=False))
    agent.train(gradient_steps=1, batch_size=30)  # It draws each of the 30 transitions once.
    ours = agent.model.logger.name_to_value["train/loss"]
    agent.model.train(gradient_steps=1, batch_size=30_000)
    assert ours == pytest.approx(agent.model.logger.name_to_value["train/loss"], rel=0.02)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"env=pendulum algo=sac {PRIORITIES}", "is for dqn, qrdqn and rainbow"),
        ("algo=rainbow algo.replay_buffer_class=HerReplayBuffer", "a replay buffer of its own"),
        ("algo=rainbow algo.optimize_memory_usage=true", "Leave out algo.optimize_memory_usage"),
        (f"algo=dqn {PRIORITIES} algo.replay_buffer_kwargs.alpha=6", "a number from 0 to 1"),
        ("env=pendulum algo=xqc algo.batch_size=1", "algo.batch_size to 2 or more"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        resolve(words.split())
