"""Checking that what environments return is finite."""

import math

import numpy as np

from rlx.envs.vector.base import Observation, Step, arrays
from rlx.errors import RunError


def check_step(step: Step) -> None:
    """Raise if any observation or reward of a step is NaN or infinite."""
    check_finite(step.observations, "observation")
    check_finite(step.rewards, "reward")
    if step.scores is not step.rewards:
        check_finite(step.scores, "reward")
    for end in step.ends:
        if not end.broken:
            check_finite(end.final_observation, "observation", end.env)


def check_finite(values: Observation, what: str, env: int | None = None) -> None:
    """Raise if a value is NaN or infinite. They are `env`'s, or have a row for each one."""
    for part in arrays(values):
        # One product is several times quicker than testing each value, but may overflow.
        if part.dtype.kind != "f" or math.isfinite(np.vdot(part, part)):
            continue
        for place in np.argwhere(~np.isfinite(np.atleast_1d(part))):
            value = np.atleast_1d(part)[tuple(place)]
            raise RunError(
                f"Environment {place[0] if env is None else env} returned a NaN or infinite "
                f"{what} ({value}). Nothing was learnt from it. Mend the environment, then resume."
            )
