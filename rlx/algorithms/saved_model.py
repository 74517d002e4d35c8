"""A model as SB3 saves it, whoever trained it: reading it, and checking that it fits."""

import functools
import pickle
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.host_memory import loads
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.state import adopt_policy_weights
from rlx.config.algorithms import ALGORITHMS, Algorithm
from rlx.config.hyperparameters import AlgoConfig
from rlx.errors import InputError
from rlx.runs.archive import Placeholder, Reference, is_plain, read_attributes
from rlx.runs.normalizer_search import read_statistics
from rlx.runs.policy_files import PolicyFiles
from rlx.system.imports import import_object

_MISFITS_SHOWN = 4
# Since SB3 1.7, an actor-critic policy lists its features extractor under three names.
_HEADS = "", "pi_", "vf_"
# The constructor's arguments that are attributes of a model, and that a new run sets for itself.
_KEYS_OF_A_RUN = {key for each in ALGORITHMS.values() for key in each.config.__dataclass_fields__}


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model.zip, and of the normaliser that goes with it.

    Reading it runs none of its pickled code, for which `data` has placeholders.
    """

    files: PolicyFiles
    data: dict[str, Any]
    parameters: dict[str, Any]
    variables: dict[str, Any]
    normalizer: VecNormalize | None

    @classmethod
    def read(cls, files: PolicyFiles) -> "SavedModel":
        """Read the files, and raise InputError if they are not what SB3 saves."""
        data = read_attributes(files.model)
        try:
            with open(files.model, "rb") as file:
                _, parameters, variables = load_from_zip_file(file, load_data=False, device="cpu")
        except (pickle.UnpicklingError, zipfile.BadZipFile, ValueError, RuntimeError, EOFError):
            parameters, variables = {}, {}
        if "policy" not in parameters:
            raise InputError(
                f"{files.model} holds no weights that torch can read. Name an undamaged archive "
                "that SB3's save() wrote."
            )
        weights = dict[str, Any](parameters)
        if isinstance(data.get("policy_kwargs"), dict):
            data["policy_kwargs"], weights["policy"] = _in_todays_layout(
                data["policy_kwargs"], weights["policy"]
            )
        return cls(files, data, weights, variables or {}, read_normalizer(files))

    def unpickled(self, *names: str) -> dict[str, Any]:
        """Some attributes, or all, with their code. Only for a model that rlx has trained."""
        skipped = dict.fromkeys(self.data.keys() - set(names or self.data))
        try:
            with open(self.files.model, "rb") as file:
                data = load_from_zip_file(file, custom_objects=skipped, device="cpu")[0] or {}
        except ModuleNotFoundError as error:
            raise InputError(
                f"{self.files.model} needs the module {error.name}. Install it, or run rlx from "
                "the folder that holds it."
            ) from None
        return {name: value for name, value in data.items() if name not in skipped}

    def architecture(self, algo: AlgoConfig) -> tuple[type[Any], dict[str, Any]]:
        """The policy's class and its arguments. Classes are imported by the names that they had.

        `algo` names those that the archive holds as code, which is never run.
        """
        if self.files.source:
            own = self.unpickled("policy_class", "policy_kwargs")
            return own["policy_class"], own["policy_kwargs"]
        options = self.data.get("policy_kwargs", {})
        if not isinstance(options, dict):
            raise InputError(f"The policy_kwargs in {self.files.model} cannot be read as data.")
        options = {key: each for key, each in options.items() if not key.startswith("optimizer_")}
        named = algo.policy if "." in algo.policy or ":" in algo.policy else None
        return (
            self._imported(self.data.get("policy_class", Placeholder()), named, "algo.policy"),
            self._imported(options, algo.policy_kwargs, "algo.policy_kwargs"),
        )

    def algorithm(self, policy_class: type[Any]) -> Algorithm:
        """An algorithm whose stock class can hold a policy of this class."""
        for base in policy_class.__mro__:
            for entry in ALGORITHMS.values():
                if base in import_object(entry.stock_class, "algo").policy_aliases.values():
                    return entry
        raise InputError(f"The policy in {self.files.model} is of no algorithm that rlx has.")

    def space_misfits(self, observations: Space[Any], actions: Space[Any]) -> list[str]:
        """How the spaces that the model was trained on differ from these."""
        saved = self.data["observation_space"], self.data["action_space"]
        return space_misfits(saved, (observations, actions))

    def misfits(
        self, model: BaseAlgorithm, algo: AlgoConfig | None = None, *, by_activation: bool = True
    ) -> list[str]:
        """Why these weights would not act in `model` as they did: by space, or else by layer."""
        if found := self.space_misfits(model.observation_space, model.action_space):
            return found
        ours, theirs = (
            {name: f"{list(tensor.shape)}" for name, tensor in each.items()}
            for each in (model.policy.state_dict(), self.parameters["policy"])
        )
        if ours == theirs and by_activation:
            # An activation has no weights to tell it by.
            saved = self._build_policy(model, algo or AlgoConfig(name=""))
            ours, theirs = _activations(model.policy), _activations(saved)
        found = [
            f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
            for name in theirs | ours
            if ours.get(name) != theirs.get(name)
        ]
        more = len(found) - _MISFITS_SHOWN
        return found[:_MISFITS_SHOWN] + [f"and {more} more"] * (more > 0)

    def initialize(self, model: Any) -> None:
        """Give a new model these weights, statistics and state, but not their optimisers."""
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
        keys = {key: value for key, value in vars(model).items() if key in _KEYS_OF_A_RUN}
        self.load_algorithm_state(model)
        vars(model).update(keys)  # such as an ent_coef that the subclass had annealed

    def load_algorithm_state(self, model: Any) -> None:
        """Give a subclass the `state_dict` that was saved with these weights."""
        if self.files.algorithm_state and hasattr(model, "load_state_dict"):
            model.load_state_dict(loads(self.files.algorithm_state.read_bytes(), model.device))

    def _build_policy(self, model: BaseAlgorithm, algo: AlgoConfig) -> torch.nn.Module:
        policy_class, options = self.architecture(algo)
        if not hasattr(model, "n_delta"):
            options["lr_schedule"] = model.lr_schedule
        if self.data.get("use_sde"):
            options["use_sde"] = True
        with preserved_rng():
            return policy_class(model.observation_space, model.action_space, **options)

    def _imported(self, saved: Any, given: Any, key: str) -> Any:
        """A value with its torch modules' classes. `given` is what the user has for `key`."""
        if is_plain(saved):
            return saved
        if isinstance(saved, dict):
            own = given if isinstance(given, Mapping) else {}
            return {k: self._imported(v, own.get(k), f"{key}.{k}") for k, v in saved.items()}
        if given is not None:
            return import_object(given, key, "torch.nn") if isinstance(given, str) else given
        if isinstance(saved, list | tuple):
            return type(saved)(self._imported(each, None, key) for each in saved)
        if isinstance(saved, Placeholder) and type(saved).path == "functools.partial":
            function, arguments, keywords = self._imported(saved.state[:3], None, key)
            return functools.partial(function, *arguments, **keywords or {})
        found, name = _class_of(saved, f"{self.files.model} needs the class")
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
        raise InputError(
            f"{self.files.model} holds {name} as code, and rlx runs no code from an archive. Put "
            f"it in a module of its own, and add {key}=module.Name."
        )


