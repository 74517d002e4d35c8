"""Gymnasium environments under the user's wrappers, built from an id or from a Python factory."""

import contextlib
import functools
import importlib.util
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import find_highest_version

from rlx.config.environments import GymConfig, PythonConfig, is_well_known, suite_of
from rlx.config.recipes import tuned_ids
from rlx.config.secrets import pickle_without_secrets, revealed, unpickle_with_secrets
from rlx.envs.adaptation import adapt
from rlx.envs.batched.simulator import Simulator, is_simulator_class
from rlx.envs.families import batched
from rlx.envs.gl import prepare_headless_rendering
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.trial import OLD_GYM_REMEDY
from rlx.envs.vector.base import Renderer, VectorEnv
from rlx.envs.vector.first_copy import FirstCopy
from rlx.envs.vector.gym import GymRenderer, GymVectorEnv
from rlx.envs.wrappers import ActionRepeat, FrameStack, GymEnv, RawScore, with_step_limit
from rlx.errors import BrokenEnvironment, InputError, suggest
from rlx.system.user_code import import_module, import_object

Factory = Callable[..., GymEnv]  # a class, or a function that makes an environment

_CONTRIB_WRAPPERS = ("ActionMasker", "TimeFeatureWrapper")
# The factories that this process has pickled. Unpickling a notebook's class in the process that
# defined it would overwrite its methods with copies.
_pickled_factories: dict[bytes, Factory] = {}


