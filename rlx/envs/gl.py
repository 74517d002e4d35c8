"""Rendering with no display."""

import contextlib
import ctypes.util
import os
import sys
import traceback
from collections.abc import Iterator

from rlx.errors import RunError

GL_REMEDY = (
    "MuJoCo needs OpenGL to render. On Debian or Ubuntu: apt-get install libegl1 libegl-mesa0 "
    "libgl1-mesa-dri (or libosmesa6, with MUJOCO_GL=osmesa)."
)
_GL_PACKAGES = {"mujoco", "OpenGL", "glfw"}


def prepare_headless_rendering() -> None:
    """Make SDL and MuJoCo draw with no display, unless the user has chosen otherwise."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and "MUJOCO_GL" not in os.environ:
        only_osmesa = not ctypes.util.find_library("EGL") and ctypes.util.find_library("OSMesa")
        os.environ["MUJOCO_GL"] = "osmesa" if only_osmesa else "egl"


@contextlib.contextmanager
def explaining_gl_errors() -> Iterator[None]:
    """Turn an error from a missing GL library into one that names the packages to install."""
    try:
        yield
    except Exception as error:
        if _is_gl_error(error):
            raise RunError(f"Rendering failed: {error!r}\n{GL_REMEDY}") from None
        raise


def _is_gl_error(error: BaseException) -> bool:
    """Return whether an error, or one of its causes, was raised inside a GL package."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if modules and _GL_PACKAGES.intersection(modules[-1].split(".")):
        return True
    return error.__cause__ is not None and _is_gl_error(error.__cause__)
