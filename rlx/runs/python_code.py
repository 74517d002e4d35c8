"""Describing the environment and the callbacks that `rlx.train` was given as Python objects.

A description is plain values under the user's own names, such as `code.env.pay: 100`, with a digest
for each piece of code and for whatever is too large to show. It is the same in every process. A
pickle is not: it holds line numbers, random ids of classes and the order of sets.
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

_MOST_NAMES, _DEEPEST, _LONGEST_LIST = 30, 5, 8
_LONGEST_CHAIN = 40  # of references; past it, a module's source stands for what it defines
_SHORTEST_SECRET = 6  # USE_AUTH=true holds none
# A long text may be a token or an address with a password, and so may letters mixed with digits.
_MAY_BE_SECRET = re.compile(r".{81}|[^\w ./+-]|[^\W_]{25}|(?=[^\W_]{7})(\d+[^\W\d_]|[^\W\d_]+\d)")
_IS_DIGEST = re.compile(r"#[0-9a-f]+")
_RL_LIBRARIES = "stable_baselines3.", "gymnasium."
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
# What SB3 and Gymnasium keep on their objects, and the places that SB3's callbacks write to.
_BOOKKEEPING = {
    *("model", "locals", "globals", "parent", "num_timesteps", "n_calls", "verbose"),
    *("save_path", "name_prefix", "log_path", "best_model_save_path"),
    *("_np_random", "_np_random_seed", "t_start", "results_writer", "_cached_spec"),
}
_OF_EVERY_CLASS = {"_abc_impl", "_is_protocol"}


class PythonCode(NamedTuple):
    """A description under dotted keys, and the user's modules that the objects come from."""

    values: dict[str, Any]
    modules: list[str]


def describe_code(env: object, callbacks: Sequence[object], named: Sequence[object]) -> PythonCode:
    """Describe an environment's factory, callbacks, and a script's classes that settings name."""
    describer, tree, names = _Describer(), {}, {}
    if env is not None:
        tree[ENV] = describer.describe_whole(env)
    for key, objects in (CALLBACKS, callbacks), (NAMED, named):
        if objects:
            names[key] = "+".join(map(_callable_name, objects))
        for name, each in _numbered((_callable_name(each), each) for each in objects).items():
            tree[f"{key}.{name}"] = describer.describe_whole(each)
    values = {key: _shortened(describer.without_secrets(tree[key]), _DEEPEST) for key in tree}
    return PythonCode(flatten(values) | names, sorted(describer.modules))


def _callable_name(value: object) -> str:
    """The name of a function or a class, or of an object's class."""
    inner = value.func if isinstance(value, functools.partial) else value
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


