"""`rlx doctor`: check what works on this machine.

Each check runs in a child process, because a bad driver can crash or hang. The checks import what
they test themselves, so that a broken library fails only its own check.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rlx.cli.arguments import parse_arguments
from rlx.config.environments import AtariConfig, DoomConfig, EnvConfig, GymConfig
from rlx.config.settings import section
from rlx.envs.gl import GL_REMEDY
from rlx.errors import RunError
from rlx.system import locks
from rlx.system.children import Channel, Child, ChildFailed, ChildTimedOut, kill_descendants_on_exit

USAGE = """\
usage: rlx doctor [FOLDER]

Checks this machine, and file locking in FOLDER (by default, outputs).
It fails only for what training needs."""
_CHECK_SECONDS = 120
_HOPPER = GymConfig(family="mujoco", id="Hopper-v5")


@section
class DoctorOptions:
    """`rlx doctor` has no keys."""


def main(arguments: list[str]) -> int:
    """Run every check. Return 1 if one that training needs has failed."""
    paths, _ = parse_arguments(DoctorOptions, arguments, USAGE)
    folder = paths[0] if paths else Path("outputs" if Path("outputs").is_dir() else ".")
    healthy = True
    with kill_descendants_on_exit():
        for name, check in CHECKS.items():
            passed, finding = _run_check(name, folder)
            healthy &= passed or check.optional
            verdict = "ok" if passed else "absent" if check.optional else "FAILED"
            print(f"{verdict:<8}{name:<18}{finding}", flush=True)
            # Some errors name the remedy themselves.
            if not passed and check.remedy not in finding:
                print(f"{'':<26}{check.remedy}", flush=True)
    return 0 if healthy else 1


def _run_check(name: str, folder: Path) -> tuple[bool, str]:
    """Run a check in a child process. Return whether it passed, and what it found."""
    with Child.start(_check_in_child, name, folder, output=Path(os.devnull)) as child:
        try:
            return child.receive(_CHECK_SECONDS)
        except ChildTimedOut:
            return False, f"no answer in {_CHECK_SECONDS} s"
        except ChildFailed as error:
            return False, f"it {error}"


def _check_in_child(parent: Channel, name: str, folder: Path) -> None:
    try:
        parent.send((True, CHECKS[name].run(folder)))
    except Exception as error:
        parent.send((False, str(error).partition("\n")[0] or repr(error)))


class Check(NamedTuple):
    """One check. `run` does the real thing once, and returns what it found or raises."""

    run: Callable[[Path], str]
    remedy: str
    optional: bool = False  # training works without it


def _check_torch(folder: Path) -> str:
    import stable_baselines3
    import torch

    torch.nn.Linear(2, 1)(torch.ones(2)).backward()
    return f"torch {torch.__version__}, Stable-Baselines3 {stable_baselines3.__version__}"


def _check_gpu(folder: Path) -> str:
    import torch

    from rlx.algorithms.device import describe_device, try_gpu, unusable_gpu

    if not torch.cuda.is_available():
        raise RunError(unusable_gpu() or "torch sees no GPU")
    if fault := try_gpu(torch.device("cuda", 0)):
        raise RunError(fault)
    return f"{torch.cuda.device_count()} x {describe_device(torch.device('cuda'))}"


def _check_kernels(folder: Path) -> str:
    from rlx.algorithms.cpu.networks import kernels

    if problem := kernels.problem():
        raise RunError(problem)
    return "rlx's C code is built, and suits this CPU"


def _check_simulator(config: EnvConfig) -> str:
    from rlx.envs.families import make_vector_env

    with make_vector_env(config, 1) as envs:
        envs.reset([0], [0])
    return f"{config.env_id} starts"


def _check_rendering(folder: Path) -> str:
    from rlx.envs.families import make_renderer

    with make_renderer(_HOPPER) as renderer:
        renderer.reset([0], [0])
        height, width, _ = renderer.frame().shape
    return f"a frame of {width}x{height} with no display"


def _check_encoder(folder: Path) -> str:
    import numpy as np

    from rlx.evaluation.video_output import FORMATS, encode

    with tempfile.TemporaryDirectory() as scratch:
        for suffix in FORMATS:
            encode(iter(np.zeros((3, 16, 16, 3), np.uint8)), 10, Path(scratch, f"test{suffix}"))
    return "writes mp4 and GIF"


def _check_locking(folder: Path) -> str:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".doctor-") as scratch:
        path = Path(scratch, "lock")
        lock = locks.acquire(path, "a new lock is taken already")
        excludes_others = locks.is_held(path)
        lock.release()
        if not excludes_others or locks.is_held(path):
            raise RunError(f"locks in {folder} have no effect")
    return f"works in {folder}, with {shutil.disk_usage(folder).free / 1e9:.0f} GB free"


CHECKS = {
    "torch": Check(
        _check_torch, "Reinstall: pip install --force-reinstall torch stable-baselines3"
    ),
    "GPU": Check(
        _check_gpu, "Training uses the CPU. A GPU needs a CUDA build of torch.", optional=True
    ),
    "fast paths": Check(
        _check_kernels,
        "Without them, models train on stock SB3, which is slower.",
        optional=True,
    ),
    "Atari ROMs": Check(
        lambda folder: _check_simulator(AtariConfig(family="atari", game="ms_pacman")),
        "They come with ale-py: pip install --force-reinstall ale-py (and unset ALE_ROMS_DIR)",
    ),
    "MuJoCo": Check(
        lambda folder: _check_simulator(_HOPPER), "Reinstall: pip install --force-reinstall mujoco"
    ),
    "MuJoCo rendering": Check(_check_rendering, GL_REMEDY, optional=True),
    "video encoder": Check(
        _check_encoder, "For videos: pip install --force-reinstall imageio-ffmpeg", optional=True
    ),
    "ViZDoom": Check(
        lambda folder: _check_simulator(DoomConfig(family="doom")),
        'In the rlx folder: pip install ".[doom]"',
        optional=True,
    ),
    "file locking": Check(_check_locking, locks.REMEDY),
}
