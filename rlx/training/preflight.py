"""Finding out that a configuration cannot train, before a folder is made for it."""

import contextlib
import warnings

import torch

from rlx.agents.build import build_model
from rlx.agents.device import check_device
from rlx.config.environments import DoomConfig
from rlx.config.schema import TrainConfig
from rlx.envs.backend import Backend
from rlx.envs.pool import EnvPool
from rlx.envs.vec_env import SpacesVecEnv
from rlx.errors import InputError


def check_trainable(config: TrainConfig, *, on_this_machine: bool) -> None:
    if on_this_machine:
        check_device(config.hardware.device, config.hardware.ranks)
    env = spaces_only(config)
    # The real model repeats any warning.
    with warnings.catch_warnings(action="ignore"):
        try:
            build_model(config, env, torch.device("cpu"))
        except (AssertionError, TypeError, ValueError, NotImplementedError, MemoryError) as error:
            raise InputError(
                f"SB3 refuses these settings for {config.algo.name}: {error}\n"
                "`rlx train --cfg job` with the same keys shows them all."
            ) from None


def spaces_only(config: TrainConfig) -> SpacesVecEnv:
    contained = config.hardware.vec == "process" or isinstance(config.env, DoomConfig)
    backend = Backend("process" if contained else "inline", 1, config.hardware.timeout)
    with contextlib.closing(EnvPool(config.env, 1, backend)) as pool:
        return SpacesVecEnv(config.env, config.n_envs, pool.observation_space, pool.action_space)
