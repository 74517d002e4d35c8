"""Describing the environment and the callbacks that `rlx.train` was given as Python objects.

Two runs are repeats only if their code is the same, so run.json stores a description of it. That
is a flat dict of plain values under the user's own names, such as `code.env.pay: 100`. A digest
stands for each piece of bytecode, and for any value that is too large or too secret to show.

A description is the same in every process. A pickle is not: it holds line numbers, random ids of
classes and the order of sets.
"""

import contextlib
import copyreg
import dis
import enum
import functools
import inspect
import io
import json
import math
import os
import random
import re
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rlx.config.secrets import MASK, looks_secret, masked
from rlx.config.settings import flatten
from rlx.runs.record import CALLBACKS, DIGEST, ENV, NAMED
from rlx.system.user_code import code_objects, digest, entry_point_module, is_installed, is_library

# Past these sizes, a part of a description is replaced by its digest.
_MAX_NAMES, _MAX_DEPTH, _MAX_LIST_LENGTH = 30, 5, 8
# Past this many nested references, a module's source stands for the functions that it defines.
_MAX_REFERENCE_DEPTH = 40
_MIN_SECRET_LENGTH = 6  # A variable such as USE_AUTH=true holds no secret.
# A text may be a token, or an address with a password, if it has any of these:
_MAY_BE_SECRET = re.compile(
    r".{81}"  # more than 80 characters
    r"|[^\w ./+-]"  # a character that no name or path has
    r"|[^\W_]{25}"  # a very long word
    r"|(?=[^\W_]{7})(\d+[^\W\d_]|[^\W\d_]+\d)"  # a long word of letters and digits
)
_IS_DIGEST = re.compile(r"#[0-9a-f]+")
_RL_LIBRARIES = "stable_baselines3.", "gymnasium."
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
# What SB3 and Gymnasium keep on their objects, and the places that SB3's callbacks write to.
_BOOKKEEPING = {
    *("parent", "num_timesteps", "n_calls", "verbose"),
    *("save_path", "name_prefix", "log_path", "best_model_save_path"),
    *("_np_random_seed", "t_start", "results_writer", "_cached_spec"),
}
# These attributes are left out even if the user's own class assigns them.
_NEVER_DESCRIBED = {"model", "locals", "globals", "_np_random"}
_CLASS_INTERNALS = {"_abc_impl", "_is_protocol"}


class PythonCode(NamedTuple):
    """A description under dotted keys, and the user's modules that the objects come from."""

    values: dict[str, Any]
    modules: list[str]


def describe_code(env: object, callbacks: Sequence[object], named: Sequence[object]) -> PythonCode:
    """Describe an environment's factory, callbacks, and the script's classes that are `named`."""
    describer, trees, names = _Describer(), {}, {}
    if env is not None:
        trees[ENV] = describer.describe(env)
    for key, objects in (CALLBACKS, callbacks), (NAMED, named):
        if objects:
            names[key] = "+".join(map(_callable_name, objects))
        for name, value in _with_unique_names((_callable_name(o), o) for o in objects).items():
            trees[f"{key}.{name}"] = describer.describe(value)
    # Secrets are removed last, since any of the objects may have shown that a text is one.
    values = {key: _shortened(describer.without_secrets(trees[key]), _MAX_DEPTH) for key in trees}
    return PythonCode(flatten(values) | names, sorted(describer.modules))


class DescribedValue(NamedTuple):
    """What identifies an object that is the value of a key."""

    name: str
    digest: str  # equal for equal objects, in every process
    modules: list[str]  # the user's modules that the object comes from
    secrets: dict[str, str]  # each text that it holds under a secret's name, with that name


def describe_value(value: object) -> DescribedValue:
    """Describe an object that is the value of a key, such as a DataFrame in `env.kwargs`."""
    describer = _Describer()
    tree = describer.without_secrets(describer.describe(value))
    # A description leaves out the order of a dict's keys, and the type of a short array.
    order = describer.without_secrets(describer.describe([*value])) if type(value) is dict else []
    dtype = str(value.dtype) if isinstance(value, np.ndarray) else ""
    identity = digest(_as_json([type(value).__name__, dtype, order, tree]))
    name = str(_callable_name(value) if callable(value) else type(value).__name__)
    return DescribedValue(name, identity, sorted(describer.modules), describer.written_secrets)


def _callable_name(value: object) -> str:
    """Return the name of a function or a class, or of an object's class."""
    inner = value.func if isinstance(value, functools.partial) else value
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


