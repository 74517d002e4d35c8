"""The tap: access to an environment's own observations and actions, beneath a run's wrappers."""

import copy
import dataclasses
from typing import Any, NamedTuple

from rlx.config.environments import EnvConfig, GymConfig
from rlx.envs.vector.base import VectorEnv, qualified_name
from rlx.envs.wrappers import GymEnv, GymWrapper, ResetResult, StepResult
from rlx.errors import InputError
from rlx.runs.trace import cells_of


class RawStep(NamedTuple):
    """What the environment itself got and returned in a step."""

    action: Any
    observation: Any  # after the step
    info: dict[str, Any]  # only its numbers, since other objects may not pickle


class Tap(GymWrapper):
    """The innermost of `env.wrappers`, through which a rule acts and a trace is recorded.

    The wrappers above it stay in place, because they may decide when an episode ends. Callers reach
    its methods through `VectorEnv.env_method`, so it also works in a worker process.
    """

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self._observation: Any = None
        self._replacement: Any = None
        self._steps_replaced = 1
        self._is_recording = False
        self._recorded: RawStep | None = None

    def reset(self, **kwargs: Any) -> ResetResult:
        # A wrapper may take steps in its reset, and those are not the agent's.
        self._replacement, self._is_recording = None, False
        result = self.env.reset(**kwargs)
        self._observation = copy.deepcopy(result[0])
        return result

    def step(self, action: Any) -> StepResult:
        if self._replacement is not None:
            action = self._replacement
            self._steps_replaced += 1
        result = self.env.step(copy.deepcopy(action))
        self._observation = copy.deepcopy(result[0])
        if self._is_recording:
            cells = cells_of("info", result[4])
            info = {name.removeprefix("info/"): number for name, number in cells.items()}
            self._recorded = RawStep(copy.deepcopy(action), self._observation, info)
        return result

    def tapped_action_space(self) -> Any:
        """Return the environment's own action space."""
        return self.action_space

    def tapped_observation(self) -> Any:
        """Return the environment's latest observation."""
        return copy.deepcopy(self._observation)

    def replace_next_action(self, action: Any) -> None:
        """Give the environment this action in the next step, whatever the wrappers pass down."""
        if self._steps_replaced != 1:
            raise InputError(
                f"One of env.wrappers takes {self._steps_replaced} steps of the environment for "
                "one action, and rlx cannot tell which of them are a rule's to decide. Make that "
                "wrapper a part of the environment, or use only the rule `random`."
            )
        self._replacement, self._steps_replaced = action, 0

    def record_next_step(self) -> Any:
        """Keep the next step for `recorded_step`, and return the observation before it."""
        self._is_recording, self._recorded = True, None
        return self.tapped_observation()

    def recorded_step(self) -> RawStep | None:
        """Return the last step since `record_next_step`, even if a reset has followed it."""
        return self._recorded


def with_tap(env: EnvConfig) -> EnvConfig:
    """Return the settings with a tap, if the copies are single Gymnasium environments."""
    name = qualified_name(Tap)
    if not isinstance(env, GymConfig) or env.is_batched or name in env.wrappers:
        return env
    return dataclasses.replace(env, wrappers=[name, *env.wrappers])


def has_tap(envs: VectorEnv) -> bool:
    """Return whether some environments were built `with_tap`."""
    return envs.is_wrapped([0], qualified_name(Tap))[0]
