"""From the `algo` keys to an SB3 class and its constructor's arguments."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.subclass import keywords_of
from rlx.algorithms.user_code.schedules import make_schedule
from rlx.config.algorithms import ALGORITHMS, Algorithm, algorithm_of
from rlx.config.hyperparameters import SCHEDULE_KEYS, AlgoConfig, ContinuousConfig
from rlx.config.secrets import revealed
from rlx.config.validation import defaults
from rlx.envs.spaces.observations import SMALLEST_IMAGE, is_large_image
from rlx.errors import InputError, suggest
from rlx.system.imports import import_object

# Where a class given by its bare name is looked for.
_HOMES = {
    "activation_fn": ["torch.nn"],
    "optimizer_class": ["torch.optim", "stable_baselines3.common.sb2_compat.rmsprop_tf_like"],
    "features_extractor_class": ["stable_baselines3.common.torch_layers"],
    "replay_buffer_class": ["stable_baselines3", "stable_baselines3.common.buffers"],
    "rollout_buffer_class": ["stable_baselines3.common.buffers"],
}
_NO_ARGUMENTS = ("_target_", "kwargs", "action_noise_std")
_ACTION_WORDS = {
    "Box": "continuous actions",
    "Discrete": "one discrete action",
    "MultiDiscrete": "several discrete actions",
    "MultiBinary": "several binary actions",
}


def stock_class(algo: AlgoConfig) -> type[Any]:
    """SB3's or sb3-contrib's own class for an algorithm."""
    return import_object(algorithm_of(algo).stock_class, "algo")


def algorithm_class(algo: AlgoConfig) -> type[Any]:
    """The user's subclass if `algo._target_` names one, and else the stock class."""
    stock = stock_class(algo)
    if not algo._target_:
        return stock
    found = import_object(algo._target_, "algo._target_")
    if isinstance(found, type) and issubclass(found, stock):
        return found
    bases = getattr(found, "__mro__", ())
    by_class = {import_object(e.stock_class, "algo"): n for n, e in reversed(ALGORITHMS.items())}
    fitting = next((by_class[base] for base in bases if base in by_class), None)
    remedy = f"Add algo={fitting}." if fitting else f"Derive it from {stock.__name__}."
    raise InputError(
        f"algo._target_={algo._target_} is no subclass of {stock.__name__}, "
        f"which algo={algo.name} trains. {remedy}"
    )


def constructor_arguments(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """Every recorded value that the algorithm's class takes, but for env, seed and device."""
    arguments = stock_arguments(algo, env)
    if not algo._target_:
        return arguments
    taken = keywords_of(algorithm_class(algo))
    return {key: value for key, value in arguments.items() if key in taken} | subclass_kwargs(algo)


def stock_arguments(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """The keyword arguments of the stock class, but for env, seed and device."""
    arguments = {key: argument(algo, key, env) for key in argument_keys(algo)}
    if arguments.pop("lstm", False):
        arguments = _as_recurrent_a2c(arguments, env.num_envs)
    return arguments


def argument_keys(algo: AlgoConfig) -> list[str]:
    """The `algo` keys that each stand for an argument of the stock class."""
    return [key for key in defaults(type(algo)) if key not in _NO_ARGUMENTS]


def argument(algo: AlgoConfig, key: str, env: VecEnv) -> Any:
    """One key's value as SB3 takes it, with classes, schedules and noise in place of names."""
    value = getattr(algo, key)
    if key == "policy":
        return _policy(algo, env.observation_space)
    if key in SCHEDULE_KEYS and isinstance(value, str):
        return make_schedule(value, f"algo.{key}")
    if isinstance(algo, ContinuousConfig) and key == "action_noise":
        return _noise(value, algo.action_noise_std, env.action_space)
    return _with_classes({key: copy.deepcopy(value)}, "algo")[key]


def subclass_kwargs(algo: AlgoConfig) -> dict[str, Any]:
    """`algo.kwargs` as the subclass gets them."""
    return _with_classes(revealed(algo.kwargs, "algo.kwargs"), "algo.kwargs")


def explain_unknown_argument(algo: AlgoConfig, error: TypeError) -> InputError | None:
    """The error for a key of `algo.kwargs` that the subclass turned out not to take.

    Signatures alone cannot tell, since a class may take its own arguments out of **kwargs.
    """
    for key in algo.kwargs:
        if f"unexpected keyword argument '{key}'" in str(error):
            own = sorted(keywords_of(algorithm_class(algo)) - keywords_of(stock_class(algo)))
            hint = suggest(key, own) or f" Its own arguments are: {', '.join(own) or 'none'}."
            return InputError(f"algo.kwargs.{key}: {algo._target_} takes no such argument.{hint}")
    return None


def check_spaces(algo: AlgoConfig, observations: Space[Any], actions: Space[Any]) -> None:
    """Raise unless the algorithm can learn in these spaces."""
    if not _takes(algorithm_of(algo), actions):
        needed = " or ".join(_ACTION_WORDS[each] for each in algorithm_of(algo).actions)
        others = [name for name, entry in ALGORITHMS.items() if _takes(entry, actions)]
        remedy = f"Use algo={', '.join(others)}." if others else "Leave out env.adapt=false."
        raise InputError(
            f"{algo.name} needs {needed}, and this environment takes {actions}. {remedy}"
        )
    flat = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    if not all(isinstance(part, flat) for part in parts):
        raise InputError(f"SB3 cannot observe {observations}. Leave out env.adapt=false.")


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
    elif is_image_space(observations) and sorted(observations.shape or ())[1] >= SMALLEST_IMAGE:
        kind = "Cnn"
    else:
        kind = "Mlp"
    return f"{kind}LstmPolicy" if algorithm_of(algo).recurrent else f"{kind}Policy"


def explain_policy(algo: AlgoConfig, observations: Space[Any]) -> str | None:
    """Why an observation that looks like an image gets no convolutions, if it gets none."""
    if algo.policy != "auto" or "features_extractor_class" in algo.policy_kwargs:
        return None
    parts = observations.items() if isinstance(observations, spaces.Dict) else [("", observations)]
    for key, part in parts:
        name = f"observation {key}" if key else "the observation"
        if is_image_space(part) and sorted(part.shape or ())[1] < SMALLEST_IMAGE:
            reason = f"convolutions need {SMALLEST_IMAGE} pixels a side"
        elif is_large_image(part) and not is_image_space(part):
            reason = (
                "convolutions take bytes from 0 to 255. rlx converts floats that have bounds such "
                "as 0 and 1, unless normalize.obs=true"
            )
        else:
            continue
        return f"An MLP reads the pixels of {name}, of shape {part.shape}, since {reason}."
    return None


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
