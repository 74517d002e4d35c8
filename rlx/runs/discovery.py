"""Finding logs under any path, and choosing among runs by their settings.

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
_PROGRESS_FILE, _EVALUATION_FILE = "progress.csv", "evaluations.npz"
_PROGRESS_COLUMN = re.compile(rb"(?i)(time|misc)/total[_ ]timesteps")
_HEAD_BYTES = 1 << 14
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
    """The logs of one run. `record` is None for another tool's run."""

    path: Path  # a folder; or a file, if that was named and is a whole run by itself
    files: list[Path] = field(default_factory=list)  # Monitor files
    record: RunRecord | None = None
    problems: list[str] = field(default_factory=list)
    # What other tools log by step: progress.csv or TensorBoard's files, and evaluations.npz.
    scalar_files: list[Path] = field(default_factory=list)
    evaluation_file: Path | None = None
    path_index: int = 0  # which of the user's paths led to the run

    @property
    def run(self) -> RunFolder:
        """The paths that the folder would have as a run of rlx."""
        return RunFolder(self.path)

    @property
    def opened(self) -> Run | None:
        """The open run, or None for another tool's run."""
        return Run(self.path, self.record) if self.record else None

    @property
    def all_files(self) -> list[Path]:
        """The Monitor files, and those that other tools log by step."""
        return [*self.files, *self.scalar_files, *filter(None, [self.evaluation_file])]

    def videos(self) -> list[Path]:
        """Return the run's videos, oldest first."""
        videos = _listing(self.run.videos)
        return [path for path in videos if path.suffix in (".mp4", ".gif") and path.name[0] != "."]


# Finding logs


def find_logs(paths: Iterable[Path], filters: Sequence[Filter] = ()) -> list[LogFolder]:
    """Return each run at or under the paths, once. A file that is named counts as a log."""
    folders: dict[str, LogFolder] = {}
    seen_files: set[str] = set()
    for index, path in enumerate(paths):
        if not os.path.exists(path):
            raise InputError(f"No such file or folder: {path}. Check the path.")
        for found in _search(path, set()) if path.is_dir() else [_named_log(path)]:
            files, found.files, found.path_index = found.files, [], index
            folder = folders.setdefault(os.path.realpath(found.path), found)
            folder.scalar_files = list(dict.fromkeys(folder.scalar_files + found.scalar_files))
            folder.evaluation_file = folder.evaluation_file or found.evaluation_file
            for file in files:
                if (real := os.path.realpath(file)) not in seen_files:
                    seen_files.add(real)
                    folder.files.append(file)
    logs = [f for f in folders.values() if f.all_files or f.record or f.problems]
    return select(logs, _filterable_settings, filters)


def rank_of(file_name: str) -> str:
    """Return the rank in RANK.ENV.monitor.csv. Any other log counts as a rank of its own."""
    match = _RANK_IN_LOG_NAME.match(file_name)
    return match[1] if match else worker_of(file_name)


def worker_of(file_name: str) -> str:
    """Return a log's name without its suffix."""
    return re.sub(r"(?i)[._-]?monitor\.(csv|json)$", "", file_name) or file_name


def is_event_file(path: Path) -> bool:
    """Return True if a file has the name of a TensorBoard log."""
    return ".tfevents." in path.name and not path.name.startswith(".")


def _named_log(file: Path) -> LogFolder:
    """Return the run of a file that the user named. Files such as ppo.npz are a run each."""
    is_usual = file.name in (_PROGRESS_FILE, _EVALUATION_FILE) or is_event_file(file)
    place = file.parent if is_usual else file
    if file.suffix.lower() == ".npz":
        return LogFolder(place, evaluation_file=file)
    if is_usual or _has_progress_columns(file):
        return LogFolder(place, scalar_files=[file])
    folder = _log_folder(file.parent, [file])
    if not folder.record:
        folder.evaluation_file = _evaluation_file_in(file.parent)
    return folder


def _has_progress_columns(file: Path) -> bool:
    if _LOG_NAME.fullmatch(file.name) or not os.path.isfile(file) or not os.access(file, os.R_OK):
        return False
    with open(file, "rb") as opened:
        # Without its NUL bytes, the header of a file in UTF-16 reads as ASCII.
        return _PROGRESS_COLUMN.search(opened.read(_HEAD_BYTES).replace(b"\0", b"")) is not None


def _evaluation_file_in(folder: Path) -> Path | None:
    return folder / _EVALUATION_FILE if os.path.isfile(folder / _EVALUATION_FILE) else None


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
    below = [
        found
        for child in children
        if not child.name.startswith(".") and os.path.isdir(child)
        for found in _search(child, visited)
    ]
    files = _logs_among(children)
    folder = _log_folder(path, files) if files else LogFolder(path)
    if not folder.record:
        folder.evaluation_file = _evaluation_file_in(path)
        folder.scalar_files = [
            child
            for child in children
            if (child.name == _PROGRESS_FILE or is_event_file(child)) and os.path.isfile(child)
        ]
        if folder.files:
            _adopt_logs(folder, below)
    yield from (
        found for found in [folder, *below] if found.all_files or found.record or found.problems
    )


def _adopt_logs(folder: LogFolder, below: Sequence[LogFolder]) -> None:
    """Move to a run the only scalars, and the only evaluations, in the folders below it.

    An SB3 script often writes its Monitor files to logs/, and the rest to logs/PPO_1 and logs/eval.
    """
    if any(found.files or found.record for found in below):
        return
    with_scalars = [found for found in below if found.scalar_files]
    with_evaluations = [found for found in below if found.evaluation_file]
    if len(with_scalars) == 1 and not folder.scalar_files:
        folder.scalar_files, with_scalars[0].scalar_files = with_scalars[0].scalar_files, []
    if len(with_evaluations) == 1 and not folder.evaluation_file:
        (source,) = with_evaluations
        folder.evaluation_file, source.evaluation_file = source.evaluation_file, None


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
    if isinstance(value, str) and not isinstance(wanted, list):
        return value == str(wanted) or fnmatch.fnmatchcase(value, str(wanted))
    return value == wanted
