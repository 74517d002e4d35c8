"""The user's own code: importing it by name, telling it from libraries, and detecting edits.

There are two fingerprints of source code. `source_digests` starts from the names in a
configuration and imports nothing; it tells whether two runs used the same code.
`source_checksums` starts from live classes; it tells whether a checkpoint's objects were made by
the code that is about to restore them.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rlx.errors import InputError, suggest
from rlx.system.objects import is_handle, load

_LIBRARIES = {"rlx", "gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "torch"}
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):[^\W\d][\w.]*")
_NODES_WITH_DOCSTRING = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef

# For each module that this process has imported: its spec, and its digest when first asked for.
_loaded_digests: dict[str, tuple[object, str]] = {}


# Importing by name


def add_to_module_path(folder: str) -> None:
    """Append a folder to `sys.path`. It goes last, so that a stray `random.py` shadows nothing."""
    if os.path.isdir(folder) and folder not in sys.path:
        sys.path.append(folder)


def import_module(name: str, key: str) -> ModuleType:
    """Import the module that the setting `key` names. An error inside it keeps its traceback."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{key}: {name!r} is not a module's name, such as package.module.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {name}. Install it, or run rlx from the folder "
            "that holds it, or add that folder to PYTHONPATH."
        ) from None


def import_object(path: str, key: str, *default_modules: str) -> Any:
    """Import `module.Name` or `module:Name`, or a bare `Name` from one of `default_modules`.

    `path` may also be the handle of an object that was given from Python.
    """
    if is_handle(path):
        return load(path, key)
    module_name, _, name = path.replace(":", ".").rpartition(".")
    candidates = [module_name] if module_name else default_modules
    modules = [import_module(candidate, key) for candidate in candidates]
    for module in modules:
        if hasattr(module, name):
            return getattr(module, name)
    hint = suggest(name, [known for module in modules for known in dir(module)])
    raise InputError(f"{key}: cannot find {path}.{hint or ' Give it as module.Name.'}")


def entry_point_module(value: object) -> str | None:
    """Return the module of a Gymnasium entry point such as "envs.maze:Maze", or else None."""
    match = _ENTRY_POINT.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


# Telling the user's code from libraries


def is_library(module: str) -> bool:
    """Return True if a module belongs to Python, or to a library that rlx is built on."""
    package = module.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_installed(file: str) -> bool:
    """Return True if a file lies among the installed packages, where nobody edits it."""
    return "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def user_classes(objects: Iterable[object]) -> list[type]:
    """Return the classes and base classes of `objects`, except those of known libraries."""
    classes = dict.fromkeys(base for instance in objects for base in type(instance).__mro__)
    return [cls for cls in classes if not is_library(cls.__module__)]


def user_modules(definitions: Iterable[object]) -> list[ModuleType]:
    """Return the modules of some classes or functions, and the uninstalled ones they import."""
    found: dict[str, ModuleType] = {}
    pending = list(filter(None, map(_user_module_of, definitions)))
    while pending:
        module = pending.pop()
        if module.__name__ not in found:
            found[module.__name__] = module
            imported = filter(None, map(_user_module_of, list(vars(module).values())))
            pending += [other for other in imported if not is_installed(str(other.__file__))]
    return list(found.values())


def code_objects(definition: object) -> Iterator[CodeType]:
    """Yield the compiled code of a function or of a class's methods, nested functions included."""
    if isinstance(definition, CodeType):
        yield definition
        for constant in definition.co_consts:
            yield from code_objects(constant)
    elif isinstance(definition, type):
        for _, member in sorted(vars(definition).items()):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                yield from code_objects(function)
    elif inspect.isfunction(definition):
        yield from code_objects(definition.__code__)


def mentions(classes: Iterable[type], text: str) -> bool:
    """Return whether a method of one of the classes has `text` as a string in its code."""
    return any(repr(text) in repr(code.co_consts) for cls in classes for code in code_objects(cls))


def names_used_by(definitions: Iterable[object]) -> set[str]:
    """Return the names in the code of the user's classes and functions, and of those they name."""
    names: set[str] = set()
    pending, seen = list(definitions), set()
    while pending:
        definition = pending.pop()
        is_code = inspect.isclass(definition) or inspect.isfunction(definition)
        if not is_code or definition in seen or is_library(definition.__module__):
            continue
        seen.add(definition)
        if isinstance(definition, type):
            pending += [*definition.__bases__, *vars(definition).values()]
        elif inspect.isfunction(definition):
            own = {name for code in code_objects(definition) for name in code.co_names}
            named = [definition.__globals__.get(name) for name in own]
            modules = [vars(value) for value in named if isinstance(value, ModuleType)]
            pending += [*named, *(module.get(name) for module in modules for name in own)]
            names |= own
    return names


