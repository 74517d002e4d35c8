"""Starting a search, and going on with one."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import logging
import os
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from rlx.config.changes import changed_config, is_note
from rlx.config.composition import Composer, composing, lenient
from rlx.config.hydra_command import HydraCommand
from rlx.config.overrides import as_word, parse_value
from rlx.config.schema import parse_config
from rlx.config.secrets import check_variables, masked
from rlx.config.sweeps import RESUME_KEYS, TuneConfig
from rlx.config.validation import flatten, validate
from rlx.errors import InputError
from rlx.runs.creation import claim
from rlx.runs.folder import SweepFolder
from rlx.runs.search import SearchRecord
from rlx.runs.sweep import Job, SweepRecord, run_with_init
from rlx.sweeps import planning
from rlx.sweeps.checking import check_jobs
from rlx.sweeps.hydra_sweep import HydraSweep
from rlx.sweeps.jobs import JobRunner, holding, job_server
from rlx.sweeps.tuning import plans
from rlx.system.fork_server import ForkServer
from rlx.system.imports import look_for_modules_in
from rlx.system.signals import StopRequest

if TYPE_CHECKING:
    from rlx.sweeps.tuning.schedule import SearchSchedule

log = logging.getLogger(__name__)


def start_search(
    command: HydraCommand, composer: Composer, composed: DictConfig, tune: TuneConfig | None = None
) -> int:
    """Run a new search, and return the exit code. Without `tune`, it is Hydra's sweeper's."""
    _require_optuna()
    sweep = planning.free_folder(composed)
    if tune:
        record = plans.plan_tuning(command, composer, composed, tune)
    else:
        record = plans.plan_sweepers_search(command, composer, composed)
    assert record.search is not None
    with job_server(parse_config(record.search.config), record.parallel) as server:
        samples = planning.plan_jobs(composer, sweep, plans.samples(composer, record.search))
        plans.check_samples(record.search, samples.values())
        hydra = HydraSweep(composer, composed, sweep, record)
        by_success = bool(tune and tune.score == "success")
        check_jobs(server, sweep, samples, needs_success=by_success, is_remote=hydra.is_remote)
        plans.log_plan(sweep, record)
        return _run(sweep, record, composer, composed, server, hydra)


def is_for_search(search: SearchRecord, keys: Iterable[str]) -> bool:
    """Whether a resume with these keys goes on with the search, and not just with its runs."""
    return search.sweeper is None or all(map(_may_change, keys))


def resume_search(sweep: SweepFolder, record: SweepRecord, texts: Mapping[str, str]) -> int:
    """Go on with a search, and return the exit code."""
    _require_optuna()
    search = record.search
    assert search is not None
    for key in itertools.filterfalse(_may_change, texts):
        raise InputError(
            f"{key} cannot change in a search, whose trials must be alike; only "
            f"{', '.join(RESUME_KEYS)} and hardware can. Start another with rlx tune."
        )
    values = {key: parse_value(key, text) for key, text in texts.items()}
    hardware = {key: value for key, value in values.items() if key.startswith("hardware")}
    config = changed_config(parse_config(search.config), hardware)
    if "parallel" in values:
        parallel = planning.jobs_at_a_time(values["parallel"], config)
        record = dataclasses.replace(record, parallel=parallel)
    _change_budget(search, {key[5:]: values[key] for key in values if key.startswith("tune.")})
    for run in search.fresh:
        run.failure = None  # its cause may have been mended, and the verdict rests on it
    command = HydraCommand.of_line(record.command)
    with contextlib.ExitStack() as stack:
        with _where_it_began(record):
            look_for_modules_in(os.getcwd())
            files = command.config_name, command.flags.get("--config-dir")
            composer = stack.enter_context(composing(*files))
            server = stack.enter_context(job_server(config, record.parallel))
            _keep_settings(composer, sweep, record)
            check_variables(search.config)
            composed = composer.compose(plans.reference_words(composer, search))
        words = [f"{key}={texts[key]}" for key in hardware]
        return _run(sweep, record, composer, composed, server, None, words)


def _where_it_began(record: SweepRecord) -> contextlib.AbstractContextManager[None]:
    """The working folder to which a search's paths and modules are relative."""
    return contextlib.chdir(record.working_dir if os.path.isdir(record.working_dir) else ".")


