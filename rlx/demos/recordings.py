"""Recordings: demonstrations that were played earlier, in a trace or in a Minari dataset.

They hold the environment's own observations and actions. So they pass through the run's wrappers
and its adaptation here, as they would have in training.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlx.config.algorithms import algorithm_of
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.demos.spaces import adaptation_of, declared_spaces, to_policy_actions
from rlx.demos.transitions import Transitions, join
from rlx.envs.adaptation import build_nested, choice_counts, is_text, leaves, value_at
from rlx.envs.families.gym import add_wrappers, make_raw_env
from rlx.envs.quick_check import quick_check
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.state import add_to_checksum, numeric_attributes, save_state
from rlx.envs.vector.base import arrays_in, map_nested, take_rows
from rlx.envs.wrappers import GymEnv, ResetResult, StepResult, as_number, layers
from rlx.errors import InputError, user_traceback
from rlx.runs.trace import Trace, cells_of, read_trace

# A continuous action may lie this share of its range beyond a bound, from rounding.
_TOLERANCE = 0.01


class Recording(NamedTuple):
    """Recorded episodes, in the policy's spaces."""

    transitions: Transitions
    scores: list[float]
    env_state: bytes | None  # of the wrappers, after they have seen the episodes
    digest: str | None  # of the recorded episodes or the policy that played; None for a rule


class _Episode(NamedTuple):
    """One episode in declared spaces. It has one more observation than it has steps."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    is_terminated: bool
    masks: np.ndarray | None = None


def from_trace(path: Path, config: TrainConfig) -> Recording:
    """Read a trace. Raises InputError, with the name of a column, if it does not fit the run."""
    trace, (observations, actions) = read_trace(path), _own_spaces(config)
    for group, space in ("observation", observations), ("action", actions):
        trace.values(group, space)
        _check_range(trace, group, space)
    parts = list(trace.episodes().values())[: _count(config, len(trace.episodes()))]
    episodes = [_trace_episode(part, observations, actions, config) for part in parts]
    return _as_recording(episodes, config, observations, actions)


def from_minari(dataset_id: str, config: TrainConfig) -> Recording:
    """Read a Minari dataset that is on this machine. Raises InputError if it does not fit."""
    try:
        import minari
    except ImportError:
        raise InputError("Minari is not installed. Run: pip install 'rlx[minari]'") from None
    observations, actions = _own_spaces(config)
    try:
        dataset = minari.load_dataset(dataset_id)
        _check_dataset_spaces(dataset, observations, actions)
        chosen = itertools.islice(dataset.iterate_episodes(), _count(config, len(dataset)))
        episodes = [
            _Episode(each.observations, each.actions, each.rewards, bool(each.terminations[-1]))
            for each in chosen
            if len(each.rewards)
        ]
    except FileNotFoundError:
        raise InputError(
            "Minari has no such dataset on this machine. `minari list local` shows those that it "
            f"has, and `minari download {dataset_id}` fetches a public one."
        ) from None
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise InputError(f"Minari cannot read the dataset: {error}") from None
    return _as_recording(episodes, config, observations, actions)


def _count(config: TrainConfig, available: int) -> int:
    """Return how many episodes to use."""
    wanted = config.demos.episodes or available
    if wanted > available:
        raise InputError(f"It has {available} episodes. Lower demos.episodes={wanted}.")
    return wanted


def _has_wrappers(config: TrainConfig) -> bool:
    env = config.env
    return isinstance(env, GymConfig) and (bool(env.wrappers) or env.frame_stack > 1)


def _own_spaces(config: TrainConfig) -> tuple[Space[Any], Space[Any]]:
    """Return the spaces of the environment itself, beneath the run's wrappers."""
    env = config.env
    if isinstance(env, GymConfig) and env.action_repeat > 1:
        raise InputError(
            f"A recording does not say whether its actions lasted env.action_repeat="
            f"{env.action_repeat} steps. Leave that key out, or give a rule or a run."
        )
    if not _has_wrappers(config):
        return declared_spaces(config)
    assert isinstance(env, GymConfig)
    with seeded_global_rng(0), make_raw_env(env) as raw:
        observations, actions = raw.observation_space, raw.action_space
    return observations, actions


