"""Copying all that a model carries from one iteration to the next, bar its replay buffer."""

import copy
import inspect
import io
import logging
import math
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.utils import ConstantSchedule

from rlx.algorithms.host_memory import HOST, copy_to, dumps
from rlx.algorithms.user_code.edits import SCHEDULES, is_plain
from rlx.runs.folder import PolicyFolder

_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_n_calls",
    "_episode_num",
    "_current_progress_remaining",
    "exploration_rate",
)
_EPISODES = (
    "_last_obs",
    "_last_original_obs",
    "_last_episode_starts",
    "_last_lstm_states",
    "action_noise",
    "ep_info_buffer",
    "ep_success_buffer",
)
_STATISTICS = ("obs_rms", "ret_rms")
_NORMALIZER_EPISODES = ("returns", "old_obs", "old_reward")

log = logging.getLogger(__name__)


def copy_weights(model: BaseAlgorithm) -> dict[str, Any]:
    """The networks and optimisers: what model.zip holds. The copy is in host memory."""
    named = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    variables = {name: value for name, value in named.items() if value is not None}
    return copy_to(HOST, {"parameters": model.get_parameters(), "variables": variables})


def read_weights(folder: PolicyFolder) -> dict[str, Any]:
    """The networks and optimisers of a saved model, as `copy_weights` gives them."""
    _, parameters, variables = load_from_zip_file(folder.model, load_data=False, device=HOST)
    return {"parameters": parameters, "variables": variables or {}}


def restore_weights(
    model: BaseAlgorithm, weights: dict[str, Any], *, is_partial: bool = False
) -> None:
    """Load what `copy_weights` or `read_weights` gave into a model. It may be only a part.

    An optimiser that a callback had replaced with one of another kind is left out.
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


def _fits_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> bool:
    def outline(groups: list[dict[str, Any]]) -> list[Any]:
        telling = {"betas", "alpha", "momentum", "amsgrad", "rho", "lr_decay"}
        return [(len(group["params"]), group.keys() & telling) for group in groups]

    return outline(optimizer.param_groups) == outline(saved["param_groups"])


def adopt_policy_weights(model: Any) -> None:
    """Call after loading into the policy: ARS searches around a flat copy of its weights."""
    if hasattr(model, "n_delta"):
        model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def under_own_settings(model: BaseAlgorithm, weights: dict[str, Any]) -> dict[str, Any]:
    """Saved weights, without the hyperparameters that SB3 keeps among them: for a fork."""
    own = copy_weights(model)
    for name, fresh in own["parameters"].items():
        saved = weights["parameters"].get(name, fresh)
        if "param_groups" not in fresh:
            own["parameters"][name] = saved
        elif _is_same_kind(fresh["param_groups"], saved["param_groups"]):
            fresh["state"] = saved["state"]
        else:
            log.warning("%s is of another kind than in the checkpoint, so it starts afresh.", name)
    for name in own["variables"].keys() & weights["variables"].keys() - {"ent_coef_tensor"}:
        own["variables"][name] = weights["variables"][name]
    return own


def restart_entropy_tuning(model: Any) -> None:
    """Put a learnt entropy coefficient at the start that `ent_coef=auto_NUMBER` gives, if any."""
    if start := str(model.ent_coef).partition("auto_")[2]:
        model.log_ent_coef.data.fill_(math.log(float(start)))


def _is_same_kind(fresh: list[dict[str, Any]], saved: list[dict[str, Any]]) -> bool:
    """Whether an optimiser with the first parameter groups can use the state of the second."""

    def kind(groups: list[dict[str, Any]]) -> list[Any]:
        # These options decide which averages an optimiser keeps.
        telling = "betas", "alpha", "momentum", "centered", "amsgrad"
        return [(len(g["params"]), [bool(g.get(name)) for name in telling]) for g in groups]

    return kind(fresh) == kind(saved)


def are_finite(weights: Any) -> bool:
    """Whether no tensor in a nest of dicts holds NaN or infinity."""
    # A sum is NaN or infinite if any term is, and needs no array of flags.
    return all(math.isfinite(tensor.sum()) for tensor in _tensors(weights))


def copy_progress(model: BaseAlgorithm) -> dict[str, Any]:
    """Counters and normalisation statistics, which all ranks share."""
    return _copy(model, _COUNTERS, _STATISTICS)


def copy_episodes(model: BaseAlgorithm) -> dict[str, Any]:
    """What the model remembers of the episodes under way, which belongs to one rank."""
    return _copy(model, _EPISODES, _NORMALIZER_EPISODES)


def restore_attributes(model: BaseAlgorithm, copied: dict[str, Any]) -> None:
    """Put back what `copy_progress` or `copy_episodes` took."""
    for owner, values in zip(_owners(model), copy.deepcopy(copied).values(), strict=True):
        for name, value in values.items():
            setattr(owner, name, value)


def move_recurrent_state(model: Any) -> None:
    """Move an LSTM's state, which `restore_attributes` left in host memory, to the device."""
    if hasattr(model, "_last_lstm_states"):
        model._last_lstm_states = copy_to(model.device, model._last_lstm_states)


