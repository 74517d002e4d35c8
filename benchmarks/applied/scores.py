"""Scoring on an applied task: 0 is the best of random and constant play, and 1 is the rule."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from applied.task import Task
from rlx.envs.trial import random_action

# Every player meets the same episodes. No training run has these seeds.
SEEDS = range(10**6, 10**6 + 100)

Player = Callable[[Task, Any], Any]  # from an environment and its observation to an action


def mean_return(task: type[Task], player: Player, seeds: range = SEEDS) -> float:
    env, returns = task(), []
    env.action_space.seed(0)
    for seed in seeds:
        observation, total, is_done = env.reset(seed=seed)[0], 0.0, False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(player(env, observation))
            total, is_done = total + reward, terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)


def policy_return(task: type[Task], policy: Any) -> float:
    """Return the mean return of `run.policy()`. All episodes are played side by side."""
    envs = [task() for _ in SEEDS]
    seen = [env.reset(seed=seed)[0] for env, seed in zip(envs, SEEDS, strict=True)]
    returns, is_done, state = np.zeros(len(envs)), np.zeros(len(envs), bool), None
    while not is_done.all():
        batch = (
            {key: np.stack([part[key] for part in seen]) for key in seen[0]}
            if isinstance(seen[0], dict)
            else np.stack(seen)
        )
        masks = np.stack(list(map(_masks, envs))) if policy.algorithm.masked else None
        actions, state = policy.predict(batch, state, deterministic=True, action_masks=masks)
        for index in np.flatnonzero(~is_done):
            seen[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            returns[index] += reward
            is_done[index] = terminated or truncated
    return float(returns.mean())


@functools.cache
def anchors(task: type[Task]) -> tuple[float, float]:
    """Return the returns that score 0 and 1."""
    best_constant = max(_constant_players(task), key=lambda p: mean_return(task, p, SEEDS[:20]))
    trivial = best_constant, lambda env, _: random_action(env.action_space, _masks(env))
    return max(mean_return(task, player) for player in trivial), mean_return(task, task.rule)


def score(task: type[Task], value: float) -> float:
    zero, one = anchors(task)
    return (value - zero) / (one - zero)


def _masks(env: Any) -> Any:
    return env.action_masks() if hasattr(env, "action_masks") else None


def _constant_players(task: type[Task]) -> Iterator[Player]:
    """Yield a player for each action, or each of a grid. A masked one plays the first legal."""
    space = task.action_space
    if isinstance(space, spaces.Box):
        axes = np.linspace(space.low, space.high, 41 if space.shape == (1,) else 13).T
        actions: Any = itertools.product(*axes)
    else:
        actions = range(space.n)

    def play(action: Any, env: Task, _: Any) -> Any:
        masks = _masks(env)
        return action if masks is None or masks[action] else int(masks.argmax())

    return (functools.partial(play, action) for action in actions)