# Traces.


def _check_range(trace: Trace, group: str, space: Space[Any]) -> None:
    """Raise for a value outside its space. Many environments exceed their observations' Box."""

    def bounds(leaf: Any) -> tuple[Any, Any]:
        if is_text(leaf) or (isinstance(leaf, spaces.Box) and group == "observation"):
            return None, None
        if isinstance(leaf, spaces.Box):
            return leaf.low, leaf.high
        low = np.broadcast_to(getattr(leaf, "start", 0), leaf.shape)
        return low, low + choice_counts(leaf).reshape(leaf.shape) - 1

    lows = cells_of(group, build_nested(space, lambda leaf: bounds(leaf)[0]))
    highs = cells_of(group, build_nested(space, lambda leaf: bounds(leaf)[1]))
    for name, low in lows.items():
        column, high = trace.columns[name], highs[name]
        slack = _TOLERANCE * (high - low) if isinstance(low, np.floating) else 0
        for row in np.flatnonzero((column < low - slack) | (column > high + slack)):
            raise InputError(
                f"{trace.path}, line {trace.lines[row]}: {name} is {column[row]:g}, and the "
                f"environment has {low:g} to {high:g}. Give it in the environment's own units."
            )


def _trace_episode(
    trace: Trace, observation_space: Space[Any], action_space: Space[Any], config: TrainConfig
) -> _Episode:
    for name in "terminated", "truncated":
        for row in np.flatnonzero(trace.columns[name][:-1]):
            raise InputError(
                f"{trace.path}, line {trace.lines[row]}: {name} is set, and the episode goes on. "
                "Give each episode a number of its own."
            )
    last, is_terminated = trace.take(slice(-1, None)), bool(trace.columns["terminated"][-1])
    rows = np.arange(len(trace))
    observations = trace.values("observation", observation_space)
    if any(np.isfinite(last.columns[name][0]) for name in last.names("final_observation")):
        final = last.values("final_observation", observation_space)
        observations = _append(observations, final)
    elif is_terminated:  # Nothing is learnt from the observation after the end.
        observations = take_rows(observations, np.append(rows, rows[-1]))
    else:  # The last row only shows what the step before it led to.
        trace = trace.take(rows[:-1])
    masks = _trace_masks(trace, config) if algorithm_of(config.algo).masked else None
    actions = trace.values("action", action_space)
    return _Episode(observations, actions, trace.columns["reward"], is_terminated, masks)


def _append(batch: Any, more: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _append(part, more[key]) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_append, batch, more))
    return np.concatenate([batch, more])


def _trace_masks(trace: Trace, config: TrainConfig) -> np.ndarray | None:
    """Return the legal actions. Without them, the clone learns to prefer its action to all."""
    if not trace.names("mask"):
        return None
    width = int(choice_counts(quick_check(config.env, config.hardware).action_space).sum())
    return trace.values("mask", spaces.MultiBinary(width)).astype(bool)


# Minari.


def _check_dataset_spaces(dataset: Any, observations: Space[Any], actions: Space[Any]) -> None:
    def outline(space: Space[Any]) -> dict[Any, Any]:
        parts = [(path, leaf) for path, leaf in leaves(space) if not is_text(leaf)]
        return {path: leaf.shape if isinstance(leaf, spaces.Box) else leaf for path, leaf in parts}

    if outline(dataset.observation_space) != outline(observations):
        name, recorded, own = "observation", dataset.observation_space, observations
    elif dataset.action_space != actions:
        name, recorded, own = "action", dataset.action_space, actions
    else:
        return
    raise InputError(
        f"Its {name} space is {recorded}, and the environment's is {own}. "
        "Give the env that it was recorded in."
    )


# From the environment's own spaces to the policy's.


