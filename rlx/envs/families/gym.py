"""Gymnasium environments, from its registry or from Python, under the user's wrappers."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import find_highest_version

from rlx.config.environments import GymConfig, PythonConfig
from rlx.config.secrets import revealed
from rlx.config.suites import is_well_known, suite_of
from rlx.config.tuned import tuned_ids
from rlx.envs.checks.contract import OLD_GYM_REMEDY
from rlx.envs.families.factory import call_factory, is_registered_by_user
from rlx.envs.gl import prepare_headless_rendering
from rlx.envs.global_rng import seeded_global_rng
from rlx.envs.spaces.adaptation import adapt
from rlx.envs.vector.base import Renderer, VectorEnv
from rlx.envs.vector.gym import GymRenderer, GymVectorEnv
from rlx.envs.wrappers import ActionRepeat, FrameStack, RawScore, with_step_limit
from rlx.errors import BrokenEnvironment, InputError, suggest
from rlx.system.user_code import import_module, import_object

_CONTRIB_WRAPPERS = ("ActionMasker", "TimeFeatureWrapper")


def make_vector_env(config: GymConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Build an environment for each seed. They step one after another."""
    _import_module_of(config)
    is_users = isinstance(config, PythonConfig)
    return GymVectorEnv(
        lambda: make_env(config), seeds, config.info_keys, config.info_sums, is_users=is_users
    )


def make_renderer(config: GymConfig, seed: int) -> Renderer:
    """Build one environment that can be watched."""
    prepare_headless_rendering()
    _import_module_of(config)
    return GymRenderer(
        lambda render_mode: make_env(config, render_mode),
        seed,
        config.frames_per_step,
        is_users=isinstance(config, PythonConfig),
    )


def make_env(config: GymConfig, render_mode: str | None = None) -> gym.Env[Any, Any]:
    """Build one environment with its wrappers."""
    env = add_wrappers(make_raw_env(config, render_mode), config)
    env = with_step_limit(env, config.max_episode_steps)
    return adapt(env, images=config.adapt_images) if config.adapt else env


def make_raw_env(config: GymConfig, render_mode: str | None = None) -> gym.Env[Any, Any]:
    """Build one environment as its id or its factory gives it."""
    if isinstance(config, PythonConfig):
        return call_factory(config, render_mode)
    # Gymnasium's checker fails on rendering an environment that lists no render modes.
    options = {"disable_env_checker": True} if render_mode else {}
    return _make_registered(config, render_mode, **options)


def _import_module_of(config: GymConfig) -> None:
    if isinstance(config, PythonConfig):
        return
    module, _, env_id = config.id.rpartition(":")
    suite = (
        suite_of(env_id) if is_well_known(config.id) and not is_registered_by_user(env_id) else None
    )
    # What a module draws as it is imported must be the same in every process.
    with seeded_global_rng(0):
        if suite and not importlib.util.find_spec(suite.module):
            raise InputError(f"{env_id} needs another package: pip install {suite.package}")
        if name := module or (suite and suite.module):
            import_module(name, "env.id")
        elif env_id not in gym.registry and env_id.endswith(("-v0", "-v4", "-v5")):
            import_module("ale_py", "env.id")  # nothing else tells Pong-v4 from any other id


