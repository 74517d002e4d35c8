"""Small environments, and pairs of agents that differ only in whether they are fast."""

import copy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from rlx.agents import XQC, Rainbow
from rlx.agents.networks import DataEfficientCNN
from rlx.algorithms.acceleration import build_fast_agent, choose_fast_agent
from rlx.algorithms.sb3.agents import adapter_for
from rlx.config.algorithms import ALGORITHMS

VECTORS = spaces.Box(-np.inf, np.inf, (5,), np.float64)
# Neither square nor a whole number of blocks.
IMAGES = spaces.Box(0, 255, (2, 46, 53), np.uint8)
NOISE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
CHOICES = spaces.Discrete(4)
FORCES = spaces.Box(np.float32([-1, -0.5]), np.float32([2, 0.5]))
LEVERS = spaces.MultiDiscrete([3, 2, 4])
SWITCHES = spaces.MultiBinary(3)
PARTS = spaces.Dict(
    {"where": spaces.Box(-1, 1, (2, 2)), "room": CHOICES, "levers": LEVERS, "lamps": SWITCHES}
)
GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], VECTORS))


class Wander(gym.Env):
    """Rewards depend on the action; episodes end both ways; images are a sprite on a backdrop."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        reward = float(np.sum(action) + self.np_random.normal())
        return self._observe(), reward, self.np_random.random() < 0.1, self.age == 5, {}

    def action_masks(self):
        sizes = getattr(self.action_space, "nvec", None)
        if sizes is None:
            sizes = [2] * 3 if self.action_space == SWITCHES else [self.action_space.n]
        return np.concatenate([np.arange(size) != self.age % (size + 1) for size in sizes])

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).mean(axis=-1)

    def _observe(self):
        shape = self.observation_space.shape
        if not isinstance(self.observation_space, spaces.Box):
            return self.observation_space.sample()
        if self.observation_space.dtype != np.uint8:
            return self.np_random.normal(size=shape)
        if shape == NOISE.shape:
            return self.np_random.integers(256, size=shape, dtype=np.uint8)
        image = np.full(shape, 60, np.uint8)
        image[:, ::8] = 200
        y, x = self.np_random.integers(40, size=2)
        sprite = image[:, y : y + 9, x : x + 9]
        sprite[:] = self.np_random.integers(256, size=sprite.shape)
        return image


class OwnExtractor(BaseFeaturesExtractor):
    """With a frozen layer, an unused one, and one that computes otherwise in training."""

    def __init__(self, space):
        super().__init__(space, 6)
        self.unused = nn.Linear(2, 2)
        frozen = nn.Linear(5, 7).requires_grad_(False)
        self.layers = nn.Sequential(frozen, nn.BatchNorm1d(7), nn.GELU(), nn.Linear(7, 6))

    def forward(self, observations):
        return self.layers(observations)


@dataclass
class Case:
    algorithm: Any
    observations: spaces.Space
    actions: spaces.Space
    arguments: dict[str, Any] = field(default_factory=dict)
    normalize: bool = False

    def env(self):
        env = DummyVecEnv([lambda: Wander(self.observations, self.actions)] * 3)
        return VecNormalize(env) if self.normalize else env

    @property
    def entry(self):
        return ALGORITHMS[self.algorithm.__name__.lower().replace("maskable", "maskable_")]

    def fast_agent_class(self, device="cpu"):
        device = torch.device(device)
        return choose_fast_agent(self.algorithm, self.all_arguments(), self.env(), device)

    def all_arguments(self):
        policy = "CnnPolicy" if self.observations.dtype == np.uint8 else "MlpPolicy"
        if isinstance(self.observations, spaces.Dict):
            policy = "MultiInputPolicy"
        return copy.deepcopy({"policy": policy, **_SMALL[self.algorithm], **self.arguments})

    def build(self, *, fast, seed=1, has_callbacks=False):
        env, arguments, cpu = self.env(), self.all_arguments(), torch.device("cpu")
        if fast:
            agent = build_fast_agent(
                self.entry, arguments, env, seed=seed, device=cpu, has_callbacks=has_callbacks
            )
            assert agent.uses_fast_path()
        else:
            model = self.algorithm(env=env, seed=seed, device=cpu, **arguments)
            agent = adapter_for(model)(model)
        agent.model.set_logger(Logger(None, []))
        return agent


def train(agent, steps=36):
    """Train for `steps` more: with SB3's own `learn`, or with a fast agent in the same way."""
    if not agent.uses_fast_path():
        agent.model.learn(steps, log_interval=None, reset_num_timesteps=False)
        return agent
    last_obs = agent.last_obs
    agent.set_up(steps)
    agent.last_obs, agent.total_timesteps = last_obs, agent.model.num_timesteps + steps
    if last_obs is None:
        agent.reset_episodes()
    while agent.model.num_timesteps < agent.total_timesteps:
        agent.collect()
        agent.update()
    return agent