class _Describer:
    """Turns objects into nested plain values, following all that their code can read."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._secrets = {
            value
            for name, value in os.environ.items()
            if looks_secret(name) and len(value) >= _SHORTEST_SECRET
        }
        # By id: the object, which keeps its id taken, its number and its description.
        self._seen: dict[int, tuple[object, int, Any]] = {}
        self._count = self._depth = 0

    def describe_whole(self, value: object) -> Any:
        """A value's description. One that cannot be made equals no other."""
        try:
            return self._describe(value)
        except Exception:
            return _unknown()

    def without_secrets(self, value: Any) -> Any:
        """A description, less each text that goes by a secret's name anywhere."""
        if isinstance(value, dict):
            kept = (pair for pair in value.items() if not self._is_secret(pair[1]))
            return {name: self.without_secrets(each) for name, each in kept}
        if isinstance(value, list):
            return [self.without_secrets(each) for each in value if not self._is_secret(each)]
        return value

    def _is_secret(self, value: object) -> bool:
        return isinstance(value, str) and value in self._secrets

    def _describe(self, value: object) -> Any:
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
            _, place, found = self._seen[id(value)]
            # Functions call each other, so a description at every mention could double each time.
            is_reference = found is None or (isinstance(found, dict) and type(value) is not dict)
            return f"{DIGEST}{place:x}" if is_reference else found
        place = self._count = self._count + hasattr(value, "__dict__")
        self._seen[id(value)] = value, place, None
        self._depth += 1
        found = self._describe_object(value)
        self._depth -= 1
        self._seen[id(value)] = value, place, found
        return found

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return DIGEST + digest(bytes(value))
        if type(value) in (list, tuple):
            return [self._describe(each) for each in value]
        if type(value) in (set, frozenset):
            return sorted((self._describe(each) for each in value), key=_as_json)
        if type(value) is dict:
            if all(isinstance(key, str) for key in value):
                return self._named(value)
            return sorted(([*map(self._describe, pair)] for pair in value.items()), key=_as_json)
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType):
            return self._describe_definition(value)
        if isinstance(value, functools.partial):
            return self._describe_partial(value)
        if isinstance(value, MethodType):
            return self._named({"function": value.__func__, "self": value.__self__})
        if hasattr(type(value), "cache_info"):  # functools.cache
            return self._describe(value.__wrapped__)
        return self._describe_data(value)

    def _describe_data(self, value: Any) -> Any:
        pandas, torch = sys.modules.get("pandas"), sys.modules.get("torch")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            # Equal frames can differ in how pandas has laid them out.
            frame = pandas.DataFrame(value)
            columns = [frame.index, frame.columns, *(column for _, column in frame.items())]
            return _digest_of([self._describe(each.to_numpy()) for each in columns])
        if torch and isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.size <= _LONGEST_LIST:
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
            return _unknown()
        if isinstance(reduced, str):
            return reduced
        parts = [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
        return _digest_of(self._describe(parts))

    def _describe_instance(self, value: object) -> Any:
        bases = type(value).__mro__
        attributes = dict(vars(value))
        if any(each.__module__.startswith(_RL_LIBRARIES) for each in bases):
            own_code = [
                code for each in bases if not _is_stock(each) for code in code_objects(each)
            ]
            # What the user's own code assigns is the user's, and a callback that counts its calls
            # acts otherwise when it is used a second time.
            own = {name for code in own_code for name in _assigned_attributes(code)}
            own |= {"n_calls"} & {name for code in own_code for name in code.co_names}
            for name in (_BOOKKEEPING - own) | {"model", "locals", "globals", "_np_random"}:
                attributes.pop(name, None)
        found = _joined(self._describe(type(value)), self._named(attributes))
        # The fields of a space or of a wrapper are no names of the user's.
        is_internal = type(value).__module__.startswith(_RL_LIBRARIES)
        return _digest_of(found) if is_internal and not hasattr(value, "on_step") else found

    def _describe_partial(self, partial: functools.partial[Any]) -> dict[str, Any]:
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(partial.func).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        bound = dict(zip(names, partial.args, strict=False)) | partial.keywords
        unnamed = partial.args[len(names) :]
        rest = {"args": _digest_of(self._describe(unnamed))} if unnamed else {}
        return _joined(self._describe(partial.func), self._named(bound) | rest)

    def _describe_definition(self, definition: type | FunctionType) -> Any:
        home = sys.modules.get(definition.__module__)
        is_importable = getattr(home, definition.__name__, None) is definition
        if is_importable:
            self._note_module(definition.__module__)
        is_far = (
            is_importable and definition.__module__ != "__main__" and self._depth > _LONGEST_CHAIN
        )
        if is_far or (_is_stock(definition) and (is_importable or isinstance(definition, type))):
            return f"{definition.__module__}.{definition.__qualname__}"
        if isinstance(definition, FunctionType):
            return self._describe_function(definition)
        return self._describe_class(definition)

    def _describe_class(self, cls: type) -> dict[str, Any]:
        attributes, parts = {}, {}
        for name, member in sorted(vars(cls).items()):
            if isinstance(function := _function_of(member), FunctionType):
                parts[name] = self._describe_function(function)
            elif not (name.startswith("__") or name in _OF_EVERY_CLASS or _is_descriptor(member)):
                attributes[name] = member
        for at, base in enumerate(cls.__bases__):
            parts[f"base {at}"] = _joined(self._describe(base), {})
        code = [cls.__name__, *([name, part[DIGEST]] for name, part in parts.items())]
        read = [pair for part in parts.values() for pair in part.items() if pair[0] != DIGEST]
        return _numbered([*self._named(attributes).items(), *read]) | {DIGEST: _digest_of(code)}

    def _describe_function(self, function: FunctionType) -> dict[str, Any]:
        code = function.__code__
        reading = _Reading()
        instructions = reading.read(code)
        positional = reversed(code.co_varnames[: code.co_argcount])
        values = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        values |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                values[name] = cell.cell_contents
        values.pop("__class__", None)
        is_stock = _is_stock(function)
        for name in sorted(set() if is_stock else reading.globals & function.__globals__.keys()):
            values.setdefault(name, function.__globals__[name])
            # A module seeds its own generator, or its source says that it does not.
            if isinstance(values[name], _GENERATORS) and function.__module__ != "__main__":
                del values[name]
        for name, module in list(values.items()):
            if isinstance(module, ModuleType) and not _is_stock(module):
                read = sorted(reading.attributes & vars(module).keys())
                values |= {f"{name}.{each}": vars(module)[each] for each in read}
        if not reading.attributes.isdisjoint(["environ", "getenv"]):
            values |= {name: os.environ[name] for name in reading.texts & os.environ.keys()}
        self.modules |= reading.imports
        for name in sorted(reading.secret_variables.keys() & values.keys()):
            reading.keywords.append((reading.secret_variables[name], values.pop(name)))
        found = self._named(_numbered([*reading.keywords, *values.items()]))
        return found | {DIGEST: _digest_of(instructions)}

    def _named(self, values: Mapping[str, object]) -> dict[str, Any]:
        found = {}
        for name in sorted(values):
            value = values[name]
            if not looks_secret(bare := name.rstrip("'")):
                found[name] = self._describe(value)
            elif isinstance(value, str) and masked(value, f"env.kwargs.{bare}") == MASK:
                self._secrets.add(value)
            elif isinstance(value, str) and masked(value, f"env.kwargs.{bare}") == value:
                found[name] = value  # such as obs_key="pixels"
            elif value is not None and not self._is_secret(value):
                found[name] = _hidden(_as_json(self._describe(value)))
        return found

    def _note_module(self, name: str) -> None:
        if name != "__main__" and not _is_stock(sys.modules.get(name)):
            self.modules.add(name)


class _Reading:
    """What a function's bytecode refers to, in itself and in the functions inside it."""

    def __init__(self) -> None:
        self.globals: set[str] = set()
        self.attributes: set[str] = set()
        self.imports: set[str] = set()
        self.texts: set[str] = set()
        self.keywords: list[tuple[str, object]] = []  # the constants in calls such as f(pay=1)
        self.secret_variables: dict[str, str] = {}  # {k: api_key} for f(api_key=k)

    def read(self, code: CodeType) -> list[Any]:
        """The instructions, without lines, docstrings or the constants that go to `keywords`."""
        skipped = "NOP", "EXTENDED_ARG", "RESUME"
        steps = [each for each in dis.get_instructions(code) if each.opname not in skipped]
        listed: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        for at, step in enumerate(steps):
            argument = step.argval
            if step.opcode in dis.hasjrel:
                argument = sum(each.offset < step.argval for each in steps)
            elif step.opname == "KW_NAMES":
                argument = code.co_consts[step.arg or 0]
            listed.append([step.opname, self._argument(step.opname, argument)])
            # Up to Python 3.12 KW_NAMES holds the names; later, the constant before CALL_KW does.
            if step.opname == "KW_NAMES":
                self._take_keywords(argument, steps[:at], listed)
            elif step.opname == "CALL_KW":
                self._take_keywords(steps[at - 1].argval, steps[: at - 1], listed)
        return listed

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
                "LOAD_CONST": self.texts,
            }
            by_operation.get(operation, set()).add(argument)
        return repr(argument)

    def _take_keywords(
        self, names: Sequence[str], before: list[dis.Instruction], listed: list[Any]
    ) -> None:
        """Match a call's last keywords with their values, for as long as each is a single load."""
        for name, at in zip(reversed(names), reversed(range(len(before))), strict=False):
            step = before[at]
            # A jump lands after the last branch of `a if b else c`.
            if any(each.is_jump_target for each in before[at:]):
                return
            if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                self.keywords.append((name, step.argval))
                listed[at + 1] = "constant"
            elif step.opname not in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_FAST"):
                return
            elif looks_secret(name):
                self.secret_variables[step.argval] = name


