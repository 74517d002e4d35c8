"""A batched simulator plays, scores and teaches what the same single environments would."""

import contextlib
import functools
import importlib.util
import pickle

import gymnasium as gym
import numpy as np
import pytest
import simulators
import torch
from simulators import LIMIT, POISON, Walk, Walks, is_final, push, reward_of
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlx.algorithms.building import build_agent
from rlx.config import resolve
from rlx.config.changes import with_factory
from rlx.envs.batched import tracker as batched_tracker
from rlx.envs.batched.tracker import make_tracker
from rlx.envs.families.gym import as_factory, pickle_factory
from rlx.envs.quick_check import choose_backend, forget_findings, quick_check, with_batched_key
from rlx.envs.seeding import evaluation_seed, training_seed
from rlx.envs.vec_env import TrainingVecEnv
from rlx.errors import InputError
from rlx.evaluation.scoring import Evaluator
from rlx.training.preflight import trial_model

MODES = "NextStep", "SameStep", "Disabled"
COPIES = 5


def configure(env, *words, **kwargs):
    """`env` is the name of a simulator in simulators.py, or a factory."""
    forget_findings()
    name = env if isinstance(env, str) else "Walks"
    keys = [f"env.kwargs.{key}={value}" for key, value in kwargs.items()]
    config = resolve(["recipe=sb3", f"env=simulators:{name}-v0", f"n_envs={COPIES}", *keys, *words])
    if not isinstance(env, str):
        config = with_factory(config, pickle_factory(as_factory(env)))
    return with_batched_key(config)


def track(config):
    backend = choose_backend(config.env, config.n_envs, config.hardware, 2)
    return contextlib.closing(make_tracker(config, backend))


def rule(observations):
    """A poor policy, under which some episodes hit a wall and others run out of time."""
    return (0.1 * observations[..., :1]).astype(np.float32)


def single_episodes(seed):
    """Yield the score, length, extras, last observation and truncation of one copy's episodes."""
    env = Walk()
    observation, _ = env.reset(seed=seed)
    while True:
        score, length, is_over = 0.0, 0, False
        while not is_over:
            observation, reward, fell, is_late, _ = env.step(rule(observation))
            score, length, is_over = score + reward, length + 1, fell or is_late
        extras = not fell, 2.0 * length
        yield pytest.approx(score, abs=1e-6), length, extras, observation.tolist(), not fell
        observation, _ = env.reset()


FORMS = {
    **{mode: ("Walks", {"mode": mode}) for mode in MODES},
    **{f"Gymnasium's {mode}": ("Synchronous", {"mode": mode}) for mode in MODES},
    **{f"torch {mode}": ("InLibrary", {"library": "torch", "mode": mode}) for mode in MODES},
    "SB3's": (lambda n_envs: DummyVecEnv([Walk] * n_envs), {}),
    "SB3's with Monitors": (functools.partial(make_vec_env, Walk), {}),
    "an object": (Walks(COPIES), {}),
    "a function with no size": (lambda: Walks(COPIES, "SameStep"), {}),
}


def assert_plays_as_single_environments(env, kwargs, *words):
    keys = "env.info_keys=[is_success]", "env.info_sums=[cost.fuel]"
    with track(configure(env, *keys, *words, **kwargs)) as tracker:
        expected = [single_episodes(training_seed(0, 0) + copy) for copy in range(COPIES)]
        observations, seen = tracker.reset(), []
        for _ in range(60):
            step, episodes = tracker.step(rule(observations))
            observations = step.observations
            for row, (copy, *episode) in enumerate(episodes):
                final, truncated = step.ended.final_observations[row], step.ended.truncated[row]
                seen.append((*episode, final.tolist(), truncated))
                assert seen[-1] == next(expected[copy])
        assert {episode[-1] for episode in seen} == {True, False}
        unfinished = observations[~is_final(observations), 1].sum()
        assert tracker.agent_steps == sum(episode[1] for episode in seen) + unfinished


