"""Hindsight experience replay."""

import numpy as np
import pytest
import torch
from commands import toy

from rlx.config.environments import GymConfig
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv
from rlx.envs.vector.pool import Backend


def test_relabelled_rewards_are_scaled_like_the_real_ones():
    config = GymConfig(family="gym", id="toy_envs:Goal-v0", reward_scale=0.25)
    env = TrainingVecEnv(EpisodeTracker(config, 1, Backend(), seed=0), lambda episodes: None)
    env.reset()
    seen, rewards, _, _ = env.step(np.float32([[0.5]]))
    goals = seen["achieved_goal"], seen["desired_goal"]
    (relabelled,) = env.env_method("compute_reward", *goals, [{}], indices=[0])
    assert relabelled == rewards == -0.25 * abs(goals[0] - goals[1])[0]


@pytest.mark.long
def test_a_snapshot_holds_only_the_rows_that_are_filled(train, run):
    keys = "algo.replay_buffer_class=HerReplayBuffer", "algo.policy_kwargs.net_arch=[8]"
    train(*toy("Goal"), "algo=sac", *keys, "algo.batch_size=8", "total_timesteps=120").wait()
    state = torch.load(run / "checkpoints/120/state.0.pt", weights_only=False)["replay"]
    assert (state["buffer_size"], state["ep_length"].shape) == (1_000_000, (120, 1))
    assert sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) < 1_000_000