def _is_stock(value: object) -> bool:
    """Whether a module, a class or a function comes from Python or from an installed package."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return name != "__main__" and (is_library(str(name)) or is_installed(str(file)))


def _has_only_attributes(value: object) -> bool:
    """Whether `vars` has all of an object's state."""
    native = [each for each in type(value).__mro__[:-1] if "__new__" in vars(each)]
    has_slots = any(vars(each).get("__slots__") for each in type(value).__mro__)
    reduces = type(value).__reduce__ is not object.__reduce__
    is_plain = not (has_slots or reduces or any(map(_is_stock, native)))
    return hasattr(value, "__dict__") and is_plain and not isinstance(value, _GENERATORS)


def _function_of(member: object) -> object:
    """The function behind a method, a static method or a property."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    is_wrapped = isinstance(member, staticmethod | classmethod) or hasattr(member, "cache_info")
    return getattr(member, "__wrapped__", member) if is_wrapped else member


def _is_descriptor(member: object) -> bool:
    return inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)


def _assigned_attributes(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]


def _joined(definition: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The description of a class or a function, under the values that were given to it."""
    inner = definition if isinstance(definition, dict) else {DIGEST: definition}
    return _numbered([*values.items(), *inner.items()])


def _numbered(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """Values by their names. A name that comes again gets a prime, so that none is lost."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        while name in found:
            name += "'"
        found[name] = value
    return found


def _shortened(value: Any, depth: int) -> Any:
    """A description with a digest in place of each part that is too deep or too long to show."""
    if isinstance(value, dict) and depth and (len(value) <= _MOST_NAMES or depth == _DEEPEST):
        return {name: _shortened(each, depth - 1) for name, each in value.items()}
    is_short = isinstance(value, list) and len(value) <= _LONGEST_LIST
    if is_short and all(isinstance(each, int | float) for each in value):
        return value
    if isinstance(value, str) and not _IS_DIGEST.fullmatch(value) and _MAY_BE_SECRET.search(value):
        return _hidden(value)
    return _digest_of(value) if isinstance(value, list | dict) else value


def _hidden(text: str) -> str:
    """For a text that may hold a password: enough to tell two apart, and too little to guess by."""
    return DIGEST + digest(text)[:6]


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _digest_of(value: object) -> str:
    return DIGEST + digest(_as_json(value))


def _unknown() -> str:
    return DIGEST + secrets.token_hex(8)
