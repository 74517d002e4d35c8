"""Building the environments of any family, for training, evaluation and video alike."""

import importlib
from types import ModuleType

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.seeds import construction_seed
from rlx.envs.vector.base import Renderer, VectorEnv


def make_vector_env(config: EnvConfig, count: int, threads: int = 1, seed: int = 0) -> VectorEnv:
    """Build `count` environments in this process. Their constructors draw from `seed` and up."""
    seeds = [construction_seed(seed + number) for number in range(count)]
    return family_module(config).make_vector_env(config, seeds, threads)


def make_renderer(config: EnvConfig, seed: int = 0) -> Renderer:
    """Build one environment that can be watched."""
    return family_module(config).make_renderer(config, construction_seed(seed))


def family_module(config: EnvConfig) -> ModuleType:
    """The family's code, imported on first use since simulators are slow to load."""
    return importlib.import_module(family_of(config).module)
