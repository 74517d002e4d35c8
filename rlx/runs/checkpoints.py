"""Checkpoints on disk: listing and choosing them, committing new ones and pruning old ones.

The ranks write a checkpoint into a hidden staging folder, and one process then renames it into
place. So a checkpoint is either complete or absent. Its manifest has a checksum of every file.
"""

import contextlib
import json
import logging
import pickle
import secrets
import shlex
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import InputError, RunError
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.runs.logs import Evaluation, best_of, read_evaluations
from rlx.runs.record import DamagedRecord, RunRecord
from rlx.runs.run import Run, current_format
from rlx.system.console import short_path
from rlx.system.files import PARTIAL_PREFIX, atomic_write, partial_path, sync_to_disk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint(PolicyFolder):
    """The folder of one checkpoint."""

    step: int

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    def state(self, rank: int) -> Path:
        """Return the file with one rank's training state."""
        return self.path / f"state.{rank}.pt"

    def read_state(self, rank: int, load: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """Read one rank's training state with `load`, and migrate it if it is old.

        The caller gives the function, which wraps `torch.load`, because this package has no torch.
        """
        return current_format(self.state(rank), load(self.state(rank)))

    def manifest(self) -> dict[str, Any]:
        """Read the manifest. `files` and `replay` map names to checksums, and `logs` to sizes."""
        return json.loads(self.manifest_file.read_bytes())

    def facts(self) -> dict[str, Any]:
        """Read the manifest, or return an empty dict if it is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(self.manifest())
        return {}

    def evaluations(self) -> list[Evaluation]:
        """Return the manifest's copy of the run's evaluations up to this step."""
        return [Evaluation(**values) for values in self.facts().get("evaluations", [])]

    def read_record(self) -> RunRecord | None:
        """Read the copy of run.json that was made with this checkpoint, unless it is damaged."""
        with contextlib.suppress(DamagedRecord):
            return Run.open(self.path).record
        return None

    def damage(self, *, with_replay: bool) -> str | None:
        """Describe the first file that is missing or has changed. Return None if all are intact."""
        try:
            manifest = self.manifest()
            expected = {self.path / name: crc for name, crc in manifest["files"].items()}
            if with_replay:
                replay = RunFolder(self.path.parent.parent).replay
                expected |= {replay / name: crc for name, crc in manifest["replay"].items()}
            for path, crc in expected.items():
                if checksum(path) != crc:
                    return f"{path.name} has changed since it was written"
        except OSError as error:
            return f"{Path(error.filename or self.path).name}: {error.strerror}"
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{self.manifest_file.name} is unreadable"
        return None


def checksum(path: Path) -> int:
    """Return a file's CRC-32."""
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


# Finding a checkpoint


def list_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Return a run's checkpoints, oldest first."""
    folders = [path for path in run.checkpoints.glob("*") if path.name.isdecimal()]
    return sorted((Checkpoint(path, int(path.name)) for path in folders), key=lambda c: c.step)


def last_saved_step(run: RunFolder) -> int:
    """Return the step of the newest checkpoint, or 0 if there is none."""
    return max((checkpoint.step for checkpoint in list_checkpoints(run)), default=0)


def newest_valid(run: RunFolder, *, with_replay: bool) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None if there is no checkpoint at all.

    Warns of each damaged checkpoint that it skips, and raises if all are damaged.
    """
    checkpoints = list_checkpoints(run)
    for checkpoint in reversed(checkpoints):
        damage = checkpoint.damage(with_replay=with_replay)
        if damage is None:
            return checkpoint
        log.warning(
            "Checkpoint %s is damaged (%s). Trying the one before.", checkpoint.step, damage
        )
    if checkpoints:
        raise RunError(
            f"No checkpoint in {run.checkpoints} is readable, and nothing was changed. "
            f"Restore one from a backup. {_restart_advice(run)}"
        )
    return None


def newest_intact_policy(run: RunFolder) -> Checkpoint | None:
    """Return the newest checkpoint whose own files are intact, with no warning and no error."""
    intact = (c for c in reversed(list_checkpoints(run)) if not c.damage(with_replay=False))
    return next(intact, None)


def best_checkpoint(run: Run) -> Checkpoint | None:
    """Return the checkpoint with the best evaluation, or None if none has been evaluated."""
    evaluated = _evaluated_checkpoints(run)
    candidates = _comparable(run, evaluated) or evaluated
    if not candidates:
        return None
    best = best_of(list(candidates.values()))
    return next(checkpoint for checkpoint in candidates if checkpoint.step == best.step)


def is_new_best(run: Run, evaluation: Evaluation) -> bool:
    """Return whether a checkpoint of the policy that was just evaluated would be the best one."""
    rivals = _comparable(run, _evaluated_checkpoints(run))
    return best_of([*rivals.values(), evaluation]) is evaluation


def _evaluated_checkpoints(run: RunFolder) -> dict[Checkpoint, Evaluation]:
    checkpoints = list_checkpoints(run)
    # The manifests' copies keep the best checkpoint from being pruned if evaluations.csv is lost.
    copies = [evaluation for checkpoint in checkpoints for evaluation in checkpoint.evaluations()]
    by_step = {evaluation.step: evaluation for evaluation in (*read_evaluations(run), *copies)}
    return {c: by_step[c.step] for c in checkpoints if c.step in by_step}


def _comparable(run: Run, evaluated: dict[Checkpoint, Evaluation]) -> dict[Checkpoint, Evaluation]:
    """Drop the checkpoints that were evaluated on another environment or in another way."""
    return {c: result for c, result in evaluated.items() if run.record.is_comparable(c.step)}


def choose_checkpoint(run: Run, which: str | int) -> Checkpoint:
    """Return the checkpoint that `checkpoint=latest|best|STEP` names."""
    checkpoints = list_checkpoints(run)
    if not checkpoints:
        raise InputError(f"{run.path} has no checkpoint yet. Wait for one, or `rlx resume` it.")
    if which == "latest":
        chosen = newest_valid(run, with_replay=False)
    elif which == "best":
        chosen = best_checkpoint(run)
    else:
        chosen = next((checkpoint for checkpoint in checkpoints if checkpoint.step == which), None)
    if chosen is None:
        cause = "None has been evaluated" if which == "best" else f"There is none at step {which}"
        steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
        raise InputError(f"checkpoint={which}: {cause}. Use latest or one of {steps}.")
    if which != "latest" and (damage := chosen.damage(with_replay=False)):
        raise RunError(f"Checkpoint {chosen.step} is damaged ({damage}). Choose another.")
    return chosen


def check_has_checkpoint(run: RunFolder) -> None:
    """Raise if a trained run has lost its checkpoints: starting over would replace its model."""
    has_staged = any(_staged_manifest(path) for path in _staging_folders(run))
    if run.model.exists() and not list_checkpoints(run) and not has_staged:
        raise InputError(
            f"{run.path} has a trained model.zip, but its checkpoints are gone, so it cannot be "
            f"resumed. Nothing was changed. Restore {run.checkpoints.name}/ from a backup. "
            + _restart_advice(run)
        )


def _restart_advice(run: RunFolder) -> str:
    folder = shlex.quote(short_path(run.path))
    advice = f"Or run it again from the start: rlx fork {folder} checkpoint=0"
    models = [run.model, *(checkpoint.model for checkpoint in reversed(list_checkpoints(run)))]
    if model := next(filter(zipfile.is_zipfile, models), None):
        advice += f"\nTo start from the trained weights, add init={shlex.quote(short_path(model))}"
    return advice


# Writing a checkpoint


def staged(run: RunFolder, step: int) -> Checkpoint:
    """Return the hidden folder into which the ranks write the checkpoint of a step."""
    return Checkpoint(run.checkpoints / f"{PARTIAL_PREFIX}{step}", step)


def finish_part(staging: Checkpoint, rank: int, files: Iterable[Path], **facts: Any) -> None:
    """Sync one rank's files, and write its part of the manifest, which also holds `facts`."""
    checksums = {}
    for path in files:
        sync_to_disk(path)
        checksums[path.name] = checksum(path)
    with atomic_write(staging.path / f"part.{rank}.json") as partial:
        partial.write_text(json.dumps({"files": checksums, **facts}))


def commit_staged(run: RunFolder) -> None:
    """Commit each staged checkpoint that all ranks have finished, and clear away the others."""
    for path in _staging_folders(run):
        step = path.name.removeprefix(PARTIAL_PREFIX)
        # Otherwise it is a pruned checkpoint that was half deleted, or a second copy of one.
        if step.isdecimal() and not (run.checkpoints / step).exists():
            staging = Checkpoint(path, int(step))
            if manifest := _staged_manifest(path):
                _commit(run, staging, manifest)
            elif zipfile.is_zipfile(staging.model):
                _set_aside_unfinished(run, staging)
        shutil.rmtree(path, ignore_errors=True)


def _staging_folders(run: RunFolder) -> list[Path]:
    return list(run.checkpoints.glob(f"{PARTIAL_PREFIX}*"))


def _staged_manifest(path: Path) -> dict[str, Any] | None:
    """Join the ranks' parts of a manifest. Return None if a part or a file is missing."""
    try:
        manifest, *others = (json.loads(p.read_bytes()) for p in sorted(path.glob("part.*.json")))
        for part in others:
            manifest["files"] |= part["files"]
            # A rank knows the current size of its own logs only, so the largest size is right.
            for name, size in part["logs"].items():
                manifest["logs"][name] = max(size, manifest["logs"].get(name, 0))
        is_intact = all(checksum(path / name) == crc for name, crc in manifest["files"].items())
        return manifest if is_intact and 1 + len(others) == manifest["ranks"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _commit(run: RunFolder, staging: Checkpoint, manifest: dict[str, Any]) -> None:
    """Rename a staged checkpoint into place. If that fails, it stays staged for a later try."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(run.record_file, staging.path / run.record_file.name)
    staging.manifest_file.write_text(json.dumps(manifest, indent=1))
    sync_to_disk(staging.manifest_file)
    sync_to_disk(staging.path)
    committed = staging.path.rename(run.checkpoints / str(staging.step))
    sync_to_disk(run.checkpoints)
    for part_file in committed.glob("part.*.json"):
        part_file.unlink()


def _set_aside_unfinished(run: RunFolder, staging: Checkpoint) -> None:
    aside = run.next_set_aside()
    aside.mkdir(parents=True)
    staging.path.rename(aside / f"unfinished-{staging.step}")
    log.warning(
        "The checkpoint at step %s is not whole: a part of it is missing or damaged. "
        "It is set aside in %s.",
        staging.step,
        aside.relative_to(run.path),
    )


def prune(run: Run, keep: int, replay_in_use: Iterable[str]) -> None:
    """Delete all but the best and the newest `keep` checkpoints, and unneeded replay segments."""
    best = best_checkpoint(run)
    for old in list_checkpoints(run)[:-keep]:
        if old != best:
            # Hide it first, so that no half-deleted checkpoint is ever listed.
            hidden = old.path.rename(partial_path(old.path.with_suffix(".old")))
            shutil.rmtree(hidden, ignore_errors=True)
    manifests = [checkpoint.facts() for checkpoint in list_checkpoints(run)]
    manifests += [_staged_manifest(path) or {} for path in _staging_folders(run)]
    needed = {*replay_in_use, *(name for m in manifests for name in m.get("replay", ()))}
    for segment in run.replay.glob("[0-9]*.????????.pkl"):
        if segment.name not in needed:
            segment.unlink(missing_ok=True)


def publish_policy(run: RunFolder) -> None:
    """Copy the newest intact policy to the top of the run's folder."""
    if newest := newest_intact_policy(run):
        for source in newest.policy_files():
            with atomic_write(run.path / source.name) as partial:
                shutil.copyfile(source, partial)


# The replay buffer. It is stored in segments: files of consecutive rows, which checkpoints share.


def write_segment(run: RunFolder, last_row: int, pieces: list[Any]) -> dict[str, int]:
    """Write pieces of a replay buffer to a new segment, and return its entry for the manifest."""
    run.replay.mkdir(exist_ok=True)
    path = run.replay / f"{last_row}.{secrets.token_hex(4)}.pkl"
    with atomic_write(path) as partial, open(partial, "wb") as file:
        pickle.dump(pieces, file, protocol=5)
    return {path.name: checksum(path)}


def read_segments(run: RunFolder, names: Iterable[str]) -> Iterator[Any]:
    """Yield the pieces in the named segments, oldest first."""
    for name in sorted(names, key=last_row_of):
        with open(run.replay / name, "rb") as file:
            yield from pickle.load(file)


def last_row_of(name: str) -> int:
    """Return the number of the last row in a segment, which its name starts with."""
    return int(name.partition(".")[0])
