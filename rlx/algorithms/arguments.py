"""Turning the `algo` keys into an SB3 class and the arguments of its constructor."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from rlx.agents.prioritized_replay import prioritized_buffer_class
from rlx.config.algorithms import (
    ALGORITHMS,
    AlgoConfig,
    Algorithm,
    ContinuousConfig,
    RainbowConfig,
    algorithm_of,
    has_own_buffer,
    is_policy_path,
    split_schedule,
    uses_priorities,
)
from rlx.config.schema import SCHEDULE_KEYS
from rlx.config.secrets import revealed
from rlx.config.settings import defaults
from rlx.envs.adaptation import SMALLEST_IMAGE, is_large_image
from rlx.errors import InputError, suggest
from rlx.system.user_code import import_object

# The modules in which to look for a class that is given by its bare name.
_DEFAULT_MODULES = {
    "activation_fn": ["torch.nn"],
    "optimizer_class": ["torch.optim", "stable_baselines3.common.sb2_compat.rmsprop_tf_like"],
    "features_extractor_class": ["stable_baselines3.common.torch_layers"],
    "replay_buffer_class": ["stable_baselines3", "stable_baselines3.common.buffers", "rlx.agents"],
    "rollout_buffer_class": ["stable_baselines3.common.buffers"],
}
# The `algo` keys that are no arguments of SB3's class.
_NO_ARGUMENTS = ("_target_", "kwargs", "action_noise_std", "use_masks")
_ACTION_WORDS = {
    "Box": "continuous actions",
    "Discrete": "one discrete action",
    "MultiDiscrete": "several discrete actions",
    "MultiBinary": "several binary actions",
}


def stock_class(algo: AlgoConfig) -> type[Any]:
    """Return SB3's or sb3-contrib's own class for an algorithm."""
    return import_object(algorithm_of(algo).stock_class, "algo")


def algorithm_class(algo: AlgoConfig) -> type[Any]:
    """Return the user's subclass if `algo._target_` names one, or else the stock class."""
    stock = stock_class(algo)
    if not algo._target_:
        return stock
    found = import_object(algo._target_, "algo._target_")
    if isinstance(found, type) and issubclass(found, stock):
        _check_priorities(algo, found)
        return found
    bases = getattr(found, "__mro__", ())
    by_class = {
        import_object(entry.stock_class, "algo"): name
        for name, entry in reversed(ALGORITHMS.items())
    }
    fitting = next((by_class[base] for base in bases if base in by_class), None)
    remedy = f"Add algo={fitting}." if fitting else f"Derive it from {stock.__name__}."
    raise InputError(
        f"algo._target_={algo._target_} is no subclass of {stock.__name__}, "
        f"which algo={algo.name} trains. {remedy}"
    )


