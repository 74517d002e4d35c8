"""A policy that acts without learning."""

import dataclasses
import logging
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.arguments import algorithm_class, constructor_arguments
from rlx.algorithms.host_memory import HOST, loads
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.saved_model import SavedModel, space_misfits
from rlx.algorithms.state import restore_weights
from rlx.config.algorithms import Algorithm, algorithm_of
from rlx.config.hyperparameters import AlgoConfig
from rlx.envs.spaces.adaptation import RECIPE_ATTRIBUTE, Adaptation
from rlx.envs.state import observation_statistics
from rlx.envs.vec_env import SpacesVecEnv
from rlx.envs.vector.base import Call, Observation
from rlx.errors import InputError
from rlx.runs.folder import PolicyFolder
from rlx.system.imports import import_object

_NO_BUFFER: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "optimize_memory_usage": False,
}

log = logging.getLogger(__name__)


class _Environments(Protocol):
    def call(self, envs: range, call: Call) -> list[Any]: ...

    def reset(self, seeds: dict[int, int]) -> dict[int, Observation]: ...


class Stages(NamedTuple):
    """What `predict` does around the network, in order. None is a stage that it does not have."""

    wrapper_statistics: tuple[np.ndarray, np.ndarray] | None
    adaptation: Adaptation | None
    normalizer: VecNormalize | None
    algorithm: Algorithm


class Policy:
    """A trained model that acts on raw observations. `model` is the SB3 model itself."""

    def __init__(
        self,
        model: BaseAlgorithm,
        normalizer: VecNormalize | None,
        algorithm: Algorithm,
        env_state: bytes | None,
    ) -> None:
        self.model: Any = model
        self._normalizer, self._algorithm = normalizer, algorithm
        self._env_state = env_state
        self._wrapper_statistics: tuple[np.ndarray, np.ndarray] | None = None
        self._state: Any = None
        recipe = getattr(model, RECIPE_ATTRIBUTE, None)
        self._adaptation = Adaptation(**recipe) if recipe else None

    @classmethod
    def load(cls, saved: SavedModel, algo: AlgoConfig | None) -> "Policy":
        """Load a model onto the CPU. Without `algo`, its policy's class tells the algorithm."""
        algorithm = algorithm_of(algo) if algo else saved.algorithm()
        with preserved_rng():
            if algo and algo._target_:
                model = _rebuild_subclass(saved, algo)
            else:
                stock = import_object(algorithm.stock_class, "algo")
                replacements = _NO_BUFFER if issubclass(stock, OffPolicyAlgorithm) else {}
                with open(saved.files.model, "rb") as file:
                    model = stock.load(file, device="cpu", custom_objects=replacements)
        return cls(model, saved.normalizer, algorithm, saved.files.read_env_state())

    def take_over_normalization(self) -> None:
        """Have `predict` do what NormalizeObservation did, for a caller without its statistics."""
        try:
            self._wrapper_statistics = observation_statistics(self._env_state)
        except LookupError:
            warnings.warn(
                "This policy was trained under NormalizeObservation and further wrappers, and "
                "expects their output. The statistics are in the run's env_state.pkl.",
                stacklevel=3,
            )

    def stages(self) -> Stages:
        """What `predict` does around the network, which an export has to do too."""
        return Stages(self._wrapper_statistics, self._adaptation, self._normalizer, self._algorithm)

    def predict(
        self,
        observation: Observation,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, Any]:
        """The action for a raw observation, or for a stack of them, and a recurrent state.

        The arguments are those of SB3's `predict`. Only a maskable policy takes `action_masks`.
        """
        if self._algorithm.masked and action_masks is None:
            warnings.warn(
                "Without action_masks=, a maskable policy may choose an illegal action.",
                stacklevel=2,
            )
        if self._wrapper_statistics is not None:
            mean, spread = self._wrapper_statistics
            observation = np.asarray((observation - mean) / spread, np.float32)
        if self._adaptation is None:
            return self._predict(observation, state, episode_start, deterministic, action_masks)
        adapted = self._adaptation.observation(observation)
        action, state = self._predict(adapted, state, episode_start, deterministic, action_masks)
        return self._adaptation.action(action), state

    def _predict(
        self, observation: Observation, state: Any, starts: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, Any]:
        """In the model's own spaces."""
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        keywords = {} if masks is None else {"action_masks": masks}
        return self.model.predict(
            observation, state=state, episode_start=starts, deterministic=deterministic, **keywords
        )

    def begin(
        self,
        envs: _Environments,
        spaces: Sequence[Space[Any]],
        seeds: dict[int, int],
        *,
        is_variant: bool = False,
    ) -> dict[int, Observation]:
        """Put environments in the state that training left, and start their episodes.

        A variant gets only the wrappers' state, since the environment's own could undo its change.
        """
        trained_on = self.model.observation_space, self.model.action_space
        if misfits := space_misfits(trained_on, spaces):
            raise InputError(
                f"The policy no longer fits the environment: {'; '.join(misfits)}. "
                "Put the environment back as it was in training."
            )
        self._state = None
        if self.model.use_sde:
            self.model.policy.reset_noise(len(seeds))
        if self._env_state:
            # As in a resume, since load_state_dict may need what a reset sets up.
            envs.reset(seeds)
        loading = Call(
            "load_state", "", (self._env_state,), {"frozen": True, "only_wrappers": is_variant}
        )
        for name in envs.call(range(len(seeds)), loading)[0] or []:
            log.warning(
                "The policy was saved without the statistics of %s, so it sees other "
                "observations than in training, and may score far lower.",
                name,
            )
        return envs.reset(seeds)

    def act(
        self,
        envs: _Environments,
        observations: Observation,
        starts: np.ndarray,
        deterministic: bool,
    ) -> np.ndarray:
        """The next actions in `envs`. `starts` marks new episodes, for a recurrent policy."""
        masks = None
        if self._algorithm.masked:
            masks = np.stack(envs.call(range(len(starts)), Call("method", "action_masks")))
        actions, self._state = self._predict(
            observations, self._state, starts, deterministic, masks
        )
        return actions


def _rebuild_subclass(saved: SavedModel, algo: AlgoConfig) -> BaseAlgorithm:
    """SB3's `load` would call the subclass with no environment and none of its own arguments."""
    small = {key: value for key, value in _NO_BUFFER.items() if hasattr(algo, key)}
    env = SpacesVecEnv(
        saved.data["n_envs"], saved.data["observation_space"], saved.data["action_space"]
    )
    arguments = constructor_arguments(dataclasses.replace(algo, **small), env)
    with warnings.catch_warnings(action="ignore"):
        model = algorithm_class(algo)(env=env, device=torch.device("cpu"), **arguments)
    vars(model).update(saved.data)
    restore_weights(model, {"parameters": saved.parameters, "variables": saved.variables})
    own_state = PolicyFolder(saved.files.model.parent).algorithm_state
    if own_state.exists() and hasattr(model, "load_state_dict"):
        model.load_state_dict(loads(own_state.read_bytes(), HOST))
    return model
