"""Finding Monitor logs under any path, and choosing among runs by their settings.

The logs may be those of rlx's runs or of other tools. A filter is a word such as `algo=ppo`,
`tags=paper`, `seed=0,1` or `name=base*`.
"""

import dataclasses
import difflib
import fnmatch
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rlx.config.schema import TrainConfig
from rlx.config.secrets import masked
from rlx.config.settings import flatten
from rlx.errors import InputError, suggest
from rlx.runs.folder import RunFolder, natural_order
from rlx.runs.history import algo_label
from rlx.runs.record import RunRecord
from rlx.runs.recovery import recover_record
from rlx.runs.run import Run

T = TypeVar("T")

_LOG_NAME = re.compile(r"[^.].*monitor\.(csv|json)|monitor\.(csv|json)", re.IGNORECASE | re.DOTALL)
_RANK_IN_LOG_NAME = re.compile(r"(\d+)(?:\.\d+)?\.monitor\.", re.IGNORECASE)
_KEY_ALIASES = {"algo": ("algo.label",), "env": ("env.name", "env.id", "env.game")}
_MAX_VALUES_SHOWN = 8


@dataclass(frozen=True)
class Filter:
    """A key, and the values of which a run must have one. `text` is the value as it was typed."""

    key: str
    text: str
    values: list[Any]


@dataclass
class LogFolder:
    """The Monitor files of one run. `record` is None for another tool's run."""

    path: Path
    files: list[Path] = field(default_factory=list)
    record: RunRecord | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def run(self) -> RunFolder:
        """The paths that the folder would have as a run of rlx."""
        return RunFolder(self.path)

    @property
    def opened(self) -> Run | None:
        """The open run, or None for another tool's run."""
        return Run(self.path, self.record) if self.record else None

    @property
    def sb3_evaluations(self) -> Path:
        """The file that SB3's `EvalCallback` writes."""
        return self.path / "evaluations.npz"

    def videos(self) -> list[Path]:
        """Return the run's videos, oldest first."""
        videos = _listing(self.run.videos)
        return [path for path in videos if path.suffix in (".mp4", ".gif") and path.name[0] != "."]


# Finding logs


def find_logs(paths: Iterable[Path], filters: Sequence[Filter] = ()) -> list[LogFolder]:
    """Return each run at or under the paths, once. A file that is named counts as a log."""
    folders: dict[str, LogFolder] = {}
    seen_files: set[str] = set()
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"No such file or folder: {path}. Check the path.")
        for found in _search(path, set()) if path.is_dir() else [_log_folder(path.parent, [path])]:
            files, found.files = found.files, []
            folder = folders.setdefault(os.path.realpath(found.path), found)
            for file in files:
                if (real := os.path.realpath(file)) not in seen_files:
                    seen_files.add(real)
                    folder.files.append(file)
    logs = [f for f in folders.values() if f.files or f.record or f.problems]
    return select(logs, _filterable_settings, filters)


def rank_of(file_name: str) -> str:
    """Return the rank in RANK.ENV.monitor.csv. Any other log counts as a rank of its own."""
    match = _RANK_IN_LOG_NAME.match(file_name)
    return match[1] if match else worker_of(file_name)


def worker_of(file_name: str) -> str:
    """Return a log's name without its suffix."""
    return re.sub(r"(?i)[._-]?monitor\.(csv|json)$", "", file_name) or file_name


def _search(path: Path, visited: set[str]) -> Iterator[LogFolder]:
    if (real := os.path.realpath(path)) in visited:
        return
    visited.add(real)
    run = RunFolder(path)
    # Other tools write a run.json too, but have no monitor folder beside it.
    is_run = run.exists() and (os.path.isdir(run.monitors) or Run.try_open(path))
    if is_run or run.has_lost_record():
        yield _log_folder(run.monitors, _logs_among(_listing(run.monitors)))
        return
    if not os.access(path, os.R_OK | os.X_OK):
        yield LogFolder(path, problems=[f"{path}: skipped, because it cannot be read"])
    children = _listing(path)
    if files := _logs_among(children):
        yield _log_folder(path, files)
    for child in children:
        if not child.name.startswith(".") and os.path.isdir(child):
            yield from _search(child, visited)


def _log_folder(parent: Path, files: list[Path]) -> LogFolder:
    """Return the logs in `parent`, with their run's record if `parent` is a run's monitor/."""
    # "." has neither a name nor a parent.
    named = parent if parent.name not in ("", "..") else Path(os.path.abspath(parent))
    run = RunFolder(named.parent)
    if run.monitors != named or not (run.exists() or run.has_lost_record()):
        return LogFolder(parent, files)
    try:
        return LogFolder(run.path, files, Run.open(run.path).record)
    except InputError as error:
        return LogFolder(run.path, files, recover_record(run), [str(error)])