def constructor_arguments(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """Return the arguments that the algorithm's class takes, except env, seed and device."""
    arguments = stock_arguments(algo, env)
    if not algo._target_:
        return arguments
    taken = keywords_of(algorithm_class(algo))
    return {key: value for key, value in arguments.items() if key in taken} | subclass_kwargs(algo)


def stock_arguments(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """Return the keyword arguments of the stock class, except env, seed and device."""
    arguments = {key: argument(algo, key, env) for key in argument_keys(algo)}
    if arguments.pop("lstm", False):
        arguments = _as_recurrent_a2c(arguments, env.num_envs)
    return arguments


def argument_keys(algo: AlgoConfig) -> list[str]:
    """Return the `algo` keys that each stand for an argument of the stock class."""
    return [key for key in defaults(type(algo)) if key not in _NO_ARGUMENTS]


def argument(algo: AlgoConfig, key: str, env: VecEnv) -> Any:
    """Return one key's value as SB3 takes it: names become classes, schedules and noise."""
    value = getattr(algo, key)
    if key == "policy":
        return _policy(algo, env.observation_space)
    if key in SCHEDULE_KEYS and isinstance(value, str):
        return make_schedule(value, f"algo.{key}")
    if key == "replay_buffer_class" and uses_priorities(algo) and not has_own_buffer(algo):
        return prioritized_buffer_class(env.observation_space)
    if isinstance(algo, ContinuousConfig) and key == "action_noise":
        return _noise(value, algo.action_noise_std, env.action_space)
    return _import_classes({key: copy.deepcopy(value)}, "algo")[key]


def subclass_kwargs(algo: AlgoConfig) -> dict[str, Any]:
    """Return `algo.kwargs` as the subclass receives them."""
    return _import_classes(revealed(algo.kwargs, "algo.kwargs"), "algo.kwargs")


def explain_unknown_argument(algo: AlgoConfig, error: TypeError) -> InputError | None:
    """Return the error for a key of `algo.kwargs` that the subclass turned out not to take.

    Signatures alone cannot tell, since a class may take its own arguments out of **kwargs.
    """
    for key in algo.kwargs:
        if f"unexpected keyword argument '{key}'" in str(error):
            own = sorted(keywords_of(algorithm_class(algo)) - keywords_of(stock_class(algo)))
            hint = suggest(key, own) or f" Its own arguments are: {', '.join(own) or 'none'}."
            return InputError(f"algo.kwargs.{key}: {algo._target_} takes no such argument.{hint}")
    return None


def check_spaces(algo: AlgoConfig, observations: Space[Any], actions: Space[Any]) -> None:
    """Raise InputError unless the algorithm can learn in these spaces."""
    if getattr(algo, "use_masks", False) and isinstance(actions, spaces.Box):
        raise InputError(
            f"Masks need discrete actions, and this environment takes {actions}. "
            "Set algo.use_masks=false."
        )
    if not _takes(algorithm_of(algo), actions):
        needed = " or ".join(_ACTION_WORDS[kind] for kind in algorithm_of(algo).actions)
        others = [name for name, entry in ALGORITHMS.items() if _takes(entry, actions)]
        remedy = f"Use algo={', '.join(others)}." if others else "Leave out env.adapt=false."
        raise InputError(
            f"{algo.name} needs {needed}, and this environment takes {actions}. {remedy}"
        )
    flat = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    if not all(isinstance(part, flat) for part in parts):
        raise InputError(f"SB3 cannot observe {observations}. Leave out env.adapt=false.")


def make_schedule(text: str, key: str) -> Callable[[float], float]:
    """Return the schedule that `lin_NUMBER`, `cos_NUMBER` or an import path stands for.

    As in SB3, a schedule is a function of the remaining progress, which falls from 1 to 0.
    """
    parts = split_schedule(text)
    if parts is None:
        schedule = import_object(text, key)
        _check_schedule(schedule, f"{key}={text}")
        return schedule
    shape, start = parts
    if shape == "lin_":
        return LinearSchedule(start, 0.0, 1.0)
    # A lambda is pickled by value, so model.zip loads without rlx.
    return lambda remaining: start * (1 - math.cos(math.pi * max(remaining, 0.0))) / 2


def keywords_of(cls: type) -> set[str]:
    """Return the keywords that a class takes, following **kwargs up to its base classes."""
    parameters = (parameter for _, parameter in constructor_parameters(cls))
    return {p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY}


def constructor_parameters(cls: type) -> Iterator[tuple[type, inspect.Parameter]]:
    """Yield (class, parameter) for the named parameters of each constructor that **kwargs reach."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        yield from ((base, p) for p in parameters if p.kind not in variadic)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return


def _check_priorities(algo: AlgoConfig, subclass: type[Any]) -> None:
    """Raise InputError if a subclass of DQN or QR-DQN would not use its buffer's priorities."""
    if uses_priorities(algo) and not isinstance(algo, RainbowConfig):
        for method in "train", "learn":
            if getattr(subclass, method) is not getattr(stock_class(algo), method):
                raise InputError(
                    f"Prioritised replay needs rlx's own update, and {algo._target_} has its own "
                    f"{method}. Leave out algo.replay_buffer_class, or subclass rlx.agents.Rainbow."
                )


def _check_schedule(function: Callable[[float], float], setting: str) -> None:
    remedy = "A schedule takes the progress that remains, from 1 to 0, and returns a number."
    try:
        inspect.signature(function).bind(1.0)
    except TypeError as error:
        raise InputError(f"{setting} is no schedule: {error}. {remedy}") from None
    value = function(1.0)
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{setting} gives {value!r} at the start. {remedy}")


def _takes(algorithm: Algorithm, actions: Space[Any]) -> bool:
    return isinstance(actions, tuple(getattr(spaces, name) for name in algorithm.actions))


def _import_classes(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    for key, value in values.items():
        if isinstance(value, dict):
            _import_classes(value, f"{prefix}.{key}")
        elif isinstance(value, str) and (key in _DEFAULT_MODULES or key.endswith("_class")):
            values[key] = import_object(value, f"{prefix}.{key}", *_DEFAULT_MODULES.get(key, []))
    return values


def _policy(algo: AlgoConfig, observations: Space[Any]) -> Any:
    if algo.policy != "auto":
        is_path = is_policy_path(algo.policy)
        return import_object(algo.policy, "algo.policy") if is_path else algo.policy
    if isinstance(observations, spaces.Dict):
        kind = "MultiInput"
    elif is_image_space(observations) and sorted(observations.shape or ())[1] >= SMALLEST_IMAGE:
        kind = "Cnn"
    else:
        kind = "Mlp"
    return f"{kind}LstmPolicy" if algorithm_of(algo).recurrent else f"{kind}Policy"


def explain_policy(algo: AlgoConfig, observations: Space[Any]) -> str | None:
    """Return why an observation that looks like an image gets no convolutions, if it gets none."""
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