def _user_module_of(value: object) -> ModuleType | None:
    """Return the module that `value` is or was defined in, unless that is a library or script."""
    if inspect.isclass(value) or inspect.isfunction(value):
        value = sys.modules.get(value.__module__)
    if not isinstance(value, ModuleType):
        return None
    name, file = vars(value).get("__name__", ""), str(vars(value).get("__file__"))
    is_user_module = name != "__main__" and name.partition(".")[0] not in _LIBRARIES
    return value if is_user_module and file.endswith(".py") else None


# Checksums of live classes


def source_checksums(definitions: Sequence[Any]) -> dict[str, int]:
    """Return a checksum for each module behind some classes or functions, by module name.

    Comments and layout do not count.
    """
    checksums = {}
    for module in user_modules(definitions):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            checksums[module.__name__] = _checksum(Path(str(module.__file__)).read_bytes())
    # A script or notebook changes for many unrelated reasons, so only the definition itself counts.
    for definition in definitions:
        if definition.__module__ == "__main__":
            codes = code_objects(definition)
            parts = [(code.co_code, code.co_names, _constants(code)) for code in codes]
            checksums[definition.__name__] = zlib.crc32(repr(parts).encode())
    return checksums


def edited_sources(before: dict[str, int], now: dict[str, int]) -> list[str]:
    """Return a phrase for each source whose checksum has changed."""
    edited = [name for name in before if name in now and now[name] != before[name]]
    return [f"the source of {name} has changed" for name in edited]


@functools.cache
def _checksum(source: bytes) -> int:
    return zlib.crc32(ast.unparse(ast.parse(source)).encode())


def _constants(code: CodeType) -> list[object]:
    """Return the constants of `code` whose repr is the same in every process."""
    return [value for value in code.co_consts if not isinstance(value, CodeType | frozenset)]


# Digests of source files


def digest(content: bytes | memoryview | str) -> str:
    """Return a short hash of `content` that is the same in every process."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


def source_digests(modules: Iterable[str], working_dir: str) -> dict[str, str]:
    """Return a digest for each of `modules` and each user module that they import, by name.

    Comments, docstrings and layout do not count. A name that is not a module is skipped. A module
    of an installed package stands for the whole package.
    """
    digests: dict[str, str] = {}
    named = list(modules)
    pending, seen = list(named), set()
    while pending:
        name = pending.pop()
        if name in seen or not name or is_library(name):
            continue
        seen.add(name)
        for module, file in _files_run_by_import(name, working_dir):
            if is_installed(str(file)):
                if name in named:
                    digests[module] = _installed_digest(file)
                break
            with contextlib.suppress(OSError):
                package = module if file.stem == "__init__" else module.rpartition(".")[0]
                on_disk, imported = _digest_and_imports(file.read_bytes(), package)
                digests[module] = _digest_as_loaded(module, on_disk)
                pending += imported
    return dict(sorted(digests.items()))


def _files_run_by_import(name: str, working_dir: str) -> Iterator[tuple[str, Path]]:
    """For the name a.b.c, yield the modules a, a.b and a.b.c with their files, if they exist."""
    parts, folders = name.split("."), [Path(working_dir)]
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(parts[0]):
            places = spec.submodule_search_locations or [spec.origin or ""]
            folders = [Path(place).parent for place in places]
    for depth, part in enumerate(parts, 1):
        endings = "/__init__.py", *EXTENSION_SUFFIXES, ".py"
        files = (folder / f"{part}{ending}" for folder in folders for ending in endings)
        if file := next(filter(Path.is_file, files), None):
            yield ".".join(parts[:depth]), file
        folders = [folder / part for folder in folders]


@functools.cache
def _installed_digest(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return digest("".join(digest(path.read_bytes()) for path in files))


@functools.cache
def _digest_and_imports(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return a file's digest, and the names that it imports or registers as entry points."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file is compiled, or is being edited.
        return digest(source), []
    tree.body = [statement for statement in tree.body if not _is_main_guard(statement)]
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, _NODES_WITH_DOCSTRING) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imported += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and (module := entry_point_module(node.value)):
            imported.append(module)
    return digest(ast.unparse(tree)), imported


def _is_main_guard(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _digest_as_loaded(module: str, on_disk: str) -> str:
    """Return `on_disk`, mixed with the earlier digest if the module was edited since its import.

    A notebook that has not reloaded an edited module runs the old code, and its workers the new.
    """
    if (spec := getattr(sys.modules.get(module), "__spec__", None)) is None:
        return on_disk
    if module not in _loaded_digests or _loaded_digests[module][0] is not spec:
        _loaded_digests[module] = spec, on_disk
    _, first = _loaded_digests[module]
    return on_disk if first == on_disk else digest(first + on_disk)
