"""RL Zoo's files: finding a task's entry, and translating it into rlx's keys.

Nothing in a file is evaluated.
"""

import ast
import dataclasses
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import is_id, is_well_known
from rlx.config.schema import SCHEDULE_KEYS
from rlx.errors import InputError, suggest
from rlx.system.files import decode_text

_ZOO_KEY_NAMES = {"noise_type": "action_noise", "noise_std": "action_noise_std"}
_ENTRY_KEYS = {"n_timesteps", "n_envs", "normalize", "env_wrapper", "frame_stack"} | {
    key.name for algorithm in ALGORITHMS.values() for key in dataclasses.fields(algorithm.config)
}
_ATARI_KEYS = {"action_repeat_probability": "sticky_actions"}
# The Zoo's wrappers that have an equal in Gymnasium or sb3-contrib.
_WRAPPERS = {
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": "ResizeObservation",
    "rl_zoo3.wrappers.TimeFeatureWrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper",
}
_FRAME_SKIP = "rl_zoo3.wrappers.FrameSkip"
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
# The abbreviations that the Zoo's strings may use.
_MODULES = {"nn": "torch.nn", "th": "torch"}
# From NumPy's type codes to those of `struct`.
_NUMBER_FORMATS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}
_PYTHON_TAG = "tag:yaml.org,2002:python/"


class _SavedEntry(dict[str, Any]):
    """An OrderedDict, which is how the Zoo saves the entry and the arguments of a run."""


class _ZooLoader(yaml.SafeLoader):
    """Reads the Python objects in the Zoo's saved files as plain data, and imports nothing."""

    def construct_python(self, tag: str, node: Any) -> Any:
        """Build the value of a `!!python/...` node, if it is of a kind that the Zoo saves."""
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


def zoo_values(file: str, family: str, env_id: str) -> dict[str, Any]:
    """Return the entry of a user's Zoo file that the Zoo would take, in rlx's keys."""
    entries = _read_zoo_file(file)
    names = entry_name(env_id.rpartition(":")[2], entries), family, "default"
    name = next((name for name in names if name in entries), None)
    if name is None:
        hint = suggest(env_id, entries) or f" It has {', '.join(entries)}."
        raise InputError(f"zoo={file} has no entry for {env_id}, and no default one.{hint}")
    try:
        values = translate(entries[name], is_atari=family == "atari")
    except ValueError as error:
        raise InputError(f"zoo={file}, entry {name}: {error}.") from None
    return values | {"tuned_by": f"{file}, entry {name}"}


def _read_zoo_file(name: str) -> dict[str, Any]:
    """Return a Zoo file's entries by id. The config.yml of a Zoo run has only "default"."""
    if name.endswith(".py"):
        raise InputError(f"zoo={name} is Python, which rlx does not run. Write it as YAML.")
    path = Path(name).expanduser()
    try:
        # Text copied from a web page has no-break spaces, which YAML does not take for indentation.
        text = decode_text(path.read_bytes()).replace("\u00a0", " ")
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
    items = entries.items() if isinstance(entries, dict) else []
    found = {str(key): entry for key, entry in items if isinstance(entry, dict)}
    if isinstance(entries, _SavedEntry) and len(found) < len(entries):
        return {"default": entries}
    if not found:
        raise InputError(
            f"zoo={name} has no entries. Each is an environment's id, with its keys indented below."
        )
    # A hyperparameter at the top level is a mistake, unless entries use it by a YAML anchor.
    if stray := [key for key in re.findall(r"(?m)^(\w+):(?! *&)", text) if key in _ENTRY_KEYS]:
        raise InputError(f"zoo={name} has {stray[0]} outside any entry. Indent it below an id.")
    return found


