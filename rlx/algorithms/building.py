"""Building an agent and its SB3 model from a configuration."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage

from rlx.agents.prioritized_replay import allowing_n_steps
from rlx.algorithms.acceleration import build_fast_agent
from rlx.algorithms.action_scale import scale_actions
from rlx.algorithms.arguments import check_spaces, constructor_arguments, stock_class
from rlx.algorithms.cpu.agent import FastAgent
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.policy import by_key
from rlx.algorithms.reset_steps import ResetSteps
from rlx.algorithms.resources import torch_threads
from rlx.algorithms.sb3.agents import ARSAgent, OnPolicyAgent, SB3Agent, adapter_for
from rlx.algorithms.sb3.recurrent_masks import enable_masks
from rlx.algorithms.sb3.subclass import build_subclass
from rlx.algorithms.vec_normalize import Normalizer
from rlx.config.algorithms import (
    AlgoConfig,
    OffPolicyConfig,
    RainbowConfig,
    algorithm_of,
    uses_priorities,
)
from rlx.config.schema import TrainConfig
from rlx.config.secrets import masked
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup
from rlx.distributed.statistics import estimators
from rlx.envs.adaptation import RECIPE_ATTRIBUTE
from rlx.envs.vec_env import TrainingVecEnv


def build_agent(
    config: TrainConfig,
    env: VecEnv,
    device: torch.device,
    group: ProcessGroup = SINGLE_PROCESS,
    *,
    has_callbacks: bool = False,
) -> SB3Agent:
    """Return the agent that trains a configuration: on a fast path if one covers it."""
    algo, recipe = config.algo, getattr(env, "adaptation_recipe", None)
    check_spaces(algo, env.observation_space, env.action_space)
    if config.normalize.obs or config.normalize.reward:
        env = _normalize(env, config)
    # Orthogonal initialisation rounds differently on each number of threads.
    with torch_threads(1), allowing_n_steps(), warnings.catch_warnings():
        # `choose_device` gives this advice, in rlx's words and only for a small network.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        # A fast path would bypass the methods that a subclass overrides.
        if config.fast and not algo._target_:
            agent = build_fast_agent(
                algorithm_of(algo),
                constructor_arguments(algo, env),
                env,
                seed=config.seed,
                device=device,
                group=group,
                ranks=group.size,
                has_callbacks=has_callbacks,
            )
        else:
            model = construct(algo, env, seed=config.seed, device=device)
            agent = adapter_for(model)(model, group)

    model = agent.model
    model.set_logger(Logger(folder=None, output_formats=[]))
    if isinstance(env, VecNormalize) and algo._target_ and algo.user_keys is not None:
        env.gamma = getattr(model, "gamma", env.gamma)  # The subclass may have its own.
    if isinstance(env, Normalizer) and isinstance(agent, FastAgent):
        env.library = kernels.library()
    source = env.unwrapped
    if isinstance(source, TrainingVecEnv) and source.is_batched and not isinstance(agent, ARSAgent):
        agent.reset_steps = ResetSteps(model, source)  # ARS has no buffer, and only sums rewards.
    if isinstance(agent, OnPolicyAgent):
        if config.normalize.obs:
            # SB3 would store normalised observations in the declared type, so -0.5 as the byte 0.
            buffer, keys = agent.model.rollout_buffer, config.normalize.obs_keys
            buffer.observation_space = _as_float_space(buffer.observation_space, keys)
            buffer.reset()
        if config.normalize.actions:
            agent.action_scale = scale_actions(agent.model)
        if getattr(algo, "use_masks", False):
            enable_masks(agent.model)
    if uses_priorities(algo) and not isinstance(algo, RainbowConfig):
        # model.zip records the buffer's class, and that of a DQN has to load without rlx.
        is_dict = isinstance(model.observation_space, spaces.Dict)
        stock_buffer = DictReplayBuffer if is_dict else ReplayBuffer
        vars(model).update(replay_buffer_class=stock_buffer, replay_buffer_kwargs={})
    # These go into model.zip, so that it can say what it needs if it is copied alone.
    env_keys = masked(config.to_dict()["env"], "env")
    vars(model)["trained_with"] = {"env": env_keys, "subclass": algo._target_}
    if recipe:
        setattr(model, RECIPE_ATTRIBUTE, recipe)
    return agent


def construct(
    algo: AlgoConfig, env: VecEnv, *, seed: int | None, device: torch.device
) -> BaseAlgorithm:
    """Call the constructor of SB3's own class, or of the user's subclass."""
    if algo._target_:
        return build_subclass(algo, env, seed=seed, device=device)
    return stock_class(algo)(env=env, seed=seed, device=device, **constructor_arguments(algo, env))


def _as_float_space(space: Space[Any], keys: list[str] | None = None) -> Space[Any]:
    """Return a space with floats in each Box, or only in those under the `keys` of a Dict."""
    if isinstance(space, spaces.Dict):
        parts = {key: _as_float_space(space[key]) for key in keys or space}
        return spaces.Dict([(key, parts.get(key, part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind != "f":
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def _is_channels_last_image(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)


def _normalize(env: VecEnv, config: TrainConfig) -> Normalizer:
    settings, space = config.normalize, env.observation_space
    keys = settings.obs_keys or None
    if keys is None and isinstance(space, spaces.Dict):
        # VecNormalize refuses a Dict with discrete parts, unless it is told to leave those out.
        keys = [key for key, part in space.items() if isinstance(part, spaces.Box)]
    normalized = (keys or [""]) if settings.obs else []
    images = {key for key, part in by_key(space).items() if _is_channels_last_image(part)}
    if isinstance(config.algo, OffPolicyConfig) and images and images.isdisjoint(normalized):
        # SB3 would move the channels above the normaliser, but fill its replay buffer from below.
        env = VecTransposeImage(env)
    normalizer = Normalizer(
        env,
        norm_obs=settings.obs,
        norm_reward=settings.reward,
        clip_obs=settings.clip_obs,
        clip_reward=settings.clip_reward,
        gamma=getattr(config.algo, "gamma", 0.99),
        epsilon=settings.epsilon,
        norm_obs_keys=keys,
    )
    for running in estimators(normalizer):
        running.count = settings.prior_count
    return normalizer
