"""Noticing that a callback has changed a model in a way that the fast paths would not follow.

A model consists of dicts: the attributes of its objects, torch's tables of layers and hooks, and
the methods of their classes (see `namespaces`). Any replaced, added or removed entry counts as a
change, except those that are listed here as followed. Numbers that change in place, such as
weights, need no watching, because the fast paths compute on the same memory.

The check runs at every step, over about a hundred dicts. On Python 3.11 it reads the version
counter of each dict from CPython's memory, which takes 1.4 microseconds in all. Later Pythons have
no such counter, so there the check compares every entry. That takes 17 microseconds, which is a
tenth of a small PPO's step.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat, starmap, zip_longest
from numbers import Real
from operator import attrgetter, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from torch.optim import Optimizer

from rlx.algorithms.sb3.namespaces import (
    Kind,
    Namespace,
    namespaces,
    running_state,
    trained_tensors,
)

_FOLLOWED_NUMBERS = (
    *("ent_coef", "vf_coef", "max_grad_norm", "n_epochs", "batch_size", "normalize_advantage"),
    *("gamma", "gae_lambda", "tau", "gradient_steps", "learning_starts", "sde_sample_freq"),
    *("target_entropy", "target_update_interval", "top_quantiles_to_drop_per_net"),
    *("policy_delay", "target_policy_noise", "target_noise_clip", "verbose", "training"),
    *("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"),
    *("lr", "initial_lr", "eps", "alpha"),
)
# The attributes that the fast paths read anew at each use, and a test of the values they support.
_FOLLOWED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_FOLLOWED_NUMBERS, lambda value: isinstance(value, Real)),
    **dict.fromkeys(("lr_schedule", "clip_range", "exploration_schedule"), callable),
    "clip_range_vf": lambda value: value is None or callable(value),
    "target_kl": lambda value: value is None or isinstance(value, Real),
    "betas": lambda value: all(isinstance(beta, Real) for beta in value),
    "ent_coef_tensor": torch.is_tensor,
    **dict.fromkeys(("learning_rate", "train_freq"), lambda value: True),
}
DICTS_HAVE_VERSIONS = sys.version_info < (3, 12)
_MISSING = object()
_GRAD_SETTINGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class ModelWatch:
    """Remembers what a model consists of, and names the first change that is not followed.

    What only an update uses is checked separately, so that the check at each step stays short.
    `run_by_torch` are the modules that torch runs even on the fast paths. They may keep any state.
    """

    def __init__(self, model: BaseAlgorithm, run_by_torch: Iterable[torch.nn.Module]) -> None:
        unwatched = set(map(id, run_by_torch))
        spaces = [
            space
            for space in namespaces(model)
            if not (space.kind is Kind.ATTRIBUTES and id(space.owner) in unwatched)
        ]
        objects = [space for space in spaces if space.kind is Kind.ATTRIBUTES]
        optimizers = [(s.path, s.owner) for s in objects if isinstance(s.owner, Optimizer)]

        for_acting = [space for space in spaces if not _is_only_for_updates(space)]
        self._acting_watches: list[_QuietDicts | _BusyDict] = [
            *(_BusyDict(space) for space in for_acting if _running_state(space)),
            _QuietDicts([space for space in for_acting if not _running_state(space)]),
        ]
        for_updates = [space for space in spaces if _is_only_for_updates(space)]
        self._update_watches: list[_QuietDicts | _BusyDict] = [
            _QuietDicts([*for_updates, *_optimizer_states(optimizers)]),
            *map(_BusyDict, _param_groups(optimizers)),
        ]

        # What follows is not kept in dicts: classes, lists and tensors' memory. The replay buffer's
        # class may change, since the fast paths sample an unknown class through its own methods.
        self._objects = [s.owner for s in objects if not isinstance(s.owner, ReplayBuffer)]
        self._weights = list(trained_tensors(model).values())
        # Running statistics, and the atoms of a distribution.
        self._modules_with_buffers = [
            owner
            for owner in self._objects
            if isinstance(owner, torch.nn.Module) and list(owner.buffers(recurse=False))
        ]
        group_lists = [optimizer.param_groups for _, optimizer in optimizers]
        parameter_lists = [group["params"] for groups in group_lists for group in groups]
        critic_lists = [owner.q_networks for owner in self._objects if hasattr(owner, "q_networks")]
        self._lists = [*group_lists, *parameter_lists, *critic_lists]
        self._list_items = list(chain.from_iterable(self._lists))
        self._optimized = list(chain.from_iterable(parameter_lists))
        self._averages = [
            value
            for _, optimizer in optimizers
            for state in optimizer.state.values()
            for name, value in state.items()
            if name != "step" and torch.is_tensor(value)
        ]
        self._initial_for_acting = self._acting_fingerprint()
        self._initial_for_updates = self._update_fingerprint()

    def find_acting_change(self) -> str | None:
        """Return what has changed among the things that a rollout uses, or None."""
        for watch in self._acting_watches:
            if change := watch.find_change():
                return change
        if self._acting_fingerprint() != self._initial_for_acting:
            return "a parameter's memory or an object's class"
        return None

    def find_update_change(self) -> str | None:
        """Return what has changed among the things that only an update uses, or None."""
        for watch in self._update_watches:
            if change := watch.find_change():
                return change
        has_same_lists = _are_identical(chain.from_iterable(self._lists), self._list_items)
        if not has_same_lists or self._update_fingerprint() != self._initial_for_updates:
            return "which parameters are trained, or how"
        return None

    def _acting_fingerprint(self) -> list[object]:
        buffers = (each for owner in self._modules_with_buffers for each in owner.buffers(False))
        tensors = chain(self._weights, buffers)
        return [*map(torch.Tensor.data_ptr, tensors), *map(type, self._objects)]

    def _update_fingerprint(self) -> list[object]:
        return [
            *map(_GRAD_SETTINGS, self._optimized),
            *map(torch.Tensor.data_ptr, self._averages),
        ]


class _QuietDicts:
    """Watches many dicts that are seldom written. It looks inside one only after a write."""

    def __init__(self, spaces: list[Namespace]) -> None:
        self._spaces = spaces
        self._copies = [dict(space.entries) for space in spaces]
        self._live_values = [space.entries.values() for space in spaces]
        self._live_versions = [_version(s.entries) for s in spaces] if DICTS_HAVE_VERSIONS else []
        self._remember()

    def find_change(self) -> str | None:
        written = self._find_written()
        for index in written:
            if change := _find_unfollowed_change(self._spaces[index], self._copies[index]):
                return change
            self._copies[index] = dict(self._spaces[index].entries)
        if written:
            self._remember()
        return None

    def _find_written(self) -> list[int]:
        """Return the indices of the dicts that may have been written since `_remember`."""
        if not self._live_versions:
            is_same = _are_identical(chain.from_iterable(self._live_values), self._values)
            return [] if is_same else list(range(len(self._spaces)))
        versions = b"".join(self._live_versions)
        if versions == self._versions:
            return []
        differs = np.frombuffer(versions, np.uint64) != np.frombuffer(self._versions, np.uint64)
        return np.flatnonzero(differs).tolist()

    def _remember(self) -> None:
        if self._live_versions:
            self._versions = b"".join(self._live_versions)
        else:
            self._values = list(chain.from_iterable(self._live_values))


class _BusyDict:
    """Watches one dict in which some values, such as the step count, change all the time."""

    def __init__(self, space: Namespace) -> None:
        self._space = space
        self._remember()

    def find_change(self) -> str | None:
        entries = self._space.entries
        values = map(entries.get, self._fixed_names, repeat(_MISSING))
        if len(entries) == len(self._copy) and all(map(is_, values, self._fixed_values)):
            return None
        if change := _find_unfollowed_change(self._space, self._copy):
            return change
        self._remember()
        return None

    def _remember(self) -> None:
        running, entries = _running_state(self._space), self._space.entries
        # The running values are left out, so that no old observations are kept alive.
        self._copy = {name: None if name in running else value for name, value in entries.items()}
        self._fixed_names = [name for name in entries if name not in running]
        self._fixed_values = [entries[name] for name in self._fixed_names]


def _find_unfollowed_change(space: Namespace, before: dict[Any, Any]) -> str | None:
    """Return the path of an entry that has changed in a way that the fast paths do not follow."""
    running = _running_state(space)
    for name in before.keys() | space.entries.keys():
        value = space.entries.get(name, _MISSING)
        if value is before.get(name, _MISSING) or name in running:
            continue
        if space.kind is Kind.TABLE:
            return space.path
        if name not in before and not _shadows_class_attribute(space.owner, name):
            continue  # SB3 never looks at a new attribute.
        is_supported = _FOLLOWED.get(name) if space.kind is Kind.ATTRIBUTES else None
        if value is _MISSING or not (is_supported and is_supported(value)):
            return f"{space.path}.{name}"
    return None


def _shadows_class_attribute(owner: object, name: str) -> bool:
    """Return whether a new attribute takes the place of an inherited one, such as a method."""
    if name in ("__annotations__", "__slotnames__"):  # Python itself caches these in a class.
        return False
    bases = owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__
    return any(name in vars(base) for base in bases)


def _running_state(space: Namespace) -> set[str]:
    """Return the entries that training itself changes. The fast paths read them at each use."""
    return running_state(space.owner) if space.kind is Kind.ATTRIBUTES else set()


def _is_only_for_updates(space: Namespace) -> bool:
    owner = space.owner
    if space.kind is Kind.TABLE:
        return isinstance(owner, Optimizer) or "backward" in space.path.rpartition(".")[2]
    if isinstance(owner, ModuleType):
        return not owner.__name__.endswith(("policies", "distributions", "on_policy_algorithm"))
    return issubclass(owner if isinstance(owner, type) else type(owner), Optimizer)


def _param_groups(optimizers: list[tuple[str, Optimizer]]) -> Iterator[Namespace]:
    for path, optimizer in optimizers:
        for group in optimizer.param_groups:
            yield Namespace(f"{path}.param_groups", Kind.ATTRIBUTES, group, group)


def _optimizer_states(optimizers: list[tuple[str, Optimizer]]) -> Iterator[Namespace]:
    for path, optimizer in optimizers:
        for entries in optimizer.state, *optimizer.state.values():
            yield Namespace(f"{path}.state", Kind.TABLE, optimizer, entries)


def _version(entries: dict[Any, Any]) -> memoryview:
    """Return a live view of the counter that CPython 3.11 raises at each write to a dict.

    It is `ma_version_tag` of PEP 509, which follows the object's header and the dict's length.
    """
    offset = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return memoryview(ctypes.c_uint64.from_address(id(entries) + offset)).cast("B")


def _are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    """Compare items by identity, since a new tensor or dict may equal the one it replaced."""
    return all(starmap(is_, zip_longest(first, second, fillvalue=_MISSING)))
