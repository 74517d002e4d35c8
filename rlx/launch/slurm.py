"""A run as a SLURM job: one task on each node, which starts that node's ranks."""

import logging
import math
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from rlx.config.schema import HardwareConfig, TrainConfig, parse_config
from rlx.errors import InputError, RlxError
from rlx.launch.caller import Caller
from rlx.launch.local import launch
from rlx.launch.node import slurm_node
from rlx.runs.folder import RunFolder
from rlx.runs.record import read_config, read_record, update_record
from rlx.system.allocator import keep_freed_memory
from rlx.system.children import without_own_variables
from rlx.system.console import log_to_console, short_path

# submitit has SLURM send this ahead of the time limit.
_TIME_LIMIT_SIGNAL = signal.SIGUSR2
_WARNING_SECONDS = 90

log = logging.getLogger(__name__)


def job_script(run: RunFolder, config: TrainConfig) -> str:
    """The script that would be submitted. Making it needs no SLURM on this machine."""
    executor = _executor(run, config)
    return executor._make_submission_file_text(executor._submitit_command_str, "")


def check_submittable(run: RunFolder, config: TrainConfig) -> None:
    """Raise unless SLURM would accept the run's job."""
    if not shutil.which("sbatch"):
        raise InputError(
            "hardware=slurm needs sbatch, which is not on PATH. Run rlx on the cluster's login "
            "node, or see the script with hardware.dry_run=true."
        )
    script = job_script(run, config)
    trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if trial.returncode != 0:
        raise InputError(
            f"SLURM refuses this job: {trial.stderr.strip()}\n"
            "Check hardware.partition, .account, .time, .nodes and .threads."
        )


def submit(run: RunFolder, config: TrainConfig) -> str:
    """Submit the run's job, and return what to tell the user."""
    from submitit.core.utils import FailedJobError

    lock = run.lock()
    try:
        update_record(run, config=config.to_dict(), total_timesteps=config.total_timesteps)
        with without_own_variables():
            job = _executor(run, config).submit(_work_in_job, run.path.resolve())
        update_record(run, slurm_job=str(job.job_id))
    except FailedJobError as error:
        raise InputError(f"SLURM refuses this job: {error}") from None
    finally:
        lock.release()
    folder = shlex.quote(short_path(run.path))
    return f"Submitted SLURM job {job.job_id}.\nFollow it with: rlx status {folder}"


def is_queued(job: str | None, *, if_unknown: bool = False) -> bool:
    """Whether SLURM has this job waiting or running; `if_unknown` when it does not answer."""
    if job is None or not shutil.which("squeue"):
        return False
    try:
        listing = subprocess.run(["squeue", "-h", "-j", job], capture_output=True, timeout=20)
    except subprocess.TimeoutExpired:
        return if_unknown
    if listing.returncode and b"Invalid job id" not in listing.stderr:
        return if_unknown
    return bool(listing.stdout.strip())


def _executor(run: RunFolder, config: TrainConfig) -> Any:
    import submitit

    class Executor(submitit.SlurmExecutor):
        @classmethod
        def affinity(cls) -> int:
            return 1

    hardware = config.hardware
    minutes = _minutes(hardware)
    executor = Executor(run.slurm.absolute())
    executor.update_parameters(
        job_name=f"rlx-{config.algo.name}",
        nodes=hardware.nodes,
        ntasks_per_node=1,
        cpus_per_task=hardware.ranks * (1 if hardware.threads == "auto" else hardware.threads),
        gpus_per_node=hardware.ranks if hardware.device.startswith("cuda") else None,
        partition=hardware.partition,
        account=hardware.account,
        time=minutes,
        signal_delay_s=min(_WARNING_SECONDS, 20 * minutes) if minutes else _WARNING_SECONDS,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True, **hardware.sbatch},
    )
    return executor


def _minutes(hardware: HardwareConfig) -> int | None:
    """None leaves the limit to the partition."""
    if hardware.time is None:
        return None
    if hardware.time.isdigit():
        return int(hardware.time)
    days, _, clock = hardware.time.rpartition("-")
    hours, minutes, seconds = map(int, clock.split(":"))
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def _work_in_job(path: Path) -> None:
    log_to_console()
    keep_freed_memory()
    run = RunFolder(path)
    try:
        before = read_record(run)
        node = slurm_node(parse_config(before.config).hardware)
        code = launch(run, node, read_config(run), Caller(owns_terminal=False))
    except RlxError as error:
        log.error("%s", error)
        raise SystemExit(error.exit_code) from None
    # On pre-emption SLURM requeues the job itself, and after scancel nobody should.
    if node.leads and code == 128 + _TIME_LIMIT_SIGNAL:
        if read_record(run).timesteps > before.timesteps:
            log.info("Requeueing the job, to continue in the same folder.")
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
        else:
            log.error("The time limit came before any progress. Raise hardware.time and resume.")
    if code:
        raise SystemExit(code)
