"""Users' code: telling it from the libraries', and noticing that it has been edited."""

import ast
import contextlib
import functools
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_LIBRARIES = {"rlx", "gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "torch"}


def is_library(module: str) -> bool:
    """Whether a module belongs to Python, or to one of the libraries that rlx is built on."""
    package = module.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_installed(file: str) -> bool:
    """Whether a module's file lies among the installed packages, where nobody edits it."""
    return "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def users_classes(objects: Iterable[object]) -> list[type]:
    """The classes of some objects, and their bases, that come from no library that rlx knows."""
    classes = dict.fromkeys(base for each in objects for base in type(each).__mro__)
    return [each for each in classes if not is_library(each.__module__)]


def users_modules(definitions: Iterable[Any]) -> list[ModuleType]:
    """The modules of some classes or functions, and all that they import and is not installed."""
    found: dict[str, ModuleType] = {}
    waiting = [module for each in definitions if (module := _module_of(each))]
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found:
            found[module.__name__] = module
            imported = map(_module_of, list(vars(module).values()))
            waiting += [each for each in imported if each and not is_installed(str(each.__file__))]
    return list(found.values())


def source_checksums(definitions: list[Any]) -> dict[str, int]:
    """By name, a checksum of each module behind some classes. Comments and layout do not count."""
    checksums = {}
    for module in users_modules(definitions):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            checksums[module.__name__] = _checksum(Path(str(module.__file__)).read_bytes())
    # A script or a notebook changes for many other reasons, so only the class itself counts.
    for each in definitions:
        if each.__module__ == "__main__":
            parts = [(code.co_code, code.co_names, _constants(code)) for code in code_of(each)]
            checksums[each.__name__] = zlib.crc32(repr(parts).encode())
    return checksums


def edited_sources(before: dict[str, int], now: dict[str, int]) -> list[str]:
    """A reason for each source whose checksum has changed."""
    edited = [name for name in before if now.get(name, before[name]) != before[name]]
    return [f"the source of {name} has changed" for name in edited]


def code_of(definition: Any) -> Iterator[CodeType]:
    """The compiled code of a function or of a class's methods, nested functions included."""
    parts: list[Any]
    if isinstance(definition, CodeType):
        yield definition
        parts = [each for each in definition.co_consts if isinstance(each, CodeType)]
    elif isinstance(definition, type):
        members = [vars(definition)[name] for name in sorted(vars(definition))]
        parts = [each.fget if isinstance(each, property) else each for each in members]
        parts = [each for each in parts if inspect.isfunction(each)]
    else:
        parts = [definition.__code__] if inspect.isfunction(definition) else []
    for part in parts:
        yield from code_of(part)


@functools.cache
def _checksum(source: bytes) -> int:
    return zlib.crc32(ast.unparse(ast.parse(source)).encode())


def _constants(code: CodeType) -> list[Any]:
    return [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]


def _module_of(value: Any) -> ModuleType | None:
    if inspect.isclass(value) or inspect.isfunction(value):
        value = sys.modules.get(value.__module__)
    if not isinstance(value, ModuleType):
        return None
    name, file = vars(value).get("__name__", ""), str(vars(value).get("__file__"))
    is_users = name != "__main__" and name.partition(".")[0] not in _LIBRARIES
    return value if is_users and file.endswith(".py") else None
