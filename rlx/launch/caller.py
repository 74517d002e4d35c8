"""Who starts a run: a command, or a Python program that hands over objects of its own."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlx.config.changes import with_factory
from rlx.config.environments import GymConfig, PythonConfig
from rlx.config.general_recipe import Task
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.launch.inspection import inspect_task
from rlx.runs.history import named_code
from rlx.runs.python_code import PythonCode, describe_code
from rlx.runs.record import CALLBACKS, ENV, RunRecord

if TYPE_CHECKING:
    import gymnasium as gym
    from stable_baselines3.common.callbacks import BaseCallback


@dataclass(frozen=True)
class Caller:
    """What training needs to know about whoever started it."""

    owns_terminal: bool = True  # False for a job, which must not draw a progress bar
    is_library: bool = False  # a Python program wants exceptions, and its process must live on
    callbacks: "Sequence[BaseCallback]" = ()


@dataclass(frozen=True)
class PythonCall:
    """The objects that a function of the API was given. None means "not given"."""

    env: "Callable[..., gym.Env[Any, Any]] | None" = None  # a class, or a function
    callbacks: "Sequence[BaseCallback] | None" = None
    modules: Sequence[str] = ()  # the user's modules behind the objects that are values of keys

    @property
    def caller(self) -> Caller:
        return Caller(is_library=True, callbacks=self.callbacks or ())

    def with_registered_env(self, config: TrainConfig) -> "PythonCall":
        """Return the call with the environment that the script registered as `env.id`, if any.

        Other processes cannot import the script, so the run keeps a copy of that environment too.
        """
        from rlx.envs.families.gym import registered_in_main

        if self.env is not None or type(config.env) is not GymConfig:
            return self
        return dataclasses.replace(self, env=registered_in_main(config.env))

    def pickled_env(self) -> bytes | None:
        """Return `env` in the form that other processes get it."""
        from rlx.envs.families.gym import pickle_factory

        return None if self.env is None else pickle_factory(self.env)

    def new_config(self, config: TrainConfig) -> TrainConfig:
        """Return a new run's settings with the pickled `env` in them."""
        pickled = self.pickled_env()
        return with_factory(config, pickled) if pickled else config

    def inspect_task(self, config: TrainConfig, with_copies: bool) -> Task:
        """Look at the environment that the call gives or names, for the recipe."""
        config = self.with_registered_env(config).new_config(config)
        return inspect_task(config, with_copies, self.callbacks or ())

    def resumed_config(self, config: TrainConfig) -> TrainConfig:
        """Return a stored run's settings with `env` in place of the copy that the run keeps."""
        if self.env is not None and not isinstance(config.env, PythonConfig):
            raise InputError(f"This run trains on {config.env.name}. Leave out env=.")
        return self.new_config(config)

    def record_fields(self, config: TrainConfig, stored: RunRecord | None = None) -> dict[str, Any]:
        """Return the fields of run.json that describe the objects. A resume gives its record."""
        callbacks = self.callbacks or ()
        names = [getattr(callback, "__name__", type(callback).__name__) for callback in callbacks]
        code = describe_code(self.env, callbacks, _classes_in_main(config))
        if stored:
            kept = [ENV] if self.env is None else []
            # A callback that has been through the run holds its state, not its first arguments.
            is_used = any(getattr(callback, "n_calls", 0) for callback in callbacks)
            if is_used and names == stored.python_callbacks:
                kept.append(CALLBACKS)
            code = _keeping_stored(code, stored, tuple(kept))
        return {
            "python_callbacks": names,
            "python_code": code.values,
            "python_modules": sorted({*code.modules, *self.modules}),
        }


def _classes_in_main(config: TrainConfig) -> list[object]:
    """Return what the settings name in the running script or notebook."""
    paths = [path for path, module in named_code(config.to_dict()) if module == "__main__"]
    found = (getattr(sys.modules["__main__"], path[len("__main__.") :], None) for path in paths)
    return list(filter(None, found))


def _keeping_stored(code: PythonCode, stored: RunRecord, prefixes: tuple[str, ...]) -> PythonCode:
    """Return `code` with the stored description of the keys under some prefixes."""
    values = {key: value for key, value in code.values.items() if not key.startswith(prefixes)}
    values |= {key: value for key, value in stored.python_code.items() if key.startswith(prefixes)}
    return PythonCode(values, sorted({*code.modules, *stored.python_modules}))
