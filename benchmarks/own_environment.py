"""What private generators and checksums add to a step of a user's environment.

It steps Gymnasium's CartPole and an empty subclass of it in turns, with no agent.
"""

import statistics
import time

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from rlx.config.environments import GymConfig
from rlx.envs.families import make_vector_env

ROUNDS, STEPS = 15, 1_000


class Own(CartPoleEnv):
    pass


def microseconds_a_step(envs, count):
    actions = np.random.default_rng(0).integers(2, size=(STEPS, count))
    envs.reset(envs.indices, range(count))
    start = time.perf_counter()
    for action in actions:
        envs.step(action)
    return 1e6 * (time.perf_counter() - start) / actions.size


if __name__ == "__main__":
    gym.register("Own-v0", Own, max_episode_steps=500)
    configs = [GymConfig(family="gym", id=name) for name in ("CartPole-v1", "Own-v0")]
    for count, has_callbacks in (1, False), (8, False), (1, True):
        pair = [make_vector_env(config, count) for config in configs]
        if not has_callbacks:
            pair[1].use_fast_rng_swap()
        rounds = [[microseconds_a_step(envs, count) for envs in pair] for _ in range(ROUNDS)]
        stock = statistics.median(first for first, _ in rounds)
        extra = statistics.median(second - first for first, second in rounds)
        case = f"n_envs={count}, with callbacks" if has_callbacks else f"n_envs={count}"
        print(f"{case}: {stock:.0f} µs a step, and {extra:.0f} µs more as a user's class")
