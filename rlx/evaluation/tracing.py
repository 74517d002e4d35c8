"""Recording the steps of an evaluation for a trace. rlx/runs/trace.py has the file's format."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlx.envs.adaptation import Adaptation
from rlx.envs.tap import RawStep, has_tap
from rlx.envs.vector.base import Observation, Step, VectorEnv, map_nested, take_rows
from rlx.errors import InputError
from rlx.runs.trace import MAX_ARRAY_SIZE, TraceStep
from rlx.system.console import warn_once


class StepRecorder:
    """Steps environments, and keeps each step in the environment's own spaces.

    Single Gymnasium environments must be built `with_tap`. All others have no wrappers.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self._is_tapped = envs, has_tap(envs)
        self._has_masks = envs.has_attr([0], "action_masks")[0]
        self._steps: dict[int, list[TraceStep]] = defaultdict(list)
        self._next_observations: dict[int, Observation] = {}
        recipe = None if self._is_tapped else envs.adaptation_recipe
        self._adaptation = Adaptation(**recipe) if recipe else None
        if self._adaptation and (notes := self._adaptation.observation.notes):
            raise InputError(
                "A trace holds raw observations, and those of this batched simulator are adapted: "
                f"{'; '.join(notes)}. Declare them as a Box or a flat Dict, or leave out trace=."
            )

    def step(
        self,
        observations: Observation,
        actions: np.ndarray,
        reseeds: Mapping[int, int],
        playing: Iterable[int],
    ) -> Step:
        """Step all copies, and record those that are `playing` an episode."""
        envs, indices = self._envs, sorted(playing)
        masks: list[Any] = [None] * len(indices)
        if self._has_masks:
            masks = [np.array(mask).ravel() for mask in envs.env_method(indices, "action_masks")]
        if self._is_tapped:
            before = envs.env_method(indices, "record_next_step")
            step = envs.step(actions, reseeds)
            raw_steps = envs.env_method(indices, "recorded_step")
        else:
            before = [take_rows(observations, index) for index in indices]
            step = envs.step(actions, reseeds, with_infos=True)
            own_actions = self._adaptation.action(actions) if self._adaptation else actions
            raw_steps = [_raw_step(step, own_actions, index) for index in indices]
        for index, observation, mask, raw in zip(indices, before, masks, raw_steps, strict=True):
            raw = raw or RawStep(None, observation, {})  # A wrapper has held the action back.
            is_over = bool(step.game_over[index])
            is_cut = is_over and _is_truncated(step, index)
            self._next_observations[index] = _without_images(raw.observation)
            self._steps[index].append(
                TraceStep(
                    _without_images(observation),
                    raw.action,
                    float(step.scores[index]),
                    terminated=is_over and not is_cut,
                    truncated=is_cut,
                    info=raw.info,
                    mask=mask,
                )
            )
        return step

    def end_episode(self, index: int) -> list[TraceStep]:
        """Return the steps of a copy's episode, which has ended or is cut here."""
        *earlier, last = self._steps.pop(index)
        final = self._next_observations.pop(index)
        return [*earlier, last._replace(truncated=not last.terminated, final_observation=final)]


def _is_truncated(step: Step, index: int) -> bool:
    assert step.ended
    return bool(step.ended.truncated[step.ended.indices.searchsorted(index)])


def _raw_step(step: Step, actions: Any, index: int) -> RawStep:
    observation = take_rows(step.observations, index)
    if step.ended and step.dones[index]:
        row = int(step.ended.indices.searchsorted(index))
        observation = take_rows(step.ended.final_observations, row)
    info = step.infos[index] if step.infos else {}
    info.pop("terminal_observation", None)  # SB3's name for what `observation` holds
    return RawStep(copy.deepcopy(take_rows(actions, index)), observation, copy.deepcopy(info))


def _without_images(observation: Observation) -> Observation:
    """Copy an observation without the parts that get no columns, which would fill the memory."""

    def small_copy(part: Any) -> Any:
        if np.size(part) <= MAX_ARRAY_SIZE:
            return copy.deepcopy(part)
        warn_once(f"The trace leaves out observations of over {MAX_ARRAY_SIZE:,} numbers.")
        return None

    return map_nested(small_copy, observation)
