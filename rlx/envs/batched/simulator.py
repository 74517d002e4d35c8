"""A user's batched simulator as a `VectorEnv`: a Gymnasium `VectorEnv`, or an SB3 `VecEnv`."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlx.envs.batched.arrays import (
    FINAL_OBSERVATION_KEYS,
    Info,
    converter_like,
    copy_array,
    copy_batch,
    copy_rows,
    info_rows,
    info_terms,
    to_numpy,
)
from rlx.envs.state import add_to_checksum
from rlx.envs.trial import random_action
from rlx.envs.vector.base import (
    EndedEpisodes,
    Observation,
    Step,
    VectorEnv,
    map_nested,
    qualified_name,
    set_rows,
    take_rows,
)
from rlx.envs.wrappers import layers
from rlx.errors import BrokenEnvironment, InputError
from rlx.system.user_code import mentions, user_classes

# SB3's classes are known by name, since importing them would load torch into every worker.
_SB3_VEC_ENV = "stable_baselines3.common.vec_env.base_vec_env.VecEnv"
_NORMALIZERS = {
    "stable_baselines3.common.vec_env.vec_normalize.VecNormalize",
    "gymnasium.wrappers.vector.stateful_observation.NormalizeObservation",
    "gymnasium.wrappers.vector.stateful_reward.NormalizeReward",
}
_RESET_MASK = "reset_mask"
_MODES = "gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED"


class _Result(NamedTuple):
    """What the user's `step` returned. The arrays are copies, with a row for each copy."""

    observations: Observation
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Info


def is_simulator_class(cls: type) -> bool:
    """Return whether a class is that of a batched simulator."""
    return issubclass(cls, gym.vector.VectorEnv) or _SB3_VEC_ENV in _class_names(cls)


def refuse_normalizers(env: Any) -> None:
    """Raise InputError if a simulator is inside a wrapper that keeps running statistics."""
    for layer in layers(env):
        if _NORMALIZERS & _class_names(type(layer)):
            raise InputError(
                f"The simulator is inside {type(layer).__name__}, whose statistics would not be "
                "saved with the policy, and which may distort the scores. Leave it out, and set "
                "normalize.obs=true or normalize.reward=true."
            )


def as_simulator(
    env: Any, count: int, info_keys: Sequence[str] = (), info_sums: Sequence[str] = ()
) -> "Simulator":
    """Return up to `count` copies of the user's simulator."""
    kind = GymnasiumSimulator if isinstance(env, gym.vector.VectorEnv) else SB3Simulator
    return kind(env, count, info_keys, info_sums)


