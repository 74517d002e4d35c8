"""Environments that are given from Python, as a class or a function, even from a notebook."""

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rlx.config import secret_pickles
from rlx.config.environments import PythonConfig
from rlx.config.secrets import revealed
from rlx.config.suites import suite_of
from rlx.envs.checks.contract import OLD_GYM_REMEDY
from rlx.errors import BrokenEnvironment, InputError

Factory = Callable[..., gym.Env[Any, Any]]

# Unpickling a notebook's class in its own process would overwrite its methods with copies.
_originals: dict[bytes, Factory] = {}


def pickle_factory(factory: Factory) -> bytes:
    """The factory in a form from which workers, and later commands, can build environments."""
    if isinstance(factory, gym.Env) or not callable(factory):
        raise InputError(
            "env= takes a class, or a function that makes an environment, since rlx builds "
            f"several. It got {factory!r}. For a registered one, pass 'env=gym', 'env.id=ID'."
        )
    try:
        pickled = secret_pickles.dumps(factory)
    except Exception as error:
        raise InputError(
            f"{factory_name(factory)} cannot be sent to other processes: {error}. "
            "Have it create that object itself, in place of using a global one."
        ) from None
    _originals[pickled] = factory
    return pickled


def factory_name(factory: Any) -> str:
    """What to call the environments of a class or a function."""
    inner = factory.func if isinstance(factory, functools.partial) else factory
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def is_registered_by_user(env_id: str) -> bool:
    """Whether this process knows an id from neither Gymnasium nor the suite that it looks like."""
    spec, suite = gym.registry.get(env_id), suite_of(env_id)
    entry_point = spec.entry_point if spec else ""
    home = str(getattr(entry_point, "__module__", entry_point))
    return bool(spec) and not home.startswith(("gymnasium.", suite.module if suite else "ale_py."))


def registered_in_main(env_id: str) -> Factory | None:
    """A factory for an id that the running script or notebook registered, which no worker knows."""
    spec = gym.registry.get(env_id)
    if spec is None or not is_registered_by_user(env_id):
        return None
    return functools.partial(gym.make, spec)


def call_factory(config: PythonConfig, render_mode: str | None) -> gym.Env[Any, Any]:
    """Build one environment, with `env.kwargs` as the factory's arguments."""
    if not config.pickled:
        raise InputError(
            f"The environment {config.id} was given from Python, and the run's env.pkl is gone. "
            "Give it again: rlx.resume(path, env=...)."
        )
    try:
        factory = _originals.get(config.pickled) or secret_pickles.loads(config.pickled)
    except (pickle.UnpicklingError, EOFError):
        raise InputError(
            f"The run's env.pkl, its copy of {config.id}, is damaged. "
            "Give the environment again: rlx.resume(path, env=...)."
        ) from None
    keywords, signature = revealed(config.kwargs, "env.kwargs"), inspect.signature(factory)
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InputError(f"env.kwargs do not fit {config.id}: {error}.") from None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if render_mode and (takes_any or "render_mode" in signature.parameters):
        keywords["render_mode"] = render_mode
    env = factory(**keywords)
    if not isinstance(env, gym.Env):
        if any(each.__module__ == "gym.core" for each in type(env).__mro__):
            raise BrokenEnvironment(f"It is written for the old gym. {OLD_GYM_REMEDY}")
        raise InputError(f"{config.id} returned {env!r}. It must return one gymnasium.Env.")
    if render_mode:
        env.unwrapped.render_mode = env.unwrapped.render_mode or render_mode
    return env