def _make_registered(
    config: GymConfig, render_mode: str | None, **options: Any
) -> gym.Env[Any, Any]:
    _import_module_of(config)
    env_id = config.id.rpartition(":")[2]
    keywords = revealed(config.kwargs, "env.kwargs") | options
    if render_mode:
        keywords["render_mode"] = render_mode
    if config.max_episode_steps:
        keywords["max_episode_steps"] = -1  # Gymnasium's word for no limit of its own
    _refuse_retired(env_id)
    try:
        return gym.make(env_id, **keywords)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"env.id={config.id} needs another package: {error}") from None
    except gym.error.Error as error:
        if env_id in gym.registry:
            raise
        if env_id in repr(getattr(sys.modules.get("gym.envs"), "registry", "")):
            raise BrokenEnvironment(
                f"It is registered with the old gym. {OLD_GYM_REMEDY}"
            ) from None
        remedy = _unknown_id(env_id, error)
        raise InputError(f"env.id={config.id} is not a registered environment.{remedy}") from None
    except TypeError as error:
        if "inherit from the gymnasium.Env" in str(error) or "team maintaining Gym" in str(error):
            raise BrokenEnvironment(f"It is no gymnasium.Env. {OLD_GYM_REMEDY}") from None
        if render_mode and re.search(r"argument 'render_mode'|takes no arguments", str(error)):
            env = _make_registered(config, None, **options)
            env.unwrapped.render_mode = render_mode
            return env
        if not any(f"unexpected keyword argument '{key}'" in str(error) for key in keywords):
            raise
        raise InputError(f"env.kwargs do not fit {config.id}: {error}") from None


def _refuse_retired(env_id: str) -> None:
    """Gymnasium keeps its old MuJoCo ids registered, with an entry point that only raises."""
    spec = gym.registry.get(env_id)
    if spec and getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error":
        newest = f"{spec.name}-v{find_highest_version(spec.namespace, spec.name)}"
        raise InputError(f"Gymnasium no longer has {env_id}. Use env={newest}.")


def _unknown_id(env_id: str, error: Exception) -> str:
    """What to use in place of an id that Gymnasium does not have."""
    atari = re.fullmatch(r"(?:ALE/)?(\w+?)(-ram)?(Deterministic|NoFrameskip)?-v([045])", env_id)
    if atari and (today := f"ALE/{atari[1]}-v5") in gym.registry:
        if atari[2]:
            return f" ale-py now has env=gym env.id={today} env.kwargs.obs_type=ram."
        same = f"{atari[1]}NoFrameskip-v{atari[4]}"
        return f" ale-py now has env={same if atari[3] and same in gym.registry else today}."
    if isinstance(error, gym.error.DeprecatedEnv):
        return f" {error}"
    hint = suggest(env_id, [*gym.registry, *tuned_ids()])
    return hint or " Your own environment goes as module:Id."


def add_wrappers(env: gym.Env[Any, Any], config: GymConfig) -> gym.Env[Any, Any]:
    """Put `env.action_repeat`, `env.wrappers` and `env.frame_stack` around a raw environment."""
    if config.action_repeat > 1:
        env = ActionRepeat(env, config.action_repeat, config.info_sums)
    if config.wrappers:
        env = score = RawScore(env)
        for path, keywords in config.wrapper_calls:
            env = _wrapped(env, path, revealed(keywords, f"env.wrappers.{path}"))
            score.watch(env)
    return FrameStack(env, config.frame_stack) if config.frame_stack > 1 else env


def _wrapped(env: gym.Env[Any, Any], path: str, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    # sb3-contrib loads torch, which a worker otherwise does without.
    home = "sb3_contrib.common.wrappers" if path in _CONTRIB_WRAPPERS else "gymnasium.wrappers"
    wrapper = import_object(path, "env.wrappers", home)
    signature = inspect.signature(wrapper)
    try:
        signature.bind(env, **keywords)
    except TypeError as error:
        raise InputError(f"env.wrappers: the arguments do not fit {path}: {error}.") from None
    arguments = {
        name: _as_declared(value, signature.parameters.get(name), env)
        for name, value in keywords.items()
    }
    try:
        return wrapper(env, **arguments)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"env.wrappers: {path} needs another package: {error}") from None


def _as_declared(value: Any, parameter: inspect.Parameter | None, env: gym.Env[Any, Any]) -> Any:
    """A wrapper's argument as its signature wants it: YAML has no tuples, arrays or functions."""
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
        # The wrapper would look for the method on the layer beneath it, which does not pass it on.
        if "Callable" in annotation and env.has_wrapper_attr(value):
            return env.get_wrapper_attr(value)
    return value
