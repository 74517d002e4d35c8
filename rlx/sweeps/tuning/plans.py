"""From a command's words to the record of a search that has not begun."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlx.analysis.text import counted
from rlx.config.composition import Composer, lenient
from rlx.config.environments import TASK_KEYS
from rlx.config.hydra_command import HydraCommand
from rlx.config.overrides import concealed_word, key_of
from rlx.config.resolving import Resolver
from rlx.config.schema import parse_config
from rlx.config.secrets import concealed
from rlx.config.sweeps import USUAL_TRIALS, SweeperConfig, TuneConfig, asks_for_search
from rlx.config.validation import validate
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder
from rlx.runs.search import SearchRecord
from rlx.runs.sweep import Job, SweepRecord
from rlx.sweeps import planning
from rlx.sweeps.hydra_sweep import has_own_launcher
from rlx.sweeps.tuning.halving import rung_steps
from rlx.sweeps.tuning.space import distribution, space_words, sweepers_words
from rlx.system.console import short_path
from rlx.system.cores import available_cores

# More trials at a time would leave the sampler too little to learn from.
_MOST_BY_DEFAULT = 8
_SAME_IN_ALL_TRIALS = ("env", "algo", "seed", "total_timesteps", *TASK_KEYS)

log = logging.getLogger(__name__)


def plan_tuning(
    command: HydraCommand, composer: Composer, composed: DictConfig, tune: TuneConfig
) -> SweepRecord:
    """The record of `rlx tune`."""
    if has_own_launcher(composed):
        raise InputError("rlx tune takes no Hydra launcher. For SLURM, write hardware=slurm.")
    in_files = sweepers_words(_sweeper_keys(composed)) if asks_for_search(composed) else []
    in_files += space_words(tune.space, str(composed.algo.get("name")))
    fixed, space = _split(composer, [*in_files, *command.overrides])
    if not space:
        raise InputError("There is nothing to tune. Add a key with values: algo.gamma=0.9,0.99")
    for key in (key for key in map(key_of, space) if key in _SAME_IN_ALL_TRIALS):
        raise InputError(f"{key} must be the same in all trials. Give it one value.")
    job = planning.plan_job(composer, fixed, 0)
    config = parse_config(job.config)
    wanted, on_slurm = planning.parallel_of(composed), config.hardware.launcher == "slurm"
    parallel = planning.jobs_at_a_time(wanted or "auto", config)
    if wanted is None:
        parallel = _MOST_BY_DEFAULT if on_slurm else min(parallel, _MOST_BY_DEFAULT)
    # Rounding depends on the threads, so the command that repeats a trial has to name them.
    has_one_core = on_slurm or available_cores() // parallel <= config.hardware.ranks
    if not tune.minutes:
        tune = dataclasses.replace(tune, trials=tune.trials or USUAL_TRIALS)
    search = SearchRecord(
        fixed=fixed,
        pinned=["hardware.threads=1"] * (has_one_core and config.hardware.threads == "auto"),
        config=job.config,
        space=space,
        rungs=rung_steps(config.total_timesteps, tune.rungs, tune.reduction),
        tune=vars(tune),
    )
    return _record(command, parallel, search)


def plan_sweepers_search(
    command: HydraCommand, composer: Composer, composed: DictConfig
) -> SweepRecord:
    """The record of `rlx train -m` under Optuna: every trial goes to its end, on one seed."""
    keys = _sweeper_keys(composed)
    keys["direction"] = str(keys["direction"]).lower()
    is_told = any(key_of(each) == "hydra.sweeper.direction" for each in command.overrides)
    if keys["direction"] == "minimize" and not is_told:
        log.warning("The score is maximised, unless hydra.sweeper.direction=minimize is typed.")
        keys["direction"] = "maximize"
    stored = concealed(keys, "hydra.sweeper", hold=False)
    sweeper = validate(SweeperConfig, stored, "hydra.sweeper.")
    fixed, space = _split(composer, [*sweepers_words(keys), *command.overrides])
    first = planning.plan_job(composer, [*fixed, *_ends(composer, space, 0)], 0)
    config = parse_config(first.config)
    wanted = planning.parallel_of(composed)
    parallel = planning.jobs_at_a_time(wanted, config)
    if composed.get("parallel") is None:
        parallel = sweeper.n_jobs if has_own_launcher(composed) else min(parallel, sweeper.n_jobs)
    search = SearchRecord(
        fixed=fixed,
        config=first.config,
        space=space,
        rungs=[config.total_timesteps],
        tune=vars(TuneConfig(trials=sweeper.n_trials, rungs=1, finalists=1, seeds=0, space=[])),
        sweeper=vars(sweeper),
    )
    return _record(command, parallel, search)


def reference_words(composer: Composer, search: SearchRecord) -> list[str]:
    """The overrides that gave the record its `config`."""
    return [*search.fixed, *(_ends(composer, search.space, 0) if search.sweeper else [])]


def samples(composer: Composer, search: SearchRecord) -> dict[str, list[str]]:
    """A space is too large to check whole; its lowest and highest settings stand for it."""
    found = {} if search.sweeper else {"The defaults": search.fixed}
    # Each algorithm and environment has keys and values of its own.
    groups = {key: values for key, values in search.space.items() if key in ("env", "algo")}
    others = {key: values for key, values in search.space.items() if key not in groups}
    for chosen in itertools.product(*(composer.choices(f"{k}={v}") for k, v in groups.items())):
        for end in 0, -1:
            words = [*chosen, *_ends(composer, others, end)]
            found[f"A trial with {' '.join(words)}"] = [*search.fixed, *words]
    return found


def check_samples(search: SearchRecord, jobs: Iterable[Job]) -> None:
    """Raise if the trials would have no scores that can be compared."""
    for key, values in search.space.items():
        distribution(key, values)
    for config in (parse_config(job.config) for job in jobs):
        if not config.eval.episodes:
            raise InputError("A search tunes on the evaluation score. Raise eval.episodes.")
        if len(search.rungs) > 1 and (config.stop.score is not None or config.stop.patience):
            raise InputError(
                "stop.score and stop.patience go by evaluations, and each rung adds one. Leave "
                "them out, or train every trial to its end: tune.rungs=1"
            )


def log_plan(sweep: SweepFolder, record: SweepRecord) -> None:
    """Say what `rlx tune` is about to do."""
    if not (search := record.search) or search.sweeper:
        return
    config, tune = search.config, search.tune
    budgets = [counted(tune["trials"], "trial")] if tune["trials"] else []
    budgets += [f"{tune['minutes']:g} minutes"] if tune["minutes"] else []
    log.info(
        "Tuning %s on %s in %s: %s, %s at a time, compared at %s steps.",
        *(config["algo"]["name"], config["env"]["name"], short_path(sweep.path)),
        *(" or ".join(budgets), record.parallel, " / ".join(f"{each:,}" for each in search.rungs)),
    )
    for key, values in search.space.items():
        log.info("  %s=%s", key_of(key), values)


def _record(command: HydraCommand, parallel: int, search: SearchRecord) -> SweepRecord:
    return SweepRecord(
        command=command.typed, working_dir=os.getcwd(), parallel=parallel, jobs=[], search=search
    )


def _sweeper_keys(composed: DictConfig) -> dict[str, Any]:
    """The space stays as it was written, for each trial to resolve."""
    keys: Any = OmegaConf.to_container(composed.hydra.sweeper)
    plain = [f"hydra.sweeper.{name}" for name in keys if name != "params"]
    values = Resolver(composed).values(plain)
    return keys | {key.rpartition(".")[2]: value for key, value in values.items()}


def _split(composer: Composer, words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The overrides with one value, and the space of the others. A key's last mention counts."""
    last = {key_of(word): word for word in words if key_of(word) != "parallel"}
    fixed, space = [], {}
    for word in map(concealed_word, last.values()):
        choices = composer.choices(word)
        if not choices:
            raise InputError(f"{word} has no values. Give it some.")
        if len(set(choices)) == 1:
            fixed.append(lenient(choices[0]))
        else:
            key, _, values = word.partition("=")
            space[key] = values
    return fixed, space


def _ends(composer: Composer, space: dict[str, str], end: int) -> list[str]:
    return [lenient(composer.choices(f"{key}={values}")[end]) for key, values in space.items()]
