"""Rules: hand-written policies, from the environment's own observation to its own action.

    rule = load_rule("battery.rule", "policy")
    episodes = Evaluator(rule.settings(config)).play(rule, deterministic=True)

A rule has `reset_envs` and `act`, as a trained `Policy` has. Nothing here loads torch.
"""

import contextlib
import copy
import dataclasses
import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.adaptation import build_nested, leaves, path_name, value_at
from rlx.envs.families import describe_preprocessing
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.tap import has_tap, with_tap
from rlx.envs.trial import random_action
from rlx.envs.vector.base import Observation, VectorEnv, shapes_match, take_rows
from rlx.errors import InputError, RlxError, user_traceback
from rlx.system.objects import without_digests
from rlx.system.user_code import import_object

RANDOM = "random"

log = logging.getLogger(__name__)


class Rule(ABC):
    """A policy that was not trained.

    Attributes:
        env_state: The state that a run's training left in its environment, such as the level of a
            curriculum. A rule that is given it meets the same episodes as that run's policy.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.env_state: bytes | None = None

    def settings(self, config: TrainConfig) -> TrainConfig:
        """Return the settings under which the rule plays the evaluation episodes of `config`."""
        return config

    def reset_envs(
        self, envs: VectorEnv, seeds: Sequence[int], *, is_variant: bool = False
    ) -> Observation:
        """Reset `envs` as `Policy.reset_envs` does, and return their observations."""
        self._action_space = copy.deepcopy(envs.action_space)
        # The environment gets the plain seed, and the actions must not repeat its draws.
        self._action_space.seed(seeds[0] + (1 << 40))
        self._has_masks = envs.has_attr([0], "action_masks")[0]
        if self.env_state:
            envs.reset(envs.indices, seeds)
            envs.load_state(envs.indices, self.env_state, frozen=True, only_wrappers=is_variant)
        return envs.reset(envs.indices, seeds)

    @abstractmethod
    def act(
        self,
        envs: VectorEnv,
        observations: Observation,
        episode_starts: np.ndarray,
        deterministic: bool,
    ) -> Any:
        """Return the actions for `envs.step`. `episode_starts` marks the copies just reset."""

    def _random_actions(self, envs: VectorEnv) -> np.ndarray:
        masks = [None] * envs.num_envs
        if self._has_masks:
            masks = envs.env_method(envs.indices, "action_masks")
        return np.array([random_action(self._action_space, mask) for mask in masks])


class RandomRule(Rule):
    """Draws uniformly from the legal actions that a trained policy would have."""

    def __init__(self) -> None:
        super().__init__(RANDOM)

    def act(
        self,
        envs: VectorEnv,
        observations: Observation,
        episode_starts: np.ndarray,
        deterministic: bool,
    ) -> np.ndarray:
        return self._random_actions(envs)


class UserRule(Rule):
    """The user's function, or a class or an object that is called like one and may have `reset()`.

    In a single environment it acts through a `Tap`, so no wrapper and no adaptation changes what it
    sees or does. A batched simulator has no wrappers, and is built without adaptation.

    Attributes:
        own_actions: The latest action of each copy, in the environment's own space.
    """

    def __init__(self, name: str, source: Callable[..., Any]) -> None:
        super().__init__(name)
        self._source = source
        self._instances = [self._instantiate() if inspect.isclass(source) else source]
        self._has_warned = False
        self.own_actions: list[Any] = []
        _check_takes_observation(name, self._instances[0])

    def settings(self, config: TrainConfig) -> TrainConfig:
        env = config.env
        if not isinstance(env, GymConfig):
            if describe_preprocessing(env):
                raise InputError(
                    f"{self.name} cannot get raw observations from {env.name}, whose frames are "
                    "preprocessed. Use the rule `random`, or a Gymnasium id: env=gym env.id=ID."
                )
            return config
        if env.is_batched:
            return dataclasses.replace(config, env=dataclasses.replace(env, adapt=False))
        config = self._without_action_repeat(config, env)
        # In one copy the episodes come in turn, which is right wherever the rule keeps its state.
        one_copy = dataclasses.replace(config.eval, n_envs=1)
        return dataclasses.replace(config, env=with_tap(config.env), eval=one_copy)

    def _without_action_repeat(self, config: TrainConfig, env: GymConfig) -> TrainConfig:
        """Let the rule decide at every step, in episodes that are as long as before."""
        repeat, limit, cap = env.action_repeat, env.max_episode_steps, config.eval.max_steps
        if repeat > 1 and env.wrappers:
            raise InputError(
                f"{self.name} decides at every step, and env.wrappers would then count other steps "
                f"than under env.action_repeat={repeat}. Drop one of the two, or use only the rule "
                "`random`."
            )
        return dataclasses.replace(
            config,
            env=dataclasses.replace(
                env, action_repeat=1, max_episode_steps=limit and limit * repeat
            ),
            eval=dataclasses.replace(config.eval, max_steps=cap if cap == "auto" else cap * repeat),
        )

    def reset_envs(
        self, envs: VectorEnv, seeds: Sequence[int], *, is_variant: bool = False
    ) -> Observation:
        self._is_tapped = has_tap(envs)
        assert self._is_tapped or not envs.adaptation_recipe, "build them under `settings`"
        self._own_space = envs.action_space
        if self._is_tapped:
            (self._own_space,) = envs.env_method([0], "tapped_action_space")
        self._shares_space = self._own_space == envs.action_space
        while len(self._instances) < envs.num_envs:
            self._instances.append(self._instantiate())
        return super().reset_envs(envs, seeds, is_variant=is_variant)

    def act(
        self,
        envs: VectorEnv,
        observations: Observation,
        episode_starts: np.ndarray,
        deterministic: bool,
    ) -> Any:
        if self._is_tapped:
            raw = envs.env_method(envs.indices, "tapped_observation")
        else:
            raw = [copy.deepcopy(take_rows(observations, index)) for index in envs.indices]
        self.own_actions = [self._decide(at, raw[at], episode_starts[at]) for at in envs.indices]
        if self._is_tapped:
            for index, action in enumerate(self.own_actions):
                envs.env_method([index], "replace_next_action", action)
        if not self._shares_space:
            return self._random_actions(envs)  # The wrappers need some action. The tap drops it.
        batch: Any = create_empty_array(self._own_space, envs.num_envs)
        return concatenate(self._own_space, self.own_actions, batch)

    def _instantiate(self) -> Callable[..., Any]:
        """Return a rule with a state of its own, for one more copy of the environment."""
        if inspect.isclass(self._source):
            with self._blaming_rule("could not be built without arguments"):
                instance: Any = self._source()
            return instance
        with self._blaming_rule("could not be copied for each copy of the simulator"):
            return copy.deepcopy(self._source)

    def _decide(self, index: int, observation: Any, is_start: bool) -> Any:
        rule = self._instances[index]
        with self._blaming_rule("raised"):
            # A method such as `controller.act` keeps its state in its object.
            if is_start and (reset := getattr(getattr(rule, "__self__", rule), "reset", None)):
                reset()
            action = rule(observation)
        parts = (self._fit(action, path, leaf) for path, leaf in leaves(self._own_space))
        return build_nested(self._own_space, lambda leaf: next(parts))

    def _fit(self, action: Any, path: tuple[Any, ...], leaf: Space[Any]) -> Any:
        """Return one part of an action in its space's shape and dtype, clipped as a policy's is."""
        try:
            numbers = np.asarray(value_at(action, path), dtype=np.float64)
        except (LookupError, TypeError, ValueError):
            raise self._misfit(action) from None
        shape, is_whole = leaf.shape or (), np.dtype(leaf.dtype).kind != "f"
        if not shapes_match(numbers.shape, shape) or not np.isfinite(numbers).all():
            raise self._misfit(action)
        numbers = numbers.reshape(shape)
        if is_whole and (numbers != np.round(numbers)).any():
            raise self._misfit(action)
        if isinstance(leaf, spaces.Box):
            clipped = np.clip(numbers, leaf.low, leaf.high)
            if not self._has_warned and not np.allclose(clipped, numbers):
                self._has_warned = True
                message = "%s returned %s, outside the action space %s. Such actions are clipped."
                log.warning(message, self.name, f"{path_name(path)} {numbers}".strip(), leaf)
            return np.asarray(clipped, dtype=leaf.dtype)
        value = numbers.astype(leaf.dtype)[()]
        if value not in leaf:
            raise self._misfit(action)
        return value

    def _misfit(self, action: Any) -> InputError:
        return InputError(
            f"{self.name} returned {action!r:.200}, and the environment's action space is "
            f"{self._own_space}. Return one action from that space."
        )

    @contextlib.contextmanager
    def _blaming_rule(self, complaint: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(
                f"The rule {self.name} {complaint}:\n{user_traceback(error)}"
            ) from None


def load_rule(source: str | Callable[..., Any], key: str) -> Rule:
    """Return the rule that `source` is or names. `key` is the setting that errors blame."""
    if isinstance(source, str):
        if source == RANDOM:
            return RandomRule()
        return UserRule(without_digests(source), _import_rule(source, key))
    return UserRule(getattr(source, "__name__", type(source).__name__), source)


def _import_rule(path: str, key: str) -> Any:
    if not path.replace(":", ".").rpartition(".")[0] or path.endswith((".py", ".zip")):
        raise InputError(f"{key}: {path} is not a rule. Give random, or module.function.")
    try:
        with seeded_global_rng(0):  # The module may draw as it is imported.
            return import_object(path, key)
    except RlxError:
        raise
    except Exception as error:
        raise InputError(f"{key}: importing {path} raised:\n{user_traceback(error)}") from None


def _check_takes_observation(name: str, rule: Any) -> None:
    if not callable(rule):
        raise InputError(
            f"The rule {name} cannot be called. Give a function from observation to action, or a "
            "class with a method __call__(self, observation)."
        )
    try:
        inspect.signature(rule).bind(None)
    except ValueError:  # A built-in function may have no signature.
        pass
    except TypeError:
        raise InputError(
            f"The rule {name} takes {inspect.signature(rule)}. Have it take the observation alone."
        ) from None
