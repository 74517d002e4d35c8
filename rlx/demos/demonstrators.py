"""Demonstrators: the sources that can say what they would do in any state."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rlx.algorithms.rng import preserved_rng
from rlx.config.environments import EnvConfig, GymConfig
from rlx.config.schema import TrainConfig
from rlx.demos.spaces import adaptation_of, declared_spaces, to_policy_actions
from rlx.envs.adaptation import Adaptation
from rlx.envs.tap import with_tap
from rlx.envs.vector.base import Observation, Step, VectorEnv
from rlx.envs.wrapper_functions import changing_wrappers, split_wrappers
from rlx.errors import InputError
from rlx.policies.loading import find_policy
from rlx.policies.rules import load_rule
from rlx.runs.folder import PolicyFolder
from rlx.runs.history import weights_digest
from rlx.system.user_code import import_object


class Demonstrator(ABC):
    """A rule or a trained policy, which labels each state with an action of the run's policy.

    Attributes:
        env: The environment to build for it.
        adaptation: What that environment leaves to its caller, to get the policy's spaces.
        keeps_copies_apart: Whether it has a memory for each copy, and so can play in several.
        digest: That of a trained policy's weights. A rule counts among the run's `sources`.
    """

    env: EnvConfig
    adaptation: Adaptation | None = None
    keeps_copies_apart = True
    digest: str | None = None

    @abstractmethod
    def reset(self, envs: VectorEnv, seeds: Sequence[int]) -> Observation:
        """Reset all copies, and return their observations."""

    @abstractmethod
    def label(
        self, envs: VectorEnv, observations: Observation, episode_starts: np.ndarray
    ) -> np.ndarray:
        """Return the actions that it would take now. Call this at every step: it may remember."""


class RuleDemonstrator(Demonstrator):
    """A rule, which sees the environment's own observations. It decides once in an agent step."""

    def __init__(self, path: str, config: TrainConfig) -> None:
        rule = load_rule(path, "the rule")
        # A function may keep its state in a global, so its episodes must come in turn.
        self.keeps_copies_apart = inspect.isclass(import_object(path, "the rule"))
        self._rule, self._adaptation, env = rule, adaptation_of(config), config.env
        self._action_space = declared_spaces(config)[1]
        self.env = env
        if not isinstance(env, GymConfig):
            rule.settings(config)  # This raises if the simulator has no raw observations.
        elif env.is_batched:
            self.env, self.adaptation = dataclasses.replace(env, adapt=False), self._adaptation
        elif env.wrappers or env.frame_stack > 1 or self._adaptation:
            self.env = with_tap(env)
        self._is_tapped = self.env is not env and not env.is_batched
        self._has_action_wrapper = bool(split_wrappers(env, None).actions)

    def reset(self, envs: VectorEnv, seeds: Sequence[int]) -> Observation:
        own_space = self._action_space
        if self._is_tapped:
            (own_space,) = envs.env_method([0], "tapped_action_space")
        if self._has_action_wrapper or own_space != self._action_space:
            raise InputError(
                f"One of env.wrappers changes the actions, so rlx cannot tell which action of the "
                f"policy is {self._rule.name}'s. Leave that wrapper out: rlx scales actions itself."
            )
        self._outline = _Outline(envs.num_envs, own_space)
        self._rule.reset_envs(self._outline, seeds)
        return envs.reset(envs.indices, seeds)

    def label(
        self, envs: VectorEnv, observations: Observation, episode_starts: np.ndarray
    ) -> np.ndarray:
        if self._is_tapped:
            raw = envs.env_method(envs.indices, "tapped_observation")
            observations = np.fromiter(raw, object, len(raw))
        actions = self._rule.act(self._outline, observations, episode_starts, deterministic=True)
        return to_policy_actions(actions, self._adaptation)


class _Outline(VectorEnv):
    """The size and the action space of some environments.

    A rule that got the real ones would put its own action in place of the clone's.
    """

    def __init__(self, num_envs: int, action_space: Space[Any]) -> None:
        self.num_envs, self.action_space = num_envs, action_space

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        """Do nothing: the caller resets the real environments."""

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        raise TypeError("An outline of environments takes no steps.")


class RunDemonstrator(Demonstrator):
    """The latest policy of another run, or that of a checkpoint, in this run's environment."""

    def __init__(self, path: Path, config: TrainConfig) -> None:
        saved, self.env = find_policy([path]), config.env
        self.digest = weights_digest(PolicyFolder(saved.files.model.parent))
        self._deterministic = saved.config.eval.deterministic
        if added := _added_wrappers(saved.config.env, config.env):
            raise InputError(
                f"That run was trained without {', '.join(added)}, under which it would act "
                "differently. Give the env.wrappers that it had."
            )
        here = dataclasses.replace(saved.config, env=config.env, hardware=config.hardware)
        with preserved_rng():
            self._policy = dataclasses.replace(saved, config=here, has_new_env=True).load()

    def reset(self, envs: VectorEnv, seeds: Sequence[int]) -> Observation:
        return self._policy.reset_envs(envs, seeds, is_variant=True)

    def label(
        self, envs: VectorEnv, observations: Observation, episode_starts: np.ndarray
    ) -> np.ndarray:
        return self._policy.act(envs, observations, episode_starts, self._deterministic)


def _added_wrappers(trained: EnvConfig, env: EnvConfig) -> list[str]:
    """Return the wrappers of `env` that change observations or actions, and that are new."""
    if not (isinstance(trained, GymConfig) and isinstance(env, GymConfig)):
        return []
    added = [entry for entry in env.wrappers if entry not in trained.wrappers]
    if not added:
        return []
    names = str([path for path, _ in dataclasses.replace(env, wrappers=added).wrapper_calls])
    return [name for name in changing_wrappers(env) if name in names]
