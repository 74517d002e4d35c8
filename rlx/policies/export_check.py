"""What every exported file must do: its inputs and outputs, and the check that it acts rightly."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.algorithms.policy import Policy
from rlx.envs.adaptation import (
    LeafPath,
    build_nested,
    choice_counts,
    is_text,
    leaves,
    path_name,
    value_at,
)
from rlx.errors import RunError

LSTM_STATES = ("state_h", "state_c")
_CHECKED_BATCH_SIZE = 5
_TOLERANCE = 1e-3  # as a fraction of an action's range
# Rounding may tip the choice between two actions that are almost equally good.
_MAX_TIE_RATE = 0.002

Arrays = dict[str, np.ndarray]  # the inputs or the outputs of the file, by name
Infer = Callable[[Arrays], Arrays]  # runs the file on a batch


def tensor_name(prefix: str, path: LeafPath) -> str:
    """Return the name of an input or output: `observation`, or `observation/KEY` within a Dict."""
    return path_name((prefix, *path))


def batch_axis(name: str) -> int:
    """Return the axis of an input or output that counts environments."""
    return 1 if name.removeprefix("next_") in LSTM_STATES else 0


class Interface:
    """The named inputs and outputs of a policy, in an environment with the given spaces.

    A Dict or Tuple space has one input or output for each array in it.
    """

    def __init__(
        self, policy: Policy, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        self.policy = policy
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_parts = [
            (path, part) for path, part in leaves(observation_space) if not is_text(part)
        ]
        self.action_parts = list(leaves(action_space))
        self.output_names = [tensor_name("action", path) for path, _ in self.action_parts]
        if policy.algorithm.recurrent:
            self.output_names += [f"next_{name}" for name in LSTM_STATES]
        # The spaces between the wrappers and the adaptation.
        wrappers = policy.wrappers
        self.wrapped_observation_space = (
            wrappers.observations[-1].target if wrappers.observations else observation_space
        )
        self.wrapped_action_space = wrappers.actions[0].source if wrappers.actions else action_space

    def example_inputs(self, batch_size: int) -> Arrays:
        """Return inputs of the right shapes and types, as at the start of an episode."""
        network: Any = self.policy.model.policy
        inputs = {}
        for path, space in self.observation_parts:
            shape, first_value = (batch_size, *(space.shape or ())), getattr(space, "start", 0)
            inputs[tensor_name("observation", path)] = np.full(shape, first_value, space.dtype)
        if self.policy.algorithm.recurrent:
            layers, _, size = network.lstm_hidden_state_shape
            for name in LSTM_STATES:
                inputs[name] = np.zeros((layers, batch_size, size), np.float32)
            inputs["episode_start"] = np.ones(batch_size, bool)
        if self.policy.algorithm.masked:
            choices = choice_counts(network.action_space).sum()
            inputs["action_masks"] = np.ones((batch_size, choices), bool)
        if self.policy.frame_ages:
            inputs["episode_step"] = np.zeros(batch_size, np.int64)
        return inputs

    def ask_policy(self, inputs: Arrays) -> Arrays:
        """Return the outputs that a file should give for a batch of one."""
        parts = (inputs[tensor_name("observation", path)][0] for path, _ in self.observation_parts)
        action, state = self.policy.predict(
            build_nested(self.observation_space, lambda leaf: "" if is_text(leaf) else next(parts)),
            state=tuple(inputs[name] for name in LSTM_STATES if name in inputs) or None,
            episode_start=inputs.get("episode_start"),
            deterministic=True,
            action_masks=inputs.get("action_masks"),
            episode_step=inputs["episode_step"][0],
        )
        actions = [np.array([value_at(action, path)]) for path, _ in self.action_parts]
        return dict(zip(self.output_names, [*actions, *(state or ())], strict=True))


@dataclass
class Agreement:
    """How closely an exported file followed its policy."""

    episodes: int = 0
    steps: int = 0
    ties: int = 0  # steps on which a discrete choice differed
    largest_difference: float = 0.0  # in a continuous action or the recurrent state
    batch_differs: bool = False  # whether a choice changed when steps were run as one batch

    @property
    def is_close(self) -> bool:
        """Whether rounding explains the differences."""
        has_few_ties = self.ties + self.batch_differs <= _MAX_TIE_RATE * self.steps
        return has_few_ties and self.largest_difference <= _TOLERANCE

    def describe_differences(self) -> str:
        """Return how far the file was from the policy, as part of a sentence."""
        return (
            f"in {self.steps:,} steps, {self.ties} choices differ, and numbers by up to "
            f"{self.largest_difference:.2g} of their range"
        )

    def require_close(self, advice: str) -> None:
        """Raise RunError, which ends with `advice`, unless the file acted as the policy."""
        if not self.is_close:
            raise RunError(
                "The exported policy acts differently from the trained one: "
                f"{self.describe_differences()}. Nothing was written. {advice}"
            )


@dataclass(frozen=True)
class Export:
    """An exported file, and what its user has to know about it."""

    content: bytes
    step: int
    inputs: list[str]  # each described for the user
    outputs: list[str]
    outside: list[str]  # the wrappers that are not in the file
    agreement: Agreement | None  # None if this machine could not run the file


@dataclass(frozen=True)
class ExportCheck:
    """Plays an episode from each seed with an exported file, and compares it with the policy."""

    interface: Interface
    env: gym.Env
    seeds: list[int]
    max_steps: int

    def run(self, infer: Infer) -> Agreement:
        """Return how closely `infer` follows the policy."""
        agreement = Agreement(episodes=len(self.seeds))
        first_inputs: list[Arrays] = []
        first_outputs: list[Arrays] = []
        # The LSTM states carry over between episodes, to check that episode_start clears them.
        inputs = self.interface.example_inputs(1)
        for seed in self.seeds:
            observation, _ = self.env.reset(seed=seed)
            for step in range(self.max_steps):
                inputs = inputs | self._observe(observation, step)
                outputs = infer(inputs)
                agreement.steps += 1
                expected = self.interface.ask_policy(inputs)
                agreement.ties += self._compare(outputs, expected, agreement)
                if len(first_inputs) < _CHECKED_BATCH_SIZE:
                    first_inputs.append(inputs)
                    first_outputs.append(outputs)
                states = {name: outputs[f"next_{name}"] for name in LSTM_STATES if name in inputs}
                inputs = inputs | states
                observation, _, terminated, truncated, _ = self.env.step(self._action_from(outputs))
                if terminated or truncated:
                    break
        batch_outputs = infer(as_batch(first_inputs))
        agreement.batch_differs = self._compare(batch_outputs, as_batch(first_outputs), agreement)
        return agreement

    def _observe(self, observation: object, step: int) -> Arrays:
        """Return the inputs that come from the environment, as a batch of one."""
        inputs = {
            tensor_name("observation", path): np.array([value_at(observation, path)], space.dtype)
            for path, space in self.interface.observation_parts
        }
        inputs["episode_step"] = np.array([step], np.int64)
        if self.interface.policy.algorithm.recurrent:
            inputs["episode_start"] = np.array([step == 0])
        if self.interface.policy.algorithm.masked:
            masks = self.env.get_wrapper_attr("action_masks")()
            inputs["action_masks"] = np.array(masks, bool).reshape(1, -1)
        return inputs

    def _action_from(self, outputs: Arrays) -> object:
        parts = iter(outputs.values())
        return build_nested(self.interface.action_space, lambda _: next(parts)[0])

    def _compare(self, outputs: Arrays, expected_outputs: Arrays, agreement: Agreement) -> bool:
        """Note the largest difference in `agreement`, and return whether a choice differs."""
        choice_differs = False
        action_spaces = [space for _, space in self.interface.action_parts]
        for name, space in itertools.zip_longest(self.interface.output_names, action_spaces):
            actual, expected = outputs[name], expected_outputs[name]
            if actual.shape != expected.shape:
                raise RunError(
                    f"The exported {name} has the shape {actual.shape}, not {expected.shape}."
                )
            if actual.dtype.kind != "f":
                choice_differs |= bool((actual != expected).any())
                continue
            if isinstance(space, gym.spaces.Box):
                scale = np.maximum(space.high - space.low, 1e-30, dtype=float)
            else:  # an LSTM state
                scale = np.maximum(np.abs(expected), 1, dtype=float)
            difference = np.nan_to_num(np.abs(actual - expected) / scale, nan=np.inf).max()
            agreement.largest_difference = max(agreement.largest_difference, float(difference))
        return choice_differs


def as_batch(steps: list[Arrays]) -> Arrays:
    """Join the inputs, or the outputs, of several steps."""
    return {
        name: np.concatenate([step[name] for step in steps], axis=batch_axis(name))
        for name in steps[0]
    }
