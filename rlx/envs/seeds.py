"""Seeds for environments, all derived from the run's seed."""

from functools import cache

import numpy as np

# ALE takes 31 bits. Training draws from the lower half and evaluation from the upper.
_HALF = 2**30


def training_seed(run_seed: int, number: int) -> int:
    """A run's seed number `number`. Runs with neighbouring seeds start far apart."""
    return (_scattered(run_seed) + number) % _HALF


def evaluation_seed(run_seed: int, episode: int) -> int:
    """The seed of an evaluation episode, which no training episode has."""
    return _HALF + (_scattered(run_seed) + episode) % _HALF


def construction_seed(seed: int) -> int:
    """For what an environment draws as it is built: apart from the seeds of all episodes."""
    return 2 * _HALF + seed


@cache
def _scattered(run_seed: int) -> int:
    return int(np.random.SeedSequence(run_seed).generate_state(1)[0])
