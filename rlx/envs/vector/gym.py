"""A `VectorEnv` over a list of Gymnasium environments, which it steps one after another."""

import array
import contextlib
import copy
import dataclasses
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from rlx.envs.adaptation import Adapted
from rlx.envs.gl import explaining_gl_errors, prepare_headless_rendering
from rlx.envs.journal import MAX_REPLAY_STEPS
from rlx.envs.seeding import EnvRng, PreservedRng, seeded_global_rng, uses_torch
from rlx.envs.state import (
    Numbers,
    add_to_checksum,
    attribute_checksums,
    load_state,
    numeric_attributes,
    save_state,
)
from rlx.envs.trial import Trial, build_measured, try_out
from rlx.envs.vector.base import (
    EndedEpisodes,
    EnvSnapshot,
    Observation,
    Renderer,
    Step,
    VectorEnv,
    concatenate,
    qualified_name,
    stack,
    take_rows,
)
from rlx.envs.wrappers import GymEnv, RawScore, StepResult, as_number, info_term, layers
from rlx.errors import InputError
from rlx.system.user_code import source_checksums, user_classes

_SPACES = "observation_space", "action_space"
# Every step adds an entry to a trail, and so does every reset.
_MAX_TRAIL_LENGTH = 2 * MAX_REPLAY_STEPS + 1

Result = TypeVar("Result")