@pytest.mark.parametrize("form", FORMS)
def test_episodes_and_step_counts_are_those_of_single_environments(form):
    assert_plays_as_single_environments(*FORMS[form])


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("mode", MODES)
def test_jax_arrays_in_a_worker(mode):
    kwargs = {"library": "jax", "mode": mode}
    assert_plays_as_single_environments("InLibrary", kwargs, "hardware.vec=process")


def test_a_monitor_beneath_reward_wrappers_gives_the_raw_score():
    def clipped(n_envs):
        sign = functools.partial(gym.wrappers.TransformReward, func=np.sign)
        return make_vec_env(Walk, n_envs, wrapper_class=sign)

    assert_plays_as_single_environments(clipped, {})


@contextlib.contextmanager
def training(*words, callback=None, env="Walks", **kwargs):
    config = configure(env, *words, **kwargs)
    with track(config) as tracker:
        vec_env = TrainingVecEnv(tracker, lambda episodes: None)
        agent = build_agent(config, vec_env, torch.device("cpu"), has_callbacks=bool(callback))
        agent.set_up(10_000, callback)
        agent.reset_episodes()
        yield agent, tracker


class Quiet(BaseCallback):
    def _on_step(self):
        return True


def expected_returns(agent, copy):
    """Return, for each observation of one copy's first episodes, the return that GAE(1) gives."""
    buffer, env, found = agent.model.rollout_buffer, Walk(), {}
    rows = {tuple(row): at for at, row in enumerate(buffer.observations[:, copy].tolist())}
    observation, _ = env.reset(seed=training_seed(0, 0) + copy)
    for _ in range(3):
        steps, is_over = [], False
        while not is_over:
            row = rows[tuple(observation.tolist())]
            observation, reward, fell, is_late, _ = env.step(buffer.actions[row, copy].clip(-1, 1))
            steps.append((row, reward))
            is_over = fell or is_late
        value = agent.policy.predict_values(torch.tensor(observation[None])).item()
        total = 0.0 if fell else value
        for row, reward in reversed(steps):
            found[row] = total = reward + agent.model.gamma * total
        observation, _ = env.reset()
    return found


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fast", [True, False])
def test_returns_are_bootstrapped_exactly(mode, fast):
    words = "algo=ppo", "algo.n_steps=32", "algo.batch_size=32", "algo.gae_lambda=1", f"fast={fast}"
    with training(*words, "algo.policy_kwargs.log_std_init=-1", mode=mode) as (agent, tracker):
        agent.reset_steps.overwrite = lambda: None  # so that each observation is in one place
        agent.collect()
        for copy in range(COPIES):
            expected = expected_returns(agent, copy)
            found = agent.model.rollout_buffer.returns[list(expected), copy]
            assert found == pytest.approx(list(expected.values()), abs=1e-4)
        assert agent.model.num_timesteps == tracker.agent_steps
        assert (tracker.agent_steps < 32 * COPIES) == (mode == "NextStep")


@pytest.mark.parametrize(
    "words",
    ["algo=a2c", "algo=ppo", "algo=ppo fast=false", "algo=trpo", "algo=recurrent_ppo", "callback"],
)
def test_a_rollout_buffer_holds_no_reset_step(words):
    callback = Quiet() if words == "callback" else None
    words = ["algo=ppo"] if callback else words.split()
    words += ["algo.batch_size=32"] if "algo=a2c" not in words else []
    with training(*words, "algo.n_steps=32", callback=callback) as (agent, tracker):
        agent.collect()
        buffer = agent.model.rollout_buffer
        assert tracker.reset_steps > 10 and not is_final(buffer.observations).any()
        assert np.abs(buffer.returns).max() < POISON / 1e3
        if hasattr(agent.policy, "lstm_actor"):
            # Its memory is cleared exactly where an episode begins.
            assert ((buffer.observations[..., 1] == 0) == buffer.episode_starts).all()
        else:
            observations = torch.tensor(buffer.observations).flatten(0, 1)
            actions = torch.tensor(buffer.actions).flatten(0, 1)
            values, log_probs, _ = agent.policy.evaluate_actions(observations, actions)
            assert buffer.values.ravel() == pytest.approx(values.detach().ravel(), abs=1e-5)
            assert buffer.log_probs.ravel() == pytest.approx(log_probs.detach(), abs=1e-5)
        agent.update()


