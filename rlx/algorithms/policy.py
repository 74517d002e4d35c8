"""A policy: all that maps a raw observation to the action that the environment receives."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.building import construct
from rlx.algorithms.host_memory import HOST
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.saved_model import SavedModel, space_misfits
from rlx.algorithms.state import adopt_policy_weights, restore_weights
from rlx.config.algorithms import Algorithm, algorithm_of
from rlx.config.hyperparameters import AlgoConfig
from rlx.envs.spaces.adaptation import RECIPE_ATTRIBUTE, Adaptation
from rlx.envs.vec_env import SpacesVecEnv
from rlx.envs.vector.base import Call, Observation
from rlx.envs.wrapper_functions import WrapperSplit, fits
from rlx.errors import InputError
from rlx.runs.archive import is_plain
from rlx.system.imports import import_object

_NO_BUFFER: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "optimize_memory_usage": False,
}


class _Environments(Protocol):
    def call(self, envs: range, call: Call) -> list[Any]: ...

    def reset(self, seeds: dict[int, int]) -> dict[int, Observation]: ...


class Policy:
    """A trained model that acts on raw observations. `model` is the SB3 model itself.

    An observation passes through `wrappers`, `adaptation` and `normalizer` to the network, and the
    action goes back through `adaptation` and `wrappers`. rlx's own environments have the first two
    built in, so `begin` and `act`, which play in those, start at the normaliser.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        normalizer: VecNormalize | None,
        algorithm: Algorithm,
        env_state: bytes | None,
    ) -> None:
        self.model: Any = model
        self.algorithm, self.env_state = algorithm, env_state
        self.normalizer = normalizer if normalizer and normalizer.norm_obs else None
        self.frame_ages = frame_ages(self.normalizer, model.observation_space)
        recipe = getattr(model, RECIPE_ATTRIBUTE, None)
        self.adaptation = Adaptation(**recipe) if recipe else None
        self.wrappers = WrapperSplit()
        self._state: Any = None
        self._episode_steps = np.zeros(0, dtype=int)

    @classmethod
    def load(cls, saved: SavedModel, algo: AlgoConfig) -> "Policy":
        """Load a model onto the CPU.

        `algo` is what trained it, if it lies in a run. Otherwise its policy's class tells the
        algorithm, and `algo` only names classes that the archive holds as code.
        """
        with preserved_rng(), warnings.catch_warnings(action="ignore"):
            if saved.files.source and algo._target_:
                algorithm, model = algorithm_of(algo), _rebuild_subclass(saved, algo)
            else:
                architecture = saved.architecture(algo)
                is_known = saved.files.source is not None
                algorithm = algorithm_of(algo) if is_known else saved.algorithm(architecture[0])
                model = _rebuild_stock(saved, algorithm, *architecture)
        return cls(model, saved.normalizer, algorithm, saved.files.read_env_state())

    @property
    def outside(self) -> list[str]:
        """What has to be done to the raw environment before the policy fits it."""
        return self.wrappers.outside

    def wrap(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """A raw environment under the wrappers that are `outside`, as training left them."""
        return self.wrappers.wrap(env)

    def predict(
        self,
        observation: Observation,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        episode_step: np.ndarray | None = None,
    ) -> tuple[Any, Any]:
        """The action for a raw observation, or for a stack of them, and a recurrent state.

        The arguments are those of SB3's `predict`. Only a maskable policy takes `action_masks`, and
        only one with `frame_ages` takes `episode_step`, the steps since the reset.
        """
        if self.algorithm.masked and action_masks is None:
            raise InputError(
                "A maskable policy needs to know the legal actions. Pass "
                "action_masks=env.get_wrapper_attr('action_masks')()."
            )
        observation = self._through_wrappers(observation)
        if self.adaptation:
            observation = self.adaptation.observation(observation)
        action, state = self._predict(
            observation, state, episode_start, deterministic, action_masks, episode_step
        )
        if self.adaptation:
            action = self.adaptation.action(action)
        for conversion in self.wrappers.actions:
            action = conversion(action)
        return action, state

    def _through_wrappers(self, observation: Observation) -> Observation:
        conversions = self.wrappers.observations
        if conversions and fits(observation, conversions[0].source):
            for conversion in conversions:
                observation = conversion(observation)
        elif self.outside and not self._takes(observation):
            raise InputError(
                "The observation has not been through what stays outside this policy: "
                f"{'; '.join(self.outside)}. policy.wrap(env) adds that to a Gymnasium environment."
            )
        return observation

    def _takes(self, observation: Observation) -> bool:
        if self.adaptation:
            return fits(observation, self.adaptation.recipe["observation_space"])
        try:
            self.model.policy.obs_to_tensor(observation)
        except (ValueError, AssertionError, LookupError, TypeError):
            return False
        return True

    def _predict(
        self,
        observation: Observation,
        state: Any,
        starts: np.ndarray | None,
        deterministic: bool,
        masks: np.ndarray | None,
        steps: np.ndarray | None,
    ) -> tuple[np.ndarray, Any]:
        """In the model's own spaces."""
        if self.normalizer:
            observation = self.normalizer.normalize_obs(observation)
        if self.frame_ages and steps is not None:
            parts = observation if isinstance(observation, dict) else {"": observation}
            for key, ages in self.frame_ages.items():
                ages = np.broadcast_to(ages, parts[key].shape)
                parts[key][np.greater(ages.T, steps).T] = 0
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
        self._state, self._episode_steps = None, np.zeros(len(seeds), dtype=int)
        if self.model.use_sde:
            self.model.policy.reset_noise(len(seeds))
        if self.env_state:
            # As in a resume, since load_state_dict may need what a reset sets up.
            envs.reset(seeds)
        loading = Call(
            "load_state", "", (self.env_state,), {"frozen": True, "only_wrappers": is_variant}
        )
        for name in envs.call(range(len(seeds)), loading)[0] or []:
            raise lacking_statistics(name)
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
        if self.algorithm.masked:
            masks = np.stack(envs.call(range(len(starts)), Call("method", "action_masks")))
        self._episode_steps = np.where(starts, 0, self._episode_steps + 1)
        actions, self._state = self._predict(
            observations, self._state, starts, deterministic, masks, self._episode_steps
        )
        return actions


def lacking_statistics(wrapper: str) -> InputError:
    """The error for a normalising wrapper whose statistics were not saved with the policy."""
    return InputError(
        f"The environment has {wrapper}, and the policy was saved without its statistics. Name the "
        "run that the policy comes from, with its env_state.pkl, or leave the wrapper out."
    )


def frame_ages(normalizer: VecNormalize | None, space: Space[Any]) -> dict[str, np.ndarray]:
    """Where frames were stacked after normalising, as RL Zoo does: how many steps old each number
    of an observation is. Frames from before the reset were zeros to the network.

    This repeats the normaliser's statistics for each frame.
    """
    moments: Any = normalizer.obs_rms if normalizer else {}
    parts = dict(space) if isinstance(space, spaces.Dict) else {"": space}
    ages = {}
    for key, each in (moments if isinstance(moments, dict) else {"": moments}).items():
        frame, shape = each.mean.shape, parts[key].shape if key in parts else None
        if frame == shape:
            continue
        is_alike = shape is not None and len(shape) == len(frame)
        repeats: Any = np.array(shape) // frame if is_alike else np.zeros(len(frame))
        if np.count_nonzero(repeats != 1) != 1 or tuple(repeats * frame) != shape:
            raise InputError(
                f"The normaliser's statistics do not fit {space}, which the model observes. "
                f"Name the model's own with vecnormalize=FILE."
            )
        each.mean, each.var = np.tile(each.mean, repeats), np.tile(each.var, repeats)
        oldest_first = np.arange(repeats.max())[::-1].reshape(repeats)
        ages[key] = np.kron(oldest_first, np.ones(frame, dtype=int))
    return ages


def _rebuild_stock(
    saved: SavedModel, algorithm: Algorithm, policy_class: type[Any], options: dict[str, Any]
) -> BaseAlgorithm:
    """What SB3's `load` does, without the schedules, noise and buffers of training."""
    stock = import_object(algorithm.stock_class, "algo")
    model = stock(policy=policy_class, env=None, device=HOST, _init_setup_model=False)
    attributes = {name: value for name, value in saved.data.items() if is_plain(value)}
    attributes |= {"policy_kwargs": options, "device": HOST, "env": None, "verbose": 0}
    vars(model).update(attributes, **_NO_BUFFER if issubclass(stock, OffPolicyAlgorithm) else {})
    if hasattr(model, "train_freq"):
        model.train_freq = 1  # SB3 has written it in several ways
    try:
        model._setup_model()
        if saved.files.source:
            restore_weights(model, {"parameters": saved.parameters, "variables": saved.variables})
        else:
            model.policy.load_state_dict(saved.parameters["policy"])
            adopt_policy_weights(model)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The weights in {saved.files.model} do not fit {policy_class.__name__} as it is now: "
            f"{' '.join(str(error).split())[:300]} Put the class back as it was in training."
        ) from None
    return model


def _rebuild_subclass(saved: SavedModel, algo: AlgoConfig) -> BaseAlgorithm:
    """SB3's `load` would call the subclass with no environment and none of its own arguments."""
    small = {key: value for key, value in _NO_BUFFER.items() if hasattr(algo, key)}
    env = SpacesVecEnv(
        saved.data["n_envs"], saved.data["observation_space"], saved.data["action_space"]
    )
    model = construct(dataclasses.replace(algo, **small), env, seed=None, device=HOST)
    vars(model).update(saved.unpickled())
    restore_weights(model, {"parameters": saved.parameters, "variables": saved.variables})
    saved.load_algorithm_state(model)
    return model
