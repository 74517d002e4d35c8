"""The families of environments. Each is one module here and one entry in rlx.config.environments.

A family's module defines the first of these functions, and may define the others:

    def make_vector_env(config, seeds, threads) -> VectorEnv: ...  # one copy for each seed
    def make_renderer(config, seed) -> Renderer: ...
    def make_raw_env(config) -> gym.Env: ...  # one copy, beneath rlx's wrappers
    def describe_preprocessing(config) -> list[str]: ...
    def make_native_env(config, seeds, threads) -> VectorEnv: ...  # the same episodes, faster
    def native_obstacle(config) -> str | None: ...  # what `make_native_env` does not cover

For a simulator with Gymnasium's interface, return a `GymVectorEnv` and a `GymRenderer`, as in
doom.py. One that is batched already implements `VectorEnv` itself, as in atari.py. If it has
the interface of Gymnasium's `VectorEnv`, batched.py does that for it, as in envpool.py.
"""

import importlib
from types import ModuleType

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.seeding import construction_seed
from rlx.envs.vector.base import Renderer, VectorEnv
from rlx.errors import InputError


def make_vector_env(
    config: EnvConfig, count: int, threads: int = 1, seed: int = 0, native: bool = False
) -> VectorEnv:
    """Build `count` environments in this process. Their constructors draw from `seed` and up."""
    module, seeds = family_module(config), [construction_seed(seed + at) for at in range(count)]
    if native and hasattr(module, "make_native_env"):
        return module.make_native_env(config, seeds, threads)
    return module.make_vector_env(config, seeds, threads)


def native_obstacle(config: EnvConfig) -> str | None:
    """Return what keeps an environment of a family with a native back end from using that."""
    find = getattr(family_module(config), "native_obstacle", None)
    return find(config) if find else None


def make_renderer(config: EnvConfig, seed: int = 0) -> Renderer:
    """Build one environment that draws frames."""
    module = family_module(config)
    if not hasattr(module, "make_renderer"):
        raise InputError(
            f"The {config.family} environments cannot render, so they have no video. Plot the "
            "steps instead: `rlx eval RUN trace=steps.csv`, then `rlx plot steps.csv`."
        )
    return module.make_renderer(config, construction_seed(seed))


def describe_preprocessing(config: EnvConfig) -> list[str]:
    """Return, in words, what rlx does between the simulator and the policy."""
    describe = getattr(family_module(config), "describe_preprocessing", None)
    return describe(config) if describe else []


def family_module(config: EnvConfig) -> ModuleType:
    """Import a family's module. That waits until it is needed, since simulators load slowly."""
    return importlib.import_module(family_of(config).module)