def _logs_among(paths: list[Path]) -> list[Path]:
    return [path for path in paths if _LOG_NAME.fullmatch(path.name) and not os.path.isdir(path)]


def _listing(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder), key=natural_order)]
    except OSError:
        return []


# Filtering runs


def is_filter(key: str, options: Collection[str]) -> bool:
    """Return False for one of a command's options, and for what looks like a misspelt option."""
    if key in options:
        return False
    sections = [setting.name for setting in dataclasses.fields(TrainConfig)]
    is_setting = key.partition(".")[0] in ("state", *sections)
    return is_setting or not difflib.get_close_matches(key, options, cutoff=0.7)


def filterable(config: Mapping[str, Any], state: str, code: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a filter can test: a run's dotted keys, those of its `code`, and `state`."""
    settings: dict[str, Any] = {"name": None, "tags": [], **flatten(masked(config)), **code}
    if config:
        settings["algo.label"] = algo_label(config)
    return settings | {"logger": list(config.get("logger", {})), "state": str(state)}


def _filterable_settings(folder: LogFolder) -> dict[str, Any]:
    run = folder.opened
    return filterable(run.record.config, run.state, run.record.python_code) if run else {}


def select(
    runs: Sequence[T], settings_of: Callable[[T], Mapping[str, Any]], filters: Sequence[Filter]
) -> list[T]:
    """Return the runs that pass all filters. If none does, raise and list the values that exist."""
    if not (runs and filters):
        return list(runs)
    kept = [(run, settings_of(run)) for run in runs]
    known_keys = list(dict.fromkeys(key for _, settings in kept for key in settings))
    for count, wanted in enumerate(filters, 1):
        keys = resolve_key(wanted.key, known_keys)
        labels = (settings.get("algo.label") for _, settings in kept)
        if wanted.key == "algo" and not any(_matches(label, wanted) for label in labels):
            keys = [*keys, "algo.name"]  # No run typed it, but one may be built on it.
        found = [[settings[key] for key in keys if key in settings] for _, settings in kept]
        kept = [
            entry
            for entry, values in zip(kept, found, strict=True)
            if any(_matches(value, wanted) for value in values)
        ]
        if not kept:
            raise _no_match(filters[:count], [values[0] for values in found if values])
    return [run for run, _ in kept]


def _no_match(filters: Sequence[Filter], present: Iterable[object]) -> InputError:
    asked = " ".join(f"{wanted.key}={wanted.text}" for wanted in filters)
    texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in present]
    shown = list(dict.fromkeys(texts))
    if len(shown) > _MAX_VALUES_SHOWN:
        shown[_MAX_VALUES_SHOWN:] = ["..."]
    return InputError(
        f"No run has {asked}. The values of {filters[-1].key} are: {', '.join(shown) or '-'}."
    )


def resolve_key(word: str, known: Iterable[str]) -> Sequence[str]:
    """Return the keys that a word stands for: itself, an alias, or the one key that ends in it."""
    keys = list(known)
    if not keys:
        raise InputError(
            f"Unknown key {word}. It cannot choose among these logs, which record no settings."
        )
    if word in keys or word in _KEY_ALIASES:
        return _KEY_ALIASES.get(word, [word])
    same_ending = keys_ending(word, keys)
    if len(same_ending) != 1:
        hint = f" Write {' or '.join(same_ending)}." if same_ending else suggest(word, keys)
        raise InputError(f"Unknown key {word}: it is no option, and no run has that setting.{hint}")
    return same_ending


def keys_ending(word: str, keys: Iterable[str]) -> list[str]:
    """Return the keys that end in a word. Settings win over names in the user's code."""
    found = [key for key in keys if key.endswith(f".{word}")]
    if settings := [key for key in found if not key.startswith(("code.", "earlier."))]:
        return settings
    # An argument that was given has a shorter key than the default of the class that takes it.
    depth = min((key.count(".") for key in found), default=0)
    return [key for key in found if key.count(".") == depth]


def _matches(value: Any, wanted: Filter) -> bool:
    if wanted.key in ("tags", "logger"):
        # [a,b] asks for both, and a,b for either.
        options = [option if isinstance(option, list) else [option] for option in wanted.values]
        return any(all(any(_equals(own, tag) for own in value) for tag in tags) for tags in options)
    return value == wanted.text or any(_equals(value, option) for option in wanted.values)


def _equals(value: object, wanted: object) -> bool:
    if isinstance(value, str):
        return value == str(wanted) or fnmatch.fnmatchcase(value, str(wanted))
    return value == wanted
