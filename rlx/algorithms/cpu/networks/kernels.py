"""Loads the library that installing rlx builds from the C code in `c/`."""

import ctypes
import importlib.util
from ctypes import c_bool, c_int64, c_void_p
from functools import cache
from pathlib import Path

from rlx.algorithms.threads import torch_libraries

SOURCES = Path(__file__).with_name("c")


def problem() -> str | None:
    """Why the library cannot be used, if it cannot."""
    path = _built_library()
    if path is None:
        return "rlx's C code is not built (install gcc or clang, then rlx again)"
    # In an editable install, the sources may have moved on.
    if any(source.stat().st_mtime > path.stat().st_mtime for source in SOURCES.glob("*.[ch]")):
        return "rlx's C code has changed since it was built (install rlx again)"
    try:
        return None if library().is_supported() else "this CPU lacks AVX2 or FMA"
    except OSError as error:
        return f"rlx's C code does not load (install rlx again on this machine): {error}"


@cache
def library() -> ctypes.CDLL:
    """The built library, loaded once. `problem` says whether there is one."""
    path = _built_library()
    assert path is not None
    return load(path)


def load(path: Path) -> ctypes.CDLL:
    """Load a build of the library, and lend it torch's threads."""
    kernels = ctypes.CDLL(str(path))
    kernels.is_supported.restype = c_bool
    kernels.open_stream.argtypes = [c_void_p, c_int64, c_int64, c_int64, c_int64]
    kernels.open_stream.restype = c_void_p
    kernels.close_stream.argtypes = [c_void_p]
    for function in (kernels.forward, kernels.backward):
        function.argtypes, function.restype = [c_void_p, c_void_p, c_int64, c_void_p], c_bool
    openmp = ("GOMP_parallel", "omp_get_max_threads")
    kernels.borrow_threads(*(getattr(torch_libraries(), name, None) for name in openmp))
    return kernels


def _built_library() -> Path | None:
    found = importlib.util.find_spec(f"{__package__}._kernels")
    return Path(found.origin) if found and found.origin else None
