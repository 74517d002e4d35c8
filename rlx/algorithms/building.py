"""Building an SB3 model from a configuration."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlx.algorithms.acceleration import accelerate
from rlx.algorithms.arguments import (
    check_spaces,
    constructor_arguments,
    stock_class,
)
from rlx.algorithms.sb3.subclass import (
    build_subclass,
    subclass_values,  # noqa: F401  # MOVED
)
from rlx.algorithms.threads import torch_threads
from rlx.config.algorithms import algorithm_of
from rlx.config.hyperparameters import AlgoConfig
from rlx.config.schema import TrainConfig
from rlx.config.secrets import masked
from rlx.envs.spaces.adaptation import RECIPE_ATTRIBUTE


def build_model(config: TrainConfig, env: VecEnv, device: torch.device) -> BaseAlgorithm:
    """Build the model that a configuration describes, under a normaliser if it asks for one."""
    recipe = getattr(env, "adaptation_recipe", None)
    algo, normalize = config.algo, config.normalize
    check_spaces(algo, env.observation_space, env.action_space)
    if normalize.obs or normalize.reward:
        env = VecNormalize(
            env,
            norm_obs=normalize.obs,
            norm_reward=normalize.reward,
            clip_obs=normalize.clip_obs,
            clip_reward=normalize.clip_reward,
            gamma=getattr(config.algo, "gamma", 0.99),
            epsilon=normalize.epsilon,
            norm_obs_keys=normalize.obs_keys or _box_keys(env.observation_space),
        )
    # Orthogonal initialisation rounds differently on each number of threads.
    with torch_threads(1), warnings.catch_warnings():
        # `choose_device` gives this advice, in rlx's words and only for a small network.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        # A fast path would take the place of methods that a subclass overrides or calls.
        if config.fast and not algo._target_:
            entry, ranks = algorithm_of(algo), config.hardware.world_size
            fast, arguments = accelerate(
                entry, constructor_arguments(algo, env), env, device, ranks
            )
            model = fast(env=env, seed=config.seed, device=device, **arguments)
        else:
            model = construct(algo, env, seed=config.seed, device=device)
    if isinstance(env, VecNormalize) and algo._target_ and algo.user_keys is not None:
        env.gamma = getattr(model, "gamma", env.gamma)  # the subclass may have its own
    model.set_logger(Logger(folder=None, output_formats=[]))
    if normalize.obs and (buffer := getattr(model, "rollout_buffer", None)) is not None:
        # SB3 would store normalised observations in the declared type, so -0.5 as the byte 0.
        buffer.observation_space = _with_floats(buffer.observation_space)
        buffer.reset()
    # So that an archive that is copied alone can say what it needs.
    env_keys = masked(config.to_dict()["env"], "env")
    vars(model)["trained_with"] = {"env": env_keys, "subclass": algo._target_}
    if recipe:
        setattr(model, RECIPE_ATTRIBUTE, recipe)
    return model


def construct(
    algo: AlgoConfig, env: VecEnv, *, seed: int | None, device: torch.device
) -> BaseAlgorithm:
    """Call the constructor of SB3's own class, or of the user's subclass."""
    if algo._target_:
        return build_subclass(algo, env, seed=seed, device=device)
    return stock_class(algo)(env=env, seed=seed, device=device, **constructor_arguments(algo, env))


def _with_floats(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_floats(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind != "f":
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def _box_keys(observations: Space[Any]) -> list[str] | None:
    """VecNormalize refuses a Dict with discrete parts, unless it is told to leave those out."""
    if not isinstance(observations, spaces.Dict):
        return None
    return [key for key, part in observations.items() if isinstance(part, spaces.Box)]
