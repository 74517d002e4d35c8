"""Saving and restoring what callbacks have edited in a model, apart from its weights."""

import contextlib
import copy
import functools
import inspect
import io
import pickle
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.host_memory import HOST, copy_to
from rlx.algorithms.sb3.callbacks import name_of, with_children
from rlx.algorithms.sb3.namespaces import (
    Kind,
    Namespace,
    is_foreign_function,
    namespaces,
    running_state,
    trained_tensors,
)
from rlx.system.redaction import redact

# Each schedule of a model, with the prefix of the keys from which it is made.
SCHEDULES = {
    "lr_schedule": "algo.learning_rate",
    "clip_range": "algo.clip_range",
    "clip_range_vf": "algo.clip_range_vf",
    "exploration_schedule": "algo.exploration_",
}
_NORMALIZER_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma")
_PARTS = torch.optim.Optimizer, Distribution, VecEnv

_Setting = tuple[str, str]  # the path of an object, and the name of one of its attributes


class ModelEdits:
    """The differences between a model and what it was when it had just been built.

    A resume restores edited hyperparameters, schedules and `requires_grad`. It cannot restore
    hooks, methods and layers, so `missing` names those that the callbacks have not put back.
    """

    def __init__(self, model: BaseAlgorithm, callbacks: Sequence[BaseCallback]) -> None:
        self._model = model
        # A schedule may refer to these objects, which are pickled by name.
        self._referents: dict[str, object] = {"model": model}
        for number, callback in enumerate(with_children(callbacks)):
            self._referents[f"{number} {name_of(callback)}"] = callback
        self._built_settings = self._settings(namespaces(model))
        self._built_schedules = self._pickled_schedules()

    def state_dict(self) -> dict[str, Any]:
        """Return the edits so far. A setting is stored as (value when built, value now)."""
        spaces = namespaces(self._model)
        return {
            "settings": {
                key: (self._built_settings.get(key), value)
                for key, value in self._settings(spaces).items()
                if not self._is_as_built(key, value)
            },
            "schedules": {
                name: pickled
                for name, pickled in self._pickled_schedules().items()
                if pickled != self._built_schedules.get(name)
            },
            "tensors": {
                path: (tensor.requires_grad, _owns_memory(tensor), copy_to(HOST, tensor.grad))
                for path, tensor in trained_tensors(self._model).items()
            },
            "code": dict(self._code(spaces)),
        }

    def restore_settings(self, state: dict[str, Any], *, keep_newer: bool) -> None:
        """Restore hyperparameters, except those that a fork has built with another value.

        With `keep_newer`, those that a callback has just set at the start are kept too.
        """
        spaces = namespaces(self._model)
        owners, current = dict(self._owners(spaces)), self._settings(spaces)
        # At the start a callback may have repeated an edit that it had since undone.
        unedited = {key: (value, value) for key, value in self._built_settings.items()}
        for key, (built, saved) in (unedited | state["settings"]).items():
            path, name = key
            is_newer = key in current and not self._is_as_built(key, current[key])
            if path not in owners or (keep_newer and is_newer):
                continue
            is_restored = key in current and are_equal(current[key], saved)
            if not is_restored and are_equal(built, self._built_settings.get(key)):
                setattr(owners[path], name, copy.deepcopy(saved))

    def restore_schedules(
        self, state: dict[str, Any], forked_keys: Collection[str], *, keep_newer: bool
    ) -> None:
        """Restore schedules, except those whose keys a fork has changed."""
        current = self._pickled_schedules()
        for name, pickled in state["schedules"].items():
            is_newer = keep_newer and current.get(name) != self._built_schedules.get(name)
            is_forked = any(key.startswith(SCHEDULES[name]) for key in forked_keys)
            if pickled and pickled != current.get(name) and not (is_newer or is_forked):
                # If its callback or its code is gone, `missing` names the schedule.
                with contextlib.suppress(KeyError, AttributeError, ImportError):
                    setattr(self._model, name, _Unpickler(pickled, self._referents).load())

    def restore_tensors(self, state: dict[str, Any], *, keep_newer: bool) -> None:
        """Restore which parameters are trained, and their last gradients."""
        for path, tensor in trained_tensors(self._model).items():
            if path not in state["tensors"]:
                continue
            requires_grad, owns_memory, gradient = state["tensors"][path]
            if not keep_newer:
                tensor.requires_grad_(requires_grad)
            if owns_memory and not _owns_memory(tensor):
                # Matrix products round differently with each alignment in memory.
                tensor.data = tensor.data.clone()
            if gradient is None or gradient.shape != tensor.shape:
                tensor.grad = None
            else:
                tensor.grad = gradient.to(tensor.device, tensor.dtype, copy=True)

    def missing(self, state: dict[str, Any]) -> list[str]:
        """Return the paths at which the model's code differs from that of a saved state."""
        saved, current = state["code"], dict(self._code(namespaces(self._model)))
        paths = [path for path in saved | current if saved.get(path) != current.get(path)]
        paths += [f"model.{name}" for name, data in state["schedules"].items() if data is None]
        # A new layer stands for all that is in it.
        prefixes = tuple(f"{path}." for path in paths)
        return [path for path in dict.fromkeys(paths) if not path.startswith(prefixes)]

    def _is_as_built(self, key: _Setting, value: object) -> bool:
        return key in self._built_settings and are_equal(value, self._built_settings[key])

    def _owners(self, spaces: list[Namespace]) -> Iterator[tuple[str, object]]:
        """Yield the path of each object that has settings, with the object."""
        for path, kind, owner, _ in spaces:
            if kind is Kind.ATTRIBUTES:
                yield path, owner
        if (normalizer := self._model.get_vec_normalize_env()) is not None:
            yield "model.env", normalizer

    def _settings(self, spaces: list[Namespace]) -> dict[_Setting, object]:
        """Return a copy of every plain attribute that training does not change by itself."""
        settings: dict[_Setting, object] = {}
        for path, owner in self._owners(spaces):
            if owner is getattr(self._model, "replay_buffer", None):
                continue  # A checkpoint has all of its attributes anyway.
            names = vars(owner).keys() - running_state(owner)
            if isinstance(owner, VecEnv):
                names &= set(_NORMALIZER_SETTINGS)
            for name in names:
                value = vars(owner)[name]
                is_secret = isinstance(value, str) and redact(value) != value
                if is_plain(value) and not is_secret:
                    settings[path, name] = copy.deepcopy(value)
        return settings

    def _pickled_schedules(self) -> dict[str, bytes | None]:
        """Return each of the model's schedules as a pickle, or None if it cannot be pickled."""
        pickles: dict[str, bytes | None] = {}
        for name in SCHEDULES:
            if callable(schedule := vars(self._model).get(name)):
                try:
                    _Pickler(file := io.BytesIO(), self._referents).dump(schedule)
                    pickles[name] = file.getvalue()
                except Exception:
                    pickles[name] = None
        return pickles

    def _code(self, spaces: list[Namespace]) -> Iterator[tuple[str, object]]:
        """Yield the path and the name of every layer, optimiser, hook and function in use."""
        for path, kind, owner, entries in spaces:
            if kind is Kind.TABLE and entries:
                yield path, [_label(value) for value in entries.values()]
            elif kind is Kind.CODE:
                for name, value in entries.items():
                    if is_foreign_function(value):
                        yield f"{path}.{name}", _label(value)
            elif kind is Kind.ATTRIBUTES:
                yield from self._code_of_object(path, owner, entries)
        for path, tensor in trained_tensors(self._model).items():
            tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            yield path, [_label(hook) for table in tables for hook in (table or {}).values()]

    def _code_of_object(
        self, path: str, owner: object, attributes: dict[str, Any]
    ) -> Iterator[tuple[str, object]]:
        # rlx's own buffers stand for the SB3 class that they replace.
        classes = type(owner).__mro__ if isinstance(owner, BaseBuffer) else [type(owner)]
        yield path, _label(next((cls for cls in classes if not _is_from_rlx(cls)), classes[0]))
        skipped = {"learning_rate", "replay_buffer_class", *running_state(owner)}
        for name, value in attributes.items():
            # rlx itself replaces some methods of the model, and an optimiser's `state_dict`.
            is_ours = name.endswith("state_dict") or (
                owner is self._model and _is_rlx_function(value)
            )
            if (
                (callable(value) or isinstance(value, _PARTS))
                and not is_ours
                and name not in skipped
            ):
                yield f"{path}.{name}", _label(value)
        if isinstance(owner, torch.optim.Optimizer):
            yield f"{path}.param_groups", [len(group["params"]) for group in owner.param_groups]


