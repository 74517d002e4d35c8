"""The frame buffer samples what SB3's buffer does, from an eighth of the memory."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from rlx.agents import PrioritizedReplayBuffer, Rainbow
from rlx.algorithms.buffers.frame_buffer import FrameBuffer, PrioritizedFrameBuffer
from rlx.config.environments import AtariConfig
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv
from rlx.envs.vector.pool import Backend

ENVS = 2
STACKS = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(4)


@pytest.fixture(scope="module")
def breakout():
    """Transitions with lost lives, time limits and a restart that no `done` announces."""
    config = AtariConfig(family="atari", game="breakout", max_episode_steps=60)
    games = EpisodeTracker(config, ENVS, Backend("native"), seed=0)
    transitions = []
    with contextlib.closing(TrainingVecEnv(games, lambda episodes: None)) as env:
        for step, actions in enumerate(np.random.default_rng(0).integers(4, size=(150, ENVS))):
            if step in (0, 130):
                observations = env.reset()
            following, rewards, dones, infos = env.step(actions)
            last = following.copy()
            for index in np.flatnonzero(dones):
                last[index] = infos[index]["terminal_observation"]
            transitions.append((observations, last, actions, rewards, dones, infos))
            observations = following
    return transitions


def sample_all_rows(buffer):
    np.random.seed(0)
    sample = buffer.sample_rows if isinstance(buffer, FrameBuffer) else buffer._get_samples
    return sample(np.arange(buffer.size()).repeat(6))


@pytest.mark.parametrize("timeouts", [True, False])
def test_samples_match_stock_as_the_ring_turns(breakout, timeouts):
    fast, stock = (
        kind(25 * ENVS, STACKS, ACTIONS, "cpu", ENVS, handle_timeout_termination=timeouts)
        for kind in (FrameBuffer, ReplayBuffer)
    )
    terminals, loose_ends = 0, set()
    for step, transition in enumerate(breakout):
        fast.add(*transition)
        stock.add(*transition)
        loose_ends |= fast.loose_ends.keys()
        if step % 7 == 0:
            ours, theirs = sample_all_rows(fast), sample_all_rows(stock)
            for name in ("observations", "actions", "rewards", "dones"):
                assert torch.equal(getattr(ours, name), getattr(theirs, name)), (step, name)
            used = theirs.dones.ravel() == 0
            assert torch.equal(ours.next_observations[used], theirs.next_observations[used]), step
            terminals += int(theirs.dones.sum())
    assert terminals > 0
    assert {step for step, _ in fast.loose_ends} == {129}
    assert (len(loose_ends) > ENVS) == timeouts


def test_prioritised_n_step_batches_match_those_of_whole_observations(breakout):
    kinds = PrioritizedFrameBuffer, PrioritizedReplayBuffer
    buffers = [kind(25 * ENVS, STACKS, ACTIONS, "cpu", ENVS) for kind in kinds]
    model = Rainbow("CnnPolicy", None, n_steps=5, _init_setup_model=False)
    for step, transition in enumerate(breakout):
        batches = []
        for buffer in buffers:
            buffer.add(*transition)
            np.random.seed(step)
            indices, batch = buffer.sample_by_priority(8, model)
            buffer.update_priorities(indices, indices)
            used = batch.discounts.ravel() > 0
            batches.append(batch._replace(next_observations=batch.next_observations[used]))
        assert all(map(np.array_equal, *batches)), step


def test_a_step_writes_only_its_own_row_and_the_next(breakout):
    """Checkpoints rely on this to save only what is new."""
    buffer = FrameBuffer(10 * ENVS, STACKS, ACTIONS, "cpu", ENVS)
    assert buffer.append_only
    for step, transition in enumerate(breakout[:70]):
        before = copy.deepcopy(buffer)
        buffer.add(*transition)
        for name, ring in vars(buffer).items():
            if isinstance(ring, np.ndarray):
                changed = (ring != getattr(before, name)).reshape(len(ring), -1).any(axis=1)
                assert set(np.flatnonzero(changed)) <= {step % len(ring), (step + 1) % len(ring)}


def test_a_hundred_thousand_transitions_take_under_a_gigabyte():
    buffer = FrameBuffer(100_000, STACKS, ACTIONS, "cpu", 8)
    arrays = [value for value in vars(buffer).values() if isinstance(value, np.ndarray)]
    assert 100_000 * 84 * 84 < sum(array.nbytes for array in arrays) < 0.72e9