def state(agent):
    """Return every weight and every number in the optimisers, by name."""
    model = agent.model
    found = {}
    for owner, content in model.get_parameters().items():
        if "param_groups" not in content:
            found |= {f"{owner}.{name}": value.float().clone() for name, value in content.items()}
            continue
        for index, entries in content["state"].items():
            for name, value in entries.items():
                found[f"{owner}.{index}.{name}"] = torch.as_tensor(value).float().clone()
    if getattr(model, "log_ent_coef", None) is not None:
        found["log_ent_coef"] = model.log_ent_coef.detach().clone()
    return found


def _falling(progress):
    return 1e-3 * (1 + progress)


_REPLAY = {"buffer_size": 30, "learning_starts": 12, "batch_size": 16, "learning_rate": _falling}
_SMALL = {
    A2C: {"n_steps": 4, "ent_coef": 0.05, "gae_lambda": 0.9, "learning_rate": _falling},
    PPO: {"n_steps": 6, "batch_size": 9, "n_epochs": 3, "ent_coef": 0.05, "clip_range": 0.02},
    DQN: _REPLAY | {"train_freq": 2, "target_update_interval": 9, "exploration_final_eps": 0.3},
    SAC: _REPLAY | {"tau": 0.1, "policy_kwargs": {"net_arch": [32, 16]}},
    TD3: _REPLAY | {"tau": 0.1, "policy_kwargs": {"net_arch": [32, 16]}},
}
_SMALL |= {MaskablePPO: _SMALL[PPO], QRDQN: _SMALL[DQN], TQC: _SMALL[SAC], DDPG: _SMALL[TD3]}
_SMALL |= {Rainbow: _SMALL[DQN], XQC: _SMALL[SAC]}
_SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 32}}
# Adam's first steps are the sign of the gradient, which magnifies rounding where that is near 0.
_STEADY = {"optimizer_kwargs": {"eps": 1e-4}}
_WIDE = {"net_arch": [256, 256], **_STEADY}
_OWN = {"features_extractor_class": OwnExtractor, "net_arch": [16], **_STEADY}
_TILES = {"features_extractor_class": DataEfficientCNN, "net_arch": [16], **_STEADY}
_PLAIN_RAINBOW = dict.fromkeys(
    ["double", "dueling", "distributional", "noisy", "prioritized"], False
)
_SDE = {"use_sde": True, "sde_sample_freq": 4}


def _policy(**policy_kwargs):
    return {"policy_kwargs": policy_kwargs}


