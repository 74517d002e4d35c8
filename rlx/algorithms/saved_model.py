"""A model as SB3 saves it, whoever trained it: reading it, and checking that it fits."""

import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.state import adopt_policy_weights
from rlx.config.algorithms import ALGORITHMS, Algorithm
from rlx.errors import InputError
from rlx.runs.policy_files import PolicyFiles
from rlx.system.imports import import_object

_MISFITS_SHOWN = 4


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model.zip, and of the normaliser that goes with it."""

    files: PolicyFiles
    data: dict[str, Any]
    parameters: dict[str, Any]
    variables: dict[str, Any]
    normalizer: VecNormalize | None

    @classmethod
    def read(cls, files: PolicyFiles) -> "SavedModel":
        """Read the files, and raise InputError if they are not what SB3 saves."""
        if not zipfile.is_zipfile(files.model):
            raise InputError(f"{files.model} is no zip archive. Name one that SB3's save() wrote.")
        try:
            with open(files.model, "rb") as file:
                data, parameters, variables = load_from_zip_file(file, device="cpu")
        except ModuleNotFoundError as error:
            raise InputError(
                f"{files.model} needs the module {error.name}. Install it, or run rlx from the "
                "folder that holds it."
            ) from None
        if not data or "policy" not in parameters:
            raise InputError(f"{files.model} holds no SB3 model. Name one that save() wrote.")
        return cls(files, data, parameters, variables or {}, read_normalizer(files))

    def algorithm(self) -> Algorithm:
        """An algorithm whose stock class can load this policy."""
        for base in getattr(self.data.get("policy_class"), "__mro__", ()):
            for entry in ALGORITHMS.values():
                if base in import_object(entry.stock_class, "algo").policy_aliases.values():
                    return entry
        raise InputError(f"The policy in {self.files.model} is of no algorithm that rlx has.")

    def space_misfits(self, observations: Space[Any], actions: Space[Any]) -> list[str]:
        """How the spaces that the model was trained on differ from these."""
        saved = self.data["observation_space"], self.data["action_space"]
        return space_misfits(saved, (observations, actions))

    def misfits(self, model: BaseAlgorithm, *, by_activation: bool = True) -> list[str]:
        """Why these weights would not act in `model` as they did: by space, or else by layer."""
        if found := self.space_misfits(model.observation_space, model.action_space):
            return found
        ours, theirs = (
            {name: f"{list(tensor.shape)}" for name, tensor in each.items()}
            for each in (model.policy.state_dict(), self.parameters["policy"])
        )
        if ours == theirs and by_activation:
            # An activation has no weights to tell it by.
            ours, theirs = _activations(model.policy), _activations(self._build_policy(model))
        found = [
            f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
            for name in theirs | ours
            if ours.get(name) != theirs.get(name)
        ]
        more = len(found) - _MISFITS_SHOWN
        return found[:_MISFITS_SHOWN] + [f"and {more} more"] * (more > 0)

    def initialize(self, model: Any) -> None:
        """Give a new model these weights and statistics, but not their optimisers."""
        model.policy.load_state_dict(self.parameters["policy"])
        adopt_policy_weights(model)
        # An entropy weight that was learnt belongs to the policy that it was learnt with.
        ours, theirs = getattr(model, "log_ent_coef", None), self.variables.get("log_ent_coef")
        if ours is not None and theirs is not None:
            ours.data.copy_(theirs)
        if self.normalizer and (normalizer := model.get_vec_normalize_env()):
            normalizer.ret_rms = self.normalizer.ret_rms
            if normalizer.norm_obs:
                normalizer.obs_rms = self.normalizer.obs_rms

    def _build_policy(self, model: BaseAlgorithm) -> torch.nn.Module:
        options = dict(self.data.get("policy_kwargs", {}))
        if not hasattr(model, "n_delta"):
            options["lr_schedule"] = model.lr_schedule
        if self.data.get("use_sde"):
            options["use_sde"] = True
        with preserved_rng():
            return self.data["policy_class"](model.observation_space, model.action_space, **options)


def read_normalizer(files: PolicyFiles) -> VecNormalize | None:
    """The VecNormalize that goes with a model, if it has one."""
    if files.normalizer is None:
        return None
    try:
        normalizer = pickle.loads(files.normalizer.read_bytes())
    except Exception as error:
        normalizer = error
    if not isinstance(normalizer, VecNormalize):
        raise InputError(
            f"{files.normalizer} is no saved VecNormalize ({normalizer!r:.80}). Restore it, or "
            "move it away if the model was trained without one."
        )
    return normalizer


def space_misfits(trained_on: Sequence[Space[Any]], now: Sequence[Space[Any]]) -> list[str]:
    """How an environment's observation and action spaces differ from those of a model."""
    return [
        f"its {name} space is {saved}, and the environment's is {space}"
        for name, saved, space in zip(("observation", "action"), trained_on, now, strict=True)
        if not _same_shape(saved, space, name == "action")
    ]


def _same_shape(saved: Space[Any], space: Space[Any], with_bounds: bool) -> bool:
    if isinstance(saved, spaces.Dict) and isinstance(space, spaces.Dict):
        same_keys = saved.keys() == space.keys()
        return same_keys and all(_same_shape(saved[key], space[key], False) for key in saved)
    if isinstance(saved, spaces.Box) and isinstance(space, spaces.Box) and not with_bounds:
        # SB3 moves the channels of an image to the front.
        moved = space.shape[-1:] + space.shape[:-1] if len(space.shape) == 3 else None
        return saved.shape in (space.shape, moved)
    return bool(saved == space)


def _activations(policy: torch.nn.Module) -> dict[str, str]:
    leaves = {name: each for name, each in policy.named_modules() if not list(each.children())}
    return {name: type(each).__name__ for name, each in leaves.items() if not each.state_dict()}
