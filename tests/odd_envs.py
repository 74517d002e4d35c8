"""Environments in the shapes that people write: odd spaces, mistakes and costly simulators."""

import os
import time
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "plain": spaces.Discrete(2),
    "start": spaces.Discrete(3, start=-1),
    "starts": spaces.MultiDiscrete([3, 3], start=[-1, 5]),
    "integer": spaces.Box(-10, 10, (1,), np.int64),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "mixed": spaces.Dict(gear=spaces.Discrete(2, start=1), pedal=spaces.Box(0, 1, (1,))),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary([2, 2])]),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "word": spaces.Text(3),
}
OBSERVATIONS = {
    "plain": spaces.Box(-1, 1, (3,)),
    "start": spaces.Discrete(5, start=2),
    "nested": spaces.Dict(
        arm=spaces.Dict(angle=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2)),
        order=spaces.Text(5),
        values=spaces.Tuple([spaces.Box(-1, 1, ()), spaces.MultiBinary(2)]),
    ),
    "small_image": spaces.Dict(
        view=spaces.Box(0, 255, (7, 7, 3), np.uint8), heading=spaces.Discrete(4)
    ),
    "float_image": spaces.Box(0, 1, (36, 36, 3)),
    "unbounded_image": spaces.Box(-np.inf, np.inf, (36, 36, 3)),
    "bytes": spaces.Box(0, 255, (3,), np.uint8),
    "counts": spaces.Dict(stock=spaces.Box(-5, 5, (2,), np.int64), day=spaces.Discrete(3)),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
}


def registered(cls):
    gym.register(f"Odd{cls.__name__}-v0", cls, disable_env_checker=True)
    return cls


@registered
class Spaces(gym.Env):
    """Ten steps an episode, and `prize` for each action that lies in the declared space."""

    def __init__(self, observes="plain", acts="plain", prize=1.0):
        self.observation_space = OBSERVATIONS[observes] if isinstance(observes, str) else observes
        self.action_space = ACTIONS[acts] if isinstance(acts, str) else acts
        self.prize = prize

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        reward = self.prize * self.action_space.contains(action)
        return self.observe(), reward, self.clock >= 10, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.clock, np.uint8)


@registered
class Mistaken(Spaces):
    def __init__(self, mistake, **keywords):
        super().__init__(**keywords)
        self.mistake = mistake

    def observe(self):
        wrong = {
            "shape": np.zeros(5, np.float32),
            "fractions": np.full(3, 0.25),
            "missing": {"view": np.zeros((7, 7, 3), np.uint8)},
            "range": 9,
            "bounds": np.float32([0, 0, 7]),
            "column": np.zeros((3, 1)),
            "unseeded": np.float32([0, 0, int.from_bytes(os.urandom(2)) / 2**16]),
        }
        return wrong.get(self.mistake, super().observe())

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        return result[0] if self.mistake == "old_reset" else result

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.mistake == "old_step":
            return observation, reward, terminated, info
        if self.mistake == "raise" or (self.mistake == "raise_late" and self.clock == 20):
            raise KeyError("no such joint")
        rewards = {
            "rewards": np.ones(2),
            "nan_reward": np.nan,
            "mixed_reward": np.ones(1) if action else 1.0,
        }
        ends = terminated and self.mistake not in ("endless", "raise_late")
        return observation, rewards.get(self.mistake, reward), ends, truncated, info


@registered
class NoSeed(Spaces):
    def reset(self):
        return super().reset()


@registered
class Success(Spaces):
    """Every fourth episode succeeds, and only its last step says so."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return super().reset(seed=seed)

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"fuel": 0.5, "terms": {"speed": self.clock}}
        if outcome[2] and self.episode % 4 == 0:
            info["is_success"] = np.float32(1)
        return *outcome, info

    def state_dict(self):
        return {"episode": self.episode, "prize": self.prize}

    def load_state_dict(self, state):
        vars(self).update(state)


@registered
class Counting(Spaces):
    """Pays more in each episode, and does not save its count of episodes."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.prize = self.episode
        return super().reset(seed=seed)


@registered
class Alternating(Spaces):
    """Pays for a change of action, and shows nothing, so only a random policy scores."""

    last = None

    def observe(self):
        return np.zeros(3, np.float32)

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward, self.last = float(self.clock > 1 and action != self.last), action
        return observation, reward, *rest


@registered
class Costly(Spaces):
    """Logs each copy to a file.

    `limit` allows one open copy in a "process", one "ever" in a process, or one on a "machine".
    """

    is_taken = False

    def __init__(self, limit=None, seconds=0, megabytes=0):
        super().__init__()
        time.sleep(seconds)
        self.data = np.ones(megabytes * 10**6, np.uint8)
        self.limit, self.lock = limit, filelock.FileLock("simulator.lock")
        if limit == "machine":
            self.lock.acquire(timeout=0)
        elif limit and Costly.is_taken:
            raise RuntimeError("this emulator is loaded already")
        Costly.is_taken = True
        with Path("copies").open("a") as file:
            print(os.getpid(), time.time(), file=file)

    def close(self):
        Costly.is_taken = self.limit == "ever"
        self.lock.release()


@registered
class Sharing(Spaces):
    """All copies drive one simulator, with no error."""

    position = 0

    def reset(self, *, seed=None, options=None):
        Sharing.position = 0
        return super().reset(seed=seed)

    def step(self, action):
        Sharing.position += 1
        observation, _, *rest = super().step(action)
        return observation, float(Sharing.position), *rest


@registered
class Slow(Spaces):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)
