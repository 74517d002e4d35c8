"""A policy that plays without learning."""

import pickle
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.arguments import stock_class
from rlx.config.hyperparameters import AlgoConfig, OffPolicyConfig
from rlx.envs.vector.base import Observation
from rlx.runs.folder import PolicyFolder


class Policy:
    """A trained model that acts on raw observations."""

    def __init__(self, model: BaseAlgorithm, normalizer: VecNormalize | None) -> None:
        self.model, self._normalizer = model, normalizer
        self._memory: Any = None

    @classmethod
    def load(cls, folder: PolicyFolder, algo: AlgoConfig) -> "Policy":
        no_buffer: dict[str, Any] = {
            "buffer_size": 1,
            "replay_buffer_class": None,
            "replay_buffer_kwargs": {},
        }
        replacements = no_buffer if isinstance(algo, OffPolicyConfig) else {}
        with open(folder.model, "rb") as file:
            model = stock_class(algo).load(file, device="cpu", custom_objects=replacements)
        has_statistics = folder.normalizer.exists()
        return cls(model, pickle.loads(folder.normalizer.read_bytes()) if has_statistics else None)

    def begin(self, count: int) -> None:
        """Get ready for `count` environments."""
        self._memory = None
        if self.model.use_sde:
            self.model.policy.reset_noise(count)  # type: ignore[operator]

    def act(self, observations: Observation, starts: np.ndarray, deterministic: bool) -> np.ndarray:
        """`starts` marks new episodes, at which a recurrent policy forgets the old ones."""
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        actions, self._memory = self.model.predict(
            observations, self._memory, starts, deterministic
        )
        return actions
