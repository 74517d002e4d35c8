"""A step's numbers are checked before anything is learnt from them."""

import numpy as np
import pytest

from rlx.envs.vector.base import EndedEpisodes, Step, check_step
from rlx.errors import RunError

ENVS = 3


def finite_step(dtype):
    yes = np.array([True])
    ended = EndedEpisodes(np.array([1]), np.ones((1, 2), dtype), ~yes, yes, [()])
    return Step(np.ones((ENVS, 2), dtype), np.ones(ENVS), np.array([1.0, 2.0, 3.0]), ended)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        (lambda step: step.observations, "Environment 2 .* observation"),
        (lambda step: step.rewards, "Environment 2 .* reward"),
        (lambda step: step.scores, "Environment 2 .* reward"),
        (lambda step: step.ended.final_observations, "Environment 1 .* observation"),
    ],
    ids=["observations", "rewards", "scores", "final observation"],
)
def test_a_nan_or_an_infinity_is_reported_with_its_environment(dtype, value, part, complaint):
    step = finite_step(dtype)
    part(step).flat[-1] = np.finfo(part(step).dtype).max
    check_step(step)
    part(step).flat[-1] = value
    with pytest.raises(RunError, match=complaint):
        check_step(step)