def _class_of(saved: Any, purpose: str) -> tuple[Any, str]:
    """What a pickle names, if it can be imported, and the name."""
    if isinstance(saved, Reference):
        return import_object(saved.path, f"{purpose} {saved.path}"), saved.path
    if type(saved).__name__ == "_make_skeleton_class":
        # cloudpickle copies a class that the training script defined, which may be running now.
        name = saved.arguments[1]
        return getattr(sys.modules["__main__"], name, None), f"the class {name}"
    return None, "a function or an object"


def _in_todays_layout(
    options: dict[str, Any], weights: dict[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The arguments and weights of a policy from SB3 1.x, as those of an equal policy of today."""
    options = {key: each for key, each in options.items() if key not in ("device", "sde_net_arch")}
    if "action_net.weight" not in weights or "value_net.weight" not in weights:
        return options, weights
    match options.get("net_arch"):
        case [*shared, dict(heads)]:
            # [64, {"pi": [32], "vf": [32]}] meant one shared layer, and then one for each head.
            options["net_arch"] = {head: shared + heads.get(head, []) for head in ("pi", "vf")}
    # Each layer is a Linear and an activation.
    offset = 2 * sum(".shared_net." in name and name.endswith(".weight") for name in weights)
    moved = {}
    for name, tensor in weights.items():
        match name.split("."):
            case ["mlp_extractor", "shared_net", place, kind]:
                for head in "policy_net", "value_net":
                    moved[f"mlp_extractor.{head}.{place}.{kind}"] = tensor
            case ["mlp_extractor", head, place, kind] if offset:
                moved[f"mlp_extractor.{head}.{int(place) + offset}.{kind}"] = tensor
            case ["features_extractor", *_] if "pi_" + name not in weights:
                moved |= {prefix + name: tensor for prefix in _HEADS}
            case _:
                moved[name] = tensor
    # A state_dict also carries its layers' versions, which a renamed copy would lose.
    return options, weights if moved.keys() == weights.keys() else moved


def read_normalizer(files: PolicyFiles) -> VecNormalize | None:
    """The VecNormalize that goes with a model, if it has one. It wraps no environment."""
    return _rebuilt_normalizer(files.normalizer) if files.normalizer else None


def _rebuilt_normalizer(path: Path) -> VecNormalize:
    saved = read_statistics(path)
    kind = type(saved)
    found = _class_of(kind, f"{path} needs the class")[0]
    if not (isinstance(found, type) and issubclass(found, VecNormalize)):
        raise InputError(f"{path} holds a {kind.path}, which is no VecNormalize. Name another.")
    state = {name: each for name, each in saved.state.items() if is_plain(each)}
    for name in saved.state.keys() & {"obs_rms", "ret_rms"}:
        moments = saved.state[name]
        is_dict = isinstance(moments, dict)
        state[name] = {k: _moments(v) for k, v in moments.items()} if is_dict else _moments(moments)
    normalizer = found.__new__(found)
    normalizer.__setstate__(state)
    return normalizer


def _moments(saved: Placeholder) -> RunningMeanStd:
    moments = RunningMeanStd()
    vars(moments).update(saved.state)
    return moments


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
