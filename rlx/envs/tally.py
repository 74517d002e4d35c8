"""Checking that a step's numbers are finite, and adding its scores to the games' totals."""

import math
from array import array

import numpy as np

from rlx.envs.batch import Observation, Step, arrays
from rlx.errors import RunError

try:
    from rlx.envs._tally import try_tally
except ImportError:  # rlx was installed without a compiler

    def try_tally(step: Step, totals: "array[float]") -> bool:
        """`tally` in C, for the usual sound step. False means that it has done nothing."""
        return False


def tally(step: Step, totals: "array[float]") -> None:
    require_finite(step.observations, "observation")
    require_finite(step.rewards, "reward")
    if step.scores is not step.rewards:
        require_finite(step.scores, "reward")
    for end in step.ends:
        if not end.broken:
            require_finite(end.final_observation, "observation", end.env)
    in_place = np.frombuffer(totals)
    in_place += step.scores


def require_finite(values: Observation, what: str, env: int | None = None) -> None:
    """`values` are those of `env`, or else have a row for each environment."""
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
