"""Gymnasium environments, from its registry or from Python, under the user's wrappers."""

import inspect
from typing import Any

import gymnasium as gym

from rlx.config.environments import GymConfig, PythonConfig
from rlx.envs.families.factory import call_factory
from rlx.envs.vector.base import Renderer, VectorEnv
from rlx.envs.vector.gym import GymRenderer, GymVectorEnv
from rlx.envs.wrappers import ActionRepeat, RawScore, with_step_limit
from rlx.errors import InputError, suggest
from rlx.system.imports import import_module, import_object


def make_vector_env(config: GymConfig, count: int, threads: int) -> VectorEnv:
    """Build `count` environments that step one after another."""
    return GymVectorEnv([make_env(config) for _ in range(count)], config.info_keys)


def make_renderer(config: GymConfig) -> Renderer:
    """Build one environment that can be watched."""
    return GymRenderer(lambda render_mode: make_env(config, render_mode))


def make_env(config: GymConfig, render_mode: str | None = None) -> gym.Env[Any, Any]:
    """Build one environment with its wrappers."""
    if isinstance(config, PythonConfig):
        env = _wrap(call_factory(config, render_mode), config)
    else:
        env = _wrap(_make_registered(config, render_mode), config)
    return with_step_limit(env, config.max_episode_steps)


def _make_registered(config: GymConfig, render_mode: str | None) -> gym.Env[Any, Any]:
    module, _, env_id = config.id.rpartition(":")
    if module:
        import_module(module, "env.id")
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import_module("ale_py", "env.id")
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
        hint = suggest(env_id, gym.registry) or " Your own environment goes as module:Id."
        reason = f" {error}" if isinstance(error, gym.error.DeprecatedEnv) else hint
        raise InputError(f"env.id={config.id} is not a registered environment.{reason}") from None
    except TypeError as error:
        if not any(f"unexpected keyword argument '{key}'" in str(error) for key in keywords):
            raise
        raise InputError(f"env.kwargs do not fit {config.id}: {error}") from None


def _wrap(env: gym.Env[Any, Any], config: GymConfig) -> gym.Env[Any, Any]:
    if config.action_repeat > 1:
        env = ActionRepeat(env, config.action_repeat)
    if config.wrappers:
        env = RawScore(env)
    for entry in config.wrappers:
        for path, keywords in ({entry: None} if isinstance(entry, str) else entry).items():
            wrapper = import_object(path, "env.wrappers", "gymnasium.wrappers")
            try:
                inspect.signature(wrapper).bind(env, **keywords or {})
            except TypeError as error:
                raise InputError(
                    f"env.wrappers: the arguments do not fit {path}: {error}."
                ) from None
            env = wrapper(env, **keywords or {})
    return env
