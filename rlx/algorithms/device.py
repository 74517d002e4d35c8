"""Choosing between the CPU and a GPU."""

import logging
import os
import shutil
import subprocess
from typing import Any

import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space

from rlx.config.schema import TrainConfig
from rlx.errors import InputError

# Below this width a layer takes less time than launching its kernel.
_GPU_WORTHY_WIDTH = 1024

log = logging.getLogger(__name__)


def choose_device(config: TrainConfig, observations: Space[Any], local_rank: int) -> torch.device:
    """The device that a rank trains on. `auto` takes a GPU only for a large network."""
    wanted, ranks = config.hardware.device, config.hardware.ranks
    if wanted == "auto":
        if problem := unusable_gpu():
            log.warning("%s Training on the CPU.", problem)
        enough = torch.cuda.is_available() and torch.cuda.device_count() >= ranks
        wanted = "cuda" if enough and _is_large(config, observations) else "cpu"
    check_device(wanted, ranks)
    device = torch.device(wanted)
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + local_rank)
        torch.cuda.set_device(device)
    return device


def check_device(wanted: str, ranks: int) -> None:
    """Refuse a GPU that this machine lacks, or fewer GPUs than ranks."""
    if not wanted.startswith("cuda"):
        return
    if not torch.cuda.is_available():
        problem = unusable_gpu() or "This machine has no GPU that torch can see."
        raise InputError(f"A GPU was asked for. {problem} hardware=cpu trains without one.")
    needed, present = (torch.device(wanted).index or 0) + ranks, torch.cuda.device_count()
    if needed > present:
        raise InputError(
            f"hardware.device={wanted} with hardware.ranks={ranks} needs {needed} GPUs, one a "
            f"rank, and torch sees {present}. Lower them, or use hardware=cpu."
        )


def unusable_gpu() -> str | None:
    """Why torch cannot use the GPU that this machine has; None if it can, or there is none."""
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
    """A device's name, with the model of a GPU."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def _is_large(config: TrainConfig, observations: Space[Any]) -> bool:
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    layers = config.algo.policy_kwargs.get("net_arch") or []
    if isinstance(layers, dict):
        layers = [width for widths in layers.values() for width in widths]
    wide = any(isinstance(width, int) and width >= _GPU_WORTHY_WIDTH for width in layers)
    return wide or any(map(is_image_space, parts))
