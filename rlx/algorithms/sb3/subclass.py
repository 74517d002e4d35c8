"""Building a user's subclass of an SB3 algorithm, and finding out its own defaults.

A value that the user typed wins over the subclass's own default, which wins over rlx's value. But
no signature shows a `setdefault` in the constructor's body, or a value that is hard-coded in its
call of `super().__init__`. So rlx makes trial calls with as few arguments as it can, and stops each
one on its way into SB3's constructor. The arguments that arrive there are the subclass's own.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.arguments import (
    algorithm_class,
    argument,
    argument_keys,
    constructor_arguments,
    constructor_parameters,
    keywords_of,
    stock_arguments,
    stock_class,
    subclass_kwargs,
)
from rlx.algorithms.rng import preserved_rng
from rlx.config.algorithms import AlgoConfig
from rlx.config.secrets import revealed
from rlx.config.settings import defaults, merged
from rlx.errors import InputError
from rlx.system.redaction import holds_secret, watched_secrets

Arguments = dict[str, Any]

# The ways to call a constructor: (pass a policy, pass the policy and env by position).
_CALL_STYLES = ((False, False), (True, False), (False, True), (True, True))
# What subclasses call `env` and `policy`.
_ALIASES = dict.fromkeys(["e", "environment", "envs", "venv", "vec_env", "train_env"], "env")
_ALIASES |= dict.fromkeys(
    ["p", "policy_class", "policy_cls", "policy_name", "policy_type"], "policy"
)
_NEEDED_TO_LOAD = ("policy_class", "policy_kwargs", "observation_space", "action_space")


def build_subclass(
    algo: AlgoConfig, env: VecEnv, *, seed: int | None, device: torch.device
) -> BaseAlgorithm:
    """Build the subclass that `algo._target_` names."""
    given = {"seed": seed, "device": device}
    # Without `user_keys`, every recorded value wins over the subclass's own defaults.
    if algo.user_keys is None:
        model = algorithm_class(algo)(env=env, **given, **constructor_arguments(algo, env))
    else:
        constructor = _Constructor(algo, env)
        own = constructor.own_defaults
        algo = _with_user_values(algo, _kind_of_noise(algo, own))
        arguments = {
            key: merged(own[key], value) if key in own else value
            for key, value in stock_arguments(_only_user_parts(algo, own), env).items()
            if key not in own or _is_set(algo, key)
        }
        model = constructor.construct(arguments | given)
    _keep_secrets_out_of_saves(model)
    return model


def subclass_values(algo: AlgoConfig, env: VecEnv) -> dict[str, Any]:
    """Return the `algo` keys whose values come from a subclass's own defaults, with the values."""
    own = _Constructor(algo, env).own_defaults
    values = _kind_of_noise(algo, own)
    algo = _with_user_values(algo, values)
    typed = _only_user_parts(algo, own)
    for key in (key for key in argument_keys(algo) if key in own):
        if not _is_set(algo, key):
            values |= _as_keys(key, own[key])
        elif isinstance(own[key], dict):
            values[key] = merged(_as_yaml(own[key]), getattr(typed, key))
    return values


class _Arrived(BaseException):
    """Ends a trial call. It is no Exception, because user code might catch that."""


