"""From the `algo` keys to an SB3 class and its constructor's arguments."""

import copy
import dataclasses
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from rlx.config.algorithms import ALGORITHMS, Algorithm, algorithm_of
from rlx.config.hyperparameters import LINEAR_PREFIX, AlgoConfig
from rlx.errors import InputError
from rlx.system.imports import import_object

# Where a class given by its bare name is looked for.
_HOMES = {
    "activation_fn": ["torch.nn"],
    "optimizer_class": ["torch.optim", "stable_baselines3.common.sb2_compat.rmsprop_tf_like"],
    "features_extractor_class": ["stable_baselines3.common.torch_layers"],
    "replay_buffer_class": ["stable_baselines3", "stable_baselines3.common.buffers"],
    "rollout_buffer_class": ["stable_baselines3.common.buffers"],
}
_ACTION_WORDS = {
    "Box": "continuous actions",
    "Discrete": "one discrete action",
    "MultiDiscrete": "several discrete actions",
    "MultiBinary": "several binary actions",
}
# SB3's convolutions need this many pixels a side.
_SMALLEST_IMAGE = 36


def stock_class(algo: AlgoConfig) -> type[Any]:
    """SB3's or sb3-contrib's own class for an algorithm."""
    return import_object(algorithm_of(algo).stock_class, "algo")


def constructor_arguments(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """The keyword arguments of the algorithm's class, but for env, seed and device."""
    _check_spaces(algo, env.observation_space, env.action_space)
    arguments = _with_classes(copy.deepcopy(dataclasses.asdict(algo)), "algo")
    del arguments["name"]
    arguments["policy"] = _policy(algo, env.observation_space)
    for key, value in arguments.items():
        if isinstance(value, str) and value.startswith(LINEAR_PREFIX):
            arguments[key] = LinearSchedule(float(value.removeprefix(LINEAR_PREFIX)), 0.0, 1.0)
    if "action_noise" in arguments:
        std = arguments.pop("action_noise_std")
        arguments["action_noise"] = _noise(arguments["action_noise"], std, env.action_space)
    if arguments.pop("lstm", False):
        return _as_recurrent_a2c(arguments, env.num_envs)
    return arguments


def _check_spaces(algo: AlgoConfig, observations: Space[Any], actions: Space[Any]) -> None:
    if not _takes(algorithm_of(algo), actions):
        needed = " or ".join(_ACTION_WORDS[each] for each in algorithm_of(algo).actions)
        others = [name for name, entry in ALGORITHMS.items() if _takes(entry, actions)]
        remedy = f"Use algo={', '.join(others)}." if others else "No algorithm takes those."
        raise InputError(
            f"{algo.name} needs {needed}, and this environment takes {actions}. {remedy}"
        )
    flat = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    if not all(isinstance(part, flat) for part in parts):
        raise InputError(
            f"SB3 cannot observe {observations}. Add env.wrappers=[FlattenObservation]."
        )


def _takes(algorithm: Algorithm, actions: Space[Any]) -> bool:
    return isinstance(actions, tuple(getattr(spaces, name) for name in algorithm.actions))


def _with_classes(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    for key, value in values.items():
        if isinstance(value, dict):
            _with_classes(value, f"{prefix}.{key}")
        elif isinstance(value, str) and (key in _HOMES or key.endswith("_class")):
            values[key] = import_object(value, f"{prefix}.{key}", *_HOMES.get(key, []))
    return values


def _policy(algo: AlgoConfig, observations: Space[Any]) -> Any:
    if algo.policy != "auto":
        is_path = "." in algo.policy or ":" in algo.policy
        return import_object(algo.policy, "algo.policy") if is_path else algo.policy
    if isinstance(observations, spaces.Dict):
        kind = "MultiInput"
    elif is_image_space(observations) and sorted(observations.shape or ())[1] >= _SMALLEST_IMAGE:
        kind = "Cnn"
    else:
        kind = "Mlp"
    return f"{kind}LstmPolicy" if algorithm_of(algo).recurrent else f"{kind}Policy"


def _noise(kind: str | None, std: float, actions: Space[Any]) -> Any:
    if kind is None:
        return None
    noise = NormalActionNoise if kind == "normal" else OrnsteinUhlenbeckActionNoise
    return noise(np.zeros(actions.shape or ()), np.full(actions.shape or (), std))


def _as_recurrent_a2c(arguments: dict[str, Any], n_envs: int) -> dict[str, Any]:
    """sb3-contrib has no recurrent A2C, but one PPO step on a whole rollout has A2C's gradient."""
    if arguments.pop("rollout_buffer_class") or arguments["rollout_buffer_kwargs"]:
        raise InputError("algo.lstm=true has a rollout buffer of its own. Leave those keys unset.")
    del arguments["rollout_buffer_kwargs"]
    epsilon, policy_kwargs = arguments.pop("rms_prop_eps"), arguments["policy_kwargs"]
    if arguments.pop("use_rms_prop") and "optimizer_class" not in policy_kwargs:
        policy_kwargs["optimizer_class"] = import_object("torch.optim.RMSprop", "algo")
        policy_kwargs["optimizer_kwargs"] = {"alpha": 0.99, "eps": epsilon}
    return arguments | {"n_epochs": 1, "batch_size": arguments["n_steps"] * n_envs}
