"""Load the C library that installing rlx builds from `c/`. `HEADERS` declare its functions."""

import importlib.util
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import cffi

HEADERS = sorted(Path(__file__).parent.glob("*.h"))
SOURCES = Path(__file__).with_name("c")
# Raise this with each change to how the fast paths or the ranks round. A run that is resumed under
# another value reports that the resume is not exact.
ROUNDING = 3

# cffi makes its objects from the headers at run time, so they have no static types.
Library: TypeAlias = Any
Pointer: TypeAlias = Any

# Parsing the headers adds about 50 ms to the start. In return, a call takes a third less time than
# through ctypes.
ffi: Any = cffi.FFI()
ffi.cdef("".join(header.read_text() for header in HEADERS))

# floats(array) points at an array of float32, and refuses one that is not contiguous.
floats = partial(ffi.from_buffer, ffi.typeof("float[]"))
doubles = partial(ffi.from_buffer, ffi.typeof("double[]"))


def problem() -> str | None:
    """Return why the library cannot be used, or None if it can."""
    path = _built_library()
    if path is None:
        return "rlx's C code is not built (install gcc or clang, then rlx again)"
    if any(source.stat().st_mtime > path.stat().st_mtime for source in editable_sources()):
        return "rlx's C code has changed since it was built (install rlx again)"
    try:
        return None if library().cpu_is_supported() else "this CPU lacks AVX2 or FMA"
    except (OSError, AttributeError) as error:
        return f"rlx's C code does not load (install rlx again on this machine): {error}"


@cache
def library() -> Library:
    """Return the built library. Call `problem` first, to see whether there is one."""
    path = _built_library()
    assert path is not None
    return load(path)


def load(path: Path) -> Library:
    """Load a build of the library. Raise AttributeError if it lacks a declared function."""
    loaded = ffi.dlopen(str(path))
    for name in dir(loaded):
        getattr(loaded, name)
    return loaded


def editable_sources() -> list[Path]:
    """Return the C files of an editable install. A wheel has only the headers, and gives none."""
    return [*HEADERS, *SOURCES.glob("*.[ch]")] if SOURCES.is_dir() else []


def _built_library() -> Path | None:
    spec = importlib.util.find_spec(f"{__package__}._kernels")
    return Path(spec.origin) if spec and spec.origin else None
