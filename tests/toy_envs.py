"""Small environments whose right answers are known, and which fail on demand."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Toy(gym.Env):
    """Pays 1 a step and ends after `length` steps, or never.

    From step `at` on, it fails in the way that `fault` names. If `once` names a file, it fails only
    if that file exists, and deletes the file.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self, length=10, fault=None, at=0, once=None, delay=0.0, render_mode=None, engine=False
    ):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.render_mode = render_mode
        self._length, self._fault, self._at, self._once = length, fault, at, once
        self._delay, self._wants_engine = delay, engine
        self._total = 0
        # Every step writes into this one array, as some simulators do.
        self._observation = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self._wants_engine:
            self._wants_engine = False
            sleeper = [sys.executable, "-c", "import time; time.sleep(300)  # toy engine"]
            subprocess.Popen(sleeper, start_new_session=True)
        self._observation[:] = 0, self._noise()
        return self._observation, {}

    def step(self, action):
        self._total += 1
        self._observation[0] += 1
        reward = 1.0
        if self._delay:
            time.sleep(self._delay)
        fault = self._due_fault()
        if fault == "raise":
            raise ZeroDivisionError("the toy broke")
        if fault == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            time.sleep(1000)
        if fault == "nan_observation":
            self._observation[1] = np.nan
        if fault in ("infinite_reward", "huge_reward"):
            reward = np.inf if fault == "infinite_reward" else 1e30
        over = self._observation[0] == self._length
        return self._observation, reward, over, False, {"note": 'a,"b"\nc', "won": bool(over)}

    def render(self):
        if self._fault == "render_raise":
            raise ZeroDivisionError("the toy cannot draw")
        if self._fault == "render_segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self._fault == "render_hang":
            time.sleep(1000)
        # Odd sides, which H.264 refuses.
        frame = np.zeros((33, 45, 3), np.uint8)
        frame[:, : 4 * int(self._observation[0]) % 45] = 255
        return frame

    def _noise(self):
        return self.np_random.random()

    def _due_fault(self):
        if self._fault is None or self._total < self._at:
            return None
        try:
            if self._once:
                Path(self._once).unlink()
        except FileNotFoundError:
            return None
        return self._fault


class Unrepeatable(Toy):
    def _noise(self):
        return random.SystemRandom().random()


class Straggler(Toy):
    """Slow to step, or to start, in rank 0's process only."""

    def __init__(self, delay=0.0, start_delay=0.0, **keywords):
        is_slow = "rank_process" in sys.argv[0] and sys.argv[2] == "0"
        time.sleep(start_delay * is_slow)
        super().__init__(delay=delay * is_slow, **keywords)


class TrainsOnly(Toy):
    """Fails on the seeds that evaluation uses."""

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= 2**30:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().reset(seed=seed)


class Fading(Toy):
    """Pays most at the third evaluation, as if the policy had peaked and collapsed."""

    def reset(self, *, seed=None, options=None):
        evaluations = Path("run/evaluations.csv")
        done = len(evaluations.read_text().splitlines()[1:]) if evaluations.exists() else 0
        self._length = 10 - abs(done - 2)
        return super().reset(seed=seed)


class Falling(Toy):
    """Its episodes grow to 30 steps and then shrink to 15, as the run's evaluations go by."""

    def reset(self, *, seed=None, options=None):
        evaluations = Path("run/evaluations.csv")
        done = len(evaluations.read_text().splitlines()[1:]) if evaluations.exists() else 0
        self._length = (10, 30, 15)[min(done, 2)]
        return super().reset(seed=seed)


class Goal(gym.Env):
    """Dict observations and continuous actions, in the shape that HER wants."""

    def __init__(self):
        box = gym.spaces.Box(-20, 20, (1,), np.float32)
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict(dict.fromkeys(keys, box))
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._goal = self.np_random.uniform(-3, 3, (2, 1)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self._place = self._place + action
        reward = self.compute_reward(self._place, self._goal, None)
        return self._observe(), float(reward), False, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)

    def _observe(self):
        parts = {"observation": self._place, "achieved_goal": self._place}
        return {key: part.copy() for key, part in (parts | {"desired_goal": self._goal}).items()}


class Levels(gym.Env):
    """Pays its level for the right action. Only `promote` and `set_attr` change the level."""

    def __init__(self, level=1, fault_at=None, once=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.level, self.bonus = level, 0.0
        self._total, self._fault_at, self._once = 0, fault_at, once

    def promote(self, by=1):
        self.level += by
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(5, 12)
        return self._observe(), {}

    def step(self, action):
        self._total, self._left = self._total + 1, self._left - 1
        if self._total == self._fault_at and Path(self._once).exists():
            Path(self._once).unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        reward = self.level * float(action == (self._cue > 0)) + self.bonus
        return self._observe(), reward, self._left == 0, False, {"level": self.level}

    def _observe(self):
        self._cue = self.np_random.normal()
        return np.float32([self._cue, self.level / 10])


class SavedLevels(Levels):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class SelfPromoting(Levels):
    """Goes up a level every 30 episodes, and saves its count through state_dict."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.level = 1 + self.episodes // 30
        return super().reset(seed=seed)

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Masked(gym.Env):
    """Two of its five actions are legal at a time, which the observation does not show."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.observation_space = gym.spaces.Box(0, 20, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(5)
        self.render_mode = render_mode

    def action_masks(self):
        return np.isin(np.arange(5), self._legal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(5, 20)
        return self._observe(), {}

    def step(self, action):
        if action not in self._legal:
            Path("illegal action").touch()
            raise ValueError("illegal action")
        self._left -= 1
        return self._observe(), float(action), self._left == 0, False, {}

    def render(self):
        return np.full((16, 16, 3), 10 * self._left, np.uint8)

    def _observe(self):
        self._legal = self.np_random.choice(5, 2, replace=False)
        return np.float32([self._left])


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self._factor = factor

    def reward(self, reward):
        return reward * self._factor


for env_class in (
    Toy,
    Unrepeatable,
    Straggler,
    TrainsOnly,
    Fading,
    Falling,
    Levels,
    SavedLevels,
    SelfPromoting,
    Masked,
):
    gym.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)
gym.register("Goal-v0", Goal, max_episode_steps=10)
