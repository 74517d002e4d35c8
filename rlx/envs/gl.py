"""Rendering with no display."""

import contextlib
import ctypes.util
import os
import sys
from collections.abc import Iterator

from rlx.errors import RunError

GL_REMEDY = (
    "MuJoCo needs OpenGL to render. On Debian or Ubuntu: apt-get install libegl1 libegl-mesa0 "
    "libgl1-mesa-dri (or libosmesa6, with MUJOCO_GL=osmesa)."
)


@contextlib.contextmanager
def naming_gl_packages() -> Iterator[None]:
    """Name the packages to install when rendering fails for want of a GL library."""
    try:
        yield
    except Exception as error:
        if _raised_in(error, "mujoco", "OpenGL", "glfw"):
            raise RunError(f"Rendering failed: {error!r}\n{GL_REMEDY}") from None
        raise


def prepare_headless_rendering() -> None:
    """Have SDL and MuJoCo draw with no display, unless the user has chosen otherwise."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and "MUJOCO_GL" not in os.environ:
        only_osmesa = not ctypes.util.find_library("EGL") and ctypes.util.find_library("OSMesa")
        os.environ["MUJOCO_GL"] = "osmesa" if only_osmesa else "egl"


def _raised_in(error: BaseException, *packages: str) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    if any(package in module.split(".") for package in packages):
        return True
    return error.__cause__ is not None and _raised_in(error.__cause__, *packages)
