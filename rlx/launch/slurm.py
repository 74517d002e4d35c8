"""Running a run as a SLURM job, with one task on each node that starts the node's ranks.

The first part submits and queries jobs on the login node. The second is the job's task itself,
`python -m rlx.launch.slurm RUN`.
"""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from rlx.config.sbatch import minutes, sbatch_options
from rlx.config.schema import HardwareConfig, TrainConfig
from rlx.errors import InputError, RlxError
from rlx.launch.caller import Caller
from rlx.launch.node import Node, check_capacity
from rlx.runs.folder import RunFolder
from rlx.runs.record import IncidentKind, RunState
from rlx.runs.run import Run
from rlx.system.children import detached_environment, kill_descendants_on_exit
from rlx.system.console import log_to_console, short_path
from rlx.system.resources import keep_freed_memory
from rlx.system.user_code import add_to_module_path

# SLURM sends this signal shortly before the time limit.
_TIME_LIMIT_SIGNAL = signal.SIGUSR2
_WARNING_SECONDS = 90
# A job that was sent to another cluster is known only there, so it records the cluster's name.
_CLUSTER_VARIABLE = "RLX_SLURM_CLUSTER"
# Lines for job scripts. In SLURM 22.05 and 23.02, srun gives a task one core unless told otherwise.
PASS_ON_CORES = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
NAME_CLUSTER = f'export {_CLUSTER_VARIABLE}="$SLURM_CLUSTER_NAME"'
# Prefixes of the variables that describe the job in which rlx itself may be running.
_JOB_PREFIXES = "SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", _CLUSTER_VARIABLE, "CUDA_VISIBLE_DEVICES"
# The exceptions, which sbatch needs in order to reach the cluster.
_CLUSTER_PREFIXES = "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"

log = logging.getLogger("rlx.launch.slurm")  # In a job, __name__ is "__main__".


def job_script(run: RunFolder, config: TrainConfig) -> str:
    """Return the batch script for a run. This works without SLURM on this machine."""
    folder = str(run.slurm.absolute())
    if re.search(r"[\r\n\\]", folder):
        raise InputError(
            f"A job's script cannot name {folder!r}. "
            "Use a folder without line breaks or backslashes."
        )
    # SLURM fills in the job (%j) and the task (%t). The script is not left to submitit, which
    # cannot escape a % in the folder's name.
    logs, limit = folder.replace("%", "%%"), minutes(config.hardware)
    warning = min(_WARNING_SECONDS, 20 * limit) if limit else _WARNING_SECONDS
    options = {
        "job-name": f"rlx-{config.algo.name}",
        "nodes": config.hardware.nodes,
        "ntasks-per-node": 1,
        "open-mode": "append",
        "output": f"{logs}/%j_0_log.out",
        "signal": f"{_TIME_LIMIT_SIGNAL.name.removeprefix('SIG')}@{warning}",
    } | sbatch_options(config.hardware)
    directives = [
        f"#SBATCH --{name}" if value is True else f"#SBATCH --{name}={shlex.quote(str(value))}"
        for name, value in sorted(options.items())
    ]
    srun = ["srun", "--unbuffered", "--output", f"{logs}/%j_%t_log.out"]
    task = [sys.executable, "-u", "-m", "rlx.launch.slurm", str(run.path.resolve())]
    return "\n".join(["#!/bin/bash", *directives, "", PASS_ON_CORES, shlex.join(srun + task), ""])


def check_submittable(run: RunFolder, config: TrainConfig) -> None:
    """Raise InputError unless SLURM would accept the run's job."""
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


def submit(run: Run, config: TrainConfig) -> str:
    """Submit the run's job, and return what to tell the user."""
    with run.lock():
        run.update(config=config.to_dict(), total_timesteps=config.total_timesteps)
        run.slurm.mkdir(exist_ok=True)
        script = run.slurm.absolute() / "job.sh"
        script.write_bytes(os.fsencode(job_script(run, config)))
        with clean_environment(sbatch_options(config.hardware)):
            answer = subprocess.run(
                ["sbatch", "--parsable", script], capture_output=True, text=True
            )
        # sbatch prints ID or ID;CLUSTER. A site's wrapper may print more around it.
        jobs = re.findall(r"(?m)^(?:Submitted batch job )?(\d+(?:;\S+)?)$", answer.stdout)
        if answer.returncode or not jobs:
            raise InputError(f"SLURM refuses this job: {(answer.stderr + answer.stdout).strip()}")
        run.update(slurm_job=jobs[-1])
    folder, job = shlex.quote(short_path(run.path)), jobs[-1].replace(";", " on cluster ")
    return f"Submitted SLURM job {job}.\nFollow it with: rlx status {folder}"