class GymVectorEnv(VectorEnv):
    """Steps Gymnasium environments in turn, and resets each when its episode ends.

    `make` is called once for each of `seeds`, which fix what the constructor draws at random.
    `has_user_code` says that `make` may put the user's functions into a library's wrappers. The
    user's classes are detected without it.
    """

    def __init__(
        self,
        make: Callable[[], GymEnv],
        seeds: Sequence[int],
        info_keys: Sequence[str] = (),
        info_sums: Sequence[str] = (),
        *,
        has_user_code: bool = False,
    ) -> None:
        self._copies: list[_EnvCopy] = []
        with contextlib.ExitStack() as close_on_error:
            for seed in seeds:
                with seeded_global_rng(seed):
                    env, self._build_cost = build_measured(make)
                close_on_error.callback(env.close)
                is_user_env = has_user_code or user_classes(layers(env))
                self._copies.append(_UserEnvCopy(env, seed) if is_user_env else _EnvCopy(env))
            close_on_error.pop_all()

        first = self._copies[0].env
        self.num_envs = len(seeds)
        # The agent gets copies of the spaces. It samples from them, and VecNormalize edits a Dict.
        self._own_space = first.observation_space
        self.observation_space = copy.deepcopy(first.observation_space)
        self.action_space = copy.deepcopy(first.action_space)
        self.adaptation_recipe = first.adaptation.recipe if isinstance(first, Adapted) else None

        self._step_functions = [env.step for env in self._copies]
        self._raw_scores = [env.raw_score for env in self._copies if env.raw_score]
        self._info_keys, self._sum_keys = info_keys, info_sums
        self._sums = np.zeros((self.num_envs, len(info_sums)))
        self._paused_result: StepResult | None = None
        user_copies = [env for env in self._copies if isinstance(env, _UserEnvCopy)]
        self._caller_rng: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if user_copies:
            self._caller_rng = PreservedRng(with_torch=any(env.uses_torch for env in user_copies))

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Observation:
        batches = []
        with self._caller_rng:
            for index, seed in zip(indices, seeds, strict=True):
                env = self._copies[index]
                self._step_functions[index], self._sums[index] = env.step, 0
                batches.append(stack([env.reset(seed, after_end=False)[0]], self._own_space))
        self._paused_result = copy.deepcopy(take_rows(batches[-1], 0)), 0.0, False, False, {}
        return concatenate(batches)

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        observations, rewards, ends = [], [], []
        infos: list[dict[str, Any]] | None = [] if with_infos else None
        with self._caller_rng:
            for index, step in enumerate(self._step_functions):
                observation, reward, terminated, truncated, info = step(actions[index])
                if infos is not None:
                    infos.append(dict(info))
                if self._sum_keys:
                    self._sums[index] += [info_term(info, key) for key in self._sum_keys]
                if terminated or truncated:
                    # Copied now, because the reset may write into the same array.
                    final = stack([observation], self._own_space)
                    extras = self._extras(index, info) if self._info_keys or self._sum_keys else ()
                    env = self._copies[index]
                    observation, game_over = env.reset(reseeds.get(index), after_end=True)
                    ends.append((index, final, not terminated, game_over, extras))
                    if game_over and self._sum_keys:
                        self._sums[index] = 0
                observations.append(observation)
                rewards.append(reward)
        scores = reward_array = np.array(rewards, dtype=np.float64).reshape(self.num_envs)
        if self._raw_scores:
            scores = np.array([raw_score.take() for raw_score in self._raw_scores])
        ended = _as_arrays(ends) if ends else None
        return Step(stack(observations, self._own_space), reward_array, scores, ended, infos)

    def close(self) -> None:
        for env in self.gym_envs():
            env.close()

    def pause(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._step_functions[index] = self._paused_step

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        return self._map(indices, lambda env: env.get_wrapper_attr(name))

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        def set_on_owner(env: GymEnv) -> None:
            # A plain setattr would leave the value on the outermost wrapper, where it is not read.
            owners = [layer for layer in layers(env) if hasattr(layer, name)]
            setattr(owners[0] if owners else env.unwrapped, name, value)

        self._map(indices, set_on_owner)

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return self._map(indices, lambda env: env.has_wrapper_attr(name))

    def env_method(
        self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        return self._map(indices, lambda env: env.get_wrapper_attr(name)(*args, **kwargs))

    def is_wrapped(self, indices: Sequence[int], wrapper: str) -> list[bool]:
        def class_names(env: GymEnv) -> set[str]:
            return {qualified_name(cls) for layer in layers(env) for cls in type(layer).__mro__}

        return [wrapper in class_names(self._copies[index].env) for index in indices]

    def render(self, indices: Sequence[int]) -> list[np.ndarray | None]:
        return self._map(indices, _render_rgb)

    def reset_infos(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self._copies[index].reset_info for index in indices]

    def gym_envs(self) -> list[GymEnv]:
        return [env.env for env in self._copies]

    def save_state(self, indices: Sequence[int]) -> list[bytes | None]:
        return self._map_copies(indices, lambda env: save_state(env.env, env.initial_numbers))

    def load_state(
        self,
        indices: Sequence[int],
        state: bytes | None,
        *,
        only_wrappers: bool = False,
        frozen: bool = False,
    ) -> list[list[str]]:
        return self._map(
            indices, lambda env: load_state(env, state, only_wrappers=only_wrappers, frozen=frozen)
        )

    def snapshot(self, indices: Sequence[int]) -> list[EnvSnapshot]:
        return self._map_copies(indices, lambda env: env.snapshot())

    def trail_end(self, indices: Sequence[int]) -> list[tuple[int, int] | None]:
        return [self._copies[index].trail_end() for index in indices]

    def try_out(
        self, indices: Sequence[int], steps: int, seconds: float, cautious: bool
    ) -> list[Trial | None]:
        trials = self._map(indices, lambda env: try_out(env, steps, seconds, cautious))
        return [dataclasses.replace(trial, build_cost=self._build_cost) for trial in trials]

    def use_fast_rng_swap(self) -> None:
        if isinstance(self._caller_rng, PreservedRng):
            self._caller_rng.in_full = False

    def _extras(self, index: int, info: Mapping[str, Any]) -> tuple[Any, ...]:
        return *map(info.get, self._info_keys), *self._sums[index].round(6).tolist()

    def _paused_step(self, action: object) -> StepResult:
        assert self._paused_result, "a reset comes before the first pause"
        return self._paused_result

    def _map(self, indices: Sequence[int], function: Callable[[GymEnv], Result]) -> list[Result]:
        return self._map_copies(indices, lambda env: function(env.env))

    def _map_copies(
        self, indices: Sequence[int], function: "Callable[[_EnvCopy], Result]"
    ) -> list[Result]:
        """Call a function that may run the user's code on each copy, under its own generators."""
        results = []
        with self._caller_rng:
            for index in indices:
                with self._copies[index].rng:
                    results.append(function(self._copies[index]))
        return results


class GymRenderer(GymVectorEnv, Renderer):
    """One Gymnasium environment that draws frames. `make` takes the render mode.

    One agent step is `frames_per_step` steps of the simulator, times those that wrappers skip.
    """

    def __init__(
        self,
        make: Callable[[str], GymEnv],
        seed: int,
        frames_per_step: int = 1,
        *,
        has_user_code: bool = False,
    ) -> None:
        prepare_headless_rendering()
        with explaining_gl_errors(), warnings.catch_warnings():
            # `frame` finds out whether the environment can draw, and names the remedy.
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            super().__init__(lambda: make("rgb_array"), [seed], has_user_code=has_user_code)
        (self._env,) = self.gym_envs()
        self._unwrapped_rate = _simulator_steps_per_second(self._env) / frames_per_step
        self._wrapper_skip = 1

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        step = super().step(actions, reseeds, with_infos)
        for raw_score in self._raw_scores:
            self._wrapper_skip = max(self._wrapper_skip, raw_score.steps_taken)
        return step

    def frame(self) -> np.ndarray:
        frame: Any = None
        with explaining_gl_errors(), contextlib.suppress(NotImplementedError):
            frame = self._env.render()
        if np.ndim(frame) not in (2, 3):
            raise InputError(
                "This environment cannot render, so it has no video. Give it a method render() "
                "that returns an array of height x width x 3 bytes. Or plot its steps: "
                "`rlx eval RUN trace=steps.csv`, then `rlx plot steps.csv`."
            )
        return np.asarray(frame)

    def steps_per_second(self) -> float:
        return self._unwrapped_rate / self._wrapper_skip


class _EnvCopy:
    """One environment of well-known libraries' classes, which draw only from `env.np_random`."""

    def __init__(self, env: GymEnv) -> None:
        self.env = env
        self.step: Callable[[Any], StepResult] = env.step
        self.raw_score = RawScore.find(env)
        self.rng: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self.reset_info: dict[str, Any] = {}
        self.initial_numbers: dict[int, Numbers] = {}  # see `save_state`
        self._state_at_seed: bytes | None = None

    def reset(self, seed: int | None, *, after_end: bool) -> tuple[Observation, bool]:
        """Return the first observation, and whether a new game began, rather than a new life."""
        state = None if seed is None else save_state(self.env)
        if self.raw_score:
            result, was_reset = self.raw_score.reset_from_outside(self.env, seed, after_end)
        else:
            result, was_reset = self.env.reset(seed=seed), True
        observation, self.reset_info = result
        is_new_game = was_reset or not after_end
        if seed is not None and is_new_game:
            self._state_at_seed = state
        return observation, is_new_game

    def snapshot(self) -> EnvSnapshot:
        state = save_state(self.env)
        return EnvSnapshot(self._state_at_seed, state) if state else EnvSnapshot()

    def trail_end(self) -> tuple[int, int] | None:
        return None


class _UserEnvCopy(_EnvCopy):
    """One environment with user code in it, which may draw from anything and hide any state.

    It gets private global generators, and keeps the checksums by which a resume verifies a replay.
    """

    def __init__(self, env: GymEnv, seed: int) -> None:
        super().__init__(env)
        classes = user_classes(layers(env))
        self.step = self._step
        self.uses_torch = uses_torch(classes)
        self.rng = EnvRng(seed, with_torch=self.uses_torch)
        self.initial_numbers = {
            depth: numeric_attributes(wrapper)
            for depth, wrapper in enumerate(layers(env)[:-1])
            if user_classes([wrapper])
        }
        # `EnvSnapshot` describes these.
        self._sources = source_checksums(classes)
        self._history, self._trail = 0, array.array("I")
        self._first_attributes: dict[str, int] | None = None
        self._attributes_at_seed: dict[str, int] = {}
        for name in _SPACES:
            # A space that is a class attribute would share its generator with the other copies.
            if isinstance(getattr(type(env.unwrapped), name, None), gym.Space):
                setattr(env.unwrapped, name, copy.deepcopy(getattr(env.unwrapped, name)))

    def reset(self, seed: int | None, *, after_end: bool) -> tuple[Observation, bool]:
        rng = self.rng
        if seed is not None:
            rng = EnvRng(seed, with_torch=self.uses_torch)
            self._seed_spaces(seed)
        with rng:
            observation, is_new_game = super().reset(seed, after_end=after_end)
        if seed is not None and is_new_game:
            self.rng, self._history, self._trail = rng, 0, array.array("I")
            self._attributes_at_seed = attribute_checksums(self.env)
        self._history = add_to_checksum(observation, self._history)
        self._trail.append(self._history)
        if self._first_attributes is None:
            self._first_attributes = self._attributes_at_seed
        return observation, is_new_game

    def snapshot(self) -> EnvSnapshot:
        attributes, first = attribute_checksums(self.env), self._first_attributes or {}
        return EnvSnapshot(
            state_at_seed=self._state_at_seed,
            state=save_state(self.env),
            history=self._history,
            sources=self._sources,
            attributes=attributes,
            # An attribute that never changes, such as a port or a process id, is not state.
            changed_attributes=[name for name in attributes if attributes[name] != first.get(name)],
            trail=self._trail.tobytes(),
            attributes_at_seed=self._attributes_at_seed,
        )

    def trail_end(self) -> tuple[int, int]:
        return len(self._trail), self._history

    def _step(self, action: Any) -> StepResult:
        with self.rng:
            result = self.env.step(action)
        observation, reward = result[0], result[1]
        self._history = add_to_checksum(reward, add_to_checksum(observation, self._history))
        if len(self._trail) < _MAX_TRAIL_LENGTH:
            self._trail.append(self._history)
        return (
            result if isinstance(reward, float) else (observation, as_number(reward), *result[2:])
        )

    def _seed_spaces(self, seed: int) -> None:
        for number, name in enumerate(_SPACES, 1):
            for layer in self.env, self.env.unwrapped:
                if isinstance(space := getattr(layer, name, None), gym.Space):
                    space.seed(seed + (number << 32))


def _as_arrays(ends: list[tuple[int, Observation, bool, bool, tuple[Any, ...]]]) -> EndedEpisodes:
    indices, finals, truncated, game_over, extras = zip(*ends, strict=True)
    flags = np.array(truncated, dtype=bool), np.array(game_over, dtype=bool)
    return EndedEpisodes(np.array(indices, dtype=np.intp), concatenate(finals), *flags, [*extras])


def _render_rgb(env: GymEnv) -> Any:
    """Render as `rgb_array`. Training sets no render mode, so that steps draw nothing."""
    prepare_headless_rendering()
    inner = env.unwrapped
    mode, inner.render_mode = inner.render_mode, inner.render_mode or "rgb_array"
    try:
        with explaining_gl_errors():
            return env.render()
    finally:
        inner.render_mode = mode


def _simulator_steps_per_second(env: GymEnv) -> float:
    """Return the steps in one second of simulated time, which `render_fps` need not be."""
    inner: Any = env.unwrapped
    modules = {cls.__module__ for cls in type(inner).__mro__}
    if "ale_py.env" in modules:
        skip = inner._frameskip
        return 60 / (skip if isinstance(skip, int) else statistics.mean(range(*skip)))
    if any(module.startswith("gymnasium.envs.") for module in modules) and hasattr(inner, "dt"):
        return 1 / float(inner.dt)
    return float(env.metadata.get("render_fps") or 30)
