"""A run as a SLURM job: one task on each node, which starts that node's ranks."""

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
from rlx.config.schema import TrainConfig, parse_config
from rlx.errors import InputError, RlxError
from rlx.launch.caller import Caller
from rlx.launch.capacity import check_capacity
from rlx.launch.local import launch
from rlx.launch.node import Node, slurm_node
from rlx.runs.folder import RunFolder
from rlx.runs.record import note_incident, read_config, read_record, update_record
from rlx.system.children import detached_environment, kill_descendants_on_exit
from rlx.system.console import log_to_console, short_path
from rlx.system.resources import keep_freed_memory
from rlx.system.user_code import add_to_module_path

# SLURM sends this ahead of the time limit.
_TIME_LIMIT_SIGNAL = signal.SIGUSR2
_WARNING_SECONDS = 90
# In SLURM 22.05 and 23.02, srun gives a task one core, whatever sbatch has asked for.
PASS_ON_CORES = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
# A job that was sent to another cluster is known there only.
_CLUSTER_VARIABLE = "RLX_SLURM_CLUSTER"
NAME_CLUSTER = f'export {_CLUSTER_VARIABLE}="$SLURM_CLUSTER_NAME"'
# These describe the job that rlx itself may run in, but for those that lead to the cluster.
_OF_A_JOB = "SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", _CLUSTER_VARIABLE, "CUDA_VISIBLE_DEVICES"
_OF_THE_CLUSTER = "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"

log = logging.getLogger("rlx.launch.slurm")  # also where this module is the job's main one


def job_script(run: RunFolder, config: TrainConfig) -> str:
    """The script that would be submitted. Making it needs no SLURM on this machine."""
    folder = str(run.slurm.absolute())
    if re.search(r"[\r\n\\]", folder):
        raise InputError(
            f"A job's script cannot name {folder!r}. "
            "Use a folder without line breaks or backslashes."
        )
    # SLURM fills in the job (%j) and the task (%t). submitit cannot escape a folder's own %.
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
    lock = run.lock()
    try:
        update_record(run, config=config.to_dict(), total_timesteps=config.total_timesteps)
        run.slurm.mkdir(exist_ok=True)
        script = run.slurm.absolute() / "job.sh"
        script.write_bytes(os.fsencode(job_script(run, config)))
        with clean_environment(sbatch_options(config.hardware)):
            answer = subprocess.run(
                ["sbatch", "--parsable", script], capture_output=True, text=True
            )
        # It is ID, or ID;CLUSTER. A site's wrapper may print more around it.
        jobs = re.findall(r"(?m)^(?:Submitted batch job )?(\d+(?:;\S+)?)$", answer.stdout)
        if answer.returncode or not jobs:
            raise InputError(f"SLURM refuses this job: {(answer.stderr + answer.stdout).strip()}")
        update_record(run, slurm_job=jobs[-1])
    finally:
        lock.release()
    folder, job = shlex.quote(short_path(run.path)), jobs[-1].replace(";", " on cluster ")
    return f"Submitted SLURM job {job}.\nFollow it with: rlx status {folder}"


def clean_environment(options: Iterable[str] = ()) -> AbstractContextManager[None]:
    """The environment to submit in, which a job inherits. None of it overrules the `options`."""
    names = [name for name in os.environ if name.startswith(_OF_A_JOB)]
    names = [name for name in names if not name.startswith(_OF_THE_CLUSTER)]
    for option in options:
        names.append(
            "SBATCH_" + {"time": "timelimit"}.get(option, option).upper().replace("-", "_")
        )
    return detached_environment(*names)


def own_job() -> str | None:
    """The SLURM job that this process runs in: its ID as squeue has it, or ID;CLUSTER."""
    job = os.environ.get("SLURM_JOB_ID")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    cluster = os.environ.get(_CLUSTER_VARIABLE)
    return f"{job};{cluster}" if job and cluster else job


def is_queued(job: str | None, *, if_unknown: bool = False) -> bool:
    """Whether SLURM has this job waiting or running; `if_unknown` when it does not answer."""
    if job is None or not shutil.which("squeue"):
        return False
    number, _, cluster = job.partition(";")
    command = ["squeue", "-h", "-j", number, *(["-M", cluster] if cluster else [])]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=20)
    except subprocess.TimeoutExpired:
        return if_unknown
    if listing.returncode and b"Invalid job id" not in listing.stderr:
        return if_unknown
    lines = listing.stdout.splitlines()
    return any(line.strip() and not line.startswith(b"CLUSTER:") for line in lines)


def _check_on_node(run: RunFolder, config: TrainConfig, node: Node) -> None:
    """Raise unless the run fits the memory that the job was given, which no login node knows."""
    from rlx.training.preflight import trial_model

    record = read_record(run)
    add_to_module_path(record.working_dir)
    try:
        check_capacity(config)
        with kill_descendants_on_exit():
            trial_model(config, on_this_machine=True)
    except InputError as error:
        hint = "\nA job asks for more with hardware.sbatch.mem." if "memory" in str(error) else ""
        message = f"{error}{hint}"
        if node.leads:
            note_incident(run, "failure", record.timesteps, message)
            update_record(run, state="failed")
        raise InputError(message) from None


def _work_in_job(path: Path) -> None:
    log_to_console()
    keep_freed_memory()
    run = RunFolder(path)
    try:
        before = read_record(run)
        node = slurm_node(parse_config(before.config).hardware)
        config = read_config(run)
        _check_on_node(run, config, node)
        code = launch(run, node, config, Caller(owns_terminal=False))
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


if __name__ == "__main__":
    _work_in_job(Path(sys.argv[1]))
