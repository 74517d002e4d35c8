"""What Hydra does around the jobs of a multirun: its records, callbacks and launchers.

Its own sweeper is passed by, since that composes every job anew before it starts the first.
"""

import contextlib
import copy
import functools
import logging
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlx.config.composition import (
    Composer,
    has_written_secrets,
    storable,
    typed_words,
    write_hydra_record,
)
from rlx.config.hydra_command import folder_overrides
from rlx.config.resolving import Resolver
from rlx.config.secrets import REFERENCE, SCRIPT_KEYS, concealed
from rlx.errors import RlxError, RunError
from rlx.launch.ending import resume_command
from rlx.launch.slurm import own_job
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import update_record
from rlx.runs.sweep import Job, SweepRecord, read_sweep
from rlx.sweeps.jobs import failure_of, prepare_run, readable_record
from rlx.sweeps.slurm_array import SLURM_LAUNCHER, running_array, with_resources
from rlx.system.children import start_module
from rlx.system.console import log_to_console
from rlx.system.signals import STOP_SIGNALS, Abandoned, StopRequest

_JOB_WORDS = ["-m", "rlx", "resume"]

log = logging.getLogger(__name__)


def has_own_launcher(composed: DictConfig) -> bool:
    """Whether the jobs go to a launcher of Hydra's. rlx stands in for the basic one and joblib."""
    return not composed.hydra.launcher._target_.endswith(("BasicLauncher", "JoblibLauncher"))


class HydraSweep:
    """Hydra's side of one sweep."""

    def __init__(
        self, composer: Composer, composed: DictConfig, sweep: SweepFolder, record: SweepRecord
    ) -> None:
        self._composer, self._sweep, self._record = composer, sweep, record
        pinned = folder_overrides("hydra.sweep.dir", sweep.path)
        self._words = [*typed_words(composed.hydra.overrides.hydra), *pinned]
        self._config = composer.compose([*typed_words(composed.hydra.overrides.task), *self._words])
        self._config.hydra.mode = RunMode.MULTIRUN
        self._callbacks = Callbacks(self._config)
        self._task = functools.partial(_task, sweep.path)
        self._jobs: dict[RunFolder, DictConfig] = {}
        self.has_launcher = has_own_launcher(composed)
        launcher = composed.hydra.launcher._target_
        self._is_slurm = launcher.endswith(SLURM_LAUNCHER)
        if self._is_slurm:
            # This refuses a secret there.
            present = [key for key in SCRIPT_KEYS if OmegaConf.select(composed, key)]
            Resolver(composed).values(present)
        self.is_remote = self.has_launcher and not launcher.endswith("LocalLauncher")

    @contextlib.contextmanager
    def multirun(self) -> Iterator[None]:
        """Write multirun.yaml, and tell the user's Hydra callbacks of the start and the end."""
        OmegaConf.save(storable(self._config), self._sweep.hydra_record)
        name = self._config.hydra.job.config_name
        self._callbacks.on_multirun_start(config=self._config, config_name=name)
        yield
        self._callbacks.on_multirun_end(config=self._config, config_name=name)

    def on_job_start(self, run: RunFolder) -> tuple[dict[str, str], Path | None]:
        """Write the job's .hydra/. Returns its `hydra.job.env_set`, and the folder of `chdir`."""
        number = self.number_of(run)
        overrides = [*self._record.jobs[number].overrides, *self._words]
        self._jobs[run] = composed = self._composer.compose_job(overrides, number)
        with open_dict(composed.hydra):
            composed.hydra.mode = RunMode.MULTIRUN
            composed.hydra.runtime.output_dir = str(run.path).replace("${", "\\${")
        write_hydra_record(composed, run.path)
        HydraConfig.instance().set_config(composed)
        self._callbacks.on_job_start(config=composed, task_function=self._task)
        variables = {str(name): str(value) for name, value in composed.hydra.job.env_set.items()}
        return variables, run.path if composed.hydra.job.chdir else None

    def on_job_end(self, run: RunFolder) -> None:
        """Give the user's Hydra callbacks the job's evaluation score."""
        if (composed := self._jobs.pop(run, None)) is None or not self._callbacks.callbacks:
            return
        result = JobReturn(
            overrides=typed_words(composed.hydra.overrides.task),
            cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
            hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
            working_dir=self._record.working_dir,
            task_name=composed.hydra.job.name,
            status=JobStatus.COMPLETED,
            _return_value=_evaluation(run),
        )
        self._callbacks.on_job_end(config=composed, job_return=result)

    def number_of(self, run: RunFolder) -> int:
        """A job's place in the sweep."""
        folders = (self._sweep.path / job.folder for job in self._record.jobs)
        return next(number for number, folder in enumerate(folders) if folder == run.path)

    def launch(self, numbers: range, stop: StopRequest) -> None:
        """Have the launcher run these jobs, and wait for them."""
        size = self._config.hydra.sweeper.get("max_batch_size") or len(numbers)
        try:
            with stop.abandon_after(0.0):
                for first in numbers[::size]:
                    batch = self._record.jobs[first : min(first + size, numbers.stop)]
                    self._launch_batch(batch, first)
        except Abandoned:
            _save_running_jobs()
        except Exception as error:
            raise RunError(
                f"The launcher failed: {error}\nCheck the hydra.launcher keys. What has not "
                f"finished goes on with: {resume_command(self._sweep)}"
            ) from None

    def _launch_batch(self, jobs: list[Job], first: int) -> None:
        config = with_resources(self._config, jobs) if self._is_slurm else self._config
        if self._has_written_secrets(jobs):
            config = _without_secrets(config)
        launcher = Plugins.instance().instantiate_launcher(
            HydraContext(GlobalHydra.instance().config_loader(), self._callbacks),
            self._task,
            config,
        )
        runs = [RunFolder(self._sweep.path / job.folder) for job in jobs]
        with running_array(runs) if self._is_slurm else contextlib.nullcontext():
            launcher.launch([job.overrides for job in jobs], first)

    def _has_written_secrets(self, jobs: list[Job]) -> bool:
        is_in_a_job = any(REFERENCE.search(str(job.config)) for job in jobs)
        return is_in_a_job or has_written_secrets(self._config)


