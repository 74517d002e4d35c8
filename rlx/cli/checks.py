"""The checks of `rlx doctor`. Each does the real thing once, and raises if it cannot."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rlx.config.environments import AtariConfig, DoomConfig, EnvConfig, GymConfig
from rlx.envs.gl import GL_REMEDY
from rlx.errors import RunError
from rlx.system import locks

_HOPPER = GymConfig(family="mujoco", id="Hopper-v5")


class Check(NamedTuple):
    """One check, and what to do if it fails."""

    run: Callable[[Path], str]
    remedy: str
    optional: bool = False


def _torch(folder: Path) -> str:
    import stable_baselines3
    import torch

    torch.nn.Linear(2, 1)(torch.ones(2)).backward()
    return f"torch {torch.__version__}, Stable-Baselines3 {stable_baselines3.__version__}"


def _gpu(folder: Path) -> str:
    import torch

    from rlx.algorithms.device import describe_device, try_gpu, unusable_gpu

    if not torch.cuda.is_available():
        raise RunError(unusable_gpu() or "torch sees no GPU")
    if fault := try_gpu(torch.device("cuda", 0)):
        raise RunError(fault)
    return f"{torch.cuda.device_count()} x {describe_device(torch.device('cuda'))}"


def _kernels(folder: Path) -> str:
    from rlx.algorithms.cpu.networks import kernels

    if problem := kernels.problem():
        raise RunError(problem)
    return "rlx's C code is built, and suits this CPU"


def _play(config: EnvConfig) -> str:
    from rlx.envs.registry import make_vector_env

    with contextlib.closing(make_vector_env(config, 1)) as envs:
        envs.reset({0: 0})
    return f"{config.env_id} starts"


def _render(folder: Path) -> str:
    from rlx.envs.registry import make_renderer

    with contextlib.closing(make_renderer(_HOPPER)) as renderer:
        renderer.reset({0: 0})
        height, width, _ = renderer.frame().shape
    return f"a frame of {width}x{height} with no display"


def _encode(folder: Path) -> str:
    import numpy as np

    from rlx.evaluation.video_output import FORMATS, encode

    with tempfile.TemporaryDirectory() as scratch:
        for suffix in FORMATS:
            encode(iter(np.zeros((3, 16, 16, 3), np.uint8)), 10, Path(scratch, f"test{suffix}"))
    return "writes mp4 and GIF"


def _lock(folder: Path) -> str:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".doctor-") as scratch:
        path = Path(scratch, "lock")
        lock = locks.acquire(path, "a new lock is taken already")
        excludes_others = locks.is_held(path)
        lock.release()
        if not excludes_others or locks.is_held(path):
            raise RunError(f"locks in {folder} have no effect")
    return f"works in {folder}, with {shutil.disk_usage(folder).free / 1e9:.0f} GB free"


CHECKS = {
    "torch": Check(_torch, "Reinstall: pip install --force-reinstall torch stable-baselines3"),
    "GPU": Check(_gpu, "Training uses the CPU. A GPU needs a CUDA build of torch.", optional=True),
    "fast paths": Check(
        _kernels,
        "Without them, models train on stock SB3, which is slower.",
        optional=True,
    ),
    "Atari ROMs": Check(
        lambda folder: _play(AtariConfig(family="atari", game="ms_pacman")),
        "They come with ale-py: pip install --force-reinstall ale-py (and unset ALE_ROMS_DIR)",
    ),
    "MuJoCo": Check(
        lambda folder: _play(_HOPPER), "Reinstall: pip install --force-reinstall mujoco"
    ),
    "MuJoCo rendering": Check(_render, GL_REMEDY, optional=True),
    "video encoder": Check(
        _encode, "For videos: pip install --force-reinstall imageio-ffmpeg", optional=True
    ),
    "ViZDoom": Check(
        lambda folder: _play(DoomConfig(family="doom")),
        'In the rlx folder: pip install ".[doom]"',
        optional=True,
    ),
    "file locking": Check(_lock, locks.REMEDY),
}

if __name__ == "__main__":
    try:
        print(CHECKS[sys.argv[1]].run(Path(sys.argv[2])))
    except Exception as error:
        print(str(error).partition("\n")[0] or repr(error))
        sys.exit(1)