class _Constructor:
    """The constructor of a subclass, with the arguments that it cannot do without."""

    def __init__(self, algo: AlgoConfig, env: VecEnv) -> None:
        self._algo, self._env = algo, env
        self._cls, self._stock = algorithm_class(algo), stock_class(algo)
        self._accepted, self._stock_keys = keywords_of(self._cls), keywords_of(self._stock)
        # Reversed, so that a class's own default wins over that of its base.
        parameters = reversed(list(constructor_parameters(self._stock)))
        self._stock_defaults = {parameter.name: parameter.default for _, parameter in parameters}
        self._given = subclass_kwargs(algo) | {"env": env}
        self._by_position = False
        self._aliases = self._find_aliases()
        self._arrived = self._find_call_style()

    @property
    def own_defaults(self) -> Arguments:
        """The values that the subclass itself gives to SB3's arguments."""
        found = _signature_defaults(self._cls, self._stock) | self._arrived
        usual = self._stock_defaults
        return {
            key: value
            for key, value in found.items()
            if key in usual and key not in (*self._given, "seed", "device")
            # `policy_kwargs=None` is how a signature says that it has no value.
            if not (usual[key] is None and (value is None or _is_same(value, {})))
        }

    def construct(self, arguments: Arguments) -> BaseAlgorithm:
        """Build the model. What the subclass does not pass on goes straight to SB3."""
        passed = {key: value for key, value in arguments.items() if self._can_pass(key, value)}

        def complete(arrived: Arguments) -> Arguments:
            for key, value in arguments.items():
                if key not in passed or key not in arrived:
                    arrived[key] = value
                elif key in self._arrived and key not in self._given:
                    arrived[key] = _enforce(value, arrived[key], self._arrived[key])
            return arrived

        with self._intercepting(complete):
            return self._call(self._given | passed)

    def _value_of(self, key: str) -> Any:
        """Return rlx's value for one of SB3's arguments."""
        if key in argument_keys(self._algo):
            return argument(self._algo, key, self._env)
        return self._stock_defaults[key]

    def _find_aliases(self) -> dict[str, str]:
        """Return the subclass's own names for `policy` and `env`, if it has any."""
        names: dict[str, str] = {}
        for name in sorted(_required_keywords(self._cls) - self._stock_keys - self._given.keys()):
            free = {"policy", "env"} - _required_keywords(self._cls) - names.keys()
            key = _ALIASES.get(name)
            if key not in free:
                raise InputError(
                    f"{self._cls.__name__} needs {name}. Add algo.kwargs.{name}=VALUE."
                )
            names[key] = name
        return names

    def _find_call_style(self) -> Arguments:
        """Settle how the subclass is called, and return what then arrives at SB3's constructor."""
        least = self._given | {
            key: self._value_of(key)
            for key in _required_keywords(self._cls) & self._stock_keys - {"policy", "env"}
        }
        for needs_policy, self._by_position in _CALL_STYLES:
            self._given = least | ({"policy": self._value_of("policy")} if needs_policy else {})
            arrived = self._try_adding_missing_keys()
            if arrived.get("policy") is not None and arrived.get("env") is not None:
                return arrived
        # It fails, or never calls SB3's constructor. The usual call will show which.
        self._given, self._by_position = least, False
        if "policy" in self._accepted:
            self._given["policy"] = self._value_of("policy")
        return {}

    def _try_adding_missing_keys(self) -> Arguments:
        """A subclass may read `kwargs["gamma"]`, and so need what its signature does not name."""
        while True:
            try:
                return self._try(self._given)
            except KeyError as error:
                key = str(error).strip("'")
                if key in self._given or key not in self._stock_keys:
                    return {}
                self._given[key] = self._value_of(key)
            except Exception:
                return {}

    def _can_pass(self, key: str, value: Any) -> bool:
        if key in self._given or key not in self._accepted:
            return key in self._given
        if key in self._arrived:
            try:
                self._try(self._given | {key: value})
            except TypeError:  # it is hard-coded, and would be given twice
                return False
        return True

    def _try(self, keywords: Arguments) -> Arguments:
        """Make a trial call, silent and without random draws. Return what reaches SB3."""

        def stop(arrived: Arguments) -> Arguments:
            raise _Arrived(arrived)

        try:
            with (
                self._intercepting(stop),
                preserved_rng(),
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                self._call(_copy_containers(keywords))
        except _Arrived as arrival:
            return arrival.args[0]
        return {}

    def _call(self, keywords: Arguments) -> BaseAlgorithm:
        keywords, positional = dict(keywords), []
        if self._by_position:
            positional = [keywords.pop(key) for key in ("policy", "env") if key in keywords]
        named = {self._aliases.get(key, key): value for key, value in keywords.items()}
        return self._cls(*positional, **named)

    @contextlib.contextmanager
    def _intercepting(self, change: Callable[[Arguments], Arguments]) -> Iterator[None]:
        """Inside the block, the arguments from the subclass pass through `change` on to SB3."""
        stock: Any = self._stock
        original = stock.__init__

        @functools.wraps(original)
        def intercept(model: BaseAlgorithm, /, *positional: Any, **keywords: Any) -> None:
            if type(model) is not self._cls:  # the subclass is building another model, a teacher
                return original(model, *positional, **keywords)
            bound = inspect.signature(original).bind_partial(model, *positional, **keywords)
            names = list(bound.arguments)[1 : 1 + len(positional)]
            return original(model, **change(dict(zip(names, positional, strict=True)) | keywords))

        stock.__init__ = intercept
        try:
            yield
        finally:
            stock.__init__ = original


def _enforce(wanted: Any, arrived: Any, own: Any) -> Any:
    """Return the value as the subclass passed it on, unless it put its own default instead."""
    if all(isinstance(value, dict) for value in (wanted, arrived, own)):
        return arrived | {
            key: _enforce(value, arrived[key], own.get(key)) if key in arrived else value
            for key, value in wanted.items()
        }
    return wanted if _is_same(arrived, own) else arrived


def _is_same(first: Any, second: Any) -> bool:
    """Compare by pickle, since each call makes new schedules and noise, which have no `==`."""
    return first is second or _pickled(first) == _pickled(second) != b""


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception:
        return b""


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, which constructors may modify, but not what they hold."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return list(map(_copy_containers, value)) if isinstance(value, list) else value


def _keep_secrets_out_of_saves(model: Any) -> None:
    """Make `save` leave out the attributes that hold a secret. The constructor sets them again."""
    if not watched_secrets():
        return
    stock_excluded = model._excluded_save_params

    def excluded() -> list[str]:
        names = [*stock_excluded(), "_excluded_save_params"]
        networks = [
            path.split(".")[0] for paths in model._get_torch_save_params() for path in paths
        ]
        saved = vars(model).keys() - {*names, *networks, *_NEEDED_TO_LOAD}
        return names + [name for name in saved if _has_secret(vars(model)[name])]

    model._excluded_save_params = excluded


def _has_secret(value: Any) -> bool:
    # Text from `revealed` pickles as a call of that function, but SB3 would write it as JSON.
    pickled = _pickled(value)
    return holds_secret(pickled) or revealed.__module__.encode() in pickled


def _required_keywords(cls: type) -> set[str]:
    """Return the arguments for which a class's own constructor has no default."""
    first = next(base for base in cls.__mro__ if "__init__" in vars(base))
    own = (parameter for base, parameter in constructor_parameters(cls) if base is first)
    return {p.name for p in own if p.default is p.empty}


def _signature_defaults(cls: type, stock: type) -> Arguments:
    own = [p for base, p in constructor_parameters(cls) if base not in stock.__mro__]
    return {p.name: p.default for p in reversed(own) if p.default is not p.empty}


def _kind_of_noise(algo: AlgoConfig, own: dict[str, Any]) -> dict[str, Any]:
    """Return the subclass's kind of action noise, if the user has set only its size."""
    keys = _as_keys("action_noise", own.get("action_noise"))
    is_sized = "action_noise_std" in keys and _is_set(algo, "action_noise_std")
    if is_sized and not _is_set(algo, "action_noise"):
        return {"action_noise": keys["action_noise"]}
    return {}


def _with_user_values(algo: AlgoConfig, values: dict[str, Any]) -> AlgoConfig:
    return dataclasses.replace(algo, **values, user_keys=[*(algo.user_keys or []), *values])


def _is_set(algo: AlgoConfig, key: str) -> bool:
    """Return whether the user set a key, or one under it."""
    return any(typed.partition(".")[0] == key for typed in algo.user_keys or [])


def _only_user_parts(algo: AlgoConfig, keys: Iterable[str]) -> AlgoConfig:
    """Return `algo` with only what the user typed under `keys`. The rest is just a record."""

    def part(value: Any, key: str) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            name: part(item, f"{key}.{name}")
            for name, item in value.items()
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
    """Return the keys that say the same as one of SB3's arguments."""
    if isinstance(value, NormalActionNoise | OrnsteinUhlenbeckActionNoise):
        kind = "normal" if isinstance(value, NormalActionNoise) else "ornstein-uhlenbeck"
        return {key: kind, "action_noise_std": float(np.mean(value._sigma))}
    if isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
        return {key: f"lin_{value.start}"}
    return {key: _as_yaml(value)}


def _as_yaml(value: Any) -> Any:
    """Return a value as YAML could hold it. Any other object goes by its name."""
    if isinstance(value, dict):
        return {str(key): _as_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_yaml, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, bool | int | float | str | None):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return re.sub(r"<locals>\.|[<>]", "", f"{named.__module__}.{named.__qualname__}")
