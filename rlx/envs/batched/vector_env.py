"""A batched simulator as training and evaluation use it."""

import array
import copy
import dataclasses
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlx.envs.adaptation import Adaptation, Adapted
from rlx.envs.batched.simulator import Simulator
from rlx.envs.seeding import EnvRng, PreservedRng, seeded_global_rng, uses_torch
from rlx.envs.state import add_to_checksum, attribute_checksums, has_state_dict
from rlx.envs.trial import (
    BatchFacts,
    Trial,
    build_measured,
    mentions_success,
    random_action,
    try_out,
)
from rlx.envs.vector.base import EnvSnapshot, Observation, Step, VectorEnv
from rlx.envs.vector.first_copy import FirstCopy
from rlx.envs.wrappers import layers
from rlx.errors import BrokenEnvironment, user_traceback
from rlx.system.user_code import source_checksums, user_classes

# The limits of a trial's search for the end of an episode.
_MAX_STEPS, _MAX_SECONDS = 2_000, 1.0
_STEPS_BEFORE_SAVING = 3
_MAX_TRAIL_LENGTH = 1_000_000


class BatchedVectorEnv(VectorEnv):
    """A `Simulator` in the policy's spaces, with generators of its own and a state to save.

    It is one object, so the first copy stands for all in `snapshot` and `load_state`. That state
    has a row for each copy, and fits no other size. So `save_state` offers none for evaluations.
    """

    def __init__(
        self, make: Callable[[], Simulator], seed: int, *, adapt: bool, adapt_images: bool
    ) -> None:
        with seeded_global_rng(seed):
            self._simulator, self._build_cost = build_measured(make)
        simulator = self._simulator
        self.num_envs, self._layers = simulator.num_envs, layers(simulator.env)
        self.observation_space = copy.deepcopy(simulator.observation_space)
        self.action_space = copy.deepcopy(simulator.action_space)
        self._adaptation = None
        if adapt:
            adaptation = Adaptation(self.observation_space, self.action_space, adapt_images)
            if adaptation.is_needed:
                self._adaptation, self.adaptation_recipe = adaptation, adaptation.recipe
                self.observation_space = copy.deepcopy(adaptation.observation.space)
                self.action_space = copy.deepcopy(adaptation.action.space)

        classes = user_classes([*self._layers, *getattr(self._layers[-1], "envs", [])[:1]])
        self._uses_torch = uses_torch(classes)
        self._rng = EnvRng(seed, with_torch=self._uses_torch)
        self._caller_rng = PreservedRng(with_torch=self._uses_torch)
        # `EnvSnapshot` describes these.
        self._sources = source_checksums(classes)
        self._history, self._trail = 0, array.array("I")
        self._attributes_at_seed: dict[str, int] = {}
        self._first_attributes: dict[str, int] | None = None

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Observation:
        self._rng = EnvRng(seeds[0], with_torch=self._uses_torch)
        with self._caller_rng, self._rng:
            observations = self._adapted(self._simulator.reset(indices, seeds))
        self._history = add_to_checksum(observations, 0)
        self._trail = array.array("I", [self._history])
        self._attributes_at_seed = self._attribute_checksums()
        if self._first_attributes is None:
            self._first_attributes = self._attributes_at_seed
        return observations

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        adaptation = self._adaptation
        with self._caller_rng, self._rng:
            own_actions = adaptation.action(actions) if adaptation else actions
            step = self._simulator.step(own_actions, reseeds, with_infos)
        if adaptation:
            ended = step.ended and step.ended._replace(
                final_observations=self._adapted(step.ended.final_observations)
            )
            step = step._replace(observations=self._adapted(step.observations), ended=ended)
        self._history = add_to_checksum((step.observations, step.rewards), self._history)
        if len(self._trail) < _MAX_TRAIL_LENGTH:
            self._trail.append(self._history)
        return step

    def close(self) -> None:
        self._simulator.close()

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        with self._caller_rng, self._rng:
            return self._simulator.get_attr(indices, name)

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        with self._caller_rng, self._rng:
            self._simulator.set_attr(indices, name, value)

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return self._simulator.has_attr(indices, name)

    def env_method(
        self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        with self._caller_rng, self._rng:
            return self._simulator.env_method(indices, name, *args, **kwargs)

    def render(self, indices: Sequence[int]) -> list[np.ndarray | None]:
        with self._caller_rng, self._rng:
            return self._simulator.render(indices)

    def use_fast_rng_swap(self) -> None:
        self._caller_rng.in_full = False

    def load_state(
        self,
        indices: Sequence[int],
        state: bytes | None,
        *,
        only_wrappers: bool = False,
        frozen: bool = False,
    ) -> list[list[str]]:
        # A policy may bring the state of a single environment, which is a list.
        if state and isinstance(saved := pickle.loads(state), dict):
            with self._caller_rng, self._rng:
                for layer, own in zip(self._stateful_layers(), saved["layers"], strict=False):
                    layer.load_state_dict(own)
            vars(self._layers[-1]).update(saved["generator"])
            self._simulator.sums, self._simulator.awaiting_reset = saved["simulator"]
            self._rng.load_state_dict(saved["rng"])
        return [[] for _ in indices]

    def snapshot(self, indices: Sequence[int]) -> list[EnvSnapshot]:
        attributes, first = self._attribute_checksums(), self._first_attributes or {}
        whole = EnvSnapshot(
            state=self._state(),
            history=self._history,
            sources=self._sources,
            attributes=attributes,
            changed_attributes=[name for name in attributes if attributes[name] != first.get(name)],
            trail=self._trail.tobytes(),
            attributes_at_seed=self._attributes_at_seed,
        )
        return [EnvSnapshot() if index else whole for index in indices]

    def trail_end(self, indices: Sequence[int]) -> list[tuple[int, int] | None]:
        return [None if index else (len(self._trail), self._history) for index in indices]

    def try_out(
        self, indices: Sequence[int], steps: int, seconds: float, cautious: bool
    ) -> list[Trial | None]:
        first = FirstCopy(self._simulator)
        with self._caller_rng, self._rng:
            env = Adapted(first, self._adaptation) if self._adaptation else first
            trial = try_out(env, steps, seconds, cautious)
        trial.reports_success |= mentions_success(self._layers)
        trial.layers = [type(layer).__name__ for layer in self._layers]
        facts = BatchFacts(self._simulator.fixed_size, self._simulator.has_reset_steps)
        if steps and (trial.repeats or self._stateful_layers()):
            try:
                facts = self._play_episode(facts)
            except BrokenEnvironment:
                raise
            except Exception as error:
                raise BrokenEnvironment(f"It raised:\n{user_traceback(error)}") from None
        return [dataclasses.replace(trial, build_cost=self._build_cost, batch=facts)]

    def _play_episode(self, facts: BatchFacts) -> BatchFacts:
        """Play to the end of an episode, and find out whether a saved state leads there again."""
        self.action_space.seed(0)
        self.reset([0], [0])
        length = None
        for _ in range(_STEPS_BEFORE_SAVING):
            self.step(self._random_actions())
        state, actions, checksums = self._state(), list[np.ndarray](), []
        deadline = time.monotonic() + _MAX_SECONDS
        while length is None and len(actions) < _MAX_STEPS and time.monotonic() < deadline:
            actions.append(self._random_actions())
            step = self.step(actions[-1])
            checksums.append(_checksum(step))
            length = _STEPS_BEFORE_SAVING + len(actions) if step.game_over[0] else None
        if state is None:
            return facts._replace(episode_length=length)
        checksums.append(self._unseeded_start())
        self.reset([0], [1])
        self.load_state([0], state)
        repeated = self._checksums_of(actions)
        is_whole = all(saved == now for saved, now in zip(checksums, repeated, strict=True))
        return facts._replace(episode_length=length, state_is_whole=is_whole)

    def _checksums_of(self, actions: list[np.ndarray]) -> Iterator[int]:
        yield from (_checksum(self.step(one)) for one in actions)
        yield self._unseeded_start()

    def _unseeded_start(self) -> int:
        """Return a checksum of the next episodes' start, which shows the generators' state."""
        with self._caller_rng, self._rng:
            return add_to_checksum(self._adapted(self._simulator.restart(None)), 0)

    def _random_actions(self) -> np.ndarray:
        has_masks = self.has_attr([0], "action_masks")[0]
        mask = self.env_method([0], "action_masks")[0] if has_masks else None
        return np.array([random_action(self.action_space, mask)])

    def _adapted(self, observations: Observation) -> Observation:
        return self._adaptation.observation(observations) if self._adaptation else observations

    def _stateful_layers(self) -> list[Any]:
        return list(filter(has_state_dict, self._layers))

    def _layer_states(self) -> list[Any]:
        with self._caller_rng, self._rng:
            return [layer.state_dict() for layer in self._stateful_layers()]

    def _state(self) -> bytes | None:
        """Return the user's `state_dict`, and what else decides the next steps."""
        if not self._stateful_layers():
            return None
        own = vars(self._layers[-1])
        state = {
            "layers": self._layer_states(),
            "generator": {name: own[name] for name in ["_np_random"] if name in own},
            "simulator": (self._simulator.sums, self._simulator.awaiting_reset),
            "rng": self._rng.state_dict(),
        }
        return pickle.dumps(state)

    def _attribute_checksums(self) -> dict[str, int]:
        return attribute_checksums(self._simulator.env)


def _checksum(step: Step) -> int:
    return add_to_checksum((step.observations, step.rewards, step.dones), 0)
