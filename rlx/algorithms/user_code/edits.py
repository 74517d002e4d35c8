"""What callbacks have changed in a model, beside its weights, so that a resume can follow it."""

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
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.host_memory import HOST, copy_to
from rlx.algorithms.user_code.callbacks import name_of, with_children
from rlx.algorithms.user_code.model_parts import (
    Kind,
    Namespace,
    is_foreign_function,
    namespaces,
    running_state,
    trained_tensors,
)
from rlx.system.redaction import redacted

# A model's schedules, and how the keys that they are made from begin.
SCHEDULES = {
    "lr_schedule": "algo.learning_rate",
    "clip_range": "algo.clip_range",
    "clip_range_vf": "algo.clip_range_vf",
    "exploration_schedule": "algo.exploration_",
}
_NORMALIZER_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma")
_PARTS = torch.optim.Optimizer, Distribution, VecEnv


class ModelEdits:
    """Compares a model with what it was when it had just been built.

    Hyperparameters, schedules and `requires_grad` are put back on a resume. Hooks, methods and
    layers cannot be, so `missing` names those that the callbacks have not put back themselves.
    """

    def __init__(self, model: BaseAlgorithm, callbacks: Sequence[Any]) -> None:
        self._model = model
        everyone = enumerate(with_children(callbacks))
        self._referents = {"model": model} | {f"{n} {name_of(x)}": x for n, x in everyone}
        self._built, self._built_schedules = self._settings(namespaces(model)), self._schedules()

    def state_dict(self) -> dict[str, Any]:
        """The edits so far. A setting goes with the value that it was built with."""
        parts = namespaces(self._model)
        settings, tensors = self._settings(parts).items(), trained_tensors(self._model).items()
        schedules = self._schedules().items()
        return {
            "settings": {
                path: (self._built.get(path), value)
                for path, value in settings
                if not self._is_as_built(path, value)
            },
            "schedules": {n: each for n, each in schedules if each != self._built_schedules.get(n)},
            "tensors": {
                path: (each.requires_grad, _owns_memory(each), copy_to(HOST, each.grad))
                for path, each in tensors
            },
            "code": dict(self._code(parts)),
        }

    def restore_settings(self, state: dict[str, Any], *, keep_newer: bool) -> None:
        """Put back hyperparameters, but for those that a fork has built with another value.

        With `keep_newer`, those that a callback has just set at the start stay too.
        """
        parts = namespaces(self._model)
        owners, now = dict(self._owners(parts)), self._settings(parts)
        # A callback may have set one again at the start that it had since put back.
        unedited = {path: (value, value) for path, value in self._built.items()}
        for (path, name), (built, value) in (unedited | state["settings"]).items():
            is_newer = (path, name) in now and not self._is_as_built((path, name), now[path, name])
            if path not in owners or (keep_newer and is_newer):
                continue
            is_same = (path, name) in now and are_equal(now[path, name], value)
            if not is_same and are_equal(built, self._built.get((path, name))):
                setattr(owners[path], name, copy.deepcopy(value))

    def restore_schedules(
        self, state: dict[str, Any], forked: Collection[str], *, keep_newer: bool
    ) -> None:
        """Put back schedules, but for those of the keys that a fork has changed."""
        now = self._schedules()
        for name, pickled in state["schedules"].items():
            is_newer = keep_newer and now.get(name) != self._built_schedules.get(name)
            is_forked = any(key.startswith(SCHEDULES[name]) for key in forked)
            if pickled and pickled != now.get(name) and not (is_newer or is_forked):
                try:
                    setattr(self._model, name, _Unpickler(pickled, self._referents).load())
                except (KeyError, AttributeError, ImportError):
                    continue  # Its callback or its code is gone, and `missing` names it.

    def restore_tensors(self, state: dict[str, Any], *, keep_newer: bool) -> None:
        """Put back which parameters are trained, and their last gradients."""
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
        """The paths at which the model is not what it was in a saved state."""
        saved, now = state["code"], dict(self._code(namespaces(self._model)))
        paths = [path for path in saved | now if saved.get(path) != now.get(path)]
        paths += [f"model.{name}" for name, each in state["schedules"].items() if each is None]
        # A new layer stands for all that is in it.
        return [x for x in dict.fromkeys(paths) if not any(x.startswith(f"{y}.") for y in paths)]

    def _is_as_built(self, path: tuple[str, str], value: object) -> bool:
        return path in self._built and are_equal(value, self._built[path])

    def _owners(self, parts: list[Namespace]) -> Iterator[tuple[str, object]]:
        for path, kind, owner, _ in parts:
            if kind is Kind.ATTRIBUTES:
                yield path, owner
        if (normalizer := self._model.get_vec_normalize_env()) is not None:
            yield "model.env", normalizer

    def _settings(self, parts: list[Namespace]) -> dict[tuple[str, str], object]:
        found: dict[tuple[str, str], object] = {}
        for path, owner in self._owners(parts):
            names = vars(owner).keys() - running_state(owner)
            if isinstance(owner, VecEnv):
                names &= set(_NORMALIZER_SETTINGS)
            elif owner is getattr(self._model, "replay_buffer", None):
                continue  # It is saved with all its attributes.
            for name in names:
                value = vars(owner)[name]
                if is_plain(value) and not (isinstance(value, str) and redacted(value) != value):
                    found[path, name] = copy.deepcopy(value)
        return found

    def _schedules(self) -> dict[str, bytes | None]:
        """Each one pickled, or None if it cannot be."""
        found: dict[str, bytes | None] = {}
        for name in SCHEDULES:
            if callable(schedule := vars(self._model).get(name)):
                try:
                    _Pickler(file := io.BytesIO(), self._referents).dump(schedule)
                    found[name] = file.getvalue()
                except Exception:
                    found[name] = None
        return found

    def _code(self, parts: list[Namespace]) -> Iterator[tuple[str, object]]:
        """By path, the name of every layer, optimiser, hook and function that training calls."""
        for path, kind, owner, entries in parts:
            if kind is Kind.TABLE and entries:
                yield path, [_label(each) for each in entries.values()]
            elif kind is Kind.CODE:
                foreign = {k: v for k, v in entries.items() if is_foreign_function(v)}
                yield from ((f"{path}.{name}", _label(each)) for name, each in foreign.items())
            elif kind is Kind.ATTRIBUTES:
                is_ours = isinstance(owner, BaseBuffer) and "rlx." in type(owner).__module__
                yield path, _label(_stock_base(owner) if is_ours else type(owner))
                # rlx gives an optimiser its own `state_dict` and `load_state_dict`.
                yield from (
                    (f"{path}.{name}", _label(each))
                    for name, each in entries.items()
                    if (callable(each) or isinstance(each, _PARTS))
                    and not name.endswith("state_dict")
                    and name not in {"learning_rate", "replay_buffer_class", *running_state(owner)}
                )
                if isinstance(owner, torch.optim.Optimizer):
                    yield f"{path}.param_groups", [len(x["params"]) for x in owner.param_groups]
        for path, tensor in trained_tensors(self._model).items():
            tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            yield path, [_label(hook) for table in tables for hook in (table or {}).values()]


