"""Hydra's part in a sweep: its records, the user's Hydra callbacks, and launchers such as submitit.

Hydra's own sweeper is not used, because it composes every job anew before it starts the first.
"""

import contextlib
import copy
import functools
import itertools
import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, cast

import psutil
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlx.config.hydra_job import folder_overrides, has_written_secrets, storable, write_hydra_record
from rlx.config.interpolation import Interpolator
from rlx.config.resolver import Resolved, Resolver
from rlx.config.sbatch import resources
from rlx.config.schema import parse_config
from rlx.config.secrets import REFERENCE, SCRIPT_KEYS, concealed
from rlx.errors import RlxError, RunError
from rlx.launch.messages import resume_command
from rlx.launch.slurm import NAME_CLUSTER, PASS_ON_CORES, clean_environment, is_queued, own_job
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import RunState
from rlx.runs.run import Run
from rlx.runs.sweep import Job, SweepRecord, read_sweep
from rlx.sweeps.jobs import check_exit, prepare_run
from rlx.system.children import Child
from rlx.system.console import log_to_console
from rlx.system.signals import STOP_SIGNALS, Abandoned, StopRequest

_SLURM_LAUNCHER = "SlurmLauncher"
_SQUEUE_SECONDS = 5.0

log = logging.getLogger(__name__)


def uses_hydra_launcher(tree: DictConfig) -> bool:
    """Return True unless the launcher is the basic one or joblib, which `JobRunner` replaces."""
    return not tree.hydra.launcher._target_.endswith(("BasicLauncher", "JoblibLauncher"))


class HydraSweep:
    """Does for one sweep what Hydra does in a multirun."""

    def __init__(
        self, resolver: Resolver, resolved: Resolved, sweep: SweepFolder, record: SweepRecord
    ) -> None:
        self._resolver, self._sweep, self._record = resolver, sweep, record
        pinned = folder_overrides("hydra.sweep.dir", sweep.path)
        self._hydra_words = [*resolved.hydra_words, *pinned]
        self._loader = resolver.loader_for_launcher()
        self._config = tree = resolver.resolve([*resolved.words, *self._hydra_words]).tree
        self._config.hydra.mode = RunMode.MULTIRUN
        self._callbacks = Callbacks(self._config)
        self._task = functools.partial(_run_launched_job, sweep.path)
        self._running: dict[RunFolder, Resolved] = {}
        launcher = tree.hydra.launcher._target_
        self.has_launcher = uses_hydra_launcher(tree)
        self.is_remote = self.has_launcher and not launcher.endswith("LocalLauncher")
        self._is_slurm = launcher.endswith(_SLURM_LAUNCHER)
        if self._is_slurm:
            # These keys go into the job script. Resolving them raises if one holds a secret.
            Interpolator(tree).values([k for k in SCRIPT_KEYS if OmegaConf.select(tree, k)])

    @contextlib.contextmanager
    def multirun(self) -> Iterator[None]:
        """Write multirun.yaml, and tell the user's Hydra callbacks of the start and the end."""
        OmegaConf.save(storable(self._config), self._sweep.hydra_record)
        name = self._config.hydra.job.config_name
        self._callbacks.on_multirun_start(config=self._config, config_name=name)
        yield
        self._callbacks.on_multirun_end(config=self._config, config_name=name)

    def on_job_start(self, run: RunFolder) -> tuple[dict[str, str], Path | None]:
        """Write the job's .hydra/. Return its `hydra.job.env_set`, and its folder under `chdir`."""
        number = [self._sweep.path / job.folder for job in self._record.jobs].index(run.path)
        overrides = [*self._record.jobs[number].overrides, *self._hydra_words]
        resolved = self._resolver.resolve(overrides, job_number=number)
        self._running[run] = self._resolver.fit(resolved)
        tree = self._running[run].tree
        with open_dict(tree.hydra):
            tree.hydra.mode = RunMode.MULTIRUN
            tree.hydra.runtime.output_dir = str(run.path).replace("${", "\\${")
        write_hydra_record(tree, run.path)
        HydraConfig.instance().set_config(tree)
        self._callbacks.on_job_start(config=tree, task_function=self._task)
        variables = {str(name): str(value) for name, value in tree.hydra.job.env_set.items()}
        return variables, run.path if tree.hydra.job.chdir else None

    def on_job_end(self, run: RunFolder) -> None:
        """Call the user's Hydra callbacks, with the job's evaluation as its return value."""
        resolved = self._running.pop(run, None)
        if resolved is None or not self._callbacks.callbacks:
            return
        tree = resolved.tree
        result = JobReturn(
            overrides=resolved.words,
            cfg=OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"]),
            hydra_cfg=OmegaConf.masked_copy(tree, "hydra"),
            working_dir=self._record.working_dir,
            task_name=tree.hydra.job.name,
            status=JobStatus.COMPLETED,
            _return_value=_final_evaluation(run),
        )
        self._callbacks.on_job_end(config=tree, job_return=result)

    def launch(self, stop: StopRequest) -> None:
        """Have Hydra's launcher run all jobs, and wait for them."""
        jobs = self._record.jobs
        size = self._config.hydra.sweeper.get("max_batch_size") or len(jobs)
        try:
            with stop.abandon_after(0.0):
                for first in range(0, len(jobs), size):
                    self._launch_batch(jobs[first : first + size], first)
        except Abandoned:
            _stop_descendant_jobs()
        except Exception as error:
            raise RunError(
                f"The launcher failed: {error}\nCheck the hydra.launcher keys. To continue the "
                f"unfinished jobs: {resume_command(self._sweep)}"
            ) from None

    def _launch_batch(self, jobs: list[Job], first_number: int) -> None:
        config = _with_slurm_resources(self._config, jobs) if self._is_slurm else self._config
        if has_written_secrets(config) or any(REFERENCE.search(str(job.config)) for job in jobs):
            config = _without_secrets(config)
        context = HydraContext(self._loader, self._callbacks)
        launcher = Plugins.instance().instantiate_launcher(context, self._task, config)
        runs = [RunFolder(self._sweep.path / job.folder) for job in jobs]
        with _slurm_array(runs) if self._is_slurm else contextlib.nullcontext():
            launcher.launch([job.overrides for job in jobs], first_number)