def _without_secrets(config: DictConfig) -> DictConfig:
    """A launcher pickles the configuration, and has each job save its own as the files wrote it."""
    config = copy.deepcopy(config)
    config.hydra.job.env_set = storable(config)["hydra"]["job"]["env_set"]
    _conceal_in_place(config)
    config.hydra.overrides.hydra.append("hydra.output_subdir=null")
    return config


def _conceal_in_place(config: DictConfig) -> None:
    written: Any = OmegaConf.to_container(config)
    with open_dict(config):
        for key in written.keys() - {"hydra"}:
            config[key] = concealed(written[key], key, hold=False)


def _task(path: Path, settings: DictConfig) -> float:
    """Runs wherever the launcher puts it, and again there if SLURM requeues it."""
    log_to_console()
    _conceal_in_place(settings)  # the launcher pickles them with the result
    hydra, sweep = HydraConfig.get(), SweepFolder(path)
    record = read_sweep(sweep)
    job = record.jobs[hydra.job.num]
    if "submitit" in hydra.launcher._target_:
        _save_before_submitit_requeues()
    try:
        run = prepare_run(sweep, record, job)
        if hydra.launcher._target_.endswith(SLURM_LAUNCHER):
            update_record(run, slurm_job=own_job())
        log.info("Job %s: %s", job.folder, " ".join(job.overrides))
        with run.starting():
            code = start_module("rlx", ["resume", run.path]).wait()
        if failure := failure_of(run, code):
            log.error("Job %s %s. The others go on.", job.folder, failure)
    except RlxError as error:
        log.error("Job %s: %s", job.folder, error)
    return _evaluation(RunFolder(path / job.folder))


def _evaluation(run: RunFolder) -> float:
    record = readable_record(run)
    if record is None or record.state != "finished" or record.evaluation is None:
        return math.nan
    return record.evaluation


def _save_running_jobs() -> None:
    """Ask the jobs among this process's descendants to save, and wait until they have."""
    while jobs := [each for each in psutil.Process().children(recursive=True) if _is_job(each)]:
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.terminate()
        time.sleep(0.1)


def _is_job(process: psutil.Process) -> bool:
    try:
        return bool(process.cmdline()[2:5] == _JOB_WORDS)
    except psutil.Error:
        return False


def _save_before_submitit_requeues() -> None:
    submitits: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def save_first(number: int, frame: FrameType | None) -> None:
        _save_running_jobs()
        if callable(submitits[number]):
            submitits[number](number, frame)

    for number in STOP_SIGNALS:
        signal.signal(number, save_first)