class Simulator(VectorEnv):
    """The first `num_envs` of the `size` copies in a simulator, in the spaces that it declares.

    The two numbers differ only if the user's code fixes the size, and rlx needs fewer copies for
    a check or an evaluation. The other copies then run along unseen.
    """

    has_reset_steps = False
    fixed_size: int | None = None  # `size`, if rlx could not choose it

    def __init__(
        self, env: Any, count: int, info_keys: Sequence[str], info_sums: Sequence[str]
    ) -> None:
        self.env, self.size = env, int(_required(env, "num_envs", "the number of copies"))
        self.num_envs = min(count, self.size)
        self.observation_space, self.action_space = map(copy.deepcopy, self._spaces())
        self._made_up_space = copy.deepcopy(self.action_space)  # see `_own_actions`
        refuse_normalizers(env)
        self._info_keys, self._sum_keys = info_keys, info_sums
        self._all = np.arange(self.size)
        self.sums = np.zeros((self.size, len(info_sums)))
        self.awaiting_reset: np.ndarray | None = None  # the copies whose next step is a reset step

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Observation:
        """Reset all copies. A simulator takes one seed, which is the first."""
        assert len(indices) == self.num_envs, "the copies of a simulator are reset together"
        return self.restart(int(seeds[0]))

    def restart(self, seed: int | None) -> Observation:
        """Reset all copies. Without a seed, the generators go on from where they are."""
        observations = self._reset(seed)
        # The simulator gets its actions in the kind of array that it returns.
        self._to_own_array = converter_like(observations)
        self.sums[:], self.awaiting_reset = 0, None
        self._made_up_space.seed(0)
        return self._visible(self._copy(observations))

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        result = self._step(self._own_actions(actions))
        rewards, is_done = result.rewards, result.terminated | result.truncated
        reset_only, self.awaiting_reset = self.awaiting_reset, None
        for column, key in enumerate(self._sum_keys):
            self.sums[:, column] += info_terms(result.info, key, self.size)
        if reset_only is not None:
            rewards[reset_only], is_done[reset_only], self.sums[reset_only] = 0.0, False, 0.0
        # Everything in `info` is read now, since a reset may overwrite it.
        infos = (
            info_rows(result.info, self._all[: self.num_envs], self.size) if with_infos else None
        )
        done = is_done.nonzero()[0]
        scores, game_over = self._score(result, done)
        ended = None
        if done.size:
            extras = self._extras(result.info, done)
            self.sums[done[game_over]] = 0.0
            finals = self._end_episodes(result, done, actions)
            ended = EndedEpisodes(done, finals, ~result.terminated[done], game_over, extras)
        step = Step(result.observations, rewards, scores, ended, infos, (), self.awaiting_reset)
        return step if self.size == self.num_envs else self._visible_step(step)

    def close(self) -> None:
        self.env.close()

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        """Return the attribute of the simulator, once for each of `indices`."""
        return [getattr(self._owner_of(name), name)] * len(indices)

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        """Set an attribute of the simulator, and so of all its copies."""
        setattr(self._owner_of(name), name, value)

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return [hasattr(self._owner_of(name), name)] * len(indices)

    def env_method(
        self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the simulator once. `action_masks` has a row for each copy."""
        result = getattr(self._owner_of(name), name)(*args, **kwargs)
        if name == "action_masks":
            return list(to_numpy(result).reshape(self.size, -1)[list(indices)])
        return [result] * len(indices)

    def render(self, indices: Sequence[int]) -> list[np.ndarray | None]:
        frames = self._render()
        if frames is None:
            return [None for _ in indices]
        if not isinstance(frames, list | tuple) and np.ndim(frames := to_numpy(frames)) < 4:
            return [frames for _ in indices]  # It has drawn one picture of them all.
        return [None if frames[at] is None else to_numpy(frames[at]) for at in indices]

    @abstractmethod
    def _spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Return the observation space and the action space of one copy."""

    @abstractmethod
    def _reset(self, seed: int | None) -> Any:
        """Reset all copies, and return the simulator's own observations."""

    @abstractmethod
    def _step(self, actions: Any) -> _Result:
        """Step the simulator once."""

    @abstractmethod
    def _end_episodes(self, result: _Result, done: np.ndarray, actions: np.ndarray) -> Observation:
        """Return the last observations of the copies that are `done`, and get those reset."""

    @abstractmethod
    def _render(self) -> Any:
        """Return whatever the simulator draws."""

    def _score(self, result: _Result, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw rewards, and for each copy that is `done` whether its game is over."""
        return result.rewards, np.ones(len(done), dtype=bool)

    def _extras(self, info: Info, done: np.ndarray) -> list[tuple[Any, ...]]:
        if not (self._info_keys or self._sum_keys):
            return [()] * len(done)
        rows, sums = info_rows(info, done, self.size, self._info_keys), self.sums[done].round(6)
        pairs = zip(rows, sums.tolist(), strict=True)
        return [(*map(row.get, self._info_keys), *totals) for row, totals in pairs]

    def _own_actions(self, actions: Any, *, are_ignored: bool = False) -> Any:
        """Return the actions as the simulator takes them, with some for the unseen copies.

        It may check even an action that it ignores against its masks.
        """
        if made_up := range(0 if are_ignored else self.num_envs, self.size):
            actions = map_nested(lambda array: array[self._all % self.num_envs], actions)
            if self.has_attr([0], "action_masks")[0] and isinstance(actions, np.ndarray):
                masks = self.env_method(made_up, "action_masks")
                actions[made_up] = [random_action(self._made_up_space, mask) for mask in masks]
        return map_nested(self._to_own_array, actions)

    def _copy(self, observations: Any) -> Observation:
        return copy_batch(observations, self.observation_space, self.size)

    def _copy_column(self, value: Any, dtype: type, what: str) -> np.ndarray:
        return copy_array(value, (self.size,), dtype, what)

    def _visible(self, batch: Observation) -> Observation:
        return take_rows(batch, self._all[: self.num_envs])

    def _visible_step(self, step: Step) -> Step:
        ended = None
        if step.ended and (count := step.ended.indices.searchsorted(self.num_envs)):
            *arrays, extras = step.ended
            ended = EndedEpisodes._make(
                [*(take_rows(x, range(count)) for x in arrays), extras[:count]]
            )
        observations, rewards, scores = map(self._visible, step[:3])
        return step._replace(observations=observations, rewards=rewards, scores=scores, ended=ended)

    def _owner_of(self, name: str) -> Any:
        """Return the outermost wrapper that has an attribute, or else the simulator itself."""
        nested = layers(self.env)
        owners = (layer for layer in nested if name in vars(layer) or hasattr(type(layer), name))
        return next(owners, nested[-1])


class GymnasiumSimulator(Simulator):
    """A Gymnasium `VectorEnv`, in any of its three reset modes."""

    def __init__(
        self, env: Any, count: int, info_keys: Sequence[str], info_sums: Sequence[str]
    ) -> None:
        super().__init__(env, count, info_keys, info_sums)
        try:
            self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        except (KeyError, ValueError):
            raise BrokenEnvironment(
                "It does not say when it resets a copy whose episode has ended, and a wrong guess "
                f"would shift every episode by a step. Set metadata['autoreset_mode'] to {_MODES}."
            ) from None
        # These two can reset single copies in every mode, which spares them the reset steps.
        if self._mode is AutoresetMode.NEXT_STEP and type(env) in (SyncVectorEnv, AsyncVectorEnv):
            self._mode = AutoresetMode.DISABLED
        self.has_reset_steps = self._mode is AutoresetMode.NEXT_STEP
        classes = [*user_classes(layers(env)), *type(env.unwrapped).__mro__]
        self._mentions_mask = mentions(classes, _RESET_MASK)

    def _spaces(self) -> tuple[Space[Any], Space[Any]]:
        return (
            _required(self.env, "single_observation_space", "the observation space of one copy"),
            _required(self.env, "single_action_space", "the action space of one copy"),
        )

    def _reset(self, seed: int | None) -> Any:
        result = self.env.reset(seed=seed)
        return _unpacked(result, "reset", "observations", "info")[0]

    def _step(self, actions: Any) -> _Result:
        observations, rewards, terminated, truncated, info = _unpacked(
            self.env.step(actions), "step", *_Result._fields
        )
        return _Result(
            self._copy(observations),
            self._copy_column(rewards, float, "rewards"),
            self._copy_column(terminated, bool, "`terminated` flags"),
            self._copy_column(truncated, bool, "`truncated` flags"),
            info,
        )

    def _end_episodes(self, result: _Result, done: np.ndarray, actions: np.ndarray) -> Observation:
        if self._mode is AutoresetMode.SAME_STEP:
            return self._final_observations(result, done)
        finals = take_rows(result.observations, done)
        if self._mode is AutoresetMode.DISABLED:
            self._reset_some(result.observations, done)
            return finals
        if _find_final_observations(result.info) is not None:
            raise BrokenEnvironment(
                "Its info has final_obs, so it resets a copy in the step that ends the episode, "
                "but its metadata['autoreset_mode'] says NEXT_STEP. Make that SAME_STEP."
            )
        visible = done[done < self.num_envs]
        if len(visible) == self.num_envs:
            # No copy has an episode to go on with, so the reset step can be taken at once.
            first = self._step(self._own_actions(actions, are_ignored=True)).observations
            set_rows(result.observations, self._all, first)
        elif visible.size:
            self.awaiting_reset = visible
        return finals

    def _reset_some(self, observations: Observation, done: np.ndarray) -> None:
        """Reset the copies that are `done`, and put their first observations in their rows."""
        mask = np.zeros(self.size, dtype=bool)
        mask[done] = True
        result = self.env.reset(options={_RESET_MASK: self._to_own_array(mask)})
        first = self._copy(_unpacked(result, "reset", "observations", "info")[0])
        set_rows(observations, done, take_rows(first, done))
        # A difference alone proves nothing, since a simulator may add noise to what it shows.
        if not self._mentions_mask and add_to_checksum(first, 0) != add_to_checksum(
            observations, 0
        ):
            raise BrokenEnvironment(
                "Its reset changed the copies whose episodes had not ended. Under "
                f"AutoresetMode.DISABLED, reset only those in options['{_RESET_MASK}']."
            )

    def _final_observations(self, result: _Result, done: np.ndarray) -> Observation:
        finals = _find_final_observations(result.info)
        if finals is None:
            return _stand_ins(result, done, "info['final_obs']")
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            return copy_rows([finals[index] for index in done.tolist()], self.observation_space)
        return take_rows(self._copy(finals), done)

    def _render(self) -> Any:
        return self.env.render()


class SB3Simulator(Simulator):
    """An SB3 `VecEnv`, which resets a copy in the step that ends its episode."""

    def __init__(
        self, env: Any, count: int, info_keys: Sequence[str], info_sums: Sequence[str]
    ) -> None:
        super().__init__(env, count, info_keys, info_sums)
        from stable_baselines3.common.monitor import Monitor
        from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

        self._has_objects = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv)
        # A Monitor lies beneath the wrappers that clip rewards or end an episode at a lost life.
        self._has_monitors = self._has_objects and all(env.env_is_wrapped(Monitor))
        self._returns = np.zeros(self.size)

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        if self._has_objects:
            return self.env.get_attr(name, list(indices))
        return super().get_attr(indices, name)

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        if self._has_objects:
            self.env.env_method("set_wrapper_attr", name, value)
        else:
            super().set_attr(indices, name, value)

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        if self._has_objects:
            return [self.env.has_attr(name)] * len(indices)
        return super().has_attr(indices, name)

    def env_method(
        self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        if not self._has_objects:
            return super().env_method(indices, name, *args, **kwargs)
        results = self.env.env_method(name, *args, **kwargs)
        return [results[index] for index in indices]

    def _spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def _reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.env.seed(seed)
        self._returns[:] = 0.0
        return self.env.reset()

    def _step(self, actions: Any) -> _Result:
        observations, rewards, dones, infos = _unpacked(
            self.env.step(actions), "step", "observations", "rewards", "dones", "infos"
        )
        dones, truncated = self._copy_column(dones, bool, "dones"), np.zeros(self.size, dtype=bool)
        for index in dones.nonzero()[0].tolist():
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
        rewards = self._copy_column(rewards, float, "rewards")
        return _Result(self._copy(observations), rewards, dones & ~truncated, truncated, infos)

    def _score(self, result: _Result, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._has_monitors:
            return super()._score(result, done)
        # A game's last score makes up the difference between its rewards and the Monitor's sum.
        scores, rows = result.rewards.copy(), info_rows(result.info, done, self.size)
        game_over = np.array(["episode" in row for row in rows], dtype=bool)
        over = done[game_over]
        scores[over] = [row["episode"]["r"] for row in rows if "episode" in row]
        scores[over] -= self._returns[over]
        self._returns += scores
        self._returns[over] = 0.0
        return scores, game_over

    def _end_episodes(self, result: _Result, done: np.ndarray, actions: np.ndarray) -> Observation:
        finals = [
            row.get("terminal_observation") for row in info_rows(result.info, done, self.size)
        ]
        if any(final is None for final in finals):
            return _stand_ins(result, done, "infos[i]['terminal_observation']")
        return copy_rows(finals, self.observation_space)

    def _render(self) -> Any:
        return self.env.get_images()


def _find_final_observations(info: Info) -> Any:
    keys = FINAL_OBSERVATION_KEYS
    return (
        next((info[key] for key in keys if key in info), None)
        if isinstance(info, Mapping)
        else None
    )


def _stand_ins(result: _Result, done: np.ndarray, place: str) -> Observation:
    """Return something in place of last observations that are missing, if none is needed."""
    if not result.terminated[done].all():
        raise BrokenEnvironment(
            "The simulator cut an episode short and reset it, without giving its last observation. "
            f"The value of that observation is part of the return. Put it in {place}."
        )
    return take_rows(result.observations, done)


def _unpacked(result: Any, method: str, *names: str) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == len(names)):
        returned = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BrokenEnvironment(f"{method}() returned {returned}. Return ({', '.join(names)}).")
    return result


def _required(env: Any, name: str, meaning: str) -> Any:
    if (value := getattr(env, name, None)) is None:
        raise BrokenEnvironment(f"It has no {name}. Set self.{name} in __init__, to {meaning}.")
    return value


def _class_names(cls: type) -> set[str]:
    return set(map(qualified_name, cls.__mro__))