def _plan_job(
    composer: Composer, sweep: SweepFolder, record: SweepRecord, overrides: list[str], number: int
) -> Job:
    assert record.search is not None
    init = functools.partial(run_with_init, sweep, record)
    with _where_it_began(record):
        job = planning.plan_job(composer, list(map(lenient, overrides)), number, init)
    if record.search.config["algo"].get("user_keys") is None:
        # In a search from before that note, a subclass's own defaults lose in every trial alike.
        job.config["algo"]["user_keys"] = None
    return job


def _run(
    sweep: SweepFolder,
    record: SweepRecord,
    composer: Composer,
    composed: DictConfig,
    server: ForkServer,
    hydra: HydraSweep | None,
    words: Iterable[str] = (),
) -> int:
    from rlx.sweeps.tuning.conclusion import announce_study, announce_winner, unfinished_status
    from rlx.sweeps.tuning.schedule import SearchSchedule
    from rlx.sweeps.tuning.study import StoredStudy, Study

    plan_job = functools.partial(_plan_job, composer, sweep, record)
    search = record.search
    assert search is not None
    with _where_it_began(record):
        study = StoredStudy(search, composed, sweep) if search.sweeper else Study(search)
    if hydra:
        claim(sweep)
    has_launcher = hydra is not None and hydra.has_launcher
    schedule = SearchSchedule(sweep, record, study, plan_job, retries=not has_launcher)
    with holding(sweep) as stop, hydra.multirun() if hydra else contextlib.nullcontext():
        try:
            if hydra and has_launcher:
                server.close()
                _launch_in_batches(schedule, record.parallel, hydra, stop)
            else:
                JobRunner(sweep, record, server, list(words), hydra).run(schedule, stop)
        finally:
            schedule.save()
    if status := unfinished_status(sweep, search, stop.signal):
        return status
    if isinstance(study, StoredStudy):
        announce_study(sweep, record, study, plan_job)
    else:
        announce_winner(sweep, record, search, plan_job, composer)
    if schedule.has_given_up:
        log.error("More trials have failed than hydra.sweeper.max_failure_rate allows.")
    return int(schedule.has_given_up)


def _launch_in_batches(
    schedule: "SearchSchedule", size: int, hydra: HydraSweep, stop: StopRequest
) -> None:
    while not stop.signal and (runs := list(itertools.islice(iter(schedule.next_run, None), size))):
        first = hydra.number_of(runs[0])
        hydra.launch(range(first, first + len(runs)), stop)
        for run in [] if stop.signal else runs:
            log.info("%s", schedule.on_end(run, None))


def _require_optuna() -> None:
    if not importlib.util.find_spec("optuna") or int(version("optuna").split(".")[0]) < 5:
        raise InputError('A search needs Optuna 5. In the rlx folder: pip install ".[tune]"')


def _may_change(key: str) -> bool:
    return key in RESUME_KEYS or key.partition(".")[0] == "hardware"


def _change_budget(search: SearchRecord, changes: dict[str, Any]) -> None:
    if changes.keys() & {"trials", "minutes"}:
        changes = {"trials": None, "minutes": None} | changes
    if search.sweeper and changes.keys() & {"seeds", "finalists"}:
        raise InputError("Only a search of rlx tune trains on fresh seeds. Leave that key out.")
    search.tune = vars(validate(TuneConfig, search.tune | changes, "tune."))


def _keep_settings(composer: Composer, sweep: SweepFolder, record: SweepRecord) -> None:
    """Fix each setting that a YAML file, a variable or rlx has changed since the search began."""
    search = record.search
    assert search is not None
    stored = parse_config(search.config).to_dict()
    planned = _plan_job(composer, sweep, record, plans.reference_words(composer, search), 0).config
    before, now = flatten(masked(stored)), flatten(masked(planned))
    if "from_seed" in search.config:
        # The fresh seeds need what was written for these keys, and not its value at one seed.
        before, now = before | stored["from_seed"], now | planned["from_seed"]
    keys = [key for key in before | now if before.get(key, {}) != now.get(key, {})]
    if keys := [key for key in keys if not is_note(key)]:
        log.warning("%s has changed since the search began. It keeps its own.", ", ".join(keys))
        own = flatten(stored) | stored["from_seed"]
        words = [f"++{key}={as_word(own[key])}" if key in own else f"~{key}" for key in keys]
        search.fixed += [word for word in words if not word.endswith("={}")]
