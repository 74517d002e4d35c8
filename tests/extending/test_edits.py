"""What callbacks do to a model outlives a resume, and reading the environments costs nothing."""

import gymnasium as gym
import numpy as np
import pytest
from commands import QUICK, record, scalars, toy, weights
from meddling import EnvReader, Meddler
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

import rlx
from rlx.errors import RlxError

A2C_KEYS = *toy("Levels"), "algo=a2c"
DQN_KEYS = "algo=dqn", "algo.buffer_size=100", "algo.learning_starts=12", "algo.batch_size=4"
DQN_KEYS += "algo.exploration_fraction=1e-9", "algo.policy_kwargs.net_arch=[8]"
# It is full at the resume, so that rows which are added then overwrite some that are in use.
OWN_BUFFER = "algo.replay_buffer_class=meddling.OwnReplayBuffer", "algo.buffer_size=16"
RECURRENT_KEYS = "algo=recurrent_ppo", "algo.n_steps=20", "algo.batch_size=20", "algo.n_epochs=1"
RECURRENT_KEYS += ("algo.policy_kwargs.lstm_hidden_size=4",)


class Counting(gym.Env):
    """Nothing in it is random, so that it plays alike under any seed."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.observation_space, self.action_space = gym.spaces.Box(0, 9), gym.spaces.Discrete(2)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.age = (options or {}).get("age", 0)
        return np.float32([self.age]), {"first": self.age}

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), self.age / 2, self.age == 3, False, {}

    def half(self):
        return self.age / 2

    def render(self):
        return np.full((2, 2, 3), self.age, np.uint8) if self.render_mode == "rgb_array" else None


gym.register("Counting-v0", Counting)


def train(folder, *keys, **objects):
    rlx.train(*QUICK, *keys, f"hydra.run.dir={folder}", **objects)


def inexact(run):
    return [each["message"] for each in record(run)["incidents"] if "exact" in each["message"]]


def resumed(tmp_path, keys, what, at):
    """A run that was resumed half-way, and one that ran through."""
    run, reference = tmp_path / "run", tmp_path / "reference"
    train(reference, *keys, "total_timesteps=80", callbacks=Meddler(what, at))
    train(run, *keys, "total_timesteps=40", callbacks=Meddler(what, at))
    rlx.resume(run, "total_timesteps=80", callbacks=Meddler(what, at))
    return run, reference


@pytest.mark.parametrize(
    ("keys", "what", "at"),
    [
        (A2C_KEYS, "settings", 17),
        (A2C_KEYS, "structure", 17),
        ((*toy("Levels"), *RECURRENT_KEYS), "settings", 17),
        (A2C_KEYS, "everything", 0),
        ((*toy("Levels"), *DQN_KEYS), "demonstrations", 0),
        ((*toy("Levels"), *DQN_KEYS, *OWN_BUFFER), "demonstrations", 0),
        pytest.param(("env=pong", *DQN_KEYS), "peek", 21, marks=pytest.mark.long),
    ],
)
def test_a_resume_after_an_edit_is_exact(tmp_path, keys, what, at):
    run, reference = resumed(tmp_path, keys, what, at)
    assert inexact(run) == []
    assert weights(run) == weights(reference)


@pytest.mark.parametrize(
    ("keys", "what", "named"),
    [
        (A2C_KEYS, "hook", "model.train, model.policy.value_net._forward_hooks"),
        ((*toy("Levels"), *DQN_KEYS), "hindsight", "old observations"),
    ],
)
def test_an_edit_that_a_resume_cannot_repeat_is_named(run, keys, what, named):
    train(run, *keys, "total_timesteps=40", callbacks=Meddler(what, 27))
    rlx.resume(run, "total_timesteps=50", callbacks=Meddler(what, 27))
    (message,) = inexact(run)
    assert named in message


def test_the_environments_show_what_sb3s_own_do_across_a_resume(run, monkeypatch):
    monkeypatch.setattr("rlx.envs.journal.MAX_CALLS", 20)
    expected, first, second = EnvReader(), EnvReader(), EnvReader()
    A2C("MlpPolicy", make_vec_env("Counting-v0", 2), seed=0).learn(80, expected)
    keys = "env=gym", "env.id=Counting-v0", "algo=a2c", "n_envs=2", "seed=0"
    train(run, *keys, "total_timesteps=70", callbacks=first)
    rlx.resume(run, "total_timesteps=80", callbacks=second)
    np.testing.assert_equal(first.seen + second.seen, expected.seen)
    assert inexact(run) == []


def test_a_callback_resets_the_environments_with_its_own_options(run):
    seen = []

    def reset(local, _):
        local["env"].set_options({"age": 2})
        seen.append([local["env"].reset().tolist(), local["env"].reset().tolist()])
        return False

    keys = "env=gym", "env.id=Counting-v0", "algo=a2c"
    train(run, *keys, callbacks=ConvertCallback(reset))
    assert seen == [[[[2]], [[0]]]]


def last_values(run):
    return {tag: points[-1][1] for tag, points in scalars(run / "tensorboard").items()}


def test_saved_state_does_not_undo_the_keys_of_a_fork(start, run, tmp_path):
    pacing = "callbacks.p._target_=meddling.Pacing", "callbacks.p.every=3", "callbacks.p.gamma=0.5"
    halving = "algo._target_=meddling.Halving", "algo.kwargs.factor=0.5", "algo.ent_coef=1"
    train(run, *A2C_KEYS, *pacing, *halving, "algo.vf_coef=1", "total_timesteps=10")
    keys = "callbacks.p.every=4", "callbacks.p.gamma=0.25", "algo.kwargs.factor=0.25"
    child = tmp_path / "child"
    start(
        "fork", run, *keys, "algo.ent_coef=2", "total_timesteps=15", f"hydra.run.dir={child}"
    ).wait()
    new = {"period": 8, "gamma": 0.25, "ent_coef": 2 * 0.25}
    carried_on = {"turns": 15, "vf_coef": 0.5 * 0.5 * 0.25}
    assert last_values(child).items() >= (new | carried_on).items()


def test_a_fork_tunes_the_entropy_coefficient_from_its_own_start(start, run, tmp_path):
    keys = "algo=sac", "algo.learning_starts=2", "algo.policy_kwargs.net_arch=[4]"
    train(run, "env=gym", "env.id=Pendulum-v1", "recipe=sb3", *keys, "total_timesteps=4")
    child = tmp_path / "child"
    changes = "algo.ent_coef=auto_0.25", "total_timesteps=5"
    start("fork", run, *changes, f"hydra.run.dir={child}").wait()
    assert last_values(child)["train/ent_coef"] == pytest.approx(0.25)


def test_a_nan_loss_is_seen_in_a_logger_that_a_callback_has_set(tmp_path):
    with pytest.raises(RlxError, match="train/loss is nan"):
        train(tmp_path / "run", *A2C_KEYS, "total_timesteps=80", callbacks=Meddler("own_logger", 0))
