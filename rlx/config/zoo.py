"""RL Zoo's hyperparameter files, translated into rlx's keys. Nothing in them is evaluated."""

import ast
import dataclasses
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rlx.config.algorithms import ALGORITHMS
from rlx.config.hyperparameters import SCHEDULE_KEYS
from rlx.errors import InputError
from rlx.system.text import decode

_RENAMED = {"noise_type": "action_noise", "noise_std": "action_noise_std"}
_ENTRY_KEYS = {"n_timesteps", "n_envs", "normalize", "env_wrapper", "frame_stack"} | {
    key.name for algorithm in ALGORITHMS.values() for key in dataclasses.fields(algorithm.config)
}
_ATARI_KEYS = {"action_repeat_probability": "sticky_actions"}
# The Zoo's own names for what other libraries have.
_WRAPPERS = {
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": "ResizeObservation",
    "rl_zoo3.wrappers.TimeFeatureWrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper",
}
_FRAME_SKIP = "rl_zoo3.wrappers.FrameSkip"
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
# The names that the Zoo has imported where it evaluates a string.
_MODULES = {"nn": "torch.nn", "th": "torch"}
# NumPy's names for types of numbers, and struct's.
_NUMBER_FORMATS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}
_PYTHON_TAG = "tag:yaml.org,2002:python/"


class _SavedEntry(dict[str, Any]):
    """An OrderedDict, which is how the Zoo saves the entry and the arguments of a run."""


class _ZooLoader(yaml.SafeLoader):
    """Reads the Python objects in the Zoo's saved files as plain data, and imports nothing."""

    def construct_python(self, tag: str, node: Any) -> Any:
        kind, _, name = tag.partition(":")
        if kind == "name":
            return name
        if kind == "tuple":
            return self.construct_sequence(node, deep=True)
        try:
            if name == "collections.OrderedDict":
                return _SavedEntry(*self.construct_sequence(node, deep=True))
            if name == "numpy.dtype":
                dtype = self.construct_mapping(node, deep=True)
                return dtype["state"][1].replace("|", "=") + _NUMBER_FORMATS[dtype["args"][0]]
            if name in ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"):
                return struct.unpack(*self.construct_sequence(node, deep=True))[0]
        except (AttributeError, LookupError, TypeError, ValueError, struct.error):
            pass
        raise ValueError(
            f"line {node.start_mark.line + 1}: {name or kind} would have to be run as Python. "
            "Write out its value"
        )


_ZooLoader.add_multi_constructor(_PYTHON_TAG, _ZooLoader.construct_python)


