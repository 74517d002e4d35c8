"""A search, `rlx tune`: planning it, running or resuming it, and announcing its winner.

scheduler.py decides what trains next, and search_schedule.py carries that out. search_space.py has
the settings to choose from, and search_budget.py the limits.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlx.config.changes import changed_config
from rlx.config.optuna_sweeper import sweeper_space, uses_optuna_sweeper
from rlx.config.resolver import Resolved, Resolver
from rlx.config.schema import parse_config, traits_of
from rlx.config.secrets import check_variables, masked
from rlx.config.settings import flatten, merged, validate
from rlx.config.sweeps import (
    DEFAULT_RUNS,
    DEFAULT_SEEDS,
    LIMITS,
    RESUME_KEYS,
    UNTUNABLE_KEYS,
    TuneConfig,
)
from rlx.config.words import Command, as_word, concealed_word, hydra_spelling, key_of, parse_value
from rlx.errors import InputError
from rlx.launch.caller import PythonCall
from rlx.launch.messages import resume_command
from rlx.runs.folder import SweepFolder
from rlx.runs.sweep import Job, SearchRecord, SweepRecord, run_with_init
from rlx.sweeps import planning
from rlx.sweeps.hydra_sweep import HydraSweep, uses_hydra_launcher
from rlx.sweeps.jobs import JobRunner, job_server, locked_sweep
from rlx.sweeps.search_budget import (
    check_budget,
    check_update_fits,
    describe_budget,
    plan_within_budget,
    rung_steps,
    steps_per_update,
)
from rlx.sweeps.search_schedule import SearchSchedule
from rlx.sweeps.search_space import Space, space_overrides
from rlx.system.console import print_result, short_path
from rlx.system.files import atomic_write
from rlx.system.fork_server import ForkServer
from rlx.system.objects import handles_in, without_digests
from rlx.system.resources import available_cores
from rlx.system.user_code import add_to_module_path

# With more trials at a time, the scheduler would have too few results to learn from.
_MAX_DEFAULT_PARALLEL = 8
# The plan that is printed knows of a space with fewer settings than trials by drawing this many.
_SETTINGS_COUNTED = 4096

log = logging.getLogger(__name__)


def start_search(
    sweep: SweepFolder,
    command: Command,
    resolver: Resolver,
    resolved: Resolved,
    tune: TuneConfig,
    python: PythonCall | None = None,
) -> int:
    """Plan, check and run a new search, and return the exit code."""
    start_time = time.monotonic()
    search, parallel = _plan_search(command, resolver, resolved.tree, tune)
    record = SweepRecord(
        command=command.typed, working_dir=os.getcwd(), parallel=parallel, jobs=[], search=search
    )
    config = parse_config(search.config)
    record = planning.with_python_code(record, python, config)
    with job_server(config, parallel) as server:
        samples = planning.plan_jobs(resolver, sweep, _sample_overrides(resolver, search))
        _check_comparable(search, samples.values())
        hydra = HydraSweep(resolver, resolved, sweep, record)
        factory = resolver.factory
        planning.check_jobs(server, sweep, samples, factory, needs_success=search.tunes_success)
        _log_plan(sweep, search, parallel)
        search.elapsed = time.monotonic() - start_time
        planning.create_sweep(sweep, record, factory)
        return _Search(sweep, record, resolver).run(server, hydra=hydra)


def resume_search(sweep: SweepFolder, record: SweepRecord, typed: Mapping[str, str]) -> int:
    """Continue a search, and return the exit code. `typed` has the text of each key=value."""
    stored = record.search
    assert stored is not None
    values = {key: parse_value(key, text) for key, text in typed.items()}
    hardware = {key: values[key] for key in values if key.partition(".")[0] == "hardware"}
    if refused := [key for key in typed if key not in (*RESUME_KEYS, *hardware)]:
        raise InputError(
            f"{refused[0]} cannot change in a search, whose trials must be alike; only "
            f"{', '.join(RESUME_KEYS)} and hardware can. Start another with rlx tune."
        )
    config = changed_config(parse_config(stored.config), hardware)
    if "parallel" in values:
        parallel = planning.jobs_at_a_time(values["parallel"], config)
        record = dataclasses.replace(record, parallel=parallel)
    _change_budget(stored, values)
    for run in stored.fresh:
        run.failure = None  # Try again: the cause may be fixed, and the verdict needs this run.
    with contextlib.ExitStack() as stack:
        with _in_working_dir(record):
            add_to_module_path(os.getcwd())
            resolver = Resolver(Command.of_line(record.command), planning.stored_factory(sweep))
            search = _Search(sweep, record, resolver)
            server = stack.enter_context(job_server(config, record.parallel))
        search.keep_original_settings()
        check_variables(stored.config)
        return search.run(server, [f"{key}={typed[key]}" for key in hardware])


def _plan_search(
    command: Command, resolver: Resolver, tree: DictConfig, tune: TuneConfig
) -> tuple[SearchRecord, int]:
    """Return the record of a search that has not begun, and the number of trials at a time."""
    if uses_hydra_launcher(tree):
        raise InputError("rlx tune takes no Hydra launcher. For SLURM, write hardware=slurm.")
    in_sweeper = sweeper_space(tree) if uses_optuna_sweeper(tree) else []

    def split(defaults: Mapping[str, Any] | None) -> tuple[list[str], dict[str, str]]:
        words = [*in_sweeper, *space_overrides(tune.space, defaults), *command.overrides]
        fixed, space = _split_overrides(resolver, words)
        for key in map(key_of, space):
            if key in UNTUNABLE_KEYS:
                raise InputError(f"{key} must be the same in all trials. Give it one value.")
        return fixed, space

    # The shipped space is centred on the defaults, which depend on the keys that are fixed.
    defaults = planning.plan_job(resolver, split(None)[0], 0)
    fixed, space = split(defaults.config)
    if not space:
        raise InputError("There is nothing to tune. Add a key with values: algo.gamma=0.9,0.99")
    config = parse_config(defaults.config)
    requested, on_slurm = planning.requested_parallel(tree), config.hardware.launcher == "slurm"
    parallel = planning.jobs_at_a_time(requested or "auto", config)
    if requested is None:
        parallel = _MAX_DEFAULT_PARALLEL if on_slurm else min(parallel, _MAX_DEFAULT_PARALLEL)
    # Rounding depends on the number of threads, so the command that repeats a trial must name it.
    has_one_core = on_slurm or available_cores() // parallel <= config.hardware.ranks
    pinned = ["hardware.threads=1"] if has_one_core and config.hardware.threads == "auto" else []
    if not any(getattr(tune, name) for name in LIMITS):
        more_seeds = max((tune.seeds or 0) - DEFAULT_SEEDS, 0)
        tune = dataclasses.replace(tune, runs=DEFAULT_RUNS + 2 * more_seeds)
    *early, last = rung_steps(config.total_timesteps, tune.rungs, tune.reduction)
    rungs = [*(step for step in early if step >= steps_per_update(config)), last]
    search = SearchRecord(
        fixed=fixed, pinned=pinned, space=space, rungs=rungs, tune=tune, config=defaults.config
    )
    check_budget(search)
    if tune.seeds != 0:
        check_update_fits(config, last, "the defaults")
    return search, parallel


def _split_overrides(resolver: Resolver, words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Split overrides into those with one value and the space. A key's last mention counts."""
    last_mentions = {key_of(word): word for word in words if key_of(word) != "parallel"}
    fixed, space = [], {}
    for word in map(concealed_word, last_mentions.values()):
        choices = resolver.choices(word)
        if not choices:
            raise InputError(f"{word} has no values. Give it some.")
        if len(set(choices)) == 1:
            fixed.append(hydra_spelling(choices[0]))
        else:
            key, _, values = word.partition("=")
            space[key] = values
    return fixed, space


