"""A policy: all that maps a raw observation to the action that the environment receives."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.sb3.recurrent_masks import predict_with_masks, uses_masks
from rlx.config.algorithms import Algorithm
from rlx.envs.adaptation import RECIPE_ATTRIBUTE, Adaptation
from rlx.envs.vector.base import Observation, VectorEnv
from rlx.envs.wrapper_functions import WrapperSplit, fits
from rlx.errors import InputError

RecurrentState = tuple[np.ndarray, ...] | None


class Policy:
    """A trained model, with everything that lies between it and the environment.

    An observation passes through `wrappers`, `adaptation` and `normalizer` to the network, and the
    action goes back through `adaptation` and `wrappers`. `predict` takes that whole path. rlx's
    own environments have the wrappers and the adaptation built in, so `act`, which plays in those
    environments, starts at the normaliser.

    Attributes:
        model: The SB3 model.
        env_state: The pickled state of the training environment and its wrappers, if it has any.
        frame_ages: See the function `frame_ages`. It is empty for all models that rlx trains.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        normalizer: VecNormalize | None,
        algorithm: Algorithm,
        env_state: bytes | None,
    ) -> None:
        self.model = model
        # Of a lone archive, only the model itself can say that it is a recurrent one with masks.
        is_masked = algorithm.masked or uses_masks(model)
        self.algorithm = dataclasses.replace(algorithm, masked=is_masked)
        self.env_state = env_state
        self.normalizer = normalizer if normalizer and normalizer.norm_obs else None
        self.frame_ages: dict[str, np.ndarray] = {}
        if self.normalizer:
            self.frame_ages = frame_ages(self.normalizer, model.observation_space)
            _repeat_statistics_for_each_frame(self.normalizer, self.frame_ages)
        recipe = getattr(model, RECIPE_ATTRIBUTE, None)
        self.adaptation = Adaptation(**recipe) if recipe else None
        self.wrappers = WrapperSplit()
        self._recurrent_state: RecurrentState = None
        self._episode_steps = np.zeros(0, dtype=int)

    @property
    def outside(self) -> list[str]:
        """The wrappers that the caller must apply to the raw environment, in words."""
        return self.wrappers.outside

    def wrap(self, env: gym.Env) -> gym.Env:
        """Add the wrappers that are `outside` to a raw environment, as training left them."""
        return self.wrappers.wrap(env)

    def predict(
        self,
        observation: Observation,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        episode_step: np.ndarray | None = None,
    ) -> tuple[Any, RecurrentState]:
        """Return the action for a raw observation, or for a batch, and the next recurrent state.

        The arguments are those of SB3's `predict`. A maskable policy needs `action_masks`. A policy
        with `frame_ages` takes `episode_step`, the number of steps since the reset.
        """
        if self.algorithm.masked and action_masks is None:
            raise InputError(
                "A maskable policy needs to know the legal actions. Pass "
                "action_masks=env.get_wrapper_attr('action_masks')()."
            )
        observation = self._apply_wrappers(observation)
        if self.adaptation:
            observation = self.adaptation.observation(observation)
        action, state = self._normalize_and_predict(
            observation, state, episode_start, deterministic, action_masks, episode_step
        )
        if self.adaptation:
            action = self.adaptation.action(action)
        for conversion in self.wrappers.actions:
            action = conversion(action)
        return action, state

    def reset_envs(
        self, envs: VectorEnv, seeds: Sequence[int], *, is_variant: bool = False
    ) -> Observation:
        """Put `envs` in the state that training left, reset them, and return their observations.

        A variant is an environment that the user has changed on purpose. It gets only the state of
        the wrappers, since the environment's own state could undo the change.
        """
        trained_on = self.model.observation_space, self.model.action_space
        if mismatches := space_mismatches(trained_on, (envs.observation_space, envs.action_space)):
            raise InputError(
                f"The policy no longer fits the environment: {'; '.join(mismatches)}. "
                "Put the environment back as it was in training."
            )
        self._recurrent_state = None
        self._episode_steps = np.zeros(envs.num_envs, dtype=int)
        if self.model.use_sde:
            self.model.policy.reset_noise(envs.num_envs)  # type: ignore[operator]
        if self.env_state:
            envs.reset(envs.indices, seeds)  # load_state_dict may need what a reset sets up
        without_statistics = envs.load_state(
            envs.indices, self.env_state, frozen=True, only_wrappers=is_variant
        )[0]
        if without_statistics:
            raise missing_statistics_error(without_statistics[0])
        return envs.reset(envs.indices, seeds)

    def act(
        self,
        envs: VectorEnv,
        observations: Observation,
        episode_starts: np.ndarray,
        deterministic: bool,
    ) -> np.ndarray:
        """Return the next actions in `envs`. `episode_starts` marks those that were just reset."""
        masks = None
        if self.algorithm.masked:
            masks = np.stack(envs.env_method(envs.indices, "action_masks"))
        self._episode_steps = np.where(episode_starts, 0, self._episode_steps + 1)
        actions, self._recurrent_state = self._normalize_and_predict(
            observations,
            self._recurrent_state,
            episode_starts,
            deterministic,
            masks,
            self._episode_steps,
        )
        return actions

    def _apply_wrappers(self, observation: Observation) -> Observation:
        conversions = self.wrappers.observations
        if conversions and fits(observation, conversions[0].source):
            for conversion in conversions:
                observation = conversion(observation)
        elif self.outside and not self._accepts(observation):
            raise InputError(
                "The observation has not been through what stays outside this policy: "
                f"{'; '.join(self.outside)}. policy.wrap(env) adds that to a Gymnasium environment."
            )
        return observation

    def _accepts(self, observation: Observation) -> bool:
        """Return whether an observation has the shape that the wrappers gave it in training."""
        if self.adaptation:
            return fits(observation, self.adaptation.recipe["observation_space"])
        try:
            self.model.policy.obs_to_tensor(observation)
        except (ValueError, AssertionError, LookupError, TypeError):
            return False
        return True

    def _normalize_and_predict(
        self,
        observation: Observation,
        state: RecurrentState,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: np.ndarray | None,
        episode_step: np.ndarray | None,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Predict in the model's own spaces."""
        if self.normalizer:
            observation = self.normalizer.normalize_obs(observation)
        if episode_step is not None:
            for key, ages in self.frame_ages.items():
                frames = by_key(observation)[key]
                is_before_reset = np.greater(np.broadcast_to(ages, frames.shape).T, episode_step).T
                frames[is_before_reset] = 0
        masks = {} if action_masks is None else {"action_masks": action_masks}
        predict: Any = self.model.predict
        if uses_masks(self.model):
            predict = partial(predict_with_masks, self.model)
        return predict(
            observation,
            state=state,
            episode_start=episode_start,
            deterministic=deterministic,
            **masks,
        )


def by_key(value: Any) -> Mapping[str, Any]:
    """Return the parts of a Dict space, or of its observation or statistics, by their keys.

    Anything else is a single part under the key "", so that one loop serves both cases.
    """
    return value if isinstance(value, Mapping) else {"": value}


def missing_statistics_error(wrapper: str) -> InputError:
    """Return the error for a normalising wrapper whose statistics the policy does not have."""
    return InputError(
        f"The environment has {wrapper}, and the policy was saved without its statistics. Name the "
        "run that the policy comes from, with its env_state.pkl, or leave the wrapper out."
    )


def space_mismatches(trained_on: Sequence[Space], current: Sequence[Space]) -> list[str]:
    """Describe how an environment's observation and action spaces differ from a model's."""
    return [
        f"its {name} space is {saved}, and the environment's is {space}"
        for name, saved, space in zip(("observation", "action"), trained_on, current, strict=True)
        if not (saved == space if name == "action" else _have_same_shape(saved, space))
    ]


def _have_same_shape(saved: Space, space: Space) -> bool:
    """Compare two observation spaces, ignoring their bounds."""
    if isinstance(saved, spaces.Dict) and isinstance(space, spaces.Dict):
        has_same_keys = saved.keys() == space.keys()
        return has_same_keys and all(_have_same_shape(saved[key], space[key]) for key in saved)
    if isinstance(saved, spaces.Box) and isinstance(space, spaces.Box):
        # SB3 moves the channels of an image to the front.
        channels_first = space.shape[-1:] + space.shape[:-1] if len(space.shape) == 3 else None
        return saved.shape in (space.shape, channels_first)
    return bool(saved == space)


def frame_ages(normalizer: VecNormalize, observation_space: Space) -> dict[str, np.ndarray]:
    """Return the age in steps of each number in a stack of frames that were normalised singly.

    RL Zoo stacks frames after normalising them, so its statistics are those of one frame, and the
    network saw zeros for the frames from before a reset. The result has an array for each such part
    of the observation. It is empty if the statistics have the shape of the whole observation.
    """
    ages = {}
    for key, statistics in by_key(normalizer.obs_rms).items():
        part = by_key(observation_space).get(key)
        frame_shape, shape = statistics.mean.shape, () if part is None else part.shape or ()
        if part is not None and frame_shape == shape:
            continue
        repeats = [size // frame for size, frame in zip(shape, frame_shape, strict=False)]
        is_stack = (
            len(shape) == len(frame_shape)
            and sum(count != 1 for count in repeats) == 1
            and tuple(np.multiply(repeats, frame_shape)) == shape
        )
        if not is_stack:
            raise InputError(
                f"The normaliser's statistics do not fit {observation_space}, which the model "
                "observes. Name the model's own with vecnormalize=FILE."
            )
        oldest_first = np.arange(max(repeats))[::-1].reshape(repeats)
        ages[key] = np.kron(oldest_first, np.ones(frame_shape, dtype=int))
    return ages


def _repeat_statistics_for_each_frame(
    normalizer: VecNormalize, ages: Mapping[str, np.ndarray]
) -> None:
    for key, stack in ages.items():
        statistics = by_key(normalizer.obs_rms)[key]
        repeats = np.floor_divide(stack.shape, statistics.mean.shape)
        statistics.mean = np.tile(statistics.mean, repeats)
        statistics.var = np.tile(statistics.var, repeats)
