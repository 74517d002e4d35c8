"""Digests of the source files behind some import paths, found without importing any of them."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from rlx.system.sources import is_installed, is_library

_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):[^\W\d][\w.]*")
_WITH_DOCSTRING = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef

# For each module that this process has imported: its spec, and its digest when first asked for.
_loaded: dict[str, tuple[object, str]] = {}


def digest(content: bytes | memoryview | str) -> str:
    """A short name for some content, which is the same in every process."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


def source_digests(modules: Iterable[str], working_dir: str) -> dict[str, str]:
    """By name, a digest of each of the modules and of the user's own modules that they import.

    Comments, docstrings and layout do not count. A name that is no module is passed over, and a
    module of an installed package stands for the whole package.
    """
    digests: dict[str, str] = {}
    named = list(modules)
    waiting, seen = list(named), set()
    while waiting:
        name = waiting.pop()
        if name in seen or not name or is_library(name):
            continue
        seen.add(name)
        for module, file in _files_along(name, working_dir):
            if is_installed(str(file)):
                if name in named:
                    digests[module] = _installed_digest(file)
                break
            with contextlib.suppress(OSError):
                package = module if file.stem == "__init__" else module.rpartition(".")[0]
                on_disk, imported = _read_source(file.read_bytes(), package)
                digests[module] = _as_loaded(module, on_disk)
                waiting += imported
    return dict(sorted(digests.items()))


def _files_along(name: str, working_dir: str) -> Iterator[tuple[str, Path]]:
    """The files that importing a.b.c would run: those of a, a.b and a.b.c, as far as they exist."""
    parts, folders = name.split("."), [Path(working_dir)]
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(parts[0]):
            places = spec.submodule_search_locations or [spec.origin or ""]
            folders = [Path(place).parent for place in places]
    for depth, part in enumerate(parts, 1):
        names = f"{part}/__init__.py", *(part + each for each in (*EXTENSION_SUFFIXES, ".py"))
        files = (folder / each for folder in folders for each in names)
        if file := next(filter(Path.is_file, files), None):
            yield ".".join(parts[:depth]), file
        folders = [folder / part for folder in folders]


@functools.cache
def _installed_digest(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return digest("".join(digest(each.read_bytes()) for each in files))


@functools.cache
def _read_source(source: bytes, package: str) -> tuple[str, list[str]]:
    """A file's digest, and the names that it imports or registers as entry points."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is compiled, or is being edited.
        return digest(source), []
    tree.body = [each for each in tree.body if not _runs_only_as_script(each)]
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, _WITH_DOCSTRING) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imported += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imported += [f"{home}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Constant) and (module := entry_point_module(node.value)):
            imported.append(module)
    return digest(ast.unparse(tree)), imported


def entry_point_module(value: object) -> str | None:
    """The module in a text such as "envs.maze:Maze", with which Gymnasium's ids are registered."""
    found = _ENTRY_POINT.fullmatch(value) if isinstance(value, str) else None
    return found[1] if found else None


def _runs_only_as_script(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _as_loaded(module: str, on_disk: str) -> str:
    """A notebook that has not reloaded an edited module runs the old code, and workers the new."""
    if (spec := getattr(sys.modules.get(module), "__spec__", None)) is None:
        return on_disk
    if module not in _loaded or _loaded[module][0] is not spec:
        _loaded[module] = spec, on_disk
    first = _loaded[module][1]
    return on_disk if first == on_disk else digest(first + on_disk)