def _sample_overrides(resolver: Resolver, search: SearchRecord) -> dict[str, list[str]]:
    """Return the settings that are checked beforehand: the defaults, and both ends of the space."""
    samples = {"The defaults": search.fixed}
    choices = [resolver.choices(f"{key}={values}") for key, values in search.space.items()]
    for end in 0, -1:
        words = [hydra_spelling(values[end]) for values in choices]
        samples[f"A trial with {' '.join(words)}"] = [*search.fixed, *words]
    return samples


def _check_comparable(search: SearchRecord, samples: Iterable[Job]) -> None:
    """Raise if the space is invalid, or if trials would have no scores that can be compared."""
    Space(search.space)
    for config in (parse_config(job.config) for job in samples):
        if not config.eval.episodes:
            raise InputError("A search tunes on the evaluation score. Raise eval.episodes.")
        if len(search.rungs) > 1 and (config.stop.score is not None or config.stop.patience):
            raise InputError(
                "stop.score and stop.patience depend on evaluations, and each rung adds one. Leave "
                "them out, or train every trial to its end: tune.rungs=1"
            )


def _log_plan(sweep: SweepFolder, search: SearchRecord, parallel: int) -> None:
    algo, env = search.config["algo"]["name"], search.config["env"]["name"]
    log.info("Tuning %s on %s in %s, %s at a time.", algo, env, short_path(sweep.path), parallel)
    for key, values in search.space.items():
        log.info("  %s=%s", key_of(key), values)
    n_settings = len(Space(search.space).spread(_SETTINGS_COUNTED, 0))
    for line in describe_budget(search, n_settings):
        log.info("%s", line)


