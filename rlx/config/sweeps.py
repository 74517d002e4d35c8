"""The keys of sweeps and searches. They are not part of any run's configuration."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rlx.config.schema import TASK_KEYS
from rlx.config.settings import Count, Integer, Positive, PositiveCount, section, setting

SHIPPED_SPACE = "shipped"
DEFAULT_RUNS, DEFAULT_SEEDS = 50, 5
# These keys must be the same in all trials of a search.
UNTUNABLE_KEYS = ("env", "algo", "seed", "total_timesteps", *TASK_KEYS)
LIMITS = "runs", "minutes", "trials"
# The keys that `rlx resume` takes for a search, besides the hardware keys.
RESUME_KEYS = (*(f"tune.{name}" for name in (*LIMITS, "finalists", "seeds")), "parallel")

Names = Annotated[
    list[str], BeforeValidator(lambda names: names if isinstance(names, list) else [names])
]


@section
class SweepConfig:
    """The keys that every sweep has."""

    parallel: PositiveCount | Literal["auto"] | None = setting(
        None, "Jobs at a time; auto is one for each core. A sweep's default is 1."
    )


@section
class TuneConfig:
    """The `tune` keys."""

    runs: PositiveCount | None = setting(
        None, f"The steps of the whole search, in full runs. {DEFAULT_RUNS} if no limit is set."
    )
    minutes: Positive | None = setting(None, "The time of the whole search.")
    trials: PositiveCount | None = setting(None, "The most settings to try.")
    score: Literal["eval", "success"] = setting(
        "eval", "What is maximised: evaluation's mean return, or its success rate."
    )
    space: Names = setting(
        [SHIPPED_SPACE], "A YAML file in place of rlx's space; [shipped,FILE] adds; [] is none."
    )
    rungs: Annotated[PositiveCount, Field(le=10)] = setting(
        2, "How many times trials are compared, the end included. 1 pauses no trial."
    )
    reduction: Annotated[Integer, Field(ge=2, le=100)] = setting(
        2, "The best 1/N of the trials go on from a rung, to N times as many steps."
    )
    finalists: PositiveCount | None = setting(
        None, "How many of the best trials race on further seeds. By default it follows the budget."
    )
    seeds: Annotated[Count, Field(le=1000)] | None = setting(
        None,
        f"Fresh seeds for the verdict: {DEFAULT_SEEDS}, or fewer on a small budget. 0 also leaves "
        "out the race.",
    )
