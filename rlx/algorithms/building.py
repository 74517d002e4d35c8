"""Building an SB3 model from a configuration."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlx.algorithms.acceleration import accelerate
from rlx.algorithms.arguments import (
    algorithm_class,
    argument,
    argument_keys,
    check_spaces,
    constructor_arguments,
    stock_arguments,
    stock_class,
    subclass_kwargs,
)
from rlx.algorithms.subclass import SubclassConstructor, keep_secrets_out_of_saves
from rlx.algorithms.threads import torch_threads
from rlx.config.algorithms import algorithm_of
from rlx.config.hyperparameters import AlgoConfig
from rlx.config.schema import TrainConfig
from rlx.config.secrets import masked
from rlx.config.validation import defaults, merged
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
    """Call the stock class or the user's subclass, whose own defaults give way to `user_keys`."""
    cls, given = algorithm_class(algo), {"seed": seed, "device": device}
    # A run from before `user_keys` has trained on all of the values that it records.
    if not algo._target_ or algo.user_keys is None:
        model = cls(env=env, **given, **constructor_arguments(algo, env))
    else:
        constructor = _subclass_constructor(algo, env)
        own = constructor.own_defaults
        algo = _with_users_values(algo, _kind_of_noise(algo, own))
        arguments = stock_arguments(_users_parts(algo, own), env).items()
        ours = {
            key: merged(own[key], value) if key in own else value
            for key, value in arguments
            if key not in own or _is_set(algo, key)
        }
        model = constructor.construct(ours | given)
    if algo._target_:
        keep_secrets_out_of_saves(model)
    return model


def subclass_values(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """The `algo` keys to which a subclass's own defaults give their values, as keys have them."""
    own = _subclass_constructor(algo, env).own_defaults
    values = _kind_of_noise(algo, own)
    algo = _with_users_values(algo, values)
    users = _users_parts(algo, own)
    for key in (key for key in argument_keys(algo) if key in own):
        if not _is_set(algo, key):
            values |= _as_keys(key, own[key])
        elif isinstance(own[key], dict):
            values[key] = merged(_as_written(own[key]), getattr(users, key))
    return values


def _subclass_constructor(algo: AlgoConfig, env: VecEnv) -> SubclassConstructor:
    def value_of(key: str) -> Any:
        if key in argument_keys(algo):
            return argument(algo, key, env)
        return inspect.signature(stock_class(algo)).parameters[key].default

    kwargs = subclass_kwargs(algo)
    return SubclassConstructor(algorithm_class(algo), stock_class(algo), env, kwargs, value_of)


def _kind_of_noise(algo: AlgoConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The subclass's kind of noise, if the user has set only its size."""
    keys = _as_keys("action_noise", own.get("action_noise"))
    is_sized = "action_noise_std" in keys and _is_set(algo, "action_noise_std")
    if is_sized and not _is_set(algo, "action_noise"):
        return {"action_noise": keys["action_noise"]}
    return {}


def _with_users_values(algo: AlgoConfig, values: dict[str, Any]) -> AlgoConfig:
    return dataclasses.replace(algo, **values, user_keys=[*(algo.user_keys or []), *values])


def _is_set(algo: AlgoConfig, key: str) -> bool:
    """Whether the user set a key, or one under it."""
    return any(each.partition(".")[0] == key for each in algo.user_keys or [])


def _users_parts(algo: AlgoConfig, keys: Iterable[str]) -> AlgoConfig:
    """The settings with only the user's part of some keys. The rest of them is only a record."""

    def part(value: Any, key: str) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            name: part(each, f"{key}.{name}")
            for name, each in value.items()
            if any(f"{typed}.".startswith(f"{key}.{name}.") for typed in algo.user_keys or [])
        }

    usual = defaults(type(algo))
    parts = {
        key: part(getattr(algo, key), key) if _is_set(algo, key) else usual[key]
        for key in keys
        if key in usual
    }
    return dataclasses.replace(algo, **parts)


def _as_keys(key: str, value: Any) -> dict[str, Any]:
    """The keys that say the same as one of SB3's arguments."""
    if isinstance(value, NormalActionNoise | OrnsteinUhlenbeckActionNoise):
        kind = "normal" if isinstance(value, NormalActionNoise) else "ornstein-uhlenbeck"
        return {key: kind, "action_noise_std": float(np.mean(value._sigma))}
    if isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
        return {key: f"lin_{value.start}"}
    return {key: _as_written(value)}


def _as_written(value: Any) -> Any:
    """A value as YAML could hold it. A class, a function or another object goes by its name."""
    if isinstance(value, dict):
        return {str(key): _as_written(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_written, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, bool | int | float | str | None):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return re.sub(r"<locals>\.|[<>]", "", f"{named.__module__}.{named.__qualname__}")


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