def _as_recording(
    episodes: list[_Episode], config: TrainConfig, observations: Space[Any], actions: Space[Any]
) -> Recording:
    episodes = [episode for episode in episodes if len(episode.rewards)]
    if not episodes:
        raise InputError("It has no step to learn from. Record some episodes.")
    scores, env_state = [float(episode.rewards.sum()) for episode in episodes], None
    contents = f"{add_to_checksum(tuple(episode[:4] for episode in episodes), 0):08x}"
    if _has_wrappers(config):
        episodes, env_state = _through_wrappers(episodes, config, _Playback(observations, actions))
    data = join(list(_as_transitions(episodes, config)))
    seen = [*arrays_in(data.observations), *arrays_in(data.next_observations)]
    if not all(np.isfinite(array).all() for array in (data.rewards, data.actions, *seen)):
        raise InputError("It holds NaN or infinite values. Leave out the episodes that have them.")
    return Recording(data, scores, env_state, contents)


def _as_transitions(episodes: Iterable[_Episode], config: TrainConfig) -> Iterator[Transitions]:
    adaptation, space = adaptation_of(config), quick_check(config.env, config.hardware).action_space
    for episode in episodes:
        seen = adaptation.observation(episode.observations) if adaptation else episode.observations
        actions = to_policy_actions(episode.actions, adaptation)
        rows = np.arange(len(actions))
        if isinstance(space, spaces.Box):
            actions = actions.clip(space.low, space.high)
        is_last = rows == rows[-1]
        yield Transitions(
            observations=take_rows(seen, rows),
            actions=actions,
            labels=actions,
            rewards=episode.rewards * config.env.reward_scale,
            next_observations=take_rows(seen, rows + 1),
            terminated=is_last & episode.is_terminated,
            truncated=is_last & (not episode.is_terminated),
            masks=episode.masks,
        )


class _Playback(GymEnv):
    """An environment that repeats `episode`. It raises unless it gets the recorded actions."""

    episode: _Episode

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        self.steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> StepResult:
        episode, recorded = self.episode, take_rows(self.episode.actions, self.steps)
        for path, _ in leaves(self.action_space):
            if not np.allclose(value_at(action, path), value_at(recorded, path)):
                raise ValueError("a wrapper has changed the recorded action")
        reward, self.steps = float(episode.rewards[self.steps]), self.steps + 1
        is_last = self.steps == len(episode.rewards)
        terminated = is_last and episode.is_terminated
        return self._observation(), reward, terminated, is_last and not terminated, {}

    def _observation(self) -> Any:
        return map_nested(np.copy, take_rows(self.episode.observations, self.steps))


def _through_wrappers(
    episodes: list[_Episode], config: TrainConfig, playback: _Playback
) -> tuple[list[_Episode], bytes | None]:
    """Return the episodes as the run's wrappers show them, and the wrappers' state afterwards."""
    assert isinstance(config.env, GymConfig)
    try:
        with seeded_global_rng(config.seed):
            env = add_wrappers(playback, config.env)
            as_built = dict(enumerate(map(numeric_attributes, layers(env)[:-1])))
            if env.action_space != playback.action_space:
                raise ValueError("a wrapper has changed the action space")
            shown = [_replay(env, playback, each, seed) for seed, each in enumerate(episodes)]
            return shown, save_state(env, as_built)
    except Exception as error:
        raise InputError(
            "A recording has the environment's own steps, and these cannot pass through "
            f"env.wrappers:\n{user_traceback(error)}\nLeave that wrapper out, or give a run."
        ) from None


def _replay(env: GymEnv, playback: _Playback, episode: _Episode, seed: int) -> _Episode:
    playback.episode = episode
    observations, rewards = [copy.deepcopy(env.reset(seed=seed)[0])], list[float]()
    terminated = truncated = False
    while not (terminated or truncated):
        action = take_rows(episode.actions, len(rewards))
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(copy.deepcopy(observation))
        rewards.append(as_number(reward))
        if playback.steps != len(rewards):
            raise ValueError("a wrapper takes several steps for one action")
    batch: Any = create_empty_array(env.observation_space, len(observations))
    rows = np.arange(len(rewards))
    return _Episode(
        concatenate(env.observation_space, observations, batch),
        take_rows(episode.actions, rows),
        np.array(rewards),
        bool(terminated),
        None if episode.masks is None else episode.masks[rows],
    )