class _Describer:
    """Turns objects into nested plain values, including everything that their code can read."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._secrets = {
            value
            for name, value in os.environ.items()
            if looks_secret(name) and len(value) >= _MIN_SECRET_LENGTH
        }
        self.written_secrets: dict[str, str] = {}  # those that no variable holds, with their names
        # Maps an id to the object (so that the id stays taken), its number and its description.
        self._seen: dict[int, tuple[object, int, Any]] = {}
        self._count = self._depth = 0

    def describe(self, value: object) -> Any:
        """Return a value's description, or a digest that equals no other if that fails."""
        try:
            return self._describe(value)
        except Exception:
            return _unique_digest()

    def without_secrets(self, value: Any) -> Any:
        """Return a description without the texts that were found under a secret's name."""
        if isinstance(value, dict):
            kept = (name for name in value if not self._is_secret(value[name]))
            return {name: self.without_secrets(value[name]) for name in kept}
        if isinstance(value, list):
            return [self.without_secrets(item) for item in value if not self._is_secret(item)]
        return value

    def _is_secret(self, value: object) -> bool:
        return isinstance(value, str) and value in self._secrets

    def _describe(self, value: object) -> Any:
        """Describe a scalar, or an object that may have been seen before."""
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name} {_as_json(self._describe(value.value))}"
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if module := entry_point_module(value):
            self.modules.add(module)
        if isinstance(value, float) and not math.isfinite(value):
            return repr(value)
        if isinstance(value, bool | int | float | str | None):
            return value
        if id(value) in self._seen:
            _, number, found = self._seen[id(value)]
            # `found` is None in a cycle. Functions are referred to by number too: they call each
            # other, so describing them at every mention could take exponential space.
            is_reference = found is None or (isinstance(found, dict) and type(value) is not dict)
            return f"{DIGEST}{number:x}" if is_reference else found
        if hasattr(value, "__dict__"):
            self._count += 1
        number = self._count
        self._seen[id(value)] = value, number, None
        self._depth += 1
        found = self._describe_object(value)
        self._depth -= 1
        self._seen[id(value)] = value, number, found
        return found

    def _describe_object(self, value: Any) -> Any:
        """Describe a container, a module or a callable."""
        if isinstance(value, bytes | bytearray):
            return DIGEST + digest(bytes(value))
        if type(value) in (list, tuple):
            return list(map(self._describe, value))
        if type(value) in (set, frozenset):
            return sorted(map(self._describe, value), key=_as_json)
        if type(value) is dict:
            if all(isinstance(key, str) for key in value):
                return self._describe_named(value)
            return sorted(([*map(self._describe, pair)] for pair in value.items()), key=_as_json)
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType):
            return self._describe_definition(value)
        if isinstance(value, functools.partial):
            return self._describe_partial(value)
        if isinstance(value, MethodType):
            return self._describe_named({"function": value.__func__, "self": value.__self__})
        if hasattr(type(value), "cache_info"):  # functools.cache
            return self._describe(value.__wrapped__)
        return self._describe_data(value)

    def _describe_data(self, value: Any) -> Any:
        """Describe an array, a frame or an instance. The last resort is what pickle would save."""
        pandas, torch = sys.modules.get("pandas"), sys.modules.get("torch")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            # Equal frames can differ in how pandas has laid them out.
            frame = pandas.DataFrame(value)
            columns = [frame.index, frame.columns, *(column for _, column in frame.items())]
            return _digest_of([self._describe(column.to_numpy()) for column in columns])
        if torch and isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.size <= _MAX_LIST_LENGTH:
                return self._describe(value.tolist())
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            return _digest_of([str(value.dtype), value.shape, digest(content)])
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            return str(value.name)
        if value is os.environ or type(value).__module__ == "_thread":  # a lock holds no setting
            return type(value).__name__
        if _has_only_attributes(value):
            return self._describe_instance(value)
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return _unique_digest()
        if isinstance(reduced, str):
            return reduced
        parts = [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
        return _digest_of(self._describe(parts))

    def _describe_instance(self, value: object) -> Any:
        bases = type(value).__mro__
        attributes = dict(vars(value))
        if any(base.__module__.startswith(_RL_LIBRARIES) for base in bases):
            for name in _bookkeeping_of(bases):
                attributes.pop(name, None)
        found = _with_definition(self._describe(type(value)), self._describe_named(attributes))
        # The fields of a space or of a wrapper would mean nothing to the user.
        is_internal = type(value).__module__.startswith(_RL_LIBRARIES)
        return _digest_of(found) if is_internal and not hasattr(value, "on_step") else found

    def _describe_partial(self, partial: functools.partial[Any]) -> dict[str, Any]:
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(partial.func).parameters.values()
            names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        bound = dict(zip(names, partial.args, strict=False)) | partial.keywords
        unnamed = partial.args[len(names) :]
        rest = {"args": _digest_of(self._describe(unnamed))} if unnamed else {}
        return _with_definition(self._describe(partial.func), self._describe_named(bound) | rest)

    def _describe_definition(self, definition: type | FunctionType) -> Any:
        """Describe a class or a function: a library's by its name, the user's by its code."""
        home = sys.modules.get(definition.__module__)
        is_importable = getattr(home, definition.__name__, None) is definition
        if is_importable:
            self._note_module(definition.__module__)
        is_too_deep = (
            is_importable
            and definition.__module__ != "__main__"
            and self._depth > _MAX_REFERENCE_DEPTH
        )
        if is_too_deep or (
            _is_library_code(definition) and (is_importable or isinstance(definition, type))
        ):
            return f"{definition.__module__}.{definition.__qualname__}"
        if isinstance(definition, FunctionType):
            return self._describe_function(definition)
        return self._describe_class(definition)

    def _describe_class(self, cls: type) -> dict[str, Any]:
        attributes, parts = {}, {}
        for name, member in sorted(vars(cls).items()):
            if isinstance(function := _function_of(member), FunctionType):
                parts[name] = self._describe_function(function)
            elif not (name.startswith("__") or name in _CLASS_INTERNALS or _is_descriptor(member)):
                attributes[name] = member
        for index, base in enumerate(cls.__bases__):
            parts[f"base {index}"] = _with_definition(self._describe(base), {})
        code = [cls.__name__, *([name, part[DIGEST]] for name, part in parts.items())]
        read = [pair for part in parts.values() for pair in part.items() if pair[0] != DIGEST]
        return _with_unique_names([*self._describe_named(attributes).items(), *read]) | {
            DIGEST: _digest_of(code)
        }

    def _describe_function(self, function: FunctionType) -> dict[str, Any]:
        """Describe a function by its bytecode, and by the values that it can read."""
        reader = _BytecodeReader()
        instructions = reader.read(function.__code__)
        values = _readable_values(function, reader)
        self.modules |= reader.imports
        # A variable that is passed as f(api_key=k) is described under the secret's name.
        for name in sorted(reader.secret_variables.keys() & values.keys()):
            reader.keywords.append((reader.secret_variables[name], values.pop(name)))
        found = self._describe_named(_with_unique_names([*reader.keywords, *values.items()]))
        return found | {DIGEST: _digest_of(instructions)}

    def _describe_named(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Describe values by name, and hide those whose names look like those of secrets."""
        found = {}
        for name in sorted(values):
            value = values[name]
            if not looks_secret(bare := name.rstrip("'")):
                found[name] = self._describe(value)
            elif isinstance(value, str) and masked(value, f"env.kwargs.{bare}") == MASK:
                if value not in self._secrets:
                    self.written_secrets[value] = bare
                self._secrets.add(value)
            elif isinstance(value, str) and masked(value, f"env.kwargs.{bare}") == value:
                found[name] = value  # such as obs_key="pixels"
            elif value is not None and not self._is_secret(value):
                found[name] = _short_digest(_as_json(self._describe(value)))
        return found

    def _note_module(self, name: str) -> None:
        if name != "__main__" and not _is_library_code(sys.modules.get(name)):
            self.modules.add(name)


class _BytecodeReader:
    """Collects the names and constants that a function and its nested functions refer to."""

    def __init__(self) -> None:
        self.globals: set[str] = set()
        self.attributes: set[str] = set()
        self.imports: set[str] = set()
        self.strings: set[str] = set()
        self.keywords: list[tuple[str, object]] = []  # the constants in calls such as f(pay=1)
        self.secret_variables: dict[str, str] = {}  # {k: api_key} for f(api_key=k)

    def read(self, code: CodeType) -> list[Any]:
        """Return the instructions, without line numbers, docstrings or the `keywords`' values."""
        skipped = "NOP", "EXTENDED_ARG", "RESUME"
        steps = [step for step in dis.get_instructions(code) if step.opname not in skipped]
        listing: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        for index, step in enumerate(steps):
            argument = step.argval
            if step.opcode in dis.hasjrel:
                argument = sum(other.offset < step.argval for other in steps)
            elif step.opname == "KW_NAMES":
                argument = code.co_consts[step.arg or 0]
            listing.append([step.opname, self._argument(step.opname, argument)])
            # Up to Python 3.12 KW_NAMES holds the names; later, the constant before CALL_KW does.
            if step.opname == "KW_NAMES":
                self._take_keywords(argument, steps[:index], listing)
            elif step.opname == "CALL_KW":
                self._take_keywords(steps[index - 1].argval, steps[: index - 1], listing)
        return listing

    def _argument(self, operation: str, argument: object) -> Any:
        if isinstance(argument, CodeType):
            return self.read(argument)
        if isinstance(argument, frozenset):
            return sorted(map(repr, argument))
        if isinstance(argument, str):
            by_operation = {
                "LOAD_GLOBAL": self.globals,
                "LOAD_NAME": self.globals,
                "LOAD_ATTR": self.attributes,
                "LOAD_METHOD": self.attributes,
                "IMPORT_NAME": self.imports,
                "LOAD_CONST": self.strings,
            }
            by_operation.get(operation, set()).add(argument)
        return repr(argument)

    def _take_keywords(
        self, names: Sequence[str], before: list[dis.Instruction], listing: list[Any]
    ) -> None:
        """Match a call's keywords with their values, last first, while each value is one load."""
        for name, index in zip(reversed(names), reversed(range(len(before))), strict=False):
            step = before[index]
            # A jump lands after the last branch of `a if b else c`.
            if any(later.is_jump_target for later in before[index:]):
                return
            if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                self.keywords.append((name, step.argval))
                listing[index + 1] = "constant"
            elif step.opname not in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_FAST"):
                return
            elif looks_secret(name):
                self.secret_variables[step.argval] = name


def _readable_values(function: FunctionType, reader: _BytecodeReader) -> dict[str, Any]:
    """Return a function's defaults, closure, globals and environment variables, by name."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    if not _is_library_code(function):
        for name in sorted(reader.globals & function.__globals__.keys()):
            values.setdefault(name, function.__globals__[name])
            # A module's source already shows how its generator is seeded.
            if isinstance(values[name], _GENERATORS) and function.__module__ != "__main__":
                del values[name]
    for name, module in list(values.items()):
        if isinstance(module, ModuleType) and not _is_library_code(module):
            for attribute in sorted(reader.attributes & vars(module).keys()):
                values[f"{name}.{attribute}"] = vars(module)[attribute]
    if not reader.attributes.isdisjoint(["environ", "getenv"]):
        values |= {name: os.environ[name] for name in reader.strings & os.environ.keys()}
    return values


def _bookkeeping_of(classes: Iterable[type]) -> set[str]:
    """Return the attributes that belong to SB3 or Gymnasium, on an object of these classes."""
    users_code = [
        code for cls in classes if not _is_library_code(cls) for code in code_objects(cls)
    ]
    users_names = {name for code in users_code for name in _assigned_attributes(code)}
    # A callback that reads its count of calls acts differently when it is used a second time.
    if any("n_calls" in code.co_names for code in users_code):
        users_names.add("n_calls")
    return (_BOOKKEEPING - users_names) | _NEVER_DESCRIBED


def _is_library_code(value: object) -> bool:
    """Return whether a module, class or function comes from Python or an installed package."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return name != "__main__" and (is_library(str(name)) or is_installed(str(file)))


def _has_only_attributes(value: object) -> bool:
    """Return whether `vars` has all of an object's state."""
    native = [cls for cls in type(value).__mro__[:-1] if "__new__" in vars(cls)]
    has_slots = any(vars(cls).get("__slots__") for cls in type(value).__mro__)
    reduces = type(value).__reduce__ is not object.__reduce__
    is_plain = not (has_slots or reduces or any(map(_is_library_code, native)))
    return hasattr(value, "__dict__") and is_plain and not isinstance(value, _GENERATORS)


def _function_of(member: object) -> object:
    """Return the function behind a method, a static method or a property."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    is_wrapped = isinstance(member, staticmethod | classmethod) or hasattr(member, "cache_info")
    return getattr(member, "__wrapped__", member) if is_wrapped else member


def _is_descriptor(member: object) -> bool:
    return inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)


def _assigned_attributes(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"]


def _with_definition(definition: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Merge the values that were given to a class or a function with its own description."""
    inner = definition if isinstance(definition, dict) else {DIGEST: definition}
    return _with_unique_names([*values.items(), *inner.items()])


def _with_unique_names(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """Return pairs as a dict. A repeated name gets a prime ('), so that no value is lost."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        while name in found:
            name += "'"
        found[name] = value
    return found


def _shortened(value: Any, depth: int) -> Any:
    """Replace each part of a description that is too deep or too long with its digest."""
    if isinstance(value, dict) and depth and (len(value) <= _MAX_NAMES or depth == _MAX_DEPTH):
        return {name: _shortened(part, depth - 1) for name, part in value.items()}
    is_short = isinstance(value, list) and len(value) <= _MAX_LIST_LENGTH
    if is_short and all(isinstance(item, int | float) for item in value):
        return value
    if isinstance(value, str) and not _IS_DIGEST.fullmatch(value) and _MAY_BE_SECRET.search(value):
        return _short_digest(value)
    return _digest_of(value) if isinstance(value, list | dict) else value


def _short_digest(text: str) -> str:
    """Return a digest that tells two passwords apart, but is too short to guess one from."""
    return DIGEST + digest(text)[:6]


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest_of(value: object) -> str:
    return DIGEST + digest(_as_json(value))


def _unique_digest() -> str:
    return DIGEST + secrets.token_hex(8)