CASES = {
    "a2c": Case(A2C, VECTORS, CHOICES),
    "a2c-gaussian-adam": Case(
        A2C, VECTORS, FORCES, {"use_rms_prop": False, "normalize_advantage": True}, normalize=True
    ),
    "a2c-tf-like-clipped": Case(
        A2C,
        VECTORS,
        CHOICES,
        {
            "max_grad_norm": 0.01,
            "policy_kwargs": {
                "optimizer_class": RMSpropTFLike,
                # The average soon falls to the size of epsilon, whose place then matters.
                "optimizer_kwargs": {"alpha": 0.01, "eps": 1e-5},
            },
        },
    ),
    "a2c-images": Case(
        A2C,
        IMAGES,
        CHOICES,
        {"policy_kwargs": {"optimizer_class": RMSpropTFLike, **_STEADY, **_SMALL_CNN}},
    ),
    "a2c-images-long-rollout": Case(
        A2C, IMAGES, CHOICES, {"n_steps": 34, "policy_kwargs": _SMALL_CNN}
    ),
    "a2c-noise": Case(A2C, NOISE, CHOICES, {"n_steps": 24, "policy_kwargs": _SMALL_CNN}),
    "ppo": Case(PPO, VECTORS, CHOICES, {"learning_rate": 3e-3, "max_grad_norm": 100.0}),
    "ppo-gaussian": Case(PPO, VECTORS, FORCES, {"clip_range_vf": 0.01}, normalize=True),
    "ppo-long-rollout": Case(PPO, VECTORS, FORCES, {"n_steps": 40, "batch_size": 60}),
    "ppo-early-stop": Case(PPO, VECTORS, FORCES, {"target_kl": 1e-4, "learning_rate": 1e-3}),
    "ppo-wide-tanh": Case(PPO, VECTORS, FORCES, {"policy_kwargs": _WIDE}),
    "ppo-wide-relu": Case(
        PPO,
        VECTORS,
        FORCES,
        {"policy_kwargs": {"activation_fn": nn.ReLU, "log_std_init": -1, **_WIDE}},
    ),
    "ppo-images": Case(
        PPO, IMAGES, CHOICES, {"n_epochs": 2, "policy_kwargs": {"net_arch": [8], **_SMALL_CNN}}
    ),
    "dqn": Case(DQN, VECTORS, CHOICES, {"max_grad_norm": 0.5, "gradient_steps": 2}),
    "dqn-n-step": Case(DQN, VECTORS, CHOICES, {"n_steps": 3}),
    "dqn-images": Case(DQN, IMAGES, CHOICES, {"policy_kwargs": _SMALL_CNN | _STEADY}),
    "dqn-noise": Case(
        DQN, NOISE, CHOICES, {"batch_size": 70, "policy_kwargs": _SMALL_CNN | _STEADY}
    ),
    "sac": Case(SAC, VECTORS, FORCES, normalize=True),
    "sac-n-step-normalized": Case(SAC, VECTORS, FORCES, {"n_steps": 3}, normalize=True),
    "sac-fixed-entropy": Case(
        SAC,
        VECTORS,
        FORCES,
        {
            "ent_coef": 0.3,
            "gradient_steps": 3,
            "target_update_interval": 2,
            "policy_kwargs": {"net_arch": [16], "n_critics": 3, "activation_fn": nn.Tanh},
        },
    ),
    "sac-wide": Case(SAC, VECTORS, FORCES, {"policy_kwargs": _WIDE, "train_freq": 3}),
    "td3": Case(
        TD3, VECTORS, FORCES, {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.2))}
    ),
    "ddpg": Case(DDPG, VECTORS, FORCES),
    "tqc": Case(TQC, VECTORS, FORCES, _policy(net_arch=[16], n_quantiles=7, n_critics=3)),
    "qrdqn": Case(QRDQN, VECTORS, CHOICES, _policy(n_quantiles=11)),
    "qrdqn-images": Case(QRDQN, IMAGES, CHOICES, _policy(n_quantiles=3, **_SMALL_CNN)),
    "xqc": Case(XQC, VECTORS, FORCES, _policy(net_arch=[32, 17], **_STEADY)),
    "xqc-n-step-normalized": Case(
        XQC,
        VECTORS,
        FORCES,
        {"n_steps": 3, "ent_coef": 0.3, "gradient_steps": 2, "policy_delay": 2}
        | _policy(net_arch={"pi": [8], "qf": [70, 70, 9]}, n_critics=3, n_atoms=12, **_STEADY),
        normalize=True,
    ),
    "xqc-parts": Case(XQC, PARTS, FORCES, _policy(net_arch=[8], v_max=1.0, **_STEADY)),
    "rainbow": Case(Rainbow, VECTORS, CHOICES, {"gradient_steps": 2} | _policy(net_arch=[16, 9])),
    "rainbow-parts": Case(Rainbow, GOALS, CHOICES, _policy(net_arch=[], n_atoms=7), normalize=True),
    "rainbow-plain": Case(Rainbow, VECTORS, CHOICES, _PLAIN_RAINBOW | {"n_steps": 1}),
    "rainbow-scalar": Case(Rainbow, VECTORS, CHOICES, {"distributional": False}),
    "rainbow-one-stream": Case(Rainbow, VECTORS, CHOICES, {"dueling": False, "double": False}),
    "rainbow-images": Case(Rainbow, IMAGES, CHOICES, _policy(net_arch=[8], **_SMALL_CNN)),
    "rainbow-tiles": Case(Rainbow, IMAGES, CHOICES, _policy(**_TILES)),
    "rainbow-own-extractor": Case(Rainbow, VECTORS, CHOICES, _policy(**_OWN)),
    "sac-tiles": Case(SAC, IMAGES, FORCES, _policy(**_TILES)),
    "a2c-tiles": Case(A2C, IMAGES, CHOICES, _policy(optimizer_class=RMSpropTFLike, **_TILES)),
    "maskable": Case(MaskablePPO, VECTORS, CHOICES),
    "maskable-levers": Case(MaskablePPO, PARTS, LEVERS),
    "maskable-switches": Case(MaskablePPO, VECTORS, SWITCHES),
    "ppo-sde": Case(PPO, VECTORS, FORCES, _SDE),
    "a2c-sde-linear": Case(A2C, VECTORS, FORCES, {"use_sde": True} | _policy(net_arch=[])),
    "sac-sde": Case(SAC, VECTORS, FORCES, _SDE),
    "sac-sde-unclipped": Case(SAC, VECTORS, FORCES, _SDE | _policy(net_arch=[8], clip_mean=0)),
    "ppo-sde-expln": Case(PPO, VECTORS, FORCES, _SDE | _policy(use_expln=True, log_std_init=0.5)),
    "sac-sde-expln": Case(
        SAC, VECTORS, FORCES, _SDE | _policy(net_arch=[4], use_expln=True, log_std_init=1e-3)
    ),
    "tqc-sde": Case(TQC, VECTORS, FORCES, _SDE | _policy(net_arch=[8], clip_mean=0.1)),
    "ppo-parts-levers": Case(PPO, PARTS, LEVERS),
    "a2c-room-switches": Case(A2C, CHOICES, SWITCHES),
    "dqn-parts": Case(DQN, PARTS, CHOICES),
    "dqn-room": Case(DQN, CHOICES, CHOICES),
    "sac-her": Case(
        SAC,
        GOALS,
        FORCES,
        {"replay_buffer_class": HerReplayBuffer, "learning_starts": 18},
        normalize=True,
    ),
    "sac-images": Case(SAC, IMAGES, FORCES, _policy(net_arch=[8], **_SMALL_CNN, **_STEADY)),
    "td3-images": Case(TD3, IMAGES, FORCES, _policy(net_arch=[8], **_SMALL_CNN, **_STEADY)),
    "sac-linear": Case(SAC, VECTORS, FORCES, _policy(net_arch=[])),
    "a2c-raw-pixels": Case(A2C, NOISE, CHOICES, _policy(normalize_images=False, **_SMALL_CNN)),
    "ppo-own-extractor": Case(PPO, VECTORS, FORCES, _policy(**_OWN)),
    "dqn-own-extractor": Case(DQN, VECTORS, CHOICES, _policy(**_OWN)),
    "sac-own-extractor": Case(SAC, VECTORS, FORCES, _policy(**_OWN)),
    "td3-own-extractor": Case(TD3, VECTORS, FORCES, _policy(**_OWN)),
    "ppo-elu-adamw": Case(
        PPO, VECTORS, CHOICES, _policy(activation_fn=nn.ELU, optimizer_class=torch.optim.AdamW)
    ),
    "a2c-leaky-momentum": Case(
        A2C,
        VECTORS,
        CHOICES,
        _policy(
            activation_fn=nn.LeakyReLU,
            optimizer_class=torch.optim.RMSprop,
            optimizer_kwargs={"momentum": 0.9, "eps": 1e-4},
        ),
    ),
}
