"""Finding out that a configuration cannot train, before a folder is made for it."""

import contextlib
import warnings

import torch

from rlx.algorithms.building import build_model
from rlx.algorithms.device import check_device
from rlx.algorithms.rng import preserved_rng
from rlx.config.environments import family_of
from rlx.config.schema import TrainConfig
from rlx.envs.vec_env import SpacesVecEnv
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.pool import EnvPool
from rlx.errors import InputError


def check_trainable(config: TrainConfig, *, on_this_machine: bool) -> None:
    """Build a throwaway model, to raise whatever is wrong with a configuration."""
    if on_this_machine:
        check_device(config.hardware.device, config.hardware.ranks)
    env = spaces_only(config)
    # The real model repeats any warning.
    with warnings.catch_warnings(action="ignore"), preserved_rng():
        try:
            build_model(config, env, torch.device("cpu"))
        except (AssertionError, TypeError, ValueError, NotImplementedError, MemoryError) as error:
            raise InputError(
                f"SB3 refuses these settings for {config.algo.name}: {error}\n"
                "`rlx train --cfg job` with the same keys shows them all."
            ) from None


def spaces_only(config: TrainConfig) -> SpacesVecEnv:
    """A stand-in for the training environments that has only their spaces."""
    contained = config.hardware.vec == "process" or "inline" not in family_of(config.env).backends
    backend = Backend("process" if contained else "inline", 1, config.hardware.timeout)
    with contextlib.closing(EnvPool(config.env, 1, backend)) as pool:
        return SpacesVecEnv(config.env, config.n_envs, pool.observation_space, pool.action_space)
