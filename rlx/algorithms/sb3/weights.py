"""Copying, loading and saving the networks and optimisers of an SB3 model."""

import contextlib
import copy
import inspect
import io
import logging
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.utils import ConstantSchedule

from rlx.algorithms.host_memory import HOST, copy_to, dumps
from rlx.algorithms.sb3.edits import SCHEDULES, is_plain
from rlx.distributed.gradients import replaced
from rlx.runs.folder import PolicyFolder

# The tensors that model.zip holds, in two groups. "parameters" has the `state_dict` of each network
# and optimiser. "variables" has lone tensors, such as SAC's `log_ent_coef`.
Weights = dict[str, dict[str, Any]]

log = logging.getLogger(__name__)


def copy_weights(model: BaseAlgorithm) -> Weights:
    """Return a copy of the model's weights in host memory."""
    named = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    variables = {name: value for name, value in named.items() if value is not None}
    return copy_to(HOST, {"parameters": model.get_parameters(), "variables": variables})


def read_weights(folder: PolicyFolder) -> Weights:
    """Return the weights of a saved model."""
    _, parameters, variables = load_from_zip_file(folder.model, load_data=False, device=HOST)
    return {"parameters": parameters, "variables": variables or {}}


def restore_weights(model: BaseAlgorithm, weights: Weights, *, is_partial: bool = False) -> None:
    """Load weights into a model. With `is_partial`, some networks may be missing from them.

    An optimiser is skipped if a callback had replaced it with one of another kind.
    """
    parameters = {
        name: saved
        for name, saved in weights["parameters"].items()
        if "param_groups" not in saved or _fits_optimizer(recursive_getattr(model, name), saved)
    }
    if is_partial or len(parameters) < len(weights["parameters"]):
        for name, saved in copy.deepcopy(parameters).items():
            recursive_getattr(model, name).load_state_dict(saved)
    else:
        model.set_parameters(copy.deepcopy(parameters))
    for name, value in weights["variables"].items():
        if value is not None:
            recursive_getattr(model, name).data.copy_(value)
    adopt_policy_weights(model)


def is_ars(model: BaseAlgorithm) -> bool:
    """Return whether the model is sb3-contrib's ARS, without importing that package."""
    return hasattr(model, "n_delta")


def adopt_policy_weights(model: Any) -> None:
    """Call this after loading into the policy: ARS searches around a flat copy of its weights."""
    if is_ars(model):
        model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def with_current_hyperparameters(model: BaseAlgorithm, weights: Weights) -> Weights:
    """Return saved weights with the model's own optimiser settings, which a fork may change."""
    result = copy_weights(model)
    for name, current in result["parameters"].items():
        saved: Any = weights["parameters"].get(name, current)
        if "param_groups" not in current:
            result["parameters"][name] = saved
        elif _keeps_same_averages(current["param_groups"], saved["param_groups"]):
            current["state"] = saved["state"]
        else:
            log.warning("%s is of another kind than in the checkpoint, so it starts afresh.", name)
    for name in result["variables"].keys() & weights["variables"].keys() - {"ent_coef_tensor"}:
        result["variables"][name] = weights["variables"][name]
    return result


def restart_entropy_tuning(model: Any) -> None:
    """Reset a learnt entropy coefficient to the start that `ent_coef=auto_NUMBER` gives, if any."""
    if start := str(model.ent_coef).partition("auto_")[2]:
        model.log_ent_coef.data.fill_(math.log(float(start)))


def are_finite(weights: object) -> bool:
    """Return whether no tensor in nested dicts holds NaN or infinity."""
    if isinstance(weights, dict):
        return all(map(are_finite, weights.values()))
    # A sum is NaN or infinite if any term is, and needs no array of flags.
    return not isinstance(weights, torch.Tensor) or math.isfinite(weights.sum())


def copy_algorithm_state(model: Any) -> bytes | None:
    """Return the pickled `state_dict` of a subclass that has one."""
    has_state = hasattr(model, "state_dict") and hasattr(model, "load_state_dict")
    return dumps(model.state_dict()) if has_state else None


