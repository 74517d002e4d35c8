"""The namespaces of an SB3 model: every dict in which a callback can change how it trains.

Python keeps all of these in dicts: the attributes of the model and of its networks, optimisers and
buffers, torch's tables of layers and hooks, the methods of their classes, and the globals of the
modules that define them. Comparing those dicts finds an edit that nobody has foreseen.
"""

import gc
import inspect
import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution
from torch import nn
from torch.optim import Optimizer

# The attributes that SB3's own loop and `predict` change, which are therefore no edits.
_RUNNING_STATE = {
    BaseAlgorithm: {
        *("num_timesteps", "_n_updates", "_n_calls", "_episode_num", "exploration_rate"),
        *("_current_progress_remaining", "_last_obs", "_last_original_obs", "_last_episode_starts"),
        *("ep_info_buffer", "ep_success_buffer", "action_noise", "_logger", "_custom_logger"),
        *("_total_timesteps", "_num_timesteps_at_start", "start_time", "_last_lstm_states"),
    },
    BaseBuffer: {
        *("observations", "next_observations", "actions", "action_masks", "rewards", "dones"),
        *("timeouts", "episode_starts", "values", "log_probs", "advantages", "returns"),
        *("pos", "full", "generator_ready", "mask_dims", "pad", "pad_and_flatten"),
        *("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"),
        *("seq_start_indices", "priorities"),
        # A FrameBuffer's own attributes.
        *("added", "frames", "blanks", "stack_size", "loose_ends", "last_observations"),
    },
    Distribution: {
        *("distribution", "distributions", "mean_actions", "log_std", "gaussian_actions"),
        *("_latent_sde", "weights_dist", "exploration_mat", "exploration_matrices"),
    },
}
_TORCH_MODULES = ("torch.nn.modules.module", "torch.optim.optimizer")
# Functions that SB3 looks up at each update.
_TORCH_FUNCTIONS = "torch.nn.utils"
_PARTS = nn.Module, Optimizer, BaseBuffer, Distribution
_LIBRARIES = {"torch", "numpy", "rlx", *sys.stdlib_module_names}


class Kind(Enum):
    """What a dict holds."""

    ATTRIBUTES = auto()  # of the model, or of an object in it
    TABLE = auto()  # a module's layers or parameters, or the hooks of a module or an optimiser
    CODE = auto()  # a class's methods, or a Python module's globals


class Namespace(NamedTuple):
    """One dict of a model. `entries` is the dict itself, not a copy."""

    path: str  # such as model.policy.action_net
    kind: Kind
    owner: object
    entries: dict[Any, Any]


def namespaces(model: BaseAlgorithm) -> list[Namespace]:
    """Return the dicts that make up a model, each once."""
    found = list(_walk("model", model, set()))
    classes = dict.fromkeys(cls for space in found for cls in type(space.owner).__mro__[:-1])
    for cls in classes:
        # vars() gives only a read-only view of a class's dict.
        (entries,) = gc.get_referents(vars(cls))
        found.append(Namespace(f"{cls.__module__}.{cls.__qualname__}", Kind.CODE, cls, entries))
    sb3_modules = [cls.__module__ for cls in classes if is_stock_module(cls.__module__)]
    for name in dict.fromkeys([*sb3_modules, _TORCH_FUNCTIONS]):
        found.append(Namespace(name, Kind.CODE, sys.modules[name], vars(sys.modules[name])))
    for name in _TORCH_MODULES:
        found += _tables(name, sys.modules[name])
    return found


def trained_tensors(model: BaseAlgorithm) -> dict[str, torch.Tensor]:
    """Return the policy's parameters, and SAC's entropy coefficient, by path."""
    tensors: dict[str, torch.Tensor] = dict(model.policy.named_parameters("model.policy"))
    if (log_ent_coef := getattr(model, "log_ent_coef", None)) is not None:
        tensors["model.log_ent_coef"] = log_ent_coef
    return tensors


def running_state(owner: object) -> set[str]:
    """Return the attributes of one of SB3's objects that change as training goes on."""
    return next((names for cls, names in _RUNNING_STATE.items() if isinstance(owner, cls)), set())


def is_foreign_function(value: object) -> bool:
    """Return whether a value is a function from outside SB3, torch, NumPy, rlx and Python."""
    if not inspect.isfunction(value):
        return False
    package = value.__globals__.get("__name__", "").partition(".")[0]
    return not (is_stock_module(package) or package in _LIBRARIES)


def is_stock_module(module_name: str) -> bool:
    """Return whether a Python module belongs to SB3, to sb3-contrib or to rlx's own algorithms."""
    return f"{module_name}.".startswith(("stable_baselines3.", "sb3_contrib.", "rlx.agents."))


def _walk(path: str, owner: object, seen: set[int]) -> Iterator[Namespace]:
    if id(owner) in seen:
        return
    seen.add(id(owner))
    yield Namespace(path, Kind.ATTRIBUTES, owner, vars(owner))
    if isinstance(owner, nn.Module | Optimizer):
        yield from _tables(path, owner)
    for name, value in [*vars(owner).get("_modules", {}).items(), *vars(owner).items()]:
        if not isinstance(value, dict) and isinstance(value, _PARTS):
            yield from _walk(f"{path}.{name}", value, seen)


def _tables(path: str, owner: object) -> Iterator[Namespace]:
    for name, value in vars(owner).items():
        # Hooks on saving and loading take no part in training.
        is_hooks = name.endswith("_hooks") and "state_dict" not in name
        if isinstance(value, dict) and (is_hooks or name in ("_modules", "_parameters")):
            yield Namespace(f"{path}.{name}", Kind.TABLE, owner, value)