def _change_budget(search: SearchRecord, values: Mapping[str, Any]) -> None:
    """Apply the `tune` keys of a resume. A new limit replaces all the old ones."""
    changes = {key.removeprefix("tune."): values[key] for key in values if key.startswith("tune.")}
    if changes.keys() & LIMITS:
        if not search.space:
            raise InputError("This search has no stored space. Start another with rlx tune.")
        changes = dict.fromkeys(LIMITS) | changes
    elif changes and search.winner:
        # Further seeds or finalists come on top of a budget that is spent.
        changes = dict.fromkeys(LIMITS) | {"trials": len(search.trials)} | changes
    if any(key.removeprefix("tune.") in (*LIMITS, "finalists") for key in values):
        search.winner = None
    search.tune = validate(TuneConfig, vars(search.tune) | changes, "tune.")
    check_budget(search)


def _in_working_dir(record: SweepRecord) -> contextlib.AbstractContextManager[None]:
    """Change to the folder in which the search began: its paths and modules are relative to it."""
    return contextlib.chdir(record.working_dir if os.path.isdir(record.working_dir) else ".")


class _Search:
    """A search that has been planned, or read from disk, and is ready to run."""

    def __init__(self, sweep: SweepFolder, record: SweepRecord, resolver: Resolver) -> None:
        assert record.search is not None
        self._sweep, self._record, self._search = sweep, record, record.search
        self._resolver = resolver
        self._command = Command.of_line(record.command)

    def run(
        self, server: ForkServer, overrides: Sequence[str] = (), hydra: HydraSweep | None = None
    ) -> int:
        """Train until the search ends or is stopped, say how it went, and return the exit code."""
        sweep, trials = self._sweep, self._search.trials
        schedule = SearchSchedule(sweep, self._record, self._plan_equal_job)
        with locked_sweep(sweep) as stop, hydra.multirun() if hydra else contextlib.nullcontext():
            try:
                JobRunner(sweep, self._record, server, overrides, hydra).run(schedule, stop)
                if not stop.signal:
                    schedule.choose_winner()
            finally:
                schedule.save()
        if stop.signal:
            print_result(f"The search is saved. Continue with: {resume_command(sweep)}")
            return 128 + stop.signal
        if schedule.is_out_of_time() and not self._search.winner:
            log.error(
                "No trial reached its end in time. The search is saved: %s tune.minutes=%g",
                resume_command(sweep),
                max(4 * (self._search.tune.minutes or 0), 1),
            )
            return 1
        if not self._search.winner:
            log.error(
                "No trial reached its end. The last one's failure: %s\n"
                "Once that is fixed, try more: %s tune.trials=%s",
                trials[-1].failure,
                resume_command(sweep),
                2 * len(trials),
            )
            return 1
        self._announce_winner()
        return 0

    def keep_original_settings(self) -> None:
        """Override each setting that a YAML file, a variable or rlx has changed meanwhile."""
        search = self._search
        original = parse_config(search.config).to_dict()
        current = self._plan_job([*search.fixed, *search.config_overrides], 0).config
        # For a key that is made from the seed, what counts is its `${seed}` expression.
        before = flatten(masked(original)) | original["from_seed"]
        now = flatten(masked(current)) | current["from_seed"]
        changed = [
            key
            for key in before | now
            if before.get(key, {}) != now.get(key, {}) and not traits_of(key).is_note
        ]
        if not changed:
            return
        log.warning(
            "%s has changed since the search began. The search keeps the original value.",
            ", ".join(changed),
        )
        values = flatten(original) | original["from_seed"]
        words = [
            f"++{key}={as_word(values[key])}" if key in values else f"~{key}" for key in changed
        ]
        search.fixed += [word for word in words if not word.endswith("={}")]

    def _plan_job(self, overrides: list[str], number: int) -> Job:
        find_init_copy = functools.partial(run_with_init, self._sweep, self._record)
        with _in_working_dir(self._record):
            job = planning.plan_job(self._resolver, overrides, number, find_init_copy)
        # With user_keys=None, a subclass's own defaults never count. All trials must agree on that.
        if self._search.config["algo"].get("user_keys") is None:
            job.config["algo"]["user_keys"] = None
        return job

    def _plan_equal_job(self, overrides: list[str], number: int) -> Job:
        """Plan a job that trains no further than the others."""
        plan_job = functools.partial(self._plan_job, number=number)
        return plan_within_budget(plan_job, overrides)

    def _announce_winner(self) -> None:
        """Print the finalists, the verdict and the winner's command, and write best.yaml."""
        # Imported late, because SciPy's statistics take a second to import.
        from rlx.analysis.report.finalists import compare_finalists, finalists_table

        sweep, search = self._sweep, self._search
        finals = compare_finalists(sweep, search)
        winner = search.trial_in(search.winner)
        overrides = self._plan_equal_job([*search.fixed, *winner.overrides], 0).overrides
        # No YAML file and no command can name an object that was given from Python.
        needs_python = bool(self._resolver.factory or handles_in(overrides))
        if not needs_python:
            with atomic_write(sweep.winner) as partial:
                partial.write_text(self._as_config_file(overrides), encoding="utf-8")
        print_result(f"{finalists_table(finals).as_text()}\n\n{finals.verdict}\n")
        if search.config.get("test", {}).get("kwargs"):
            self._announce_test()
        print_result(f"Next: rlx report {shlex.quote(short_path(sweep.path))}")
        if needs_python:
            settings = " ".join(word.lstrip("+") for word in winner.words)
            print_result(f"Trial {winner.folder} has {without_digests(settings)}")
            return
        print_result(f"Trial {winner.folder} is in {short_path(sweep.winner)}, and this trains it:")
        print_result(self._command.repeating(overrides))

    def _announce_test(self) -> None:
        from rlx.evaluation.comparing import score_winner_on_test  # Few searches have a test.

        sweep = SweepFolder(self._sweep.path.absolute())
        with _in_working_dir(self._record):
            result = score_winner_on_test(sweep, self._search)
        if result:
            print_result(f"{result}\n")

    def _as_config_file(self, overrides: list[str]) -> str:
        """Return the text of a primary config for Hydra that has the effect of `overrides`."""
        added_groups, overridden_groups, deletions = [], [], []
        values: dict[str, Any] = {}
        for word in overrides:
            key, value = key_of(word), parse_value("key", word.partition("=")[2])
            if word.startswith("~"):
                deletions.append(word)  # A file cannot delete a key, so the command must.
            elif not self._resolver.is_group(key) or isinstance(value, dict):
                for name in reversed(key.split(".")):
                    value = {name: value}
                values = merged(values, value)
            elif word.startswith("+") and not word.startswith("++"):
                added_groups.append({key: value})
            else:
                overridden_groups.append({f"override {key}": value})
        if "search" in map(key_of, overrides):
            values = merged(values, {"hydra": {"mode": "RUN"}})
        if config_dir := self._command.flags.get("--config-dir"):
            search_path = f"file://{os.path.join(self._record.working_dir, config_dir)}"
            values = merged(values, {"hydra": {"searchpath": [search_path]}})
        defaults = [self._command.config_name, *added_groups, *overridden_groups, "_self_"]
        flags = ["--config-dir", short_path(self._sweep.path), "--config-name", "best"]
        usage = shlex.join(["rlx", "train", *flags, *deletions]).replace("\n", "\n# ")
        return f"# {usage}\n" + OmegaConf.to_yaml({"defaults": defaults} | values)