def read_zoo_file(name: str) -> dict[str, Any]:
    """The entries of a file, by environment id. A saved config.yml has only a default one."""
    if name.endswith(".py"):
        raise InputError(f"zoo={name} is Python, which rlx does not run. Write it as YAML.")
    path = Path(name).expanduser()
    try:
        # Text copied from a web page has no-break spaces, which YAML does not take for indentation.
        text = decode(path.read_bytes()).replace("\u00a0", " ")
        entries = yaml.load(text, _ZooLoader)
    except OSError as error:
        raise InputError(f"Cannot read zoo={name}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"zoo={name} is not valid YAML: {error}") from None
    except ValueError as error:
        raise InputError(f"zoo={name}, {error}.") from None
    if isinstance(entries, dict) and {"algo", "env"} <= entries.keys():
        raise InputError(
            f"zoo={name} holds the command line of an RL Zoo run, not its hyperparameters. "
            f"Use: algo={entries['algo']} env={entries['env']} zoo={path.with_name('config.yml')}"
        )
    if isinstance(entries, _SavedEntry) and not all(isinstance(e, dict) for e in entries.values()):
        return {"default": entries}
    if not isinstance(entries, dict) or not any(isinstance(e, dict) for e in entries.values()):
        raise InputError(
            f"zoo={name} has no entries. Each is an environment's id, with its keys indented below."
        )
    # Only a value with an anchor has a use outside the entries.
    for key in _ENTRY_KEYS.intersection(re.findall(r"(?m)^(\w+):(?! *&)", text)):
        raise InputError(f"zoo={name} has {key} outside any entry. Indent it below an id.")
    return {str(key): entry for key, entry in entries.items() if isinstance(entry, dict)}


def translate(entry: Mapping[str, Any], *, is_atari: bool = False) -> dict[str, Any]:
    """One entry in rlx's keys. Raises ValueError for what has no counterpart."""
    values: dict[str, Any] = {"env": {}, "algo": {}}
    env, algo = values["env"], values["algo"]
    for key, value in entry.items():
        match key:
            case "policy_kwargs" | "env_kwargs" | "monitor_kwargs" | "replay_buffer_kwargs" if (
                not isinstance(_parsed(value), dict)
            ):
                if value:
                    raise ValueError(f"{key} is {value!r}. Write it as dict(name=value)")
            case "n_timesteps":
                values["total_timesteps"] = value
            case "n_envs":
                values["n_envs"] = value
            case "normalize":
                values["normalize"] = _normalize(_parsed(value))
            case "env_wrapper":
                env |= _atari_keys(_named(value)) if is_atari else _wrappers(_named(value))
            case "frame_stack":
                env["frame_stack"] = value or 1
            case "env_kwargs":
                env["kwargs"] = _parsed(value)
            case "monitor_kwargs":
                env["info_keys"] = _parsed(value).get("info_keywords", [])
            case "callback":
                values["callbacks"] = _callbacks(_named(value))
            case "vec_env_wrapper":
                if value:
                    raise ValueError("rlx has no vector wrappers. Use an env_wrapper")
            case "policy_kwargs" | "replay_buffer_kwargs" | "replay_buffer_class":
                algo[key] = _parsed(value)
            case _ if key in SCHEDULE_KEYS and isinstance(value, int | float) and value < 0:
                algo[key] = None  # the Zoo's way to turn clipping off
            case _:
                algo[_RENAMED.get(key, key)] = value
    return {key: value for key, value in values.items() if value != {}}


def _parsed(value: Any) -> Any:
    """A value that may be written as Python, with its classes as names."""
    if not isinstance(value, str):
        return value
    try:
        return _plain(ast.parse(value.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"cannot read {value!r}: {error.msg}. Mend it") from None


def _plain(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return {each.arg: _plain(each.value) for each in keywords}
        case ast.Dict(keys, items) if all(keys):
            return {_plain(k): _plain(v) for k, v in zip(keys, items, strict=True) if k}
        case ast.List(items) | ast.Tuple(items):
            return [_plain(each) for each in items]
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, name):
            module = _plain(owner)
            return f"{_MODULES.get(module, module)}.{name}"
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"{ast.unparse(node)} would have to be run as Python. Write out its value"
        ) from None


def _normalize(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return dict.fromkeys(["obs", "reward"], value or False)
    # The Zoo replaces this gamma with the algorithm's, as rlx does.
    own: dict[str, Any] = {key: each for key, each in value.items() if key != "gamma"}
    return {"obs": own.pop("norm_obs", True), "reward": own.pop("norm_reward", True)} | own


def _named(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """The import path and arguments of each wrapper or callback, however they are written."""
    entries = value if isinstance(value, list) else [value] if value else []
    named = [each if isinstance(each, dict) else {each: None} for each in entries]
    if any(len(each) != 1 for each in named):
        raise ValueError(f"{value} has arguments beside a name. Indent them further than it")
    return [(str(path), keywords or {}) for each in named for path, keywords in each.items()]


def _wrappers(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if named and named[0][0] == _FRAME_SKIP:
        keys["action_repeat"] = named.pop(0)[1].get("skip", 4)
    named = [(_WRAPPERS.get(path, path), keywords) for path, keywords in named]
    return keys | {"wrappers": [{path: own} if own else path for path, own in named]}


def _atari_keys(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    if [path for path, _ in named] != [_ATARI_WRAPPER]:
        raise ValueError(
            "rlx's Atari has AtariWrapper built in, and takes no other wrapper. "
            "For Gymnasium's own, write env=gym env.id=ID"
        )
    return {_ATARI_KEYS.get(key, key): value for key, value in named[0][1].items()}


def _callbacks(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    callbacks: dict[str, Any] = {}
    for number, (path, keywords) in enumerate(named):
        name = path.rpartition(".")[2]
        callbacks[f"{name}{number}" if name in callbacks else name] = {"_target_": path} | keywords
    return callbacks