def translate(entry: Mapping[str, Any], *, is_atari: bool = False) -> dict[str, Any]:
    """Return a Zoo entry in rlx's keys. Raise ValueError for what rlx has no key for."""
    values: dict[str, Any] = {"env": {}, "algo": {}}
    env, algo = values["env"], values["algo"]
    for key, value in entry.items():
        match key:
            case "policy_kwargs" | "env_kwargs" | "monitor_kwargs" | "replay_buffer_kwargs" if (
                not isinstance(_parse_python(value), dict)
            ):
                if value:
                    raise ValueError(f"{key} is {value!r}. Write it as dict(name=value)")
            case "n_timesteps":
                values["total_timesteps"] = value
            case "n_envs":
                values["n_envs"] = value
            case "normalize":
                values["normalize"] = _normalize_keys(_parse_python(value))
            case "env_wrapper":
                wrappers = _named_classes(value)
                env |= _atari_keys(wrappers) if is_atari else _wrapper_keys(wrappers)
            case "frame_stack":
                env["frame_stack"] = value or 1
            case "env_kwargs":
                env["kwargs"] = _parse_python(value)
            case "monitor_kwargs":
                env["info_keys"] = _parse_python(value).get("info_keywords", [])
            case "callback":
                values["callbacks"] = _callback_keys(_named_classes(value))
            case "vec_env_wrapper":
                if value:
                    raise ValueError("rlx has no vector wrappers. Use an env_wrapper")
            case "policy_kwargs" | "replay_buffer_kwargs" | "replay_buffer_class":
                algo[key] = _parse_python(value)
            case _ if key in SCHEDULE_KEYS and isinstance(value, int | float) and value < 0:
                algo[key] = None  # the Zoo's way to turn clipping off
            case _:
                algo[_ZOO_KEY_NAMES.get(key, key)] = value
    return {key: value for key, value in values.items() if value != {}}


def _parse_python(value: Any) -> Any:
    """Parse a value that the Zoo would evaluate as Python. Classes become their names."""
    if not isinstance(value, str):
        return value
    try:
        return _node_value(ast.parse(value.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"cannot read {value!r}: {error.msg}. Mend it") from None


def _node_value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return {keyword.arg: _node_value(keyword.value) for keyword in keywords}
        case ast.Dict(keys, items) if all(keys):
            return {_node_value(k): _node_value(v) for k, v in zip(keys, items, strict=True) if k}
        case ast.List(items) | ast.Tuple(items):
            return [_node_value(item) for item in items]
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, name):
            module = _node_value(owner)
            return f"{_MODULES.get(module, module)}.{name}"
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"{ast.unparse(node)} would have to be run as Python. Write out its value"
        ) from None


def _normalize_keys(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return dict.fromkeys(["obs", "reward"], value or False)
    # The Zoo replaces this gamma with the algorithm's, as rlx does.
    keys: dict[str, Any] = {key: item for key, item in value.items() if key != "gamma"}
    return {"obs": keys.pop("norm_obs", True), "reward": keys.pop("norm_reward", True)} | keys


def _named_classes(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the import path and the arguments of each wrapper or callback in a Zoo value."""
    entries = value if isinstance(value, list) else [value] if value else []
    named = [entry if isinstance(entry, dict) else {entry: None} for entry in entries]
    if any(len(entry) != 1 for entry in named):
        raise ValueError(f"{value} has arguments beside a name. Indent them further than it")
    return [(str(path), keywords or {}) for entry in named for path, keywords in entry.items()]


def _wrapper_keys(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if named and named[0][0] == _FRAME_SKIP:
        keys["action_repeat"] = named.pop(0)[1].get("skip", 4)
    named = [(_WRAPPERS.get(path, path), keywords) for path, keywords in named]
    return keys | {"wrappers": [{path: keywords} if keywords else path for path, keywords in named]}


def _atari_keys(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    if [path for path, _ in named] != [_ATARI_WRAPPER]:
        raise ValueError(
            "rlx's Atari has AtariWrapper built in, and takes no other wrapper. "
            "For Gymnasium's own, write env=gym env.id=ID"
        )
    return {_ATARI_KEYS.get(key, key): value for key, value in named[0][1].items()}


def _callback_keys(named: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    callbacks: dict[str, Any] = {}
    for number, (path, keywords) in enumerate(named):
        name = path.rpartition(".")[2]
        callbacks[f"{name}{number}" if name in callbacks else name] = {"_target_": path} | keywords
    return callbacks


def entry_name(env_id: str, entries: Mapping[str, Any]) -> str | None:
    """Return the id if it has an entry, or else the newest version of the task that has one."""
    if not is_well_known(env_id):
        return None
    bare_id = env_id.rpartition(":")[2]
    if bare_id in entries:
        return bare_id
    task = _unversioned(bare_id)
    return max(
        (name for name in entries if is_id(name) and _unversioned(name) == task), default=None
    )


def _unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)
