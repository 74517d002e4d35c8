"""rlx's Atari gives the learning signal of SB3's wrappers, on the real emulator."""

import contextlib
import dataclasses

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, MaxAndSkipEnv

from rlx.config.environments import FAMILIES, AtariConfig
from rlx.envs.families.atari import AtariVectorEnv
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vector.pool import Backend

gym.register_envs(ale_py)
NOOP, FIRE = 0, 1


def atari(game, **settings):
    return AtariConfig(family="atari", game=game, **settings)


@pytest.mark.parametrize(
    ("game", "env_id", "lives"),
    [("ms_pacman", "MsPacman", 3), ("breakout", "Breakout", 5), ("seaquest", "Seaquest", 4)],
)
def test_rewards_life_losses_and_game_ends_match_sb3s_wrappers(game, env_id, lives):
    raw = gym.wrappers.RecordEpisodeStatistics(gym.make(f"{env_id}NoFrameskip-v4"))
    theirs = ClipRewardEnv(EpisodicLifeEnv(MaxAndSkipEnv(raw, 4)))
    theirs.reset(seed=0)
    ours = EpisodeTracker(atari(game, noop_max=0), 1, Backend("native"), seed=0)
    ours.reset()
    has_fire = "FIRE" in raw.unwrapped.get_action_meanings()
    actions = np.random.default_rng(3).integers(theirs.action_space.n, size=5000)
    new_life, lost, learnt = True, 0, 0.0
    for steps, action in enumerate(actions, 1):  # noqa: B007
        step, episodes = ours.step(np.array([action]))
        _, reward, new_life, _, info = theirs.step(FIRE if new_life and has_fire else action)
        assert (step.rewards[0], step.dones[0]) == (reward, new_life)
        assert bool(episodes) == ("episode" in info)
        assert not (step.ended and step.ended.truncated.any())
        lost, learnt = lost + new_life, learnt + reward
        if episodes:
            break
    assert lost == lives
    assert (episodes[0].score, episodes[0].length) == (info["episode"]["r"], steps)
    assert episodes[0].length == -(-info["episode"]["l"] // 4)
    assert episodes[0].score >= learnt


def test_frames_differ_from_sb3s_only_in_that_grey_comes_before_the_maximum():
    raw = gym.make("MsPacmanNoFrameskip-v4")
    raw.reset(seed=0)
    ours = AtariVectorEnv(atari("ms_pacman", noop_max=0), 1, 1)
    ours.reset([0], [0])

    def grey(screen):
        return cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)

    def small(screen):
        return cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)

    differing = []
    for action in np.random.default_rng(0).integers(9, size=120):
        frame = ours.step(np.array([action])).observations[0, -1]
        *_, before, last = (raw.step(action)[0] for _ in range(4))
        assert np.array_equal(frame, small(np.maximum(grey(before), grey(last))))
        differing.append(frame != small(grey(np.maximum(before, last))))
    assert 0 < np.mean(differing) < 0.01


def test_fire_is_pressed_for_every_life_and_each_life_starts_with_an_empty_stack():
    batch = AtariVectorEnv(atari("breakout"), 1, 1)
    (first,) = batch.reset([0], [1])
    assert first.shape == (4, 84, 84)
    game_overs, filled = [], []
    for _ in range(200):
        step = batch.step(np.array([NOOP]))
        filled.append(int(step.observations[0].any(axis=(1, 2)).sum()))
        if step.ended:
            game_overs.append(step.game_over[0])
            assert filled[-1] == 1
    assert game_overs[:5] == [False] * 4 + [True]
    life_lost = filled.index(1)
    assert filled[life_lost : life_lost + 5] == [1, 2, 3, 4, 4]


def test_a_step_limit_truncates_with_the_last_frames():
    batch = AtariVectorEnv(atari("pong", max_episode_steps=10), 1, 1)
    batch.reset([0], [1])
    steps = [batch.step(np.array([NOOP])) for _ in range(10)]
    assert [step.dones[0] for step in steps] == [False] * 9 + [True]
    ended = steps[-1].ended
    assert (ended.truncated[0], ended.game_over[0]) == (True, True)
    assert np.array_equal(ended.final_observations[0, :3], steps[-2].observations[0, 1:])


def test_no_ops_vary_the_start_and_actions_stick_only_on_request():
    def last_frames(**settings):
        batch = AtariVectorEnv(atari("breakout", **settings), 3, 1)
        batch.reset([0, 1, 2], [1, 2, 3])
        for action in np.random.default_rng(0).integers(4, size=15):
            step = batch.step(np.full(3, action))
        return {frames.tobytes() for frames in step.observations}

    assert len(last_frames(noop_max=0)) == 1
    assert len(last_frames()) > 1
    assert len(last_frames(noop_max=0, sticky_actions=0.5)) > 1


@pytest.mark.long
def test_games_replay_across_reseeding_and_on_another_back_end(monkeypatch):
    monkeypatch.setitem(FAMILIES, "atari", dataclasses.replace(FAMILIES["atari"], reseed_after=150))
    config, generator = atari("breakout", sticky_actions=0.25), np.random.default_rng(0)
    original = EpisodeTracker(config, 2, Backend("native", 2), seed=5)
    original.reset()
    for _ in range(500):
        original.step(generator.integers(4, size=2))
    state = original.state_dict()
    assert len(set(state["journal"]["seeded_at"]) - {0}) == 2

    copy = EpisodeTracker(config, 2, Backend("process", 1), seed=5)
    with contextlib.closing(copy):
        assert copy.load_state_dict(state)
        for actions in generator.integers(4, size=(300, 2)):
            np.testing.assert_equal(tuple(copy.step(actions)), tuple(original.step(actions)))
