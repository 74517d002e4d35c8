"""All back ends play the same episodes, and replace a worker that fails."""

import contextlib
import random

import numpy as np
import psutil
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from rlx.config.environments import GymConfig
from rlx.envs.journal import Journal
from rlx.envs.seeding import evaluation_seed
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv
from rlx.envs.vector.pool import Backend

BACKENDS = [Backend("inline"), Backend("process", 2), Backend("process", 2, trainer_helps=True)]


def gym_config(env_id="toy_envs:Toy-v0", **settings):
    return GymConfig(family="gym", id=env_id, **settings)


def worker_processes():
    children = psutil.Process().children()
    return [child for child in children if "rlx.envs.vector.workers" in child.cmdline()]


def play(config, backend, steps, count=3):
    episodes = []
    with contextlib.closing(
        TrainingVecEnv(EpisodeTracker(config, count, backend, seed=1), episodes.extend)
    ) as env:
        env.reset()
        env.action_space.seed(0)
        draws = (np.array([env.action_space.sample() for _ in range(count)]) for _ in range(steps))
        return [env.step(actions) for actions in draws], episodes


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(("length", "truncated"), [(9, True), (4, False), (3, False)])
def test_only_a_time_limit_is_bootstrapped_and_from_the_true_last_observation(
    backend, length, truncated
):
    ends_at = min(length, 4)
    steps, episodes = play(gym_config(kwargs={"length": length}, max_episode_steps=4), backend, 4)
    observations, _, dones, infos = steps[ends_at - 1]
    assert dones.all()
    assert [info["TimeLimit.truncated"] for info in infos] == [truncated] * 3
    assert [info["terminal_observation"][0] for info in infos] == [ends_at] * 3
    assert observations[:, 0].tolist() == [0, 0, 0]
    assert [episode[:3] for episode in episodes] == [(env, ends_at, ends_at) for env in range(3)]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "toy_envs:Goal-v0"])
def test_every_back_end_plays_the_same_games(env_id):
    # Long enough for every environment to be given a new seed.
    inline, *others = (play(gym_config(env_id), backend, 1300) for backend in BACKENDS)
    for steps, episodes in others:
        assert episodes == inline[1]
        np.testing.assert_equal(steps, inline[0])


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_wrappers_shape_the_learning_signal_but_not_the_score(backend):
    config = gym_config(
        kwargs={"length": 12},
        action_repeat=3,
        wrappers=[{"toy_envs.Scaled": {"factor": 10}}],
        reward_scale=0.5,
        info_keys=["won"],
    )
    steps, episodes = play(config, backend, 4)
    assert steps[0][1].tolist() == [15, 15, 15]
    assert episodes[0] == (0, 12.0, 4, (True,))


def test_a_step_limit_can_be_longer_than_the_environments_own():
    _, episodes = play(gym_config("Pendulum-v1", max_episode_steps=230), BACKENDS[0], 230, count=1)
    assert [episode.length for episode in episodes] == [230]


def test_no_two_environments_share_a_seed():
    seeds = [evaluation_seed(0, episode) for episode in range(100)]
    for run_seed in range(3):
        for rank in range(4):
            journal = Journal(8, 10, run_seed, rank, 4)
            seeds += [journal.fresh_seed(env) for _ in range(20) for env in range(8)]
    assert len(set(seeds)) == len(seeds)


def test_the_journal_forgets_what_a_replay_no_longer_needs():
    tracker = EpisodeTracker(gym_config(), 2, BACKENDS[0], seed=0)
    tracker.reset()
    for _ in range(5000):
        tracker.step(np.zeros(2, np.int64))
    state = tracker.state_dict()
    assert len(state["journal"]["actions"]) < 1300 * 2 * 8
    assert EpisodeTracker(gym_config(), 2, BACKENDS[0], seed=0).load_state_dict(state)


def test_a_worker_hosts_several_environments_in_little_memory_and_no_torch():
    tracker = EpisodeTracker(gym_config("CartPole-v1"), 8, Backend("process", 2), seed=0)
    with contextlib.closing(tracker):
        tracker.reset()
        workers = worker_processes()
        assert len(workers) == 2
        for worker in workers:
            assert worker.memory_info().rss < 100e6
            assert not any("torch" in region.path for region in worker.memory_maps())


@pytest.mark.long
@pytest.mark.parametrize("noticed_by", ["step", "get_attr"])
def test_a_new_worker_gets_the_earlier_calls_and_only_its_own_episodes_are_cut(noticed_by):
    backend, episodes = Backend("process", 2, max_restarts=1, trainer_helps=True), []
    tracker = EpisodeTracker(gym_config("toy_envs:Levels-v0"), 4, backend, seed=0)
    with contextlib.closing(TrainingVecEnv(tracker, episodes.extend)) as env:
        last_good = env.reset()
        tracker.end_startup()
        env.env_method("promote", 2, indices=[1, 3])
        (worker,) = worker_processes()
        worker.kill()
        if noticed_by == "get_attr":
            env.get_attr("level")
        _, _, dones, infos = env.step(np.zeros(4, int))
        assert env.get_attr("level") == [1, 3, 1, 3]
    assert (dones.tolist(), episodes) == ([False, False, True, True], [])
    assert [info["TimeLimit.truncated"] for info in infos[2:]] == [True, True]
    np.testing.assert_equal([info["terminal_observation"] for info in infos[2:]], last_good[2:])


@pytest.mark.parametrize("backend", BACKENDS[:2], ids=str)
def test_environments_do_not_disturb_the_agents_global_generators(backend):
    def draws():
        return random.random(), np.random.normal()

    random.seed(0), np.random.seed(0)
    expected = [draws() for _ in range(30)]
    random.seed(0), np.random.seed(0)
    config, found, rewards = gym_config("habits:HabitsGlobal-v0"), [], set()
    tracker = EpisodeTracker(config, 2, backend, seed=1)
    with contextlib.closing(tracker):
        tracker.reset()
        for _ in expected:
            found.append(draws())
            rewards.update(tracker.step(np.zeros(2, int))[0].rewards)
    assert found == expected
    assert len(rewards) == 60


def test_observations_keep_their_dtype_when_vecnormalize_edits_the_space():
    # VecNormalize replaces an image in a Dict space by a float Box, in place.
    config = gym_config("odd_envs:OddSpaces-v0", kwargs={"observes": "small_image"}, adapt=False)
    tracker = EpisodeTracker(config, 2, BACKENDS[0], seed=0)
    env = VecNormalize(TrainingVecEnv(tracker, lambda episodes: None), norm_obs_keys=["view"])
    env.reset()
    env.step(np.zeros(2, int))
    assert env.get_original_obs()["view"].dtype == np.uint8
