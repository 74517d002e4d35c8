"""`rlx.Monitor`, the wrapper for users' own SB3 scripts."""

import contextlib

import gymnasium as gym
import pytest

import rlx
from rlx.errors import InputError


def play(env, episodes):
    """The last info of each episode."""
    infos = []
    for seed in range(episodes):
        env.reset(seed=seed)
        ended = False
        while not ended:
            *_, terminated, truncated, info = env.step(0)
            ended = terminated or truncated
        infos.append(info)
    return infos


def test_episodes_reach_the_info_and_the_file(tmp_path):
    lake = gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=3)
    paying = gym.wrappers.TransformReward(lake, lambda _: 0.5)
    with rlx.Monitor(paying, tmp_path / "new" / "0", info_keywords=["prob", "absent"]) as env:
        env.reset()
        env.step(0)  # an abandoned episode leaves no trace
        episode = play(env, 2)[0]["episode"]
    assert (episode["r"], episode["l"], episode["prob"]) == (1.5, 3, 1.0)
    logged = rlx.load_episodes(tmp_path / "new" / "0.monitor.csv", strict=True)
    assert (list(logged.r), list(logged.timesteps), list(logged.prob)) == (
        [1.5] * 2,
        [3, 6],
        [1, 1],
    )


def test_a_second_writer_is_refused_and_a_later_one_appends(tmp_path):
    with rlx.Monitor(gym.make("CartPole-v1"), tmp_path) as env:
        play(env, 2)
        with pytest.raises(InputError, match="Another writer"):
            rlx.Monitor(gym.make("CartPole-v1"), tmp_path / "monitor.csv")
    with rlx.Monitor(gym.make("CartPole-v1"), tmp_path) as env:
        play(env, 1)
    assert len(rlx.load_episodes(tmp_path, strict=True)) == 3


@pytest.mark.parametrize("skips_frames", [False, True])
def test_atari_frames_are_right_on_either_side_of_the_frame_skip(tmp_path, skips_frames):
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv

    env = gym.make("ale_py:PongNoFrameskip-v4", max_episode_steps=40)
    with rlx.Monitor(MaxAndSkipEnv(env) if skips_frames else env, tmp_path) as env:
        play(env, 1)
    logged = rlx.load_episodes(tmp_path)
    assert (logged.frames[0], logged.timesteps[0]) == (40, 10)


@pytest.mark.long
def test_sb3_trains_with_it_and_reads_its_log(tmp_path):
    from stable_baselines3 import A2C
    from stable_baselines3.common.monitor import load_results

    with contextlib.closing(rlx.Monitor(gym.make("CartPole-v1"), tmp_path / "0")) as env:
        model = A2C("MlpPolicy", env, seed=0, device="cpu").learn(150)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    assert returns and list(load_results(str(tmp_path)).r) == returns
