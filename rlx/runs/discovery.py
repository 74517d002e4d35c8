"""Finding Monitor logs under any path: rlx's runs, and other tools' folders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlx.errors import InputError
from rlx.runs.filters import Filter, searchable_of, select
from rlx.runs.folder import RunFolder
from rlx.runs.record import RunRecord, read_record
from rlx.runs.recovery import spare_record

_LOG_NAME = re.compile(r"[^.].*monitor\.(csv|json)|monitor\.(csv|json)", re.IGNORECASE | re.DOTALL)
_WORKER = re.compile(r"(\d+)(?:\.\d+)?\.monitor\.", re.IGNORECASE)


@dataclass
class LogFolder:
    """The Monitor files of one run. `record` is None for another tool's run."""

    path: Path
    files: list[Path] = field(default_factory=list)
    record: RunRecord | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def sb3_evaluations(self) -> Path:
        return self.path / "evaluations.npz"

    def videos(self) -> list[Path]:
        """Oldest first."""
        videos = _listing(self.run.videos)
        return [path for path in videos if path.suffix in (".mp4", ".gif") and path.name[0] != "."]


def find_logs(paths: Iterable[Path], filters: Sequence[Filter] = ()) -> list[LogFolder]:
    """Each run at or under the paths, once. Files that are named count whatever their names."""
    folders: dict[str, LogFolder] = {}
    seen_files: set[str] = set()
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"No such file or folder: {path}. Check the path.")
        for found in _search(path, set()) if path.is_dir() else [_folder_of(path.parent, [path])]:
            files, found.files = found.files, []
            folder = folders.setdefault(os.path.realpath(found.path), found)
            for file in files:
                if (real := os.path.realpath(file)) not in seen_files:
                    seen_files.add(real)
                    folder.files.append(file)
    logs = [each for each in folders.values() if each.files or each.record or each.problems]
    return select(logs, lambda each: searchable_of(each.run, each.record), filters)


def rank_of(file_name: str) -> str:
    """The first number of <rank>.<env>.monitor.csv; any other name stands for itself."""
    worker = _WORKER.match(file_name)
    return worker[1] if worker else worker_of(file_name)


def worker_of(file_name: str) -> str:
    """A log's name without its suffix."""
    return re.sub(r"(?i)[._-]?monitor\.(csv|json)$", "", file_name) or file_name


def natural_order(name: str) -> list[str]:
    """A sort key that puts 2 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _search(path: Path, visited: set[str]) -> Iterator[LogFolder]:
    if (real := os.path.realpath(path)) in visited:
        return
    visited.add(real)
    run = RunFolder(path)
    # Other tools have a run.json too, but no monitor folder beside it.
    if run.has_lost_record() or (run.exists() and (os.path.isdir(run.monitors) or _record_of(run))):
        yield _folder_of(run.monitors, _logs_among(_listing(run.monitors)))
        return
    if not os.access(path, os.R_OK | os.X_OK):
        yield LogFolder(path, problems=[f"{path}: skipped, because it cannot be read"])
    children = _listing(path)
    if files := _logs_among(children):
        yield _folder_of(path, files)
    for child in children:
        if not child.name.startswith(".") and os.path.isdir(child):
            yield from _search(child, visited)


def _folder_of(parent: Path, files: list[Path]) -> LogFolder:
    # "." has neither a name nor a parent.
    named = parent if parent.name not in ("", "..") else Path(os.path.abspath(parent))
    run = RunFolder(named.parent)
    if run.monitors != named or not (run.exists() or run.has_lost_record()):
        return LogFolder(parent, files)
    try:
        return LogFolder(run.path, files, read_record(run))
    except InputError as error:
        return LogFolder(run.path, files, spare_record(run), [str(error)])


def _record_of(run: RunFolder) -> RunRecord | None:
    try:
        return read_record(run)
    except InputError:
        return None


def _logs_among(paths: list[Path]) -> list[Path]:
    return [path for path in paths if _LOG_NAME.fullmatch(path.name) and not os.path.isdir(path)]


def _listing(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder), key=natural_order)]
    except OSError:
        return []
