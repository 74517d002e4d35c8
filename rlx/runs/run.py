"""`Run`: a run's folder together with its record and its configuration."""

import contextlib
import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any, Self

import pydantic

from rlx.config.changes import with_factory
from rlx.config.environments import PythonConfig
from rlx.config.schema import TrainConfig, parse_config
from rlx.errors import (
    DivergedError,
    InputError,
    PermanentEnvironmentFault,
    explain,
)
from rlx.runs.folder import RunFolder
from rlx.runs.record import (
    FORMAT,
    DamagedRecord,
    Incident,
    IncidentCause,
    IncidentKind,
    RunRecord,
    RunState,
    check_format,
    from_json,
)
from rlx.system import objects
from rlx.system.console import short_path
from rlx.system.files import AppendOnlyFile, atomic_write
from rlx.system.redaction import redact


class Run(RunFolder):
    """An open run. A process opens it once and passes it on.

    `record` and `config` are kept in memory. Call `reload` to see what another process has
    written since. (The `rlx.Run` of the Python API is the user's handle on a run, not this class.)
    """

    def __init__(self, path: Path, record: RunRecord) -> None:
        super().__init__(path)
        self.record = record
        self._parsed: tuple[dict[str, Any], TrainConfig] | None = None

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the run in a folder, without writing to it.

        A run of an earlier format is migrated in memory, and on disk by its first `update`.
        Raises DamagedRecord if run.json is unreadable, and InputError if a later rlx wrote it.
        """
        return cls(path, _read_record(RunFolder(path)))

    @classmethod
    def try_open(cls, path: Path) -> Self | None:
        """Open the run in a folder, or return None if there is no record that can be read."""
        with contextlib.suppress(InputError):
            return cls.open(path)
        return None

    def reload(self) -> Self:
        """Read the run's files again, and return this run."""
        self.record, self._parsed = _read_record(self), None
        return self

    @property
    def config(self) -> TrainConfig:
        """The run's settings, with the environment and the objects that were given from Python."""
        if self._parsed is None or self._parsed[0] != self.record.config:
            config = parse_config(self.record.config)
            if isinstance(config.env, PythonConfig) and self.env_factory.exists():
                config = with_factory(config, self.env_factory.read_bytes())
            if objects.handles_in(self.record.config):
                objects.look_in(self.objects)
            self._parsed = self.record.config, config
        return self._parsed[1]

    @property
    def state(self) -> RunState:
        """The recorded state, unless the locks show that the run is starting or was killed."""
        if self.is_starting():
            return RunState.STARTING
        if self.record.state == RunState.RUNNING and not self.is_live():
            return RunState.KILLED
        return self.record.state

    def update(self, **fields: Any) -> None:
        """Change fields of the record, on disk and in memory.

        The other fields are taken from disk, so that no other process's write is undone. Only
        the holder of the run's lock may call this, or the main rank on its behalf.
        """
        self.record = dataclasses.replace(_read_record(self), **fields)
        self.save()

    def save(self) -> None:
        """Replace run.json with `record`, atomically."""
        with atomic_write(self.record_file) as partial:
            partial.write_text(json.dumps(self.record, default=vars, indent=2) + "\n")

    def note(
        self, kind: IncidentKind, step: int, message: str, cause: IncidentCause | None = None
    ) -> None:
        """Append an incident to incidents.jsonl. Any rank may do this, without the lock."""
        incident = Incident(kind, step, redact(message), cause)
        self.record.incidents.append(incident)
        line = json.dumps(vars(incident)) + "\n"
        # A full disk must not hide the error that is being noted.
        with (
            contextlib.suppress(OSError),
            contextlib.closing(AppendOnlyFile(self.incidents_file)) as file,
        ):
            if file.size and not self.incidents_file.read_bytes().endswith(b"\n"):
                line = "\n" + line  # The last line was cut short.
            file.write(line.encode())

    def note_failure(self, step: int, error: BaseException) -> None:
        """Note the error that ended training."""
        cause = None
        if isinstance(error, DivergedError):
            cause = IncidentCause.DIVERGED
        elif isinstance(error, PermanentEnvironmentFault):
            cause = IncidentCause.ENVIRONMENT
        self.note(IncidentKind.FAILURE, step, explain(error), cause)


def read_incidents(run: RunFolder) -> list[Incident]:
    """Return the incidents on the undamaged lines of incidents.jsonl."""
    incidents = []
    with contextlib.suppress(FileNotFoundError):
        for line in run.incidents_file.read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                values = current_format(run.incidents_file, json.loads(line))
                incidents.append(from_json(Incident, values))
    return incidents


def current_format(
    path: Path, contents: dict[str, Any], *, for_resume: bool = False
) -> dict[str, Any]:
    """Return what was read from a stored file, migrated if an earlier release wrote it."""
    if "format" in contents:
        check_format(path.parent, contents["format"])
        if contents["format"] == FORMAT:
            return contents
    from rlx.runs.migration import migrate  # It opens runs itself.

    return migrate(path, contents, for_resume=for_resume)


def _read_record(run: RunFolder) -> RunRecord:
    try:
        values = json.loads(run.record_file.read_bytes())
        record = from_json(RunRecord, current_format(run.record_file, values))
        noted = read_incidents(run)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(run, error) from None
    # run.json has a copy of the incidents, and either file may have lost some.
    record.incidents = [incident for incident in record.incidents if incident not in noted] + noted
    return record


def describe_damage(error: Exception) -> str:
    """Return "missing" or "damaged (why)" for an error from reading a JSON record."""
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return f"damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})"
    return f"damaged ({error})"


def _damaged(run: RunFolder, error: Exception) -> DamagedRecord:
    if any(run.checkpoints.glob(f"[0-9]*/{run.record_file.name}")):
        folder = shlex.quote(short_path(run.path))
        remedy = f"This restores it from a checkpoint's copy: rlx resume {folder}"
    else:
        remedy = "If rlx wrote it, restore it from a backup or train again."
    return DamagedRecord(f"{run.record_file} is {describe_damage(error)}. {remedy}")
