"""One task, a noisy walk between two walls, as a single environment and as batched simulators.

An observation is the place and the age of the episode. Copy `i` draws from the seed plus `i`, so
every form plays the same episodes.
"""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

WALL, LIMIT = 1.5, 6
POISON = 1e6  # the reward of a reset step
OBSERVATIONS = spaces.Box(-9, 9, (2,))
ACTIONS = {False: spaces.Box(-1, 1, (1,)), True: spaces.Discrete(3)}


def push(actions, discrete):
    actions = np.asarray(actions, np.float32).reshape(-1)
    return actions - 1 if discrete else actions


def reward_of(places):
    return 1 - np.abs(places)


def is_final(observations):
    return (np.abs(observations[..., 0]) > WALL) | (observations[..., 1] >= LIMIT)


class Walk(gym.Env):
    observation_space = OBSERVATIONS

    def __init__(self, discrete=False):
        self.discrete, self.action_space = discrete, ACTIONS[discrete]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-1, 1), 0])
        return self.state.copy(), {}

    def step(self, action):
        noise = np.float32(self.np_random.uniform(-0.5, 0.5))
        self.state += np.float32([push(action, self.discrete)[0] + noise, 1])
        fell, is_late = bool(abs(self.state[0]) > WALL), bool(self.state[1] >= LIMIT)
        info = {"is_success": not fell, "cost": {"fuel": 2.0}}
        return self.state.copy(), float(reward_of(self.state[0])), fell, is_late, info


class Walks(gym.vector.VectorEnv):
    """It writes into the same arrays at every step, as fast simulators do."""

    single_observation_space = OBSERVATIONS

    def __init__(self, num_envs, mode="NextStep", discrete=False, render_mode=None):
        self.num_envs, self.discrete, self.render_mode = num_envs, discrete, render_mode
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.single_action_space = ACTIONS[discrete]
        self.state, self.is_over = np.zeros((num_envs, 2), np.float32), np.zeros(num_envs, bool)
        self.generators = [np.random.default_rng() for _ in range(num_envs)]

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generators = [np.random.default_rng(seed + i) for i in range(self.num_envs)]
        is_partial = options and self.metadata["autoreset_mode"] is AutoresetMode.DISABLED
        self.start(options["reset_mask"] if is_partial else np.ones(self.num_envs, bool))
        return self.state, {}

    def start(self, mask):
        for index in np.flatnonzero(mask):
            self.state[index] = self.generators[index].uniform(-1, 1), 0
            self.is_over[index] = False

    def step(self, actions):
        mode, was_over = self.metadata["autoreset_mode"], self.is_over.copy()
        assert mode is AutoresetMode.NEXT_STEP or not was_over.any()
        pairs = zip(self.generators, was_over, strict=True)
        noise = np.float32([0 if over else rng.uniform(-0.5, 0.5) for rng, over in pairs])
        self.state[:, 0] += push(actions, self.discrete) + noise
        self.state[:, 1] += 1
        self.start(was_over)
        rewards = np.where(was_over, POISON, reward_of(self.state[:, 0]))
        fell, is_late = np.abs(self.state[:, 0]) > WALL, self.state[:, 1] >= LIMIT
        self.is_over = fell | is_late
        info = {"is_success": ~fell, "cost": {"fuel": np.full(self.num_envs, 2.0)}}
        if mode is AutoresetMode.SAME_STEP and self.is_over.any():
            info |= {"final_obs": self.state.copy(), "_final_obs": self.is_over.copy()}
            self.start(self.is_over.copy())
        return self.state, rewards, fell, is_late, info

    def render(self):
        return [np.full((16, 16, 3), 40 * age, np.uint8) for _, age in self.state]


class SavedWalks(Walks):
    """It ignores its seed, so only its state_dict can bring it back."""

    saved = "state", "is_over", "generators"

    def reset(self, *, seed=None, options=None):
        return super().reset(options=options)

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


class HalfSavedWalks(SavedWalks):
    """It repeats from its seed, and its state_dict leaves out the generators."""

    saved = "state", "is_over"
    reset = Walks.reset


class UnseededWalks(Walks):
    def reset(self, *, seed=None, options=None):
        return super().reset(options=options)


