"""A family of environments whose simulator is batched: points that should move to the origin."""

import numpy as np
from gymnasium import spaces

from rlx.envs.vector.base import EndedEpisodes, Step, VectorEnv

LENGTH = 7


def make_vector_env(config, seeds, threads):
    return Points(len(seeds))


class Points(VectorEnv):
    def __init__(self, count):
        self.num_envs = count
        self.observation_space = spaces.Box(-9, 9, (2,))
        self.action_space = spaces.Box(-1, 1, (2,))
        self.places, self.ages = np.zeros((count, 2), np.float32), np.zeros(count, int)
        self.seeds = np.zeros(count, int)

    def reset(self, indices, seeds):
        self.seeds[indices], self.ages[indices] = seeds, 0
        self.places[indices] = 2 * np.sin(self.seeds[indices, None] * [1, 2])
        return self.places[indices]

    def step(self, actions, reseeds={}, with_infos=False):  # noqa: B006
        self.places += 0.1 * actions
        self.ages += 1
        rewards, ended = -np.linalg.norm(self.places, axis=1).astype(float), None
        if (indices := np.flatnonzero(self.ages == LENGTH)).size:
            yes = np.ones(len(indices), bool)
            ended = EndedEpisodes(indices, self.places[indices], yes, yes, [()] * len(indices))
            self.reset(indices, [reseeds.get(i, self.seeds[i] + 1) for i in indices.tolist()])
        infos = [{} for _ in self.indices] if with_infos else None
        return Step(self.places.copy(), rewards, rewards, ended, infos)