def is_plain(value: object) -> bool:
    """Whether a value is a number, text or the like, or a tuple or list of such."""
    if isinstance(value, dict):  # Most of what a torch module holds.
        return False
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, Number | str | Enum | np.generic | None)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two plain values, tensors or nests of them are equal."""
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, np.ndarray | torch.Tensor) or isinstance(
        second, np.ndarray | torch.Tensor
    ):
        return np.array_equal(first, second)
    return bool(first == second or (first != first and second != second))


def _owns_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _stock_base(owner: object) -> type:
    return next(cls for cls in type(owner).__mro__ if "rlx." not in cls.__module__)


def _label(value: Any) -> str:
    """A name for a function or an object that is the same in every process."""
    if isinstance(value, functools.partial):
        return _label(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        code = getattr(value, "__code__", None)
        return code.co_qualname if code else value.__qualname__
    return (value if isinstance(value, type) else type(value)).__qualname__


class _Pickler(cloudpickle.Pickler):
    """Pickles a schedule that may refer to the model or to a callback, without those."""

    def __init__(self, file: io.BytesIO, referents: dict[str, Any]) -> None:
        super().__init__(file)
        self._names = {id(each): name for name, each in referents.items()}

    def persistent_id(self, value: object) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, referents: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._referents = referents

    def persistent_load(self, name: str) -> Any:
        return self._referents[name]
