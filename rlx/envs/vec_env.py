"""The adapter that shows rlx's environments to SB3 as a `VecEnv`.

This is the only module in rlx.envs that imports SB3, or relies on the private names of its VecEnv.
"""

import contextlib
import copy
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from typing import Any, NamedTuple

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

from rlx.config.environments import family_of
from rlx.envs.journal import CallKind, EnvCall
from rlx.envs.state import PLAIN_VALUE
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vector.base import (
    Observation,
    Step,
    concatenate,
    map_nested,
    qualified_name,
    set_rows,
    take_rows,
)
from rlx.envs.wrappers import GymEnv, layers

# Shared by all copies whose episode goes on, so that a step creates no object for each of them.
_NO_INFO: dict[str, Any] = {}
# The attributes of SB3's Monitor that a checkpoint saves.
_MONITOR_STATE = ("rewards", "total_steps", "episode_returns", "episode_lengths", "episode_times")
# All of its public attributes.
_MONITOR_ATTRIBUTES = {
    *_MONITOR_STATE,
    *("get_total_steps", "get_episode_rewards", "get_episode_lengths", "get_episode_times"),
    *("t_start", "needs_reset", "allow_early_resets", "results_writer"),
    *("reset_keywords", "info_keywords", "current_reset_info"),
}


class ArrayStep(NamedTuple):
    """What a VecEnv's `step` returns, with arrays in place of its `infos`."""

    observations: Observation
    rewards: np.ndarray
    dones: np.ndarray
    cut_short: np.ndarray | None = None  # the copies whose episode was truncated, if any
    final_observations: Observation = None  # of those episodes


def step_arrays_of(env: VecEnv) -> Callable[[np.ndarray], ArrayStep]:
    """Return the quickest function that steps a VecEnv."""
    # SB3's wrappers pass on unknown attributes, and would be skipped. So this asks the class.
    if getattr(type(env), "step_arrays", None):
        return env.step_arrays  # type: ignore[attr-defined]
    return lambda actions: as_array_step(*env.step(actions))


def as_array_step(
    observations: Observation, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
) -> ArrayStep:
    """Convert the result of a VecEnv's `step`."""
    finals = {
        index: infos[index]["terminal_observation"]
        for index in dones.nonzero()[0].tolist()
        if infos[index].get("TimeLimit.truncated")
        and infos[index].get("terminal_observation") is not None
    }
    if not finals:
        return ArrayStep(observations, rewards, dones)
    rows = [map_nested(lambda part: np.asarray(part)[None], one) for one in finals.values()]
    return ArrayStep(observations, rewards, dones, np.array(list(finals)), concatenate(rows))