def copy_algorithm_state(model: Any) -> bytes | None:
    """The `state_dict` of a subclass that has one."""
    has_state = hasattr(model, "state_dict") and hasattr(model, "load_state_dict")
    return dumps(model.state_dict()) if has_state else None


def save_policy(
    model: BaseAlgorithm,
    folder: PolicyFolder,
    weights: dict[str, Any],
    algorithm_state: bytes | None,
    env_state: bytes | None,
) -> None:
    """Write model.zip with these weights, and the model's normaliser. It needs no working GPU."""
    # Through memory, because torch reports a full disk as an error of its own that names no cause.
    archive = io.BytesIO()
    saving, normalizer = _with_weights(model, weights), model.get_vec_normalize_env()
    # So that an archive that is copied alone can say what it lacks.
    beside = {
        folder.normalizer: normalizer,
        folder.algorithm_state: algorithm_state,
        folder.env_state: env_state,
    }
    saving.saved_beside = [path.name for path, content in beside.items() if content]
    saving.save(archive)
    folder.model.write_bytes(archive.getbuffer())
    if normalizer is not None:
        normalizer.save(str(folder.normalizer))
    if algorithm_state:
        folder.algorithm_state.write_bytes(algorithm_state)
    if env_state:
        folder.env_state.write_bytes(env_state)


def _with_weights(model: Any, weights: dict[str, Any]) -> Any:
    """A shallow copy of a model, good only for its `save`, that has no tensor on the device."""
    parameters, own = weights["parameters"], type(model)
    saving = copy.copy(model)
    saving.__class__ = type(own.__name__, (own,), {"get_parameters": lambda _: parameters})
    _leave_out_callbacks(saving)
    for path, value in weights["variables"].items():
        *owners, name = path.split(".")
        owner = saving
        for each in owners:
            vars(owner)[each] = owner = copy.copy(getattr(owner, each))
        vars(owner)[name] = value
    if hasattr(model, "n_delta"):
        saving.weights = torch.cat([each.ravel() for each in parameters["policy"].values()])
    if hasattr(model, "_last_lstm_states"):
        saving._last_lstm_states = copy_to(HOST, model._last_lstm_states)
    return saving


def _leave_out_callbacks(saving: Any) -> None:
    """Drop what callbacks have put on a model that cannot be saved, or would bring them along."""
    networks = [
        name.partition(".")[0] for names in saving._get_torch_save_params() for name in names
    ]
    for name in vars(saving).keys() - {*saving._excluded_save_params(), *networks}:
        value = vars(saving)[name]
        if inspect.isfunction(getattr(type(saving), name, None)):
            del vars(saving)[name]  # It has replaced a method.
        elif not (is_plain(value) or _stands_alone(value)):
            del vars(saving)[name]
            if name in SCHEDULES or name == "learning_rate":
                vars(saving)[name] = ConstantSchedule(value(saving._current_progress_remaining))


def _stands_alone(value: object) -> bool:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, BaseCallback | BaseAlgorithm):
                raise pickle.PicklingError
            return super().reducer_override(each)

    try:
        Pickler(io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return False
    return True


def _owners(model: BaseAlgorithm) -> tuple[Any, Any]:
    return model, model.get_vec_normalize_env()


def _copy(model: BaseAlgorithm, *names: tuple[str, ...]) -> dict[str, Any]:
    own, normalizer = (
        {name: vars(owner)[name] for name in wanted if owner is not None and name in vars(owner)}
        for owner, wanted in zip(_owners(model), names, strict=True)
    )
    return copy_to(HOST, {"model": own, "normalizer": normalizer})


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _tensors(each)