def _without_secrets(config: DictConfig) -> DictConfig:
    """Return a copy that a launcher may pickle, and under which Hydra writes no .hydra/."""
    config = copy.deepcopy(config)
    config.hydra.job.env_set = storable(config)["hydra"]["job"]["env_set"]
    _conceal_in_place(config)
    config.hydra.overrides.hydra.append("hydra.output_subdir=null")
    return config


def _conceal_in_place(config: DictConfig) -> None:
    written = cast(dict[str, Any], OmegaConf.to_container(config))
    with open_dict(config):
        for key in written.keys() - {"hydra"}:
            config[key] = concealed(written[key], key, hold=False)


def _run_launched_job(sweep_path: Path, settings: DictConfig) -> float:
    """Hydra's task function. It runs where the launcher puts it, and again if SLURM requeues it."""
    log_to_console()
    _conceal_in_place(settings)  # The launcher pickles the settings along with the result.
    hydra, sweep = HydraConfig.get(), SweepFolder(sweep_path)
    record = read_sweep(sweep)
    job = record.jobs[hydra.job.num]
    if "submitit" in hydra.launcher._target_:
        _save_before_submitit_requeues()
    try:
        run = prepare_run(sweep, record, job)
        if hydra.launcher._target_.endswith(_SLURM_LAUNCHER):
            run.update(slurm_job=own_job())
        log.info("Job %s: %s", job.folder, " ".join(job.overrides))
        with run.starting():
            code = Child.start_command(["resume", run.path]).wait()
        check_exit(run, job.folder, code)
    except RlxError as error:
        log.error("Job %s: %s", job.folder, error)
    return _final_evaluation(RunFolder(sweep_path / job.folder))


def _final_evaluation(folder: RunFolder) -> float:
    """Return the evaluation of a finished run, or else NaN."""
    run = Run.try_open(folder.path)
    if run is None or run.record.state is not RunState.FINISHED or run.record.evaluation is None:
        return math.nan
    return run.record.evaluation


def _stop_descendant_jobs() -> None:
    """Ask the jobs among this process's descendants to save, and wait until they have ended."""
    while jobs := list(filter(_is_job, psutil.Process().children(recursive=True))):
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.terminate()
        time.sleep(0.1)


def _is_job(process: psutil.Process) -> bool:
    try:
        return ("rlx", "resume") in itertools.pairwise(process.cmdline())
    except psutil.Error:
        return False


def _save_before_submitit_requeues() -> None:
    """Wrap submitit's signal handlers, so that the job has saved by the time that they run."""
    original_handlers = {int(number): signal.getsignal(number) for number in STOP_SIGNALS}

    def save_first(number: int, frame: FrameType | None) -> None:
        _stop_descendant_jobs()
        if callable(handler := original_handlers[number]):
            handler(number, frame)

    for number in STOP_SIGNALS:
        signal.signal(number, save_first)


def _with_slurm_resources(config: DictConfig, jobs: Sequence[Job]) -> DictConfig:
    """Return a copy in which the launcher asks for the cores and GPUs of the most demanding job."""
    config = copy.deepcopy(config)
    launcher = config.hydra.launcher
    keys = cast(dict[str, Any], OmegaConf.to_container(launcher))
    user_options = keys | keys["additional_parameters"]
    needs = [parse_config(job.config).hardware for job in jobs]
    options = resources(max(needs, key=lambda hardware: hardware.gpu_request[1]), user_options)
    if cores := max(resources(need, user_options).get("cpus-per-task", 0) for need in needs):
        options["cpus-per-task"] = cores
    launcher.additional_parameters = options | keys["additional_parameters"]
    launcher.setup = [PASS_ON_CORES, *(keys["setup"] or [])]
    if "clusters" in user_options:
        launcher.setup.append(NAME_CLUSTER)
    sweep = Path(config.hydra.sweep.dir).absolute()
    if "%" in str(sweep) and Path(keys["submitit_folder"]).parts[0] == "${hydra.sweep.dir}":
        # submitit and SLURM would both read the % as a pattern, and submitit has no escape for it.
        safe_parent = next(parent for parent in sweep.parents if "%" not in str(parent))
        launcher.submitit_folder = str(safe_parent / ".submitit" / "%j")
    return config


@contextlib.contextmanager
def _slurm_array(runs: Sequence[RunFolder]) -> Iterator[None]:
    """Submit an array inside this block. The block ends when SLURM has no job for the runs.

    The launcher returns as soon as each job has ended once, though a pre-empted job will run again.
    """
    try:
        with clean_environment():
            yield
    except Exception:
        _wait_for_requeued(runs)
        raise
    _wait_for_requeued(runs)


def _wait_for_requeued(runs: Sequence[RunFolder]) -> None:
    for run in runs:
        if _is_requeued(run):
            log.info("Waiting for job %s, which SLURM still has.", run.path.name)
        while _is_requeued(run):
            time.sleep(_SQUEUE_SECONDS)


def _is_requeued(folder: RunFolder) -> bool:
    run = Run.try_open(folder.path)
    if run is None or run.record.state in (RunState.FINISHED, RunState.FAILED):
        return False
    return is_queued(run.record.slurm_job, if_unknown=True)
