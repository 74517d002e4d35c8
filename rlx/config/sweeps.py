"""The keys of sweeps and searches. They are not part of any run's configuration."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rlx.config.schema import TASK_KEYS
from rlx.config.settings import Count, Integer, Positive, PositiveCount, section, setting

SHIPPED_SPACE = "shipped"
DEFAULT_TRIALS = 50
# These keys must be the same in all trials of a search.
UNTUNABLE_KEYS = ("env", "algo", "seed", "total_timesteps", *TASK_KEYS)
# The keys that `rlx resume` takes for a search, besides the hardware keys.
RESUME_KEYS = ("tune.trials", "tune.minutes", "tune.finalists", "tune.seeds", "parallel")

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

    trials: PositiveCount | None = setting(
        None, f"Settings to try. {DEFAULT_TRIALS}, unless tune.minutes is set."
    )
    minutes: Positive | None = setting(None, "Start no new trial after this long.")
    score: Literal["eval", "success"] = setting(
        "eval", "What is maximised: evaluation's mean return, or its success rate."
    )
    space: Names = setting(
        [SHIPPED_SPACE], "A YAML file in place of rlx's space; [shipped,FILE] adds; [] is none."
    )
    rungs: Annotated[PositiveCount, Field(le=10)] = setting(
        3, "How many times trials are compared, the end included. 1 pauses no trial."
    )
    reduction: Annotated[Integer, Field(ge=2, le=100)] = setting(
        3, "The best 1/N of the trials go on from a rung, to N times as many steps."
    )
    finalists: PositiveCount = setting(3, "How many of the best trials are trained on fresh seeds.")
    seeds: Annotated[Count, Field(le=1000)] = setting(
        5, "Fresh seeds for each finalist and for the defaults."
    )
