"""rlx's environments as SB3 sees them."""

import contextlib
import copy
import inspect
import pickle
import time
from collections import deque
from collections.abc import Callable
from numbers import Number
from operator import is_
from typing import Any

import numpy as np
from gymnasium import Env, Space
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)
from stable_baselines3.common.vec_env.util import obs_space_info

from rlx.config.environments import AtariConfig, family_of
from rlx.envs.call_log import QUERIES
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vector.base import Call, Step, set_row
from rlx.envs.wrappers import layers
from rlx.system.user_code import user_classes

_NO_INFO: dict[str, Any] = {}
_RECORDED = ("rewards", "total_steps", "episode_returns", "episode_lengths", "episode_times")
_OF_MONITOR = {
    *_RECORDED,
    *("get_total_steps", "get_episode_rewards", "get_episode_lengths", "get_episode_times"),
    *("t_start", "needs_reset", "allow_early_resets", "results_writer"),
    *("reset_keywords", "info_keywords", "current_reset_info"),
}
_VALUES = Number | str | np.generic | np.ndarray | tuple | list | dict


class SpacesVecEnv(VecEnv):
    """Has spaces but no environments: enough to build a model, or to load its statistics."""

    def __init__(
        self,
        count: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        stacks_frames: bool = False,
        adaptation_recipe: dict[str, Any] | None = None,
    ) -> None:
        self.adaptation_recipe = adaptation_recipe
        self._attributes: dict[str, Any] = {"render_mode": None, "stacks_frames": stacks_frames}
        VecEnv.__init__(self, count, observation_space, action_space)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in self._attributes:
            raise AttributeError(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(attr_name)

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        raise AttributeError(method_name)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def reset(self) -> VecEnvObs:
        raise TypeError("there are no environments to step")

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        raise TypeError("there are no environments to step")

    def close(self) -> None:
        pass


class TrainingVecEnv(SpacesVecEnv):
    """The training environments. It reports the episodes that end in a step to `on_episodes`.

    Steps carry the environments' own `infos` only if the tracker collects them.
    """

    def __init__(
        self,
        tracker: EpisodeTracker,
        on_episodes: Callable[[list[Episode]], None],
        elapsed: Callable[[], float] = lambda: 0.0,
    ) -> None:
        pool, stacks_frames = tracker.pool, family_of(tracker.config).stacks_frames
        spaces = pool.observation_space, pool.action_space
        super().__init__(pool.count, *spaces, stacks_frames, pool.call([0], Call("recipe"))[0])
        self.seconds_stepping = 0.0
        self._tracker, self._on_episodes, self._elapsed = tracker, on_episodes, elapsed
        self._reward_scale = tracker.config.reward_scale

    def reset(self) -> VecEnvObs:
        return self._tracker.reset()

    def step_wait(self) -> VecEnvStepReturn:
        start = time.perf_counter()
        step, episodes = self._tracker.step(self._actions)
        self.seconds_stepping += time.perf_counter() - start
        if episodes:
            self._on_episodes(episodes)
        dones = np.zeros(self.num_envs, dtype=bool)
        infos = [_NO_INFO] * self.num_envs if step.infos is None else self._infos(step, episodes)
        for end in step.ends:
            dones[end.env] = True
            infos[end.env] = infos[end.env] | {
                "terminal_observation": end.final_observation,
                "TimeLimit.truncated": end.truncated,
            }
        rewards = step.rewards if self._reward_scale == 1 else step.rewards * self._reward_scale
        return step.observations, rewards.astype(np.float32), dones, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in self._attributes:
            return super().get_attr(attr_name, indices)
        return self._call(indices, Call("get", attr_name))

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self._attributes or all(self._call(None, Call("has", attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(indices, Call("set", attr_name, (value,)))

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        answers = self._call(indices, Call("method", method_name, arguments, keywords))
        # HER asks for the rewards of other goals, and learns from them beside the real ones.
        if method_name == "compute_reward" and self._reward_scale != 1:
            return [each * self._reward_scale for each in answers]
        return answers

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        return self._call(indices, Call("is_wrapped", name))

    def close(self) -> None:
        self._tracker.pool.close()

    def _call(self, indices: VecEnvIndices, call: Call) -> list[Any]:
        envs = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        return self._tracker.call(envs, call)

    def _infos(self, step: Step, episodes: list[Episode]) -> list[dict[str, Any]]:
        """As SB3's DummyVecEnv over its Monitor would give them."""
        infos = [info | {"TimeLimit.truncated": False} for info in step.infos or []]
        for env, score, length, extras in episodes:
            result = {"r": round(score, 6), "l": length, "t": round(self._elapsed(), 6)}
            keys = self._tracker.config.info_columns
            infos[env]["episode"] = result | dict(zip(keys, extras, strict=True))
        return infos


class UserCodeVecEnv(TrainingVecEnv, DummyVecEnv):
    """The training environments with all that SB3's `make_vec_env` would offer users' code.

    That is a DummyVecEnv of environments that render as `rgb_array`, each inside a Monitor.
    """

    def __init__(
        self,
        tracker: EpisodeTracker,
        on_episodes: Callable[[list[Episode]], None],
        elapsed: Callable[[], float],
    ) -> None:
        super().__init__(tracker, on_episodes, elapsed)
        self.render_mode = self._attributes["render_mode"] = "rgb_array"
        self.keys = obs_space_info(self.observation_space)[0]
        self.buf_rews = np.zeros(self.num_envs, np.float32)
        self.buf_dones = np.zeros(self.num_envs, bool)
        self.buf_infos = [{} for _ in range(self.num_envs)]
        self._monitors = [_MonitorView(self, index) for index in range(self.num_envs)]
        self._honours_seeds = False
        # Once users' code holds environments: their attributes, and copies from rlx's last turn.
        self._exposed: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        with contextlib.suppress(AttributeError):
            self.metadata = tracker.pool.call([0], Call("get", "metadata"))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model, or a pickle that leads to one, gets only the spaces."""
        return SpacesVecEnv, (self.num_envs, self.observation_space, self.action_space)

    @property
    def envs(self) -> list[Any]:  # type: ignore[override]
        return self._monitors

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        return self._actions

    @property
    def buf_obs(self) -> dict[Any, np.ndarray]:  # type: ignore[override]
        observations: Any = copy.deepcopy(self._observations)
        return observations if isinstance(observations, dict) else {None: observations}

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        infos = self._tracker.pool.call(range(self.num_envs), Call("reset_info"))
        return [each or {} for each in infos]

    @reset_infos.setter
    def reset_infos(self, infos: list[dict[str, Any]]) -> None:
        """VecEnv's constructor sets them. They stay with the environments until asked for."""

    def forget_seeds(self) -> None:
        """Drop the seeds that SB3 gives with the model's. rlx seeds the episodes itself."""
        self._reset_seeds()
        self._honours_seeds = True

    def reset(self) -> VecEnvObs:
        self.check_for_direct_edits()
        observations = super().reset()
        for env, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            if self._honours_seeds and (seed is not None or options):
                keywords = {"seed": seed, "options": options or None}
                first = self._tracker.call([env], Call("method", "reset", (), keywords))[0][0]
                set_row(observations, env, first)
            self._monitors[env].rewards = []
        self._reset_seeds()
        self._reset_options()
        self.remember_attributes()
        self._observations = observations
        return copy.deepcopy(observations)

    def step_wait(self) -> VecEnvStepReturn:
        if self._exposed:
            self.check_for_direct_edits()
        observations, rewards, dones, self.buf_infos = super().step_wait()
        self.remember_attributes()
        self._observations, self.buf_rews, self.buf_dones = (
            observations,
            rewards.copy(),
            dones.copy(),
        )
        # Users' code may write into what it gets, and the tracker keeps these observations.
        copied = observations.copy() if self.keys[0] is None else copy.deepcopy(observations)
        return copied, rewards, dones, self.buf_infos

    def get_images(self) -> list[np.ndarray | None]:
        return [self.picture(env) for env in range(self.num_envs)]

    def picture(self, env: int) -> np.ndarray | None:
        """What one environment renders. Atari gives the newest frame that the agent saw."""
        if isinstance(self._tracker.config, AtariConfig):
            return np.repeat(self.buf_obs[None][env, -1, :, :, None], 3, axis=2)
        self.check_for_direct_edits()
        (picture,) = self._tracker.pool.call([env], Call("render"))
        self.remember_attributes()
        return picture

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._is_monitors(attr_name):
            return [getattr(self._monitors[env], attr_name) for env in self._get_indices(indices)]
        values = super().get_attr(attr_name, indices)
        if any(isinstance(value, Env) or inspect.ismethod(value) for value in values):
            self._expose()
        return values

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in _OF_MONITOR or super().has_attr(attr_name)

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        if method_name == "render":
            return [self.picture(env) for env in self._get_indices(indices)]
        if self._is_monitors(method_name):
            return [each(*arguments, **keywords) for each in self.get_attr(method_name, indices)]
        if method_name == "get_wrapper_attr":
            return self.get_attr(arguments[0], indices)
        return super().env_method(method_name, *arguments, indices=indices, **keywords)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if issubclass(Monitor, wrapper_class):
            return [True for _ in self._get_indices(indices)]
        return super().env_is_wrapped(wrapper_class, indices)

    def inline_env(self, env: int) -> Env[Any, Any] | None:
        """One environment itself, for users' code, if it is a Python object in this process."""
        envs = self._tracker.pool.inline_envs()
        self._expose()
        return envs[env] if envs else None

    def check_for_direct_edits(self) -> None:
        """Note if users' code has set an attribute of an environment that it holds.

        A resume repeats only `set_attr` and `env_method`. An edit in place shows in the replay.
        """
        for attributes, copied in zip(self._exposed, self._copies, strict=True):
            if len(attributes) == len(copied) and all(
                map(is_, attributes.values(), copied.values())
            ):
                continue
            for name, value in attributes.items():
                if value is not copied.get(name) and isinstance(value, _VALUES):
                    self._tracker.journal.calls.note_gap(
                        f"{name} was set on an environment from training_env.envs or get_attr, "
                        "which rlx cannot repeat; it can with set_attr and env_method"
                    )

    def state_dict(self) -> list[dict[str, Any]]:
        """What the Monitors have recorded."""
        return [{n: copy.copy(getattr(each, n)) for n in _RECORDED} for each in self._monitors]

    def load_state_dict(self, state: list[dict[str, Any]] | None) -> None:
        """Put back what `state_dict` took, once the environments have been replayed."""
        for monitor, recorded in zip(self._monitors, state or [], strict=False):
            vars(monitor).update(recorded)
        self._observations = self._tracker._observations
        self.remember_attributes()

    def _infos(self, step: Step, episodes: list[Episode]) -> list[dict[str, Any]]:
        for monitor, score in zip(self._monitors, step.scores.tolist(), strict=True):
            monitor.rewards.append(score)
            vars(monitor)["total_steps"] += 1
        for env, score, length, _ in episodes:
            self._monitors[env].add_episode(score, length, self._elapsed())
        for end in step.ends:
            if end.game_over:
                self._monitors[end.env].rewards = []
        return super()._infos(step, episodes)

    def _call(self, indices: VecEnvIndices, call: Call) -> list[Any]:
        self.check_for_direct_edits()
        calls, envs = self._tracker.journal.calls, self._tracker.pool.inline_envs()
        if call.kind == "method" and envs and calls.is_crowded and call.name not in QUERIES:
            # Reading at every step must not push the calls that change something out of the log.
            chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
            before = [_pickled_attributes(envs[env]) for env in chosen]
            answers = self._tracker.pool.call(chosen, call)
            after = [_pickled_attributes(envs[env]) for env in chosen]
            if before != after or all(each is None for each in answers):
                calls.add(self._tracker.journal.steps, chosen, call)
        else:
            answers = super()._call(indices, call)
        self.remember_attributes()
        return answers

    def _is_monitors(self, name: str) -> bool:
        """An environment's own attribute, such as `total_steps`, comes before the Monitor's."""
        return name in _OF_MONITOR and not super().has_attr(name)

    def _expose(self) -> None:
        if not self._exposed:
            envs = self._tracker.pool.inline_envs() or []
            self._exposed = [vars(layer) for env in envs for layer in layers(env)]
            self.remember_attributes()

    def remember_attributes(self) -> None:
        """Take the environments as they are now for the next `check_for_direct_edits`."""
        if self._exposed:
            self._copies = list(map(dict.copy, self._exposed))


class _MonitorView(Monitor[Any, Any]):
    """One of `training_env.envs`: SB3's Monitor, filled with the episodes that rlx has scored.

    All else goes through the vector environment, and so works on every back end.
    """

    def __init__(self, owner: UserCodeVecEnv, index: int) -> None:
        self._observation_space, self._action_space = owner.observation_space, owner.action_space
        self._metadata = self._cached_spec = self.results_writer = None
        self.t_start, self.needs_reset, self.allow_early_resets = time.time(), False, True
        self.reset_keywords, self.info_keywords, self.current_reset_info = (), (), {}
        self.rewards, self.total_steps = [], 0
        self.episode_returns, self.episode_lengths, self.episode_times = [], [], []
        self._index = index
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        # In SB3 the outermost layer may be one of the user's wrappers.
        if name.startswith("_") or name == "env":
            return object.__getattribute__(self, name)
        return self.get_wrapper_attr(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or "_owner" not in self.__dict__:
            self.__dict__[name] = value
        else:
            self.set_wrapper_attr(name, value)

    def add_episode(self, score: float, length: int, seconds: float) -> None:
        self.episode_returns.append(score)
        self.episode_lengths.append(length)
        self.episode_times.append(seconds)

    @property
    def env(self) -> Env[Any, Any]:  # type: ignore[override]
        if (env := self._owner.inline_env(self._index)) is None:
            raise AttributeError(
                "The environments are not Python objects in this process. Use get_attr, set_attr "
                "and env_method, or with a Gymnasium environment hardware.vec=inline."
            )
        return env

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def render(self) -> Any:
        return self._owner.picture(self._index)

    def step(self, action: Any) -> Any:
        return self._owner.env_method("step", action, indices=self._index)[0]

    def reset(self, **keywords: Any) -> Any:
        return self._owner.env_method("reset", indices=self._index, **keywords)[0]

    def get_wrapper_attr(self, name: str) -> Any:
        return self._owner.get_attr(name, self._index)[0]

    def has_wrapper_attr(self, name: str) -> bool:
        return self._owner.has_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := force or self.has_wrapper_attr(name):
            self._owner.set_attr(name, value, self._index)
        return is_set


def _pickled_attributes(env: Env[Any, Any]) -> list[bytes]:
    """The attributes of an environment's layers that are values, and no simulator's objects."""
    pickled = []
    for value in (value for layer in layers(env) for value in vars(layer).values()):
        if isinstance(value, _VALUES | deque | set | np.random.Generator) or user_classes([value]):
            with contextlib.suppress(Exception):
                pickled.append(b"" if isinstance(value, Env) else pickle.dumps(value))
    return pickled
