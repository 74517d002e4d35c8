"""The keys of sweeps and searches. They are not part of any run's configuration."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlx.config.settings import Count, Fraction, Integer, Positive, PositiveCount, section, setting

SHIPPED_SPACE = "shipped"
DEFAULT_TRIALS = 50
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


@section
class SweeperConfig:  # OLD, and all below
    """The `hydra.sweeper` keys under `hydra/sweeper=optuna`, named as in Hydra's own plugin."""

    _target_: str = setting("OptunaSweeper", "Marks a sweep as a search.")
    sampler: dict[str, Any] = setting({}, "An Optuna sampler's class and arguments.")
    direction: Literal["maximize", "minimize"] = setting("maximize", "What to do to the score.")
    storage: str | None = setting(None, "The study's database. Default: in the sweep's folder.")
    study_name: str | None = setting(None, "The study in that database.")
    n_trials: PositiveCount = setting(20, "Trials to add to it.")
    n_jobs: PositiveCount = setting(2, "Trials at a time, under a launcher that runs several.")
    max_failure_rate: Fraction = setting(1.0, "Give up when more of the trials have failed.")
    params: dict[str, Any] | None = setting(None, "The space, in Hydra's sweep syntax.")
    search_space: dict[str, dict[str, Any]] | None = setting(None, "The space, in an older form.")
    custom_search_space: str | None = setting(None, "A function of the config and the trial.")


def asks_for_search(composed: Any) -> bool:
    """Whether a composed configuration has chosen Optuna as Hydra's sweeper."""
    return "OptunaSweeper" in composed.hydra.sweeper._target_


def _sampler(name: str, keys: str = "") -> dict[str, Any]:
    """A key that stays null is left to Optuna."""
    return {"_target_": f"optuna.samplers.{name}Sampler", **dict.fromkeys(f"seed {keys}".split())}


_PARZEN = "consider_prior prior_weight consider_magic_clip consider_endpoints n_startup_trials"
# The choices of hydra/sweeper/sampler.
SAMPLERS = {
    "tpe": _sampler("TPE", f"{_PARZEN} n_ei_candidates multivariate warn_independent_sampling"),
    "motpe": _sampler("TPE", f"{_PARZEN} n_ehvi_candidates"),
    "random": _sampler("Random"),
    "grid": _sampler("Grid"),
    "cmaes": _sampler(
        "CmaEs",
        "x0 sigma0 independent_sampler warn_independent_sampling consider_pruned_trials "
        "restart_strategy inc_popsize use_separable_cma source_trials",
    ),
    "nsgaii": _sampler(
        "NSGAII", "population_size mutation_prob crossover_prob swapping_prob constraints_func"
    ),
}
