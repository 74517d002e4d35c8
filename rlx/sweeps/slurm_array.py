"""What rlx adds to Hydra's launcher for SLURM, which submits a sweep as one array."""

import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlx.config.sbatch import resources
from rlx.config.schema import parse_config
from rlx.launch.slurm import NAME_CLUSTER, PASS_ON_CORES, clean_environment, is_queued
from rlx.runs.folder import RunFolder
from rlx.runs.sweep import Job
from rlx.sweeps.jobs import readable_record

SLURM_LAUNCHER = "SlurmLauncher"
_SQUEUE_SECONDS = 5.0

log = logging.getLogger(__name__)


def with_resources(config: DictConfig, jobs: Sequence[Job]) -> DictConfig:
    """The launcher's settings, completed by the cores and GPUs of the job that needs most."""
    config = copy.deepcopy(config)
    launcher = config.hydra.launcher
    keys: Any = OmegaConf.to_container(launcher)
    users = keys | keys["additional_parameters"]
    needs = [parse_config(job.config).hardware for job in jobs]
    most_gpus = resources(max(needs, key=lambda each: each.gpu_request[1]), users)
    cores = max(resources(each, users).get("cpus-per-task", 0) for each in needs)
    own = most_gpus | ({"cpus-per-task": cores} if cores else {})
    launcher.additional_parameters = own | keys["additional_parameters"]
    launcher.setup = [PASS_ON_CORES, *(keys["setup"] or [])]
    if "clusters" in users:
        launcher.setup.append(NAME_CLUSTER)
    sweep = Path(config.hydra.sweep.dir).absolute()
    if "%" in str(sweep) and Path(keys["submitit_folder"]).parts[0] == "${hydra.sweep.dir}":
        # submitit and SLURM would each take it for a pattern, and submitit has no escape.
        above = next(each for each in sweep.parents if "%" not in str(each))
        launcher.submitit_folder = str(above / ".submitit" / "%j")
    return config


@contextlib.contextmanager
def running_array(runs: Sequence[RunFolder]) -> Iterator[None]:
    """Submit inside the block. It ends when SLURM has none of the runs' jobs any more.

    The launcher returns when each job has ended once, and a pre-empted one is yet to go on.
    """
    try:
        with clean_environment():
            yield
    except Exception:
        _await_requeued(runs)
        raise
    _await_requeued(runs)


def _await_requeued(runs: Sequence[RunFolder]) -> None:
    for run in runs:
        if _is_to_go_on(run):
            log.info("Waiting for job %s, which SLURM still has.", run.path.name)
        while _is_to_go_on(run):
            time.sleep(_SQUEUE_SECONDS)


def _is_to_go_on(run: RunFolder) -> bool:
    record = readable_record(run)
    if record is None or record.state in ("finished", "failed"):
        return False
    return is_queued(record.slurm_job, if_unknown=True)