@pytest.mark.parametrize("words", ["algo=sac", "algo=sac fast=false", "algo=dqn algo.n_steps=3"])
def test_a_replay_buffer_holds_no_reset_step(words):
    discrete, words = "dqn" in words, (*words.split(), "algo.buffer_size=1000", "algo.gamma=1")
    with training(*words, "normalize.obs=true", discrete=discrete) as (agent, tracker):
        while tracker.steps < 40:
            agent.collect()
        buffer, rows = agent.replay_buffer, slice(tracker.steps)
        before, after = buffer.observations[rows], buffer.next_observations[rows]
        assert tracker.reset_steps > 10 and not is_final(before).any()
        moves = (after - before).reshape(-1, 2)
        assert np.abs(moves[:, 0] - push(buffer.actions[rows], discrete)).max() <= 0.501
        assert moves[:, 1] == pytest.approx(1, abs=1e-4)
        assert buffer.rewards[rows] == pytest.approx(reward_of(after[..., 0]), abs=1e-4)
        assert agent.model.num_timesteps == tracker.agent_steps
        if discrete:
            # An n-step return stays within its episode.
            buffer.gamma = 0.5
            sample = buffer.sample(500)
            ages = sample.next_observations[:, 1] - sample.observations[:, 1]
            assert (0.5**ages).numpy() == pytest.approx(sample.discounts.ravel(), abs=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_the_normaliser_counts_real_steps_alone(fast):
    words = "algo=ppo", "algo.n_steps=64", "normalize.obs=true", "normalize.reward=true"
    with training(*words, "normalize.prior_count=1e-9", f"fast={fast}") as (agent, tracker):
        agent.collect()
        waiting = 0 if tracker.awaiting_reset is None else len(tracker.awaiting_reset)
        assert round(agent.normalizer.ret_rms.count) == tracker.agent_steps
        assert round(agent.normalizer.obs_rms.count) == tracker.agent_steps + COPIES - waiting
        assert type(pickle.loads(pickle.dumps(agent.normalizer))) is VecNormalize


class Rule:
    """Stands in for a Policy."""

    def __init__(self, model):
        self.model = model

    def reset_envs(self, envs, seeds, is_variant):
        return envs.reset(envs.indices, seeds)

    def act(self, envs, observations, episode_starts, deterministic):
        return rule(observations)


@pytest.mark.parametrize(
    ("env", "words", "kwargs"),
    [
        *(("Walks", ["eval.n_envs=4"], {"mode": mode}) for mode in MODES),
        ("Walks", [], {}),
        ("FiveWalks", [], {}),
        ("FiveWalks", ["eval.n_envs=2"], {}),
    ],
)
def test_an_evaluation_scores_the_first_episode_of_each_copy(env, words, kwargs):
    config = configure(env, "hardware.vec=inline", "eval.episodes=11", *words, **kwargs)
    expected = [next(single_episodes(evaluation_seed(0, at)))[:2] for at in range(11)]
    policy = Rule(trial_model(config, on_this_machine=True))
    with contextlib.closing(Evaluator(config)) as evaluator:
        for _ in range(2):
            played = evaluator.play(policy, deterministic=True)
            assert [(episode.score, episode.length) for episode in played] == expected
    assert min(length for _, length in expected) < LIMIT


@pytest.mark.parametrize(
    ("name", "is_whole"), [("SavedWalks", True), ("HalfSavedWalks", False), ("Walks", False)]
)
def test_a_trial_finds_out_whether_a_state_dict_holds_everything(name, is_whole):
    config = configure(name)
    assert quick_check(config.env, config.hardware).trial.batch.state_is_whole is is_whole


def test_too_many_actions_are_dropped_and_the_resume_says_so(monkeypatch, caplog):
    monkeypatch.setattr(batched_tracker, "MAX_ACTION_BYTES", 400)
    config = configure("Walks")
    with track(config) as tracker, track(config) as resumed:
        observations = tracker.reset()
        for _ in range(100):
            observations = tracker.step(rule(observations))[0].observations
        state = tracker.state_dict()
        assert len(state["journal"]["actions"]) <= 400
        assert caplog.text.count("a resume starts fresh episodes") == 1
        assert not resumed.load_state_dict(state)
        assert "too many to keep" in resumed.inexact_reasons()[0]


def changed(edit_step=lambda *result: result, mode="SameStep", **attributes):
    class Changed(Walks):
        def __init__(self, num_envs):
            super().__init__(num_envs, mode)
            vars(self).update(attributes)

        def step(self, actions):
            return edit_step(*super().step(actions))

    return Changed


@pytest.mark.parametrize(
    ("env", "words", "message"),
    [
        (changed(metadata={}), [], r"Set metadata\['autoreset_mode'\]"),
        (changed(lambda *r: (*r[:4], {"final_obs": r[0]}), "NextStep"), [], "Make that SAME_STEP"),
        (changed(lambda *r: r[:4]), [], "step.. returned 4 values"),
        (changed(lambda o, *r: (o[:, :1], *r)), [], r"observations of the shape \(1, 1\)"),
        (changed(lambda o, r, f, t, i: (o, r, f & False, f | t, {})), [], "final_obs"),
        (changed(single_action_space=None), [], "has no single_action_space"),
        (lambda n_envs: VecNormalize(make_vec_env(Walk, n_envs)), [], "normalize.obs=true"),
        (lambda: gym.wrappers.vector.NormalizeReward(Walks(COPIES)), [], "normalize.reward=true"),
        ("FiveWalks", ["n_envs=8"], "Set n_envs=5"),
        ("Walks", ["env.kwargs.num_envs=3"], "Use n_envs=3"),
        ("Walks", ["env.kwargs.nonsense=3"], "env.kwargs do not fit"),
        ("Walks", ["env.frame_stack=2"], "env.frame_stack is for single environments"),
        ("Walks", ["env.max_episode_steps=3"], "takes no max_episode_steps"),
        ("Walks", ["env.info_keys=[copy]"], "has a column copy"),
        ("Walks", ["algo=sac", "algo.replay_buffer_class=ReplayBuffer"], "reset in SAME_STEP"),
        (Walk, ["hardware.vec=native"], "returned one environment"),
    ],
)
def test_what_would_go_wrong_is_refused(env, words, message):
    with pytest.raises(InputError, match=message):
        trial_model(configure(env, *words), on_this_machine=True)


class Dice(gym.vector.VectorEnv):
    """Each reset throws all dice again. Only the first die's episodes end."""

    metadata = {"autoreset_mode": "Disabled"}  # noqa: RUF012
    single_observation_space = single_action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.faces = self.np_random.random((self.num_envs, 1), np.float32)
        return self.faces, {}

    def step(self, actions):
        ended = np.arange(self.num_envs) == 0
        return self.faces, np.ones(self.num_envs), ended, ended & False, {}


def test_a_simulator_that_ignores_the_reset_mask_is_stopped():
    class Noisy(Walks):
        def __init__(self, num_envs):
            super().__init__(num_envs, "Disabled")

        def reset(self, **kwargs):
            observations, info = super().reset(**kwargs)
            return observations + self.generators[0].random(2, np.float32) / 100, info

    def episodes_of(env):
        with track(configure(env)) as tracker:
            actions = rule(tracker.reset())
            return sum(tracker.step(actions)[0].dones.sum() for _ in range(LIMIT))

    assert episodes_of(Noisy) >= COPIES
    with pytest.raises(InputError, match=r"reset only those in options\['reset_mask'\]"):
        episodes_of(Dice)


def test_an_id_with_both_forms_is_batched_only_on_request():
    assert not configure("Walk").env.batched
    with track(configure("Walk", "hardware.vec=native")) as tracker:
        assert tracker.envs.get_attr([0], "__class__") == [simulators.Walks]
