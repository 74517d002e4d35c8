"""Gymnasium's MuJoCo tasks: as Gymnasium's own objects, or natively through `mujoco.batch`.

Both ways give the same episodes, bit for bit. `native_obstacle` says when only the first will do.
MuJoCo is imported inside the functions, since a renderer has to choose its GL library before that.
"""

import functools
import importlib.metadata
import importlib.util
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from rlx.config.environments import GymConfig, is_well_known
from rlx.envs.families.gym import (
    describe_preprocessing,
    make_env,
    make_raw_env,
    make_renderer,
    make_vector_env,
)
from rlx.envs.vector.base import VectorEnv

if TYPE_CHECKING:
    from rlx.envs.vector.mujoco import MujocoVectorEnv

__all__ = [
    "describe_preprocessing",
    "make_env",
    "make_native_env",
    "make_raw_env",
    "make_renderer",
    "make_vector_env",
    "native_obstacle",
]

# With one copy each, threads lose about as much on a busy machine as they gain on a free one.
_COPIES_PER_THREAD = 2
# The comparison with Gymnasium. The Ant and the Humanoid have landed before the kick.
_COMPARED_STEPS, _KICK_STEP, _COMPARED_LIMIT = 16, 10, 14
_KICK_SPEED, _FALLEN = 12.0, 2.5  # above the clipping of velocities, and above the healthy ranges


def make_native_env(config: GymConfig, seeds: Sequence[int], threads: int) -> "MujocoVectorEnv":
    """Build a simulation for each seed, for a `config` that has no `native_obstacle`."""
    from rlx.envs.mujoco_tasks import TASKS
    from rlx.envs.vector.mujoco import MujocoVectorEnv

    env, env_id = make_env(config), _bare_id(config)
    threads = max(1, min(threads, len(seeds) // _COPIES_PER_THREAD))
    task = TASKS[env_id](env.unwrapped, len(seeds), threads)
    limit = config.max_episode_steps or gym.spec(env_id).max_episode_steps
    return MujocoVectorEnv(env, task, limit, config.info_keys, config.info_sums)


def native_obstacle(config: GymConfig) -> str | None:
    """Return what needs Gymnasium's objects, to follow "hardware.vec=native does not cover"."""
    for key, is_used in (
        ("wrappers", config.wrappers),
        ("batched", config.batched),
        ("kwargs", config.kwargs),
        ("frame_stack", config.frame_stack > 1),
        ("action_repeat", config.action_repeat > 1),
    ):
        if is_used:
            return f"env.{key}"
    if not is_well_known(config.id):
        return f"{config.id}, which a module of your own registers"
    if not importlib.util.find_spec("mujoco.batch"):
        return f"MuJoCo {importlib.metadata.version('mujoco')}, which has no mujoco.batch"

    from rlx.envs.mujoco_tasks import TASKS

    env_id = _bare_id(config)
    if env_id not in TASKS:
        return f"{env_id}, only {', '.join(TASKS)}"
    if not _has_own_registration(env_id):
        return f"{env_id} once it has been registered anew"
    if patched := _patched_method(env_id):
        return f"{env_id} once {patched} has been replaced"
    if not _plays_like_gymnasium(env_id):
        versions = map(importlib.metadata.version, ("gymnasium", "mujoco"))
        return "{} as it plays here, under Gymnasium {} and MuJoCo {}".format(env_id, *versions)
    return None


def _bare_id(config: GymConfig) -> str:
    return config.id.rpartition(":")[2]


def _has_own_registration(env_id: str) -> bool:
    """Return whether the id stands for Gymnasium's class of that name, with nothing added."""
    spec = gym.registry.get(env_id)
    if spec is None or spec.kwargs or spec.additional_wrappers:
        return False
    module, _, name = str(spec.entry_point).partition(":")
    is_own_module = module.startswith("gymnasium.envs.mujoco.") and module.endswith("_v5")
    return is_own_module and name == f"{spec.name}Env"


def _patched_method(env_id: str) -> str | None:
    """Return the name of a method of the task's class whose code is not Gymnasium's."""
    task_class: Any = load_env_creator(str(gym.spec(env_id).entry_point))
    folder = str(Path(gym.__file__).parent)
    for cls in task_class.__mro__[: task_class.__mro__.index(gym.Env)]:
        for name, member in vars(cls).items():
            function = member.fget if isinstance(member, property) else member
            # The file of the code, because a decorator copies the module's name.
            if inspect.isfunction(function) and not function.__code__.co_filename.startswith(
                folder
            ):
                return f"{cls.__name__}.{name}"
    return None


@functools.cache
def _plays_like_gymnasium(env_id: str) -> bool:
    """Play a few steps both ways, since another version of a library may have changed a task."""
    config = GymConfig(family="mujoco", id=env_id, max_episode_steps=_COMPARED_LIMIT)
    try:
        with (
            make_native_env(config, [0, 1], 1) as native,
            make_vector_env(config, [0, 1], 1) as own,
        ):
            return _play_side_by_side(native, own)
    except Exception:  # such as an attribute that was renamed
        return False


def _play_side_by_side(native: "MujocoVectorEnv", own: VectorEnv) -> bool:
    """Return whether two copies agree through a fall, a time limit and the resets after them."""
    if not np.array_equal(native.reset([0, 1], [0, 1]), own.reset([0, 1], [0, 1])):
        return False
    kicked: Any = (own.gym_envs() or [])[0].unwrapped
    rng = np.random.default_rng(0)
    for number in range(_COMPARED_STEPS):
        if number == _KICK_STEP:
            native.task.qvel[0, 0] = kicked.data.qvel[0] = _KICK_SPEED
            # This is the height or the angle, by which each body that can fall is judged.
            native.task.qpos[0, 2:3] = kicked.data.qpos[2:3] = _FALLEN
        actions = rng.normal(0.0, 0.3, native.task.ctrl.shape)
        actions = actions if number % 2 else actions.astype(np.float32)
        ours, theirs = (envs.step(actions, with_infos=True) for envs in (native, own))
        if _plain(ours) != _plain(theirs):
            return False
    return True


def _plain(value: Any) -> Any:
    """Convert the arrays in a step to lists, so that == compares all of it."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
