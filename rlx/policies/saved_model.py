"""Read a model that SB3 has saved, whoever trained it, and rebuild it as a `Policy`."""

import dataclasses
import functools
import pickle
import sys
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.building import construct
from rlx.algorithms.host_memory import HOST, loads
from rlx.algorithms.policy import Policy
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.inference import build_for_inference, no_replay_buffer
from rlx.algorithms.sb3.weights import Weights, adopt_policy_weights, restore_weights
from rlx.config.algorithms import (
    ALGORITHMS,
    AlgoConfig,
    Algorithm,
    OffPolicyConfig,
    algorithm_of,
    is_policy_path,
)
from rlx.envs.vec_env import SpacesVecEnv
from rlx.errors import InputError
from rlx.policies.files import PolicyFiles
from rlx.policies.normalizer import read_normalizer
from rlx.runs.archive import Placeholder, Reference, is_plain, read_attributes
from rlx.system.user_code import import_object

_HYPERPARAMETERS = {
    name for algorithm in ALGORITHMS.values() for name in algorithm.config.__dataclass_fields__
}

StateDict = dict[str, torch.Tensor]


class TrainedWith(NamedTuple):
    """What rlx recorded of a model's training. Both are empty for a model from plain SB3."""

    env_keys: dict[str, Any]
    subclass: str | None  # the import path of the user's own algorithm


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model.zip, and the normaliser that goes with it.

    Reading one runs none of its pickled code: `attributes` has placeholders in place of that.
    """

    files: PolicyFiles
    attributes: dict[str, Any]
    weights: Weights
    normalizer: VecNormalize | None

    @classmethod
    def read(cls, files: PolicyFiles) -> "SavedModel":
        """Read the files. Raises InputError if they are not what SB3 saves."""
        attributes = read_attributes(files.model)
        try:
            with open(files.model, "rb") as file:
                _, saved, variables = load_from_zip_file(file, load_data=False, device=HOST)
        except (pickle.UnpicklingError, zipfile.BadZipFile, ValueError, RuntimeError, EOFError):
            saved, variables = {}, {}
        parameters: dict[str, Any] = dict(saved)
        if "policy" not in parameters:
            raise InputError(
                f"{files.model} holds no weights that torch can read. Name an undamaged archive "
                "that SB3's save() wrote."
            )
        if isinstance(attributes.get("policy_kwargs"), dict):
            attributes["policy_kwargs"], parameters["policy"] = _upgrade_from_sb3_1(
                attributes["policy_kwargs"], parameters["policy"]
            )
        normalizer = read_normalizer(files.normalizer) if files.normalizer else None
        weights = {"parameters": parameters, "variables": variables or {}}
        return cls(files, attributes, weights, normalizer)

    @property
    def spaces(self) -> tuple[Space, Space]:
        """The observation space and the action space of the network."""
        return self.attributes["observation_space"], self.attributes["action_space"]

    @functools.cached_property
    def trained_with(self) -> TrainedWith:
        """The `env` keys and the subclass that trained the model."""
        if self.files.source_run:
            config = self.files.source_run.record.config
            return TrainedWith(config["env"], config["algo"].get("_target_"))
        recorded = self.attributes.get("trained_with", {})
        return TrainedWith(recorded.get("env", {}), recorded.get("subclass"))

    def to_policy(self, algo: AlgoConfig) -> Policy:
        """Rebuild the model on the CPU.

        For a model from a run, `algo` is the run's own. For a plain archive, the network's class
        tells the algorithm, and `algo` only names the classes that the archive holds as code.
        """
        with preserved_rng(), warnings.catch_warnings(action="ignore"):
            if self.files.source and algo._target_:
                algorithm, model = algorithm_of(algo), self._rebuild_subclass(algo)
            else:
                algorithm, model = self._rebuild_stock(algo)
        return Policy(model, self.normalizer, algorithm, self.files.read_env_state())

    def load_network(self, model: BaseAlgorithm) -> None:
        """Load the weights of the policy's network into a model, and nothing else."""
        model.policy.load_state_dict(self.weights["parameters"]["policy"])
        adopt_policy_weights(model)

    def initialize(self, model: BaseAlgorithm) -> None:
        """Start a new model from these weights, statistics and state. Its optimisers stay fresh."""
        self.load_network(model)
        # A learnt entropy coefficient belongs to the policy that it was learnt with.
        log_ent_coef = getattr(model, "log_ent_coef", None)
        saved_log_ent_coef = self.weights["variables"].get("log_ent_coef")
        if log_ent_coef is not None and saved_log_ent_coef is not None:
            log_ent_coef.data.copy_(saved_log_ent_coef)
        if self.normalizer and (normalizer := model.get_vec_normalize_env()):
            normalizer.ret_rms = self.normalizer.ret_rms
            if normalizer.norm_obs:
                normalizer.obs_rms = self.normalizer.obs_rms
        # The new run's keys win over the saved state, such as an ent_coef that was annealed.
        own_keys = {name: value for name, value in vars(model).items() if name in _HYPERPARAMETERS}
        self._load_algorithm_state(model)
        vars(model).update(own_keys)

    def architecture(self, algo: AlgoConfig) -> tuple[type[Any], dict[str, Any]]:
        """Return the network's class and arguments.

        The classes of a plain archive are imported by their saved names. `algo` names those that
        the archive holds as code, since that code is never run.
        """
        if self.files.source:
            saved = self._unpickle_with_code("policy_class", "policy_kwargs")
            return saved["policy_class"], saved["policy_kwargs"]
        kwargs = self.attributes.get("policy_kwargs", {})
        if not isinstance(kwargs, dict):
            raise InputError(f"The policy_kwargs in {self.files.model} cannot be read as data.")
        kwargs = {key: value for key, value in kwargs.items() if not key.startswith("optimizer_")}
        saved_class = self.attributes.get("policy_class", Placeholder())
        given_class = algo.policy if is_policy_path(algo.policy) else None
        return (
            self._import_classes(saved_class, given_class, "algo.policy"),
            self._import_classes(kwargs, algo.policy_kwargs, "algo.policy_kwargs"),
        )

    def _rebuild_stock(self, algo: AlgoConfig) -> tuple[Algorithm, BaseAlgorithm]:
        policy_class, policy_kwargs = self.architecture(algo)
        algorithm = algorithm_of(algo) if self.files.source else self._algorithm_for(policy_class)
        stock_class = import_object(algorithm.stock_class, "algo")
        attributes = {name: value for name, value in self.attributes.items() if is_plain(value)}
        attributes["policy_kwargs"] = policy_kwargs
        try:
            model = build_for_inference(stock_class, policy_class, attributes)
            if self.files.source:
                restore_weights(model, self.weights)
            else:
                self.load_network(model)
        except (TypeError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"The weights in {self.files.model} do not fit {policy_class.__name__} as it is "
                f"now: {cause} Put the class back as it was in training."
            ) from None
        return algorithm, model

    def _rebuild_subclass(self, algo: AlgoConfig) -> BaseAlgorithm:
        # SB3's `load` would call the subclass with no environment and none of its own arguments.
        no_buffer = no_replay_buffer() if isinstance(algo, OffPolicyConfig) else {}
        env = SpacesVecEnv(self.attributes["n_envs"], *self.spaces)
        model = construct(dataclasses.replace(algo, **no_buffer), env, seed=None, device=HOST)
        vars(model).update(self._unpickle_with_code(*self.attributes))
        restore_weights(model, self.weights)
        self._load_algorithm_state(model)
        return model

    def _load_algorithm_state(self, model: BaseAlgorithm) -> None:
        """Give a subclass the `state_dict` that was saved with these weights."""
        if self.files.algorithm_state and hasattr(model, "load_state_dict"):
            model.load_state_dict(loads(self.files.algorithm_state.read_bytes(), model.device))

    def _algorithm_for(self, policy_class: type[Any]) -> Algorithm:
        """Return an algorithm whose stock class can hold a network of this class."""
        for base in policy_class.__mro__:
            for algorithm in ALGORITHMS.values():
                if base in import_object(algorithm.stock_class, "algo").policy_aliases.values():
                    return algorithm
        raise InputError(f"The policy in {self.files.model} is of no algorithm that rlx has.")

    def _unpickle_with_code(self, *names: str) -> dict[str, Any]:
        """Unpickle some attributes in full. This runs code, so it is only for a run's own model."""
        skipped = dict.fromkeys(self.attributes.keys() - set(names))
        try:
            with open(self.files.model, "rb") as file:
                attributes = load_from_zip_file(file, custom_objects=skipped, device=HOST)[0] or {}
        except ModuleNotFoundError as error:
            raise InputError(
                f"{self.files.model} needs the module {error.name}. Install it, or run rlx from "
                "the folder that holds it."
            ) from None
        return {name: value for name, value in attributes.items() if name not in skipped}

    def _import_classes(self, saved: Any, given: Any, key: str) -> Any:
        """Replace the placeholders in a saved value with the torch modules that they stand for.

        `given` is the user's value for the configuration key `key`. It wins over a placeholder.
        """
        if is_plain(saved):
            return saved
        if isinstance(saved, dict):
            given = given if isinstance(given, Mapping) else {}
            return {
                name: self._import_classes(value, given.get(name), f"{key}.{name}")
                for name, value in saved.items()
            }
        if given is not None:
            return import_object(given, key, "torch.nn") if isinstance(given, str) else given
        if isinstance(saved, list | tuple):
            return type(saved)(self._import_classes(item, None, key) for item in saved)
        if isinstance(saved, Placeholder) and type(saved).path == "functools.partial":
            function, arguments, keywords = self._import_classes(saved.state[:3], None, key)
            return functools.partial(function, *arguments, **keywords or {})
        return self._import_module_class(saved, key)

    def _import_module_class(self, saved: Reference | Placeholder, key: str) -> type:
        cls, description = None, "a function or an object"
        if isinstance(saved, Reference):
            cls = import_object(saved.path, f"{self.files.model} needs the class {saved.path}")
            description = saved.path
        elif type(saved).__name__ == "_make_skeleton_class":
            # cloudpickle copies a class of the training script. That script may be running now.
            name = saved.arguments[1]
            cls, description = getattr(sys.modules["__main__"], name, None), f"the class {name}"
        if isinstance(cls, type) and issubclass(cls, torch.nn.Module):
            return cls
        raise InputError(
            f"{self.files.model} holds {description} as code, and rlx runs no code from an "
            f"archive. Put it in a module of its own, and add {key}=module.Name."
        )