class TunedWalks(Walks):
    """A callback raises its pay, and it can fail once."""

    pay = 1.0

    def __init__(self, num_envs, fails_at=None):
        super().__init__(num_envs)
        self.steps_left = fails_at if num_envs > 1 and not os.path.exists("failed") else None

    def raise_pay(self):
        self.pay += 1

    def step(self, actions):
        if self.steps_left is not None and (left := self.steps_left - 1) >= 0:
            self.steps_left = left
            if not left:
                open("failed", "w").close()
                raise OSError("lost the connection")
        state, rewards, *rest = super().step(actions)
        return state, np.full_like(rewards, self.pay), *rest


class MaskedWalks(Walks):
    """A push towards the nearer wall is illegal."""

    def __init__(self, num_envs, mode="NextStep"):
        super().__init__(num_envs, mode, discrete=True)

    def action_masks(self):
        places = self.state[:, 0]
        return np.stack([places >= 0, np.ones(self.num_envs, bool), places < 0], axis=1)

    def step(self, actions):
        assert self.action_masks()[np.arange(self.num_envs), actions].all()
        return super().step(actions)


class NestedWalks(Walks):
    """Its spaces are of kinds that SB3 does not take."""

    single_observation_space = spaces.Tuple([spaces.Box(-9, 9, ()), spaces.Discrete(9, start=1)])

    def __init__(self, num_envs, mode="NextStep"):
        super().__init__(num_envs, mode, discrete=True)
        self.single_action_space = spaces.Dict(push=spaces.Discrete(3, start=-1))

    def nested(self, state):
        return state[:, 0], state[:, 1].astype(int) + 1

    def reset(self, **kwargs):
        return self.nested(super().reset(**kwargs)[0]), {}

    def step(self, actions):
        state, *rest, info = super().step(actions["push"] + 1)
        if "final_obs" in info:
            info["final_obs"] = self.nested(info["final_obs"])
        return self.nested(state), *rest, info


class InLibrary(gym.vector.VectorWrapper):
    """Takes and returns only the arrays of torch or of JAX."""

    def __init__(self, env, library):
        super().__init__(env)
        self.convert = __import__(library).tensor if library == "torch" else jax_array
        self.kind = type(self.convert(np.zeros(1)))

    def reset(self, *, seed=None, options=None):
        if options:
            assert isinstance(options["reset_mask"], self.kind)
            options = {"reset_mask": np.asarray(options["reset_mask"])}
        return self.convert(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, actions):
        assert isinstance(actions, self.kind)
        *arrays, info = self.env.step(np.asarray(actions))
        cost = {"fuel": self.convert(info.pop("cost")["fuel"])}
        info = {key: self.convert(value) for key, value in info.items()} | {"cost": cost}
        return *map(self.convert, arrays), info


def jax_array(value):
    import jax.numpy

    return jax.numpy.array(value)


class TorchDrift(gym.vector.VectorEnv):
    """Points on any device, which draw from torch's global generators and are reset in turn."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = spaces.Box(-9, 9, (1,)), ACTIONS[False]

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def reset(self, *, seed=None, options=None):
        import torch

        self.places = torch.rand(self.num_envs, 1, device=self.device)
        self.ages = torch.arange(self.num_envs, device=self.device) % LIMIT
        return self.places, {}

    def step(self, actions):
        import torch

        assert actions.device == self.places.device
        moved = self.places + 0.2 * actions + 0.1 * torch.randn_like(self.places)
        self.ages = (self.ages + 1) % LIMIT
        is_late = self.ages == 0
        self.places = torch.where(is_late[:, None], torch.rand_like(moved), moved)
        never = torch.zeros_like(is_late)
        return self.places, -moved.abs()[:, 0], never, is_late, {"final_obs": moved}


def in_library(num_envs, library, mode):
    return InLibrary(Walks(num_envs, mode), library)


def synchronous(num_envs, mode):
    return gym.vector.SyncVectorEnv([Walk] * num_envs, autoreset_mode=AutoresetMode(mode))


def five_walks():
    return Walks(5)


gym.register("Walk-v0", Walk, vector_entry_point=Walks)
for _factory in Walks, SavedWalks, HalfSavedWalks, UnseededWalks, MaskedWalks, NestedWalks:
    gym.register(f"{_factory.__name__}-v0", vector_entry_point=_factory)
gym.register("TunedWalks-v0", vector_entry_point=TunedWalks)
gym.register("TorchDrift-v0", vector_entry_point=TorchDrift)
gym.register("InLibrary-v0", vector_entry_point=in_library)
gym.register("Synchronous-v0", vector_entry_point=synchronous)
gym.register("FiveWalks-v0", vector_entry_point=five_walks)
