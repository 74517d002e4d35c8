"""Choosing between the CPU and a GPU."""

import logging
import os
import shutil
import subprocess
from typing import Any

import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space

from rlx.algorithms.host_memory import HOST
from rlx.config.schema import TrainConfig
from rlx.distributed.group import ProcessGroup
from rlx.errors import InputError
from rlx.system.resources import SLOT_VARIABLE

# A narrower layer takes less time on the CPU than launching its kernel on a GPU does.
_MIN_WIDTH_FOR_GPU = 1024
# One of these is set in a SLURM job that was given a GPU. Other jobs may see GPUs all the same.
_GPU_VARIABLES = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES"

log = logging.getLogger(__name__)


def choose_device(
    config: TrainConfig, observations: Space[Any], local_rank: int, group: ProcessGroup
) -> torch.device:
    """Return the device that this rank trains on. All ranks of `group` must call this together.

    `auto` takes a GPU only for a large network, and only if every rank has one that works.
    """
    wanted, ranks = config.hardware.wanted_device, config.hardware.ranks
    is_large = _has_large_network(config, observations)
    if wanted != "auto":
        check_device(wanted, ranks)
        device = _rank_gpu(wanted, ranks, local_rank) if "cuda" in wanted else torch.device(wanted)
        if device.type != "cpu":
            if problem := try_gpu(device):
                raise InputError(f"{problem} hardware=cpu trains without it.")
            if not is_large:
                log.info("A network this small is likely to train faster with hardware=cpu.")
        return device

    device, problem = HOST, unusable_gpu()
    if is_large:
        if torch.cuda.is_available():
            device, problem = _find_working_gpu(ranks, local_rank)
        (any_rank_on_cpu,) = group.any(device == HOST)
        if any_rank_on_cpu and device != HOST:
            device, problem = HOST, "Another rank has no GPU that works."
    if problem:
        log.warning("%s Training on the CPU.", problem)
    return device


def check_device(wanted: str, ranks: int) -> None:
    """Raise InputError if this machine lacks the wanted device, or has fewer GPUs than ranks."""
    if wanted == "mps" and not torch.backends.mps.is_available():
        raise InputError("hardware.device=mps needs a Mac with a GPU. hardware=cpu needs none.")
    if not wanted.startswith("cuda"):
        return
    if not torch.cuda.is_available():
        problem = unusable_gpu() or "This machine has no GPU that torch can see."
        raise InputError(
            f"A GPU was asked for. {problem} hardware=cpu trains without one, and "
            "hardware=slurm hardware.gpus=1 asks a cluster for one."
        )
    needed, present = (torch.device(wanted).index or 0) + ranks, torch.cuda.device_count()
    if needed > present:
        raise InputError(
            f"hardware.device={wanted} with hardware.ranks={ranks} needs {needed} GPUs, one a "
            f"rank, and torch sees {present}. Lower them, or use hardware=cpu."
        )


def try_gpu(device: torch.device) -> str | None:
    """Make a GPU the current one and compute on it. Return what went wrong, or None."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return (
            f"torch {torch.__version__} cannot compute on {device}: {cause}. If the GPU is free, "
            "install a build of torch that supports it."
        )
    return None


def unusable_gpu() -> str | None:
    """Return why torch cannot use this machine's GPU, or None if it can or there is none."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not shutil.which("nvidia-smi") or torch.cuda.is_available():
        return None
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not listing.stdout.startswith("GPU"):
        return None
    present = f"A GPU is present, but torch {torch.__version__} cannot use it:"
    if torch.version.cuda is None:
        return f"{present} it is a CPU build. Install a CUDA build of torch."
    return f"{present} update the NVIDIA driver to one for CUDA {torch.version.cuda}."


def describe_device(device: torch.device) -> str:
    """Return a device's name, with the model if it is a GPU."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return device.type


def _find_working_gpu(ranks: int, local_rank: int) -> tuple[torch.device, str | None]:
    """Return this rank's GPU, or else the CPU and the reason why no GPU can be used."""
    if "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, _GPU_VARIABLES)):
        return HOST, "This SLURM job was given no GPU; hardware.gpus=1 asks for one."
    if (present := torch.cuda.device_count()) < ranks:
        return HOST, f"{ranks} ranks need a GPU each, and torch sees {present}."
    device = _rank_gpu("cuda", ranks, local_rank)
    return (HOST, problem) if (problem := try_gpu(device)) else (device, None)


def _rank_gpu(wanted: str, ranks: int, local_rank: int) -> torch.device:
    """Return a rank's GPU. A sweep's parallel jobs take the GPUs in turn, unless they name one."""
    first = torch.device(wanted).index
    if first is None:
        first = int(os.environ.get(SLOT_VARIABLE, 0)) * ranks
    return torch.device("cuda", (first + local_rank) % torch.cuda.device_count())


def _has_large_network(config: TrainConfig, observations: Space[Any]) -> bool:
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    layers = config.algo.policy_kwargs.get("net_arch") or []
    if isinstance(layers, dict):
        layers = [width for widths in layers.values() for width in widths]
    is_wide = any(isinstance(width, int) and width >= _MIN_WIDTH_FOR_GPU for width in layers)
    return is_wide or any(map(is_image_space, parts))
