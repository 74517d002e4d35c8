"""Gymnasium environments, from its registry or from Python, under the user's wrappers."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from rlx.config.environments import GymConfig, PythonConfig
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
from rlx.system.imports import import_module, import_object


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
    if isinstance(config, PythonConfig):
        env = _wrap(call_factory(config, render_mode), config)
    else:
        env = _wrap(_make_registered(config, render_mode), config)
    env = with_step_limit(env, config.max_episode_steps)
    return adapt(env, images=config.adapt_images) if config.adapt else env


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


def _make_registered(config: GymConfig, render_mode: str | None) -> gym.Env[Any, Any]:
    _import_module_of(config)
    env_id = config.id.rpartition(":")[2]
    keywords = dict(config.kwargs)
    if render_mode:
        keywords["render_mode"] = render_mode
    if config.max_episode_steps:
        keywords["max_episode_steps"] = -1  # Gymnasium's word for no limit of its own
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
        hint = (
            suggest(env_id, [*gym.registry, *tuned_ids()])
            or " Your own environment goes as module:Id."
        )
        reason = f" {error}" if isinstance(error, gym.error.DeprecatedEnv) else hint
        raise InputError(f"env.id={config.id} is not a registered environment.{reason}") from None
    except TypeError as error:
        if "inherit from the gymnasium.Env" in str(error) or "team maintaining Gym" in str(error):
            raise BrokenEnvironment(f"It is no gymnasium.Env. {OLD_GYM_REMEDY}") from None
        if render_mode and re.search(r"argument 'render_mode'|takes no arguments", str(error)):
            env = _make_registered(config, None)
            env.unwrapped.render_mode = render_mode
            return env
        if not any(f"unexpected keyword argument '{key}'" in str(error) for key in keywords):
            raise
        raise InputError(f"env.kwargs do not fit {config.id}: {error}") from None


def _wrap(env: gym.Env[Any, Any], config: GymConfig) -> gym.Env[Any, Any]:
    if config.action_repeat > 1:
        env = ActionRepeat(env, config.action_repeat, config.info_sums)
    if config.wrappers:
        env = RawScore(env)
    for path, keywords in config.wrapper_calls:
        env = _wrapped(env, path, keywords)
    return FrameStack(env, config.frame_stack) if config.frame_stack > 1 else env


def _wrapped(env: gym.Env[Any, Any], path: str, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    wrapper = import_object(path, "env.wrappers", "gymnasium.wrappers")
    signature = inspect.signature(wrapper)
    try:
        signature.bind(env, **keywords)
    except TypeError as error:
        raise InputError(f"env.wrappers: the arguments do not fit {path}: {error}.") from None
    # YAML has no tuples, and some wrappers insist on one.
    tuples = {
        name: tuple(keywords[name])
        for name, parameter in signature.parameters.items()
        if isinstance(keywords.get(name), list) and str(parameter.annotation).startswith("tuple")
    }
    try:
        return wrapper(env, **keywords | tuples)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"env.wrappers: {path} needs another package: {error}") from None
