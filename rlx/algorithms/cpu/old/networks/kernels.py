"""Loads the library that installing rlx builds from the C code in `c/`."""

import ctypes
import importlib.util
from ctypes import c_bool, c_char, c_double, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).with_name("c")
# Goes up with each change to how the fast paths or ranks round, so that runs say "not exact".
ROUNDING = 2


class _Floats:
    """The type of an argument that is a contiguous, writable array of float32."""

    @staticmethod
    def from_param(array: Any) -> Any:
        # Several times as quick as `array.ctypes`, and it refuses an array with gaps.
        return ctypes.byref(c_char.from_buffer(array))


_SQUASHED = _Floats, _Floats, c_int64, c_int64, _Floats
# The type of each function's result, and those of its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "is_supported": (c_bool,),
    "set_threads": (c_int, c_int),
    "dense_forward": (None, c_void_p),
    "dense_backward": (None, c_void_p, c_int64, c_bool, c_bool),
    "squash": (None, *_SQUASHED, _Floats),
    "squash_backward": (None, *_SQUASHED, _Floats, c_float, c_int64, _Floats),
    "accumulate": (None, _Floats, _Floats, c_int64, c_int64),
    "adam": (None, c_void_p, *[c_double] * 5),
    "rmsprop": (None, c_void_p, c_double, c_double, c_double, c_bool),
    "clip_gradient": (c_double, c_void_p, c_double, c_double),
    "follow": (None, c_void_p, c_void_p, c_int64, c_double),
    "quantile_losses": (None, *[_Floats, c_int64, c_int64] * 2, _Floats, _Floats),
    "open_stream": (c_void_p, c_void_p, *[c_int64] * 4),
    "close_stream": (None, c_void_p),
    "convolve_forward": (c_bool, c_void_p, c_void_p, c_int64, _Floats),
    "convolve_backward": (c_bool, c_void_p, _Floats, c_int64, c_void_p),
}


def problem() -> str | None:
    """Why the library cannot be used, if it cannot."""
    path = _built_library()
    if path is None:
        return "rlx's C code is not built (install gcc or clang, then rlx again)"
    # In an editable install, the sources may have moved on.
    if any(source.stat().st_mtime > path.stat().st_mtime for source in SOURCES.rglob("*.[ch]")):
        return "rlx's C code has changed since it was built (install rlx again)"
    try:
        return None if library().is_supported() else "this CPU lacks AVX2 or FMA"
    except (OSError, AttributeError) as error:
        return f"rlx's C code does not load (install rlx again on this machine): {error}"


@cache
def library() -> ctypes.CDLL:
    """The built library, loaded once. `problem` says whether there is one."""
    path = _built_library()
    assert path is not None
    return load(path)


def load(path: Path) -> ctypes.CDLL:
    """Load a build of the library."""
    kernels = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(kernels, name)
        function.restype, function.argtypes = result, arguments
    return kernels


def _built_library() -> Path | None:
    found = importlib.util.find_spec("rlx.algorithms.cpu.networks._kernels")
    return Path(found.origin) if found and found.origin else None