def make_vector_env(config: GymConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Build an environment for each seed, or a batched simulator of that size."""
    _import_registrations(config)
    if not _is_batched(config):
        # Only a call shows what a function makes.
        with contextlib.suppress(_MadeSimulator):
            return GymVectorEnv(
                lambda: make_env(config),
                seeds,
                config.info_keys,
                config.info_sums,
                has_user_code=isinstance(config, PythonConfig),
            )
    return batched.make_vector_env(config, lambda: _make_simulator(config, len(seeds)), seeds[0])


def make_renderer(config: GymConfig, seed: int) -> Renderer:
    """Build one environment that draws frames."""
    prepare_headless_rendering()
    _import_registrations(config)
    return GymRenderer(
        lambda render_mode: make_env(config, render_mode),
        seed,
        config.frames_per_step,
        has_user_code=isinstance(config, PythonConfig) or config.batched,
    )


def describe_preprocessing(config: GymConfig) -> list[str]:
    """Return what rlx does before and after `env.wrappers`."""
    steps = []
    if config.action_repeat > 1:
        steps.append(f"each action repeated {config.action_repeat} times")
    if config.frame_stack > 1:
        steps.append(f"the last {config.frame_stack} observations joined")
    return steps


def make_env(config: GymConfig, render_mode: str | None = None) -> GymEnv:
    """Build one environment as the policy sees it: wrapped, limited and adapted."""
    env = add_wrappers(make_raw_env(config, render_mode), config)
    if not config.batched:
        env = with_step_limit(env, config.max_episode_steps)
    return adapt(env, images=config.adapt_images) if config.adapt else env


def make_raw_env(config: GymConfig, render_mode: str | None = None) -> GymEnv:
    """Build one environment as its id or its factory gives it."""
    if config.batched:
        return FirstCopy(_make_simulator(config, 1, render_mode))
    if isinstance(config, PythonConfig):
        return _call_factory(config, render_mode)
    # Gymnasium's checker fails on rendering an environment that lists no render modes.
    options = {"disable_env_checker": True} if render_mode else {}
    return _make_registered(config, render_mode, **options)


# Batched simulators.


class _MadeSimulator(Exception):
    """A factory has made a batched simulator where one environment was expected."""


def _is_batched(config: GymConfig) -> bool:
    if config.batched:
        return True
    if isinstance(config, PythonConfig):
        return batched.is_simulator_factory(_load_factory(config))
    spec = gym.registry.get(config.id.rpartition(":")[2])
    return spec is not None and batched.is_only_batched(spec)


def _make_simulator(config: GymConfig, count: int, render_mode: str | None = None) -> Simulator:
    if isinstance(config, PythonConfig):
        return batched.call_factory(_load_factory(config), config, count, render_mode)
    _import_registrations(config)
    env_id = config.id.rpartition(":")[2]
    try:
        spec = gym.spec(env_id)
    except gym.error.Error as error:
        raise _unknown_id_error(config, error) from None
    return batched.call_factory(batched.registered_factory(spec), config, count, render_mode)


# Wrappers.


def add_wrappers(env: GymEnv, config: GymConfig) -> GymEnv:
    """Put `env.action_repeat`, `env.wrappers` and `env.frame_stack` around a raw environment."""
    if config.action_repeat > 1:
        env = ActionRepeat(env, config.action_repeat, config.info_sums)
    if config.wrappers:
        env = raw_score = RawScore(env)
        for path, kwargs in config.wrapper_calls:
            env = _wrap(env, path, revealed(kwargs, f"env.wrappers.{path}"))
            raw_score.watch(env)
    return FrameStack(env, config.frame_stack) if config.frame_stack > 1 else env


def _wrap(env: GymEnv, path: str, kwargs: dict[str, Any]) -> GymEnv:
    # sb3-contrib loads torch, so it is imported only for its own wrappers.
    module = "sb3_contrib.common.wrappers" if path in _CONTRIB_WRAPPERS else "gymnasium.wrappers"
    wrapper = import_object(path, "env.wrappers", module)
    signature = inspect.signature(wrapper)
    try:
        signature.bind(env, **kwargs)
    except TypeError as error:
        raise InputError(f"env.wrappers: the arguments do not fit {path}: {error}.") from None
    arguments = {
        name: _convert_argument(value, signature.parameters.get(name), env)
        for name, value in kwargs.items()
    }
    try:
        return wrapper(env, **arguments)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"env.wrappers: {path} needs another package: {error}") from None


def _convert_argument(value: object, parameter: inspect.Parameter | None, env: GymEnv) -> object:
    """Convert a value to a parameter's declared type. YAML has no tuples, arrays or functions."""
    if parameter is None:
        return value
    annotation = str(parameter.annotation)
    if isinstance(value, list) and annotation.startswith("tuple"):
        return tuple(value)
    if isinstance(value, list) and "ndarray" in annotation and "list" not in annotation:
        return np.array(value)
    is_function = "Callable" in annotation or re.search(r"(^|_)(fn|func|function)$", parameter.name)
    if isinstance(value, str) and is_function:
        if re.search("[.:]", value):
            return import_object(value, f"env.wrappers: {parameter.name}")
        # Given only a method's name, the wrapper would look for it on the layer just beneath it.
        if "Callable" in annotation and env.has_wrapper_attr(value):
            return env.get_wrapper_attr(value)
    return value


# Environments from Gymnasium's registry.


def _make_registered(config: GymConfig, render_mode: str | None, **options: Any) -> GymEnv:
    _import_registrations(config)
    env_id = config.id.rpartition(":")[2]
    kwargs = revealed(config.kwargs, "env.kwargs") | options
    if render_mode:
        kwargs["render_mode"] = render_mode
    if config.max_episode_steps:
        kwargs["max_episode_steps"] = -1  # removes the registered limit
    _refuse_retired_id(env_id)
    try:
        return gym.make(env_id, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"env.id={config.id} needs another package: {error}") from None
    except gym.error.Error as error:
        if env_id in gym.registry:
            raise
        if env_id in repr(getattr(sys.modules.get("gym.envs"), "registry", "")):
            raise BrokenEnvironment(
                f"It is registered with the old gym. {OLD_GYM_REMEDY}"
            ) from None
        raise _unknown_id_error(config, error) from None
    except TypeError as error:
        entry_point = getattr(gym.registry.get(env_id), "entry_point", None)
        if isinstance(entry_point, type) and is_simulator_class(entry_point):
            raise BrokenEnvironment(
                "It is a batched simulator. Register it with vector_entry_point=, and not as the "
                "entry_point."
            ) from None
        if "inherit from the gymnasium.Env" in str(error) or "team maintaining Gym" in str(error):
            raise BrokenEnvironment(f"It is not a gymnasium.Env. {OLD_GYM_REMEDY}") from None
        if render_mode and re.search(r"argument 'render_mode'|takes no arguments", str(error)):
            env = _make_registered(config, None, **options)
            env.unwrapped.render_mode = render_mode
            return env
        if any(f"unexpected keyword argument '{key}'" in str(error) for key in kwargs):
            raise InputError(f"env.kwargs do not fit {config.id}: {error}") from None
        raise


def _import_registrations(config: GymConfig) -> None:
    """Import the module that registers the id: the user's own, or a well-known suite."""
    if isinstance(config, PythonConfig):
        return
    module, _, env_id = config.id.rpartition(":")
    is_from_suite = is_well_known(config.id) and not _is_registered_by_user(env_id)
    suite = suite_of(env_id) if is_from_suite else None
    # What a module draws at random as it is imported must be the same in every process.
    with seeded_global_rng(0):
        if suite and not importlib.util.find_spec(suite.module):
            raise InputError(f"{env_id} needs another package: pip install {suite.package}")
        if name := module or (suite and suite.module):
            import_module(name, "env.id")
        elif env_id not in gym.registry and env_id.endswith(("-v0", "-v4", "-v5")):
            import_module("ale_py", "env.id")  # an id such as Pong-v4 shows no sign of its suite


def _is_registered_by_user(env_id: str) -> bool:
    """Return whether an id is registered, but not by Gymnasium or by the suite it looks like."""
    spec, suite = gym.registry.get(env_id), suite_of(env_id)
    if spec is None:
        return False
    entry_point = spec.entry_point or spec.vector_entry_point
    module = str(getattr(entry_point, "__module__", entry_point))
    return not module.startswith(("gymnasium.", suite.module if suite else "ale_py."))


def _refuse_retired_id(env_id: str) -> None:
    # Gymnasium keeps its old MuJoCo ids registered, with an entry point that only raises.
    spec = gym.registry.get(env_id)
    if spec and getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error":
        newest = f"{spec.name}-v{find_highest_version(spec.namespace, spec.name)}"
        raise InputError(f"Gymnasium no longer has {env_id}. Use env={newest}.")


def _unknown_id_error(config: GymConfig, error: Exception) -> InputError:
    remedy = _remedy_for_unknown_id(config.id.rpartition(":")[2], error)
    return InputError(f"env.id={config.id} is not a registered environment.{remedy}")


def _remedy_for_unknown_id(env_id: str, error: Exception) -> str:
    atari = re.fullmatch(r"(?:ALE/)?(\w+?)(-ram)?(Deterministic|NoFrameskip)?-v([045])", env_id)
    if atari and (current := f"ALE/{atari[1]}-v5") in gym.registry:
        game, is_ram, variant, version = atari.groups()
        if is_ram:
            return f" ale-py now has env=gym env.id={current} env.kwargs.obs_type=ram."
        closest = f"{game}NoFrameskip-v{version}"
        return f" ale-py now has env={closest if variant and closest in gym.registry else current}."
    if isinstance(error, gym.error.DeprecatedEnv):
        return f" {error}"
    hint = suggest(env_id, [*gym.registry, *tuned_ids()])
    return hint or " For an environment of your own, use module:Id."


# Environments that are given from Python, even from a notebook.


def pickle_factory(factory: Factory) -> bytes:
    """Pickle a factory, so that workers and later commands can build environments from it."""
    if isinstance(factory, gym.Env) or not callable(factory):
        raise InputError(
            "env= takes an id, a class, or a function that makes an environment, since rlx builds "
            f"several. It got {factory!r}."
        )
    try:
        pickled = pickle_without_secrets(factory, "env.kwargs")
    except Exception as error:
        remedy = "Make it create that object itself, instead of using a global one."
        if isinstance(factory, batched.Prototype):
            remedy = "Pass a function that builds it, with a parameter num_envs."
        raise InputError(
            f"{factory_name(factory)} cannot be sent to other processes: {error}. {remedy}"
        ) from None
    _pickled_factories[pickled] = factory
    return pickled


def factory_name(factory: Factory) -> str:
    """Return the name by which a run shows a factory's environments."""
    inner = factory.func if isinstance(factory, functools.partial) else factory
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def registered_in_main(config: GymConfig) -> Factory | None:
    """Return a factory for an id that this script or notebook registered, which no worker knows."""
    if not _is_registered_by_user(config.id):
        return None
    spec = gym.registry[config.id]
    if _is_batched(config):
        return batched.registered_factory(spec)
    return functools.partial(gym.make, spec)


def as_factory(env: Any) -> Factory:
    """Return the factory for `env=`, which may be a batched simulator that is built already."""
    return batched.Prototype(env) if is_simulator_class(type(env)) else env


def _call_factory(config: PythonConfig, render_mode: str | None) -> GymEnv:
    factory = _load_factory(config)
    kwargs, signature = revealed(config.kwargs, "env.kwargs"), inspect.signature(factory)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise InputError(f"env.kwargs do not fit {config.id}: {error}.") from None
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    takes_mode = inspect.Parameter.VAR_KEYWORD in kinds or "render_mode" in signature.parameters
    if render_mode and takes_mode:
        kwargs["render_mode"] = render_mode
    env = factory(**kwargs)
    if is_simulator_class(type(env)):
        env.close()
        raise _MadeSimulator
    if not isinstance(env, gym.Env):
        if any(cls.__module__ == "gym.core" for cls in type(env).__mro__):
            raise BrokenEnvironment(f"It is written for the old gym. {OLD_GYM_REMEDY}")
        raise InputError(f"{config.id} returned {env!r}. It must return one gymnasium.Env.")
    if render_mode:
        env.unwrapped.render_mode = env.unwrapped.render_mode or render_mode
    return env


def _load_factory(config: PythonConfig) -> Factory:
    if not config.pickled:
        raise InputError(
            f"The environment {config.id} was given from Python, and the run's env.pkl is gone. "
            "Give it again: rlx.resume(path, env=...)."
        )
    try:
        return _pickled_factories.get(config.pickled) or unpickle_with_secrets(config.pickled)
    except (pickle.UnpicklingError, EOFError):
        raise InputError(
            f"The run's env.pkl, its copy of {config.id}, is damaged. "
            "Give the environment again: rlx.resume(path, env=...)."
        ) from None