def clean_environment(options: Iterable[str] = ()) -> AbstractContextManager[None]:
    """Hide the variables that a new job must not inherit, or that would overrule its `options`."""
    of_outer_job = [
        name
        for name in os.environ
        if name.startswith(_JOB_PREFIXES) and not name.startswith(_CLUSTER_PREFIXES)
    ]
    names = ["timelimit" if option == "time" else option for option in options]
    overruling = ["SBATCH_" + name.upper().replace("-", "_") for name in names]
    return detached_environment(*of_outer_job, *overruling)


def own_job() -> str | None:
    """Return the SLURM job that this process runs in, as ID or ID;CLUSTER, or else None."""
    job = os.environ.get("SLURM_JOB_ID")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    cluster = os.environ.get(_CLUSTER_VARIABLE)
    return f"{job};{cluster}" if job and cluster else job


def is_queued(job: str | None, *, if_unknown: bool = False) -> bool:
    """Return True if a job is waiting or running, or `if_unknown` if SLURM does not answer."""
    if job is None or not shutil.which("squeue"):
        return False
    command = ["squeue", "-h", "-j", *_naming(job)]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=20)
    except subprocess.TimeoutExpired:
        return if_unknown
    if listing.returncode and b"Invalid job id" not in listing.stderr:
        return if_unknown
    lines = listing.stdout.splitlines()
    return any(line.strip() and not line.startswith(b"CLUSTER:") for line in lines)


def cancel(job: str) -> None:
    """Take a job out of the queue. One that is running saves a checkpoint first."""
    answer = subprocess.run(["scancel", *_naming(job)], capture_output=True, text=True)
    if answer.returncode:
        log.warning("SLURM job %s goes on. scancel says: %s", job, answer.stderr.strip())


def _naming(job: str) -> list[str]:
    """Return the words that name a job, which is ID or ID;CLUSTER, to SLURM's commands."""
    number, _, cluster = job.partition(";")
    return [number, *(["-M", cluster] if cluster else [])]


# Inside the job


def _run_task(path: Path) -> int:
    """Train this node's part of the run, requeue the job if needed, and return the exit code."""
    # Imported here, because that module imports this one to submit jobs.
    from rlx.launch.start import Launch, train_here

    log_to_console()
    keep_freed_memory()
    try:
        run = Run.open(path)
        first_step, node = run.record.timesteps, _node_of_task(run.config.hardware)
        _check_on_node(run, node)
        code = train_here(Launch(run, run.config, Caller(owns_terminal=False)), node)
    except RlxError as error:
        log.error("%s", error)
        return error.exit_code
    # On pre-emption SLURM requeues the job itself, and after scancel nobody should.
    if node.is_main and code == 128 + _TIME_LIMIT_SIGNAL:
        if run.reload().record.timesteps > first_step:
            log.info("Requeueing the job, to continue in the same folder.")
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
        else:
            log.error("The time limit came before any progress. Raise hardware.time and resume.")
    return code


def _node_of_task(hardware: HardwareConfig) -> Node:
    from submitit.slurm.slurm import SlurmJobEnvironment

    job = SlurmJobEnvironment()
    first_rank = job.global_rank * hardware.ranks
    peer = job.hostnames[(job.node + 1) % job.num_nodes] if job.num_nodes > 1 else None
    return Node(range(first_rank, first_rank + hardware.ranks), hardware.ranks, peer)


def _check_on_node(run: Run, node: Node) -> None:
    """Raise InputError unless the run fits the job's memory, which the login node cannot know."""
    from rlx.training.preflight import trial_model

    add_to_module_path(run.record.working_dir)
    try:
        check_capacity(run.config)
        with kill_descendants_on_exit():
            trial_model(run.config, on_this_machine=True)
    except InputError as error:
        hint = "\nA job asks for more with hardware.sbatch.mem." if "memory" in str(error) else ""
        message = f"{error}{hint}"
        if node.is_main:
            run.note(IncidentKind.FAILURE, run.record.timesteps, message)
            run.update(state=RunState.FAILED)
        raise InputError(message) from None


if __name__ == "__main__":
    sys.exit(_run_task(Path(sys.argv[1])))
