"""Playing episodes in which a demonstrator labels every state, in environments of their own."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlx.config.algorithms import algorithm_of
from rlx.config.schema import TrainConfig
from rlx.demos.demonstrators import Demonstrator
from rlx.demos.transitions import Transitions, join
from rlx.envs.quick_check import quick_check, trial_backend
from rlx.envs.seeding import training_seed
from rlx.envs.vector.base import Observation, Step, check_finite, map_nested, set_rows
from rlx.envs.vector.pool import EnvPool
from rlx.errors import EnvironmentFault, InputError

_MAX_COPIES = 8
_MAX_EPISODE_STEPS = 10_000

Player = Callable[[Observation, np.ndarray | None], np.ndarray]  # from observations and masks


class Played(NamedTuple):
    """Some episodes: their steps, and the score of each."""

    transitions: Transitions
    scores: list[float]


class Playground:
    """The environments in which demonstrations are played. Training's own stay untouched.

    Episodes come in waves: all copies are reset together, and only the first episode of each is
    kept. So a batched simulator's reset steps stay out, and short episodes are not favoured.
    """

    def __init__(self, config: TrainConfig, demonstrator: Demonstrator) -> None:
        self._config, self._demonstrator = config, demonstrator
        batch = quick_check(config.env, config.hardware).trial.batch
        count = min(config.n_envs, _MAX_COPIES) if demonstrator.keeps_copies_apart else 1
        if batch:
            count = batch.fixed_size or _MAX_COPIES
        env = dataclasses.replace(demonstrator.env, info_keys=[], info_sums=[])
        try:
            backend = trial_backend(env, config.hardware)
            self._envs = EnvPool(env, count, backend, seed=training_seed(config.seed, -1))
        except EnvironmentFault as error:
            raise InputError(
                f"Demonstrations need a copy of {env.name} beside training's. {error}\nIf only one "
                "can run at a time, give a trace as demos.source: `rlx eval trace=FILE.csv`."
            ) from None
        self._seeds_used = 0
        self._episode_length = math.inf  # the mean of the last wave

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()

    def env_state(self) -> bytes | None:
        """Return the state of the wrappers, on which the clone's observations may depend."""
        return self._envs.save_state([0])[0]

    def play(
        self,
        player: Player | None,
        *,
        episodes: float = math.inf,
        steps: float = math.inf,
        max_length: float = _MAX_EPISODE_STEPS,
    ) -> Played:
        """Play whole episodes until either limit is reached. With no `player`, the demonstrator."""
        parts: list[Transitions] = []
        scores: list[float] = []
        taken = 0
        while len(scores) < episodes and taken < steps:
            wanted = episodes - len(scores)
            if steps < math.inf:
                wanted = max(math.ceil((steps - taken) / self._episode_length), 1)
            wave = self._play_wave(player, int(min(wanted, self._envs.num_envs)), max_length)
            parts.append(wave.transitions)
            scores += wave.scores
            taken += wave.transitions.size
            self._episode_length = wave.transitions.size / len(wave.scores)
        return Played(join(parts), scores)

    def _play_wave(self, player: Player | None, count: int, max_length: float) -> Played:
        envs, demonstrator = self._envs, self._demonstrator
        # Training's seeds count up from the run's first, and these count down from it.
        self._seeds_used += envs.num_envs
        seeds = [training_seed(self._config.seed, at - self._seeds_used) for at in envs.indices]
        observations = demonstrator.reset(envs, seeds)
        is_masked, adaptation = algorithm_of(self._config.algo).masked, demonstrator.adaptation
        starts, is_playing = np.ones(envs.num_envs, bool), np.arange(envs.num_envs) < count
        scores, rows, copies = np.zeros(envs.num_envs), list[Transitions](), list[np.ndarray]()
        while is_playing.any():
            seen = self._as_policy_sees(observations)
            masks = np.stack(envs.env_method(envs.indices, "action_masks")) if is_masked else None
            labels = demonstrator.label(envs, observations, starts)
            actions = player(seen, masks) if player else labels
            step = envs.step(adaptation.action(actions) if adaptation else actions)
            following, truncated = _outcome(step)
            terminated, following = step.dones & ~truncated, self._as_policy_sees(following)
            check_finite(following, "observation")
            check_finite(step.scores, "reward")
            is_cut = len(rows) + 1 >= max_length
            truncated = ~terminated if is_cut else truncated
            rewards = step.rewards * self._config.env.reward_scale
            row = Transitions(
                seen, actions, labels, rewards, following, terminated, truncated, masks
            )
            copies.append(np.flatnonzero(is_playing))
            rows.append(row.take(copies[-1]))
            scores[is_playing] += step.scores[is_playing]
            is_playing &= ~(step.game_over | is_cut)
            observations, starts = step.observations, step.dones
        by_episode = np.argsort(np.concatenate(copies), kind="stable")
        return Played(join(rows).take(by_episode), scores[:count].tolist())

    def _as_policy_sees(self, observations: Observation) -> Observation:
        adaptation = self._demonstrator.adaptation
        return adaptation.observation(observations) if adaptation else observations


def _outcome(step: Step) -> tuple[Observation, np.ndarray]:
    """Return the observations that a step led to, before any reset, and which were cut short."""
    truncated = np.zeros(len(step.rewards), bool)
    if step.ended is None:
        return step.observations, truncated
    observations = map_nested(np.copy, step.observations)
    set_rows(observations, step.ended.indices, step.ended.final_observations)
    truncated[step.ended.indices] = step.ended.truncated
    return observations, truncated
