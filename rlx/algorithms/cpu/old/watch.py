"""Noticing that users' code has changed a model in a way that the fast paths would not follow.

Any change counts, except those listed here, which the fast paths are known to follow. Numbers that
change in place, such as weights, need no watching: the fast paths compute on the same memory.
"""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable
from numbers import Real
from operator import attrgetter, itemgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch.optim import Optimizer

from rlx.algorithms.sb3.namespaces import (
    Kind,
    Namespace,
    namespaces,
    running_state,
    trained_tensors,
)

# The hyperparameters that the fast paths read at each use, and the values that they can take.
_NUMBERS = (
    *("ent_coef", "vf_coef", "max_grad_norm", "n_epochs", "batch_size", "normalize_advantage"),
    *("gamma", "gae_lambda", "tau", "gradient_steps", "learning_starts", "sde_sample_freq"),
    *("target_entropy", "target_update_interval", "top_quantiles_to_drop_per_net"),
    *("policy_delay", "target_policy_noise", "target_noise_clip", "verbose", "training"),
    *("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"),
    *("lr", "initial_lr", "eps", "alpha"),
)
_HYPERPARAMETERS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_NUMBERS, lambda value: isinstance(value, Real)),
    **dict.fromkeys(("lr_schedule", "clip_range", "exploration_schedule"), callable),
    "clip_range_vf": lambda value: value is None or callable(value),
    "target_kl": lambda value: value is None or isinstance(value, Real),
    "betas": lambda value: all(isinstance(each, Real) for each in value),
    "ent_coef_tensor": torch.is_tensor,
    **dict.fromkeys(("learning_rate", "train_freq"), lambda value: True),
}
HAS_VERSIONS = sys.version_info < (3, 12)
_TUPLE_HEADER, _POINTER = tuple.__basicsize__, tuple.__itemsize__
_ABSENT = object()
_TRAINING_OPTIONS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class ModelWatch:
    """Remembers what a model consists of. A check takes microseconds, to be made at every step.

    `in_torch` are the modules that torch runs even on the fast paths, which may keep any state.
    """

    def __init__(self, model: BaseAlgorithm, in_torch: Iterable[torch.nn.Module]) -> None:
        unwatched = set(map(id, in_torch))
        found = [
            each
            for each in namespaces(model)
            if not (each.kind is Kind.ATTRIBUTES and id(each.owner) in unwatched)
        ]
        optimizers = [each for each in found if _is_optimizer(each)]
        acting = [each for each in found if not _only_for_updates(each)]
        updating = [each for each in found if _only_for_updates(each)]
        # Off-policy, the guard itself writes to the policy's dict before each rollout.
        rewritten = vars(model.policy) if isinstance(model, OffPolicyAlgorithm) else None
        running = [each for each in acting if _running_state(each) or each.entries is rewritten]
        paths = {each.path for each in running}
        self._acting: list[_Dicts | _RunningObject] = [
            *map(_RunningObject, running),
            _Dicts([each for each in acting if each.path not in paths]),
        ]
        self._updating: list[_Dicts | _RunningObject] = [
            _Dicts(updating + [part for each in optimizers for part in _optimizer_state(each)]),
            *(_RunningObject(group) for each in optimizers for group in _groups(each)),
        ]
        # A replay buffer of another class than SB3's is sampled through its own methods.
        owners = [each.owner for each in found if each.kind is Kind.ATTRIBUTES]
        self._objects = [each for each in owners if not isinstance(each, ReplayBuffer)]
        self._tensors = list(trained_tensors(model).values())
        groups = [each.entries["param_groups"] for each in optimizers]
        trained = [group["params"] for each in groups for group in each]
        self._trained = list(itertools.chain.from_iterable(trained))
        self._averages = [
            value
            for each in optimizers
            for state in vars(each.owner)["state"].values()
            for name, value in state.items()
            if name != "step" and torch.is_tensor(value)
        ]
        # SB3's critics keep their networks in a plain list too.
        critics = [each.q_networks for each in self._objects if hasattr(each, "q_networks")]
        self._lists = [*groups, *trained, *critics]
        self._weights_outline, self._update_outline = self._of_weights(), self._of_updates()

    def acting_change(self) -> str | None:
        """What has changed, of all that goes into a rollout."""
        for each in self._acting:
            if change := each.change():
                return change
        if self._of_weights() != self._weights_outline:
            return "a parameter's memory or an object's class"
        return None

    def update_change(self) -> str | None:
        """What has changed, of all else that goes into an update."""
        for each in self._updating:
            if change := each.change():
                return change
        if self._of_updates() != self._update_outline:
            return "which parameters are trained, or how"
        return None

    def _of_weights(self) -> list[object]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(type, self._objects)]

    def _of_updates(self) -> list[object]:
        return [
            *map(_TRAINING_OPTIONS, self._trained),
            *map(torch.Tensor.data_ptr, self._averages),
            _addresses(tuple(itertools.chain.from_iterable(self._lists))),
        ]