class SpacesVecEnv(VecEnv):
    """A VecEnv with spaces but no environments: enough to build a model or to load statistics."""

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
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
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
    """The training environments. `on_episodes` gets the whole episodes that end in each step.

    Steps carry the environments' own `infos` only under `tracker.with_infos`.
    """

    def __init__(
        self,
        tracker: EpisodeTracker,
        on_episodes: Callable[[list[Episode]], None],
        elapsed: Callable[[], float] = lambda: 0.0,
    ) -> None:
        envs, config = tracker.envs, tracker.config
        super().__init__(
            envs.num_envs,
            envs.observation_space,
            envs.action_space,
            family_of(config).stacks_frames,
            envs.adaptation_recipe,
        )
        self.seconds_stepping = 0.0  # the trainer reads and clears it
        self._tracker, self._on_episodes, self._elapsed = tracker, on_episodes, elapsed
        self._reward_scale = config.reward_scale
        # As in the tracker. Only a batched simulator has reset steps.
        self.just_reset: np.ndarray | None = None
        self.awaiting_reset: np.ndarray | None = None
        # `ResetSteps` sets these two. `on_step` gets `just_reset`.
        self.on_step: Callable[[np.ndarray | None], None] | None = None
        self.reset_step_is_done = False

    @property
    def is_batched(self) -> bool:
        """Whether one object of the user's steps all copies."""
        return self._tracker.config.is_batched

    def reset(self) -> VecEnvObs:
        return self._tracker.reset()

    def step_wait(self) -> VecEnvStepReturn:
        step, episodes, rewards, dones = self._step(self._actions)
        infos = [_NO_INFO] * self.num_envs if step.infos is None else self._infos(step, episodes)
        if ended := step.ended:
            truncated = ended.truncated.tolist()
            for row, index in enumerate(ended.indices.tolist()):
                infos[index] = infos[index] | {
                    "terminal_observation": take_rows(ended.final_observations, row),
                    "TimeLimit.truncated": truncated[row],
                }
        return step.observations, rewards, dones, infos

    def step_arrays(self, actions: np.ndarray) -> ArrayStep:
        """Take a step as `step` does, but make no object for each copy."""
        step, _, rewards, dones = self._step(actions)
        if (ended := step.ended) and (rows := ended.truncated.nonzero()[0]).size:
            finals = take_rows(ended.final_observations, rows)
            return ArrayStep(step.observations, rewards, dones, ended.indices[rows], finals)
        return ArrayStep(step.observations, rewards, dones)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in self._attributes:
            return super().get_attr(attr_name, indices)
        return self._tracker.envs.get_attr(self._select(indices), attr_name)

    def has_attr(self, attr_name: str) -> bool:
        envs = self._tracker.envs
        return attr_name in self._attributes or all(envs.has_attr(envs.indices, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._tracker.call(self._select(indices), EnvCall(CallKind.SET_ATTR, attr_name, (value,)))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        call = EnvCall(CallKind.ENV_METHOD, method_name, args, kwargs)
        results = self._tracker.call(self._select(indices), call, may_only_read=True)
        # HER asks for the rewards of other goals, and learns from them beside the real ones.
        if method_name == "compute_reward" and self._reward_scale != 1:
            return [reward * self._reward_scale for reward in results]
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._tracker.envs.is_wrapped(self._select(indices), qualified_name(wrapper_class))

    def close(self) -> None:
        self._tracker.close()

    def _step(self, actions: np.ndarray) -> tuple[Step, list[Episode], np.ndarray, np.ndarray]:
        """Return a step, its whole episodes, and its rewards and dones as SB3 has them."""
        tracker, start = self._tracker, time.perf_counter()
        step, episodes = tracker.step(actions)
        self.seconds_stepping += time.perf_counter() - start
        if episodes:
            self._on_episodes(episodes)
        rewards = step.rewards if self._reward_scale == 1 else step.rewards * self._reward_scale
        dones = step.dones
        if self.on_step:
            self.just_reset, self.awaiting_reset = tracker.just_reset, tracker.awaiting_reset
            self.on_step(self.just_reset)
            if self.reset_step_is_done and self.just_reset is not None:
                dones[self.just_reset] = True
        return step, episodes, rewards.astype(np.float32), dones

    def _select(self, indices: VecEnvIndices) -> list[int]:
        """Return SB3's `indices` as a list, with negative ones counted from the end."""
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _infos(self, step: Step, episodes: list[Episode]) -> list[dict[str, Any]]:
        """Return the infos as SB3's DummyVecEnv of Monitors would."""
        infos = [info | {"TimeLimit.truncated": False} for info in step.infos or []]
        for index, score, length, extras in episodes:
            result = {"r": round(score, 6), "l": length, "t": round(self._elapsed(), 6)}
            keys = self._tracker.config.info_columns
            infos[index]["episode"] = result | dict(zip(keys, extras, strict=True))
        return infos


class UserCodeVecEnv(TrainingVecEnv, DummyVecEnv):
    """The training environments for callbacks and subclasses, as SB3's `make_vec_env` gives them.

    That is a DummyVecEnv of environments that render as `rgb_array`, each inside a Monitor.

    User code can get hold of an environment and set its attributes directly, which a resume cannot
    repeat. To notice that, this class remembers the attributes after each of its own calls, and
    compares them before the next.
    """

    # The `__dict__` of every layer once user code holds an environment, and a copy of each.
    _watched: Sequence[dict[str, Any]] = ()
    _remembered: Sequence[dict[str, Any]] = ()
    step_arrays = None  # type: ignore[assignment]  # The Monitors are filled from the infos.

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
        self._uses_seeds = False
        with contextlib.suppress(AttributeError):
            self.metadata = tracker.envs.get_attr([0], "metadata")[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep only the spaces when user code copies or pickles something that refers to this."""
        return SpacesVecEnv, (self.num_envs, self.observation_space, self.action_space)

    @property
    def envs(self) -> list[Any]:  # type: ignore[override]
        return self._monitors

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        return self._actions

    @property
    def buf_obs(self) -> dict[Any, np.ndarray]:  # type: ignore[override]
        observations = copy.deepcopy(self._tracker.observations)
        return observations if isinstance(observations, dict) else {None: observations}

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        return [info or {} for info in self._tracker.envs.reset_infos(range(self.num_envs))]

    @reset_infos.setter
    def reset_infos(self, infos: list[dict[str, Any]]) -> None:
        """Ignore VecEnv's constructor. The infos stay with the environments until they are read."""

    def forget_seeds(self) -> None:
        """Drop the seeds that SB3 set with the model's, and use only those that user code sets."""
        self._reset_seeds()
        self._uses_seeds = True

    def reset(self) -> VecEnvObs:
        with self._own_call():
            observations = super().reset()
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
                if self._uses_seeds and (seed is not None or options):
                    kwargs = {"seed": seed, "options": options or None}
                    call = EnvCall(CallKind.ENV_METHOD, "reset", (), kwargs)
                    observation, _ = self._tracker.call([index], call)[0]
                    set_rows(observations, index, observation)
                self._monitors[index].rewards = []
        self._reset_seeds()
        self._reset_options()
        return copy.deepcopy(observations)

    def step_wait(self) -> VecEnvStepReturn:
        # `_own_call` is written out here, since this runs at every step.
        if self._watched:
            self.check_for_direct_edits()
        observations, rewards, dones, self.buf_infos = super().step_wait()
        self.remember_attributes()
        self.buf_rews, self.buf_dones = rewards.copy(), dones.copy()
        # User code may write into the observations that it gets, and the tracker keeps these.
        copied = observations.copy() if self.keys[0] is None else copy.deepcopy(observations)
        return copied, rewards, dones, self.buf_infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._belongs_to_monitor(attr_name):
            return [getattr(self._monitors[index], attr_name) for index in self._select(indices)]
        with self._own_call():
            values = super().get_attr(attr_name, indices)
        if any(isinstance(value, Env) or inspect.ismethod(value) for value in values):
            self._start_watching()
        return values

    def has_attr(self, attr_name: str) -> bool:
        with self._own_call():
            return attr_name in _MONITOR_ATTRIBUTES or super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        with self._own_call():
            super().set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if self._belongs_to_monitor(method_name):
            return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]
        if method_name == "get_wrapper_attr":
            return self.get_attr(args[0], indices)
        with self._own_call():
            if method_name == "render":
                return self._tracker.envs.render(self._select(indices))
            return super().env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        if issubclass(Monitor, wrapper_class):
            return [True for _ in self._get_indices(indices)]
        return super().env_is_wrapped(wrapper_class, indices)

    def gym_env(self, index: int) -> GymEnv | None:
        """Hand one environment to user code, if it is a Python object in this process."""
        envs = self._tracker.envs.gym_envs()
        self._start_watching()
        return envs[index] if envs else None

    def state_dict(self) -> list[dict[str, Any]]:
        """Return what the Monitors have recorded."""
        return [
            {name: copy.copy(getattr(monitor, name)) for name in _MONITOR_STATE}
            for monitor in self._monitors
        ]

    def load_state_dict(self, state: list[dict[str, Any]] | None) -> None:
        """Restore what `state_dict` returned. Call it after the tracker's replay."""
        for monitor, recorded in zip(self._monitors, state or [], strict=False):
            vars(monitor).update(recorded)
        self.remember_attributes()

    def remember_attributes(self) -> None:
        """Accept the environments as they are now, for the next `check_for_direct_edits`."""
        if self._watched:
            self._remembered = list(map(dict.copy, self._watched))

    def check_for_direct_edits(self) -> None:
        """Tell the tracker if user code has assigned to an attribute of an environment.

        An edit in place, such as to a list, is not seen here. It shows when a resume replays.
        """
        for now, before in zip(self._watched, self._remembered, strict=True):
            if len(now) == len(before) and all(map(is_, now.values(), before.values())):
                continue
            for name, value in now.items():
                if value is not before.get(name) and isinstance(value, PLAIN_VALUE):
                    self._tracker.record_unrepeatable_edit(
                        f"{name} was set on an environment from training_env.envs or get_attr, "
                        "which rlx cannot repeat; it can with set_attr and env_method"
                    )

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[None]:
        """Check for direct edits, and then accept whatever the block changes."""
        self.check_for_direct_edits()
        yield
        self.remember_attributes()

    def _start_watching(self) -> None:
        if not self._watched:
            envs = self._tracker.envs.gym_envs() or []
            self._watched = [vars(layer) for env in envs for layer in layers(env)]
            self.remember_attributes()

    def _infos(self, step: Step, episodes: list[Episode]) -> list[dict[str, Any]]:
        for monitor, score in zip(self._monitors, step.scores.tolist(), strict=True):
            monitor.rewards.append(score)
            vars(monitor)["total_steps"] += 1  # `_MonitorView.__setattr__` would be slower
        for index in () if self.just_reset is None else self.just_reset.tolist():
            self._monitors[index].rewards = []
            vars(self._monitors[index])["total_steps"] -= 1
        for index, score, length, _ in episodes:
            self._monitors[index].add_episode(score, length, self._elapsed())
        if ended := step.ended:
            for index in ended.indices[ended.game_over].tolist():
                self._monitors[index].rewards = []
        return super()._infos(step, episodes)

    def _belongs_to_monitor(self, name: str) -> bool:
        """An environment's own attribute, such as `total_steps`, hides the Monitor's."""
        return name in _MONITOR_ATTRIBUTES and not super().has_attr(name)


class _MonitorView(Monitor[Any, Any]):
    """One of `training_env.envs`: SB3's Monitor, filled with the episodes that rlx has scored.

    Everything else goes through the VecEnv, and so works on every back end.
    """

    def __init__(self, owner: UserCodeVecEnv, index: int) -> None:
        self._observation_space, self._action_space = owner.observation_space, owner.action_space
        self._metadata = self._cached_spec = self.results_writer = None
        self.t_start, self.needs_reset, self.allow_early_resets = time.time(), False, True
        self.reset_keywords, self.info_keywords, self.current_reset_info = (), (), {}
        self.rewards, self.total_steps = [], 0
        self.episode_returns, self.episode_lengths, self.episode_times = [], [], []
        self._index = index
        self._owner = owner  # from here on, a new attribute is set on the environment

    def __getattr__(self, name: str) -> Any:
        # In SB3, `envs[i]` may be one of the user's wrappers, so their attributes are offered too.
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
    def env(self) -> GymEnv:  # type: ignore[override]
        if (env := self._owner.gym_env(self._index)) is None:
            raise AttributeError(
                "The environments are not Python objects in this process. Use get_attr, set_attr "
                "and env_method, or with a Gymnasium environment hardware.vec=inline."
            )
        return env

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def render(self) -> Any:
        return self._owner.env_method("render", indices=self._index)[0]

    def step(self, action: Any) -> Any:
        return self._owner.env_method("step", action, indices=self._index)[0]

    def reset(self, **kwargs: Any) -> Any:
        return self._owner.env_method("reset", indices=self._index, **kwargs)[0]

    def get_wrapper_attr(self, name: str) -> Any:
        return self._owner.get_attr(name, self._index)[0]

    def has_wrapper_attr(self, name: str) -> bool:
        return self._owner.has_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := force or self.has_wrapper_attr(name):
            self._owner.set_attr(name, value, self._index)
        return is_set