def _upgrade_from_sb3_1(
    policy_kwargs: dict[str, Any], weights: StateDict
) -> tuple[dict[str, Any], StateDict]:
    """Convert the arguments and weights of an SB3 1.x network to those of an equal one of today.

    A newer network comes back unchanged.
    """
    removed = "device", "sde_net_arch"
    policy_kwargs = {key: value for key, value in policy_kwargs.items() if key not in removed}
    is_actor_critic = "action_net.weight" in weights and "value_net.weight" in weights
    if not is_actor_critic:
        return policy_kwargs, weights
    match policy_kwargs.get("net_arch"):
        case [*shared, dict(heads)]:
            # [64, {"pi": [32], "vf": [32]}] meant one shared layer, and then one for each head.
            policy_kwargs["net_arch"] = {key: shared + heads.get(key, []) for key in ("pi", "vf")}
    # Each head gets a copy of the shared layers. A layer is two modules: a Linear, an activation.
    offset = 2 * sum(".shared_net." in name and name.endswith(".weight") for name in weights)
    renamed = {}
    for name, tensor in weights.items():
        match name.split("."):
            case ["mlp_extractor", "shared_net", index, kind]:
                for head in "policy_net", "value_net":
                    renamed[f"mlp_extractor.{head}.{index}.{kind}"] = tensor
            case ["mlp_extractor", head, index, kind] if offset:
                renamed[f"mlp_extractor.{head}.{int(index) + offset}.{kind}"] = tensor
            case ["features_extractor", *_] if f"pi_{name}" not in weights:
                # Since SB3 1.7 the features extractor is listed under three names.
                renamed |= {prefix + name: tensor for prefix in ("", "pi_", "vf_")}
            case _:
                renamed[name] = tensor
    # A state_dict also carries its layers' versions, which a copy would lose.
    return policy_kwargs, weights if renamed.keys() == weights.keys() else renamed