class _Dicts:
    """Many dicts that seldom change. They are compared with their copies only after a write."""

    def __init__(self, watched: list[Namespace]) -> None:
        self._watched = watched
        self._copies = [dict(each.entries) for each in watched]
        self._values = [each.entries.values() for each in watched]
        self._versions = [_version(each.entries) for each in watched] if HAS_VERSIONS else []
        self._seen = self._stamp()

    def change(self) -> str | None:
        stamp = self._stamp()
        if stamp == self._seen:
            return None
        written: Iterable[int] = range(len(self._watched))
        if self._versions:
            now, before = (np.frombuffer(each, np.uint64) for each in (stamp, self._seen))
            written = np.flatnonzero(now != before).tolist()
        for index in written:
            if change := _unfollowed_change(self._watched[index], self._copies[index]):
                return change
            self._copies[index] = dict(self._watched[index].entries)
        self._seen = stamp
        return None

    def _stamp(self) -> bytes:
        if self._versions:
            return b"".join(self._versions)
        # The copies keep the old values alive, and so their addresses from being used again.
        return _addresses(tuple(itertools.chain.from_iterable(self._values)))


class _RunningObject:
    """One dict, some of whose values change at every step."""

    def __init__(self, watched: Namespace) -> None:
        self._watched = watched
        self._remember()

    def change(self) -> str | None:
        entries = self._watched.entries
        try:
            is_same = _addresses(self._fixed(entries)) == self._addresses
        except KeyError:
            is_same = False
        if is_same and len(entries) == len(self._copy):
            return None
        if change := _unfollowed_change(self._watched, self._copy):
            return change
        self._remember()
        return None

    def _remember(self) -> None:
        running = _running_state(self._watched)
        # Without the running values, so that no old observations are kept alive.
        self._copy = {k: None if k in running else v for k, v in self._watched.entries.items()}
        fixed = [name for name in self._copy if name not in running]
        self._fixed = itemgetter(*fixed, fixed[0]) if fixed else lambda entries: ()
        self._addresses = _addresses(self._fixed(self._copy))


def _version(entries: dict[Any, Any]) -> memoryview:
    """A live view of the number that CPython 3.11 raises at each write to a dict (PEP 509)."""
    after_length = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return memoryview(ctypes.c_uint64.from_address(id(entries) + after_length)).cast("B")


def _addresses(values: tuple[object, ...]) -> bytes:
    """The `id` of every value, read from the tuple's memory: `map(id, ...)` takes 30 times as long.

    The values themselves cannot be compared, since a new tensor or dict may equal the old one.
    """
    return ctypes.string_at(id(values) + _TUPLE_HEADER, len(values) * _POINTER)


def _unfollowed_change(namespace: Namespace, before: dict[Any, Any]) -> str | None:
    """The path of an entry that has changed in a way that the fast paths do not follow."""
    path, kind, owner, entries = namespace
    running = _running_state(namespace)
    for name in before.keys() | entries.keys():
        value = entries.get(name, _ABSENT)
        if value is before.get(name, _ABSENT) or name in running:
            continue
        if kind is Kind.TABLE:
            return path
        if name not in before and not _hides_another(owner, name):
            continue
        is_followed = _HYPERPARAMETERS.get(name) if kind is Kind.ATTRIBUTES else None
        if value is _ABSENT or not (is_followed and is_followed(value)):
            return f"{path}.{name}"
    return None


def _hides_another(owner: object, name: str) -> bool:
    """Whether a new attribute takes the place of a method. If not, SB3 never looks at it."""
    if name in ("__annotations__", "__slotnames__"):  # Python caches these in a class.
        return False
    bases = owner.__mro__[1:] if isinstance(owner, type) else type(owner).__mro__
    return any(name in vars(cls) for cls in bases)


def _running_state(namespace: Namespace) -> set[str]:
    """The fast paths read these afresh at each use."""
    return running_state(namespace.owner) if namespace.kind is Kind.ATTRIBUTES else set()


def _is_optimizer(namespace: Namespace) -> bool:
    return namespace.kind is Kind.ATTRIBUTES and isinstance(namespace.owner, Optimizer)


def _only_for_updates(namespace: Namespace) -> bool:
    owner = namespace.owner
    if namespace.kind is Kind.TABLE:
        return isinstance(owner, Optimizer) or "backward" in namespace.path.rpartition(".")[2]
    if isinstance(owner, ModuleType):
        return not owner.__name__.endswith(("policies", "distributions", "on_policy_algorithm"))
    return issubclass(owner if isinstance(owner, type) else type(owner), Optimizer)


def _groups(optimizer: Namespace) -> Iterable[Namespace]:
    for group in optimizer.entries["param_groups"]:
        yield Namespace(f"{optimizer.path}.param_groups", Kind.ATTRIBUTES, group, group)


def _optimizer_state(optimizer: Namespace) -> Iterable[Namespace]:
    state = optimizer.entries["state"]
    for entries in state, *state.values():
        yield Namespace(f"{optimizer.path}.state", Kind.TABLE, optimizer.owner, entries)
