"""A run as a SLURM job: one task on each node, which starts that node's ranks."""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rlx.config.sbatch import minutes, sbatch_options
from rlx.config.schema import TrainConfig, parse_config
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
# In SLURM 22.05 and 23.02, srun gives a task one core, whatever sbatch has asked for.
PASS_ON_CORES = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
# These describe the job that rlx itself may run in, but for those that lead to the cluster.
_OF_A_JOB = "SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES"
_OF_THE_CLUSTER = "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"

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
    with clean_environment(sbatch_options(config.hardware)):
        command = ["sbatch", "--test-only"]
        trial = subprocess.run(command, input=script, capture_output=True, text=True)
    if trial.returncode != 0:
        raise InputError(
            f"SLURM refuses this job: {trial.stderr.strip()}\n"
            "Check hardware.partition, .account, .time, .nodes, .threads, .gpus and .sbatch."
        )


def submit(run: RunFolder, config: TrainConfig) -> str:
    """Submit the run's job, and return what to tell the user."""
    from submitit.core.utils import FailedJobError

    lock = run.lock()
    try:
        update_record(run, config=config.to_dict(), total_timesteps=config.total_timesteps)
        with clean_environment(sbatch_options(config.hardware)):
            job = _executor(run, config).submit(_work_in_job, run.path.resolve())
        update_record(run, slurm_job=str(job.job_id))
    except FailedJobError as error:
        raise InputError(f"SLURM refuses this job: {error}") from None
    finally:
        lock.release()
    folder = shlex.quote(short_path(run.path))
    return f"Submitted SLURM job {job.job_id}.\nFollow it with: rlx status {folder}"


def clean_environment(options: Iterable[str] = ()) -> AbstractContextManager[None]:
    """The environment to submit in, which a job inherits. None of it overrules the `options`."""
    names = [name for name in os.environ if name.startswith(_OF_A_JOB)]
    names = [name for name in names if not name.startswith(_OF_THE_CLUSTER)]
    for option in options:
        names.append(
            "SBATCH_" + {"time": "timelimit"}.get(option, option).upper().replace("-", "_")
        )
    return without_own_variables(*names)


def own_job() -> str | None:
    """The SLURM job that this process runs in, as squeue names it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ.get("SLURM_JOB_ID")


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

    if re.search(r"[\r\n]", folder := str(run.slurm.absolute())):
        raise InputError(
            f"A job's script cannot name {folder!r}. Use a folder without line breaks."
        )
    hardware, limit = config.hardware, minutes(config.hardware)
    # These replace submitit's own options only under the names that it has for them.
    options = {
        name if name == "open-mode" else name.replace("-", "_"): value
        for name, value in sbatch_options(hardware).items()
    }
    executor = Executor(folder)
    executor.update_parameters(
        job_name=f"rlx-{config.algo.name}",
        nodes=hardware.nodes,
        ntasks_per_node=1,
        time=None,
        signal_delay_s=min(_WARNING_SECONDS, 20 * limit) if limit else _WARNING_SECONDS,
        stderr_to_stdout=True,
        setup=[PASS_ON_CORES],
        additional_parameters=options,
    )
    return executor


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