def is_plain(value: object) -> bool:
    """Return whether a value is a number, text or the like, or a tuple or list of such."""
    if isinstance(value, dict):  # Most of what a torch module holds.
        return False
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, Number | str | Enum | np.generic | None)


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two plain values, tensors or nests of them are equal."""
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if any(isinstance(value, np.ndarray | torch.Tensor) for value in (first, second)):
        return np.array_equal(first, second)
    are_both_nan = first != first and second != second
    return bool(first == second or are_both_nan)


def _owns_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _is_from_rlx(cls: type) -> bool:
    return cls.__module__.startswith("rlx.")


def _is_rlx_function(value: object) -> bool:
    return inspect.isfunction(value) and value.__module__.startswith(f"{__package__}.")


def _label(value: Any) -> str:
    """Return a name for a function or an object that is the same in every process."""
    if isinstance(value, functools.partial):
        return _label(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        code = getattr(value, "__code__", None)
        return code.co_qualname if code else value.__qualname__
    return (value if isinstance(value, type) else type(value)).__qualname__


class _Pickler(cloudpickle.Pickler):
    """Pickles a schedule that may refer to the model or a callback. Those go by their names."""

    def __init__(self, file: io.BytesIO, referents: dict[str, Any]) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in referents.items()}

    def persistent_id(self, value: object) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, referents: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._referents = referents

    def persistent_load(self, name: str) -> Any:
        return self._referents[name]