def save_policy(
    model: BaseAlgorithm,
    folder: PolicyFolder,
    weights: Weights,
    algorithm_state: bytes | None,
    env_state: bytes | None,
) -> None:
    """Write model.zip with these weights, and the files beside it. This needs no working GPU."""
    stand_in, normalizer = _copy_for_saving(model, weights), model.get_vec_normalize_env()
    # The archive lists these, so that it can say what is missing if it is copied alone.
    beside = {
        folder.normalizer: normalizer,
        folder.algorithm_state: algorithm_state,
        folder.env_state: env_state,
    }
    stand_in.saved_beside = [path.name for path, content in beside.items() if content]
    # Save to memory first, because torch reports a full disk with an error that names no cause.
    archive = io.BytesIO()
    with overriding_methods(stand_in, get_parameters=lambda: weights["parameters"]):
        stand_in.save(archive)
    folder.model.write_bytes(archive.getbuffer())
    if normalizer is not None:
        normalizer.save(str(folder.normalizer))
    if algorithm_state:
        folder.algorithm_state.write_bytes(algorithm_state)
    if env_state:
        folder.env_state.write_bytes(env_state)


@contextlib.contextmanager
def overriding_methods(model: BaseAlgorithm, **methods: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of one model inside the block. `save` leaves the replacements out."""
    excluded = model._excluded_save_params

    def excluded_with_replacements() -> list[str]:
        return [*excluded(), *methods, "_excluded_save_params"]

    with replaced(model, _excluded_save_params=excluded_with_replacements, **methods):
        yield


def saved_attributes(model: BaseAlgorithm) -> set[str]:
    """Return the names of the attributes that `save` pickles, which excludes the networks."""
    paths = [path for group in model._get_torch_save_params() for path in group]
    networks = {path.partition(".")[0] for path in paths}
    return vars(model).keys() - networks - set(model._excluded_save_params())


def _fits_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> bool:
    def outline(groups: list[dict[str, Any]]) -> list[Any]:
        # Each kind of optimiser has its own subset of these options.
        options = {"betas", "alpha", "momentum", "amsgrad", "rho", "lr_decay"}
        return [(len(group["params"]), group.keys() & options) for group in groups]

    return outline(optimizer.param_groups) == outline(saved["param_groups"])


def _keeps_same_averages(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    """Return whether optimisers with these parameter groups can use each other's state."""

    def outline(groups: list[dict[str, Any]]) -> list[Any]:
        options = "betas", "alpha", "momentum", "centered", "amsgrad"
        return [(len(g["params"]), [bool(g.get(name)) for name in options]) for g in groups]

    return outline(first) == outline(second)


def _copy_for_saving(model: Any, weights: Weights) -> Any:
    """Return a shallow copy of a model whose pickled attributes hold no tensor on the device."""
    stand_in = copy.copy(model)
    _drop_callback_attributes(stand_in)
    for path, value in weights["variables"].items():
        *owner_names, name = path.split(".")
        owner = stand_in
        for owner_name in owner_names:
            vars(owner)[owner_name] = owner = copy.copy(getattr(owner, owner_name))
        vars(owner)[name] = value
    if is_ars(model):
        tensors = weights["parameters"]["policy"].values()
        stand_in.weights = torch.cat([tensor.ravel() for tensor in tensors])
    if hasattr(model, "_last_lstm_states"):
        stand_in._last_lstm_states = copy_to(HOST, model._last_lstm_states)
    return stand_in


def _drop_callback_attributes(model: BaseAlgorithm) -> None:
    """Drop what callbacks have put on a model that cannot be saved, or that refers to them."""
    attributes = vars(model)
    for name in saved_attributes(model):
        value = attributes[name]
        replaces_method = inspect.isfunction(getattr(type(model), name, None))
        if replaces_method:
            del attributes[name]
        elif not (is_plain(value) or _pickles_alone(value)):
            del attributes[name]
            if name in SCHEDULES or name == "learning_rate":
                attributes[name] = ConstantSchedule(value(model._current_progress_remaining))


def _pickles_alone(value: object) -> bool:
    """Return whether a value can be pickled without a model or a callback."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: object) -> Any:
            if isinstance(part, BaseCallback | BaseAlgorithm):
                raise pickle.PicklingError
            return super().reducer_override(part)

    try:
        Pickler(io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return False
    return True
