"""Checkpoints on disk: each one whole or absent, and checked before it is trusted."""

import contextlib
import json
import logging
import shlex
import shutil
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import InputError, RunError
from rlx.runs.evaluations import Evaluation, best_of, read_evaluations
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.runs.record import DamagedRecord, read_record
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
        return self.path / f"state.{rank}.pt"

    def manifest(self) -> dict[str, Any]:
        """`files` and `replay` map names to checksums; `logs` maps each log to its size."""
        return json.loads(self.manifest_file.read_bytes())

    def facts(self) -> dict[str, Any]:
        """The manifest, or nothing if it is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(self.manifest())
        return {}

    def evaluations(self) -> list[Evaluation]:
        """The run's evaluations up to here, of which it keeps a copy."""
        return [Evaluation(**each) for each in self.facts().get("evaluations", [])]

    def damage(self, *, with_replay: bool) -> str | None:
        """What is missing or has changed among the files that it needs, if anything."""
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
    """A file's CRC-32."""
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def list_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """A run's checkpoints, oldest first."""
    folders = [path for path in run.checkpoints.glob("*") if path.name.isdecimal()]
    return sorted((Checkpoint(path, int(path.name)) for path in folders), key=lambda c: c.step)


def best_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The checkpoint with the best evaluation; of equals, the latest."""
    scored = _evaluated_checkpoints(run)
    contenders = [each for each in scored if _is_scored_as_now(run, each)] or list(scored)
    if not contenders:
        return None
    best = best_of([scored[each] for each in contenders])
    return next(each for each in contenders if each.step == best.step)


def is_new_best(run: RunFolder, evaluation: Evaluation) -> bool:
    """Whether a checkpoint of the policy that has just been evaluated would be the best."""
    scored = _evaluated_checkpoints(run)
    rivals = [scored[each] for each in scored if _is_scored_as_now(run, each)]
    return best_of([*rivals, evaluation]) is evaluation


def _evaluated_checkpoints(run: RunFolder) -> dict[Checkpoint, Evaluation]:
    checkpoints = list_checkpoints(run)
    # The best must not be pruned because evaluations.csv has lost its row.
    copies = [evaluation for each in checkpoints for evaluation in each.evaluations()]
    by_step = {evaluation.step: evaluation for evaluation in (*read_evaluations(run), *copies)}
    return {each: by_step[each.step] for each in checkpoints if each.step in by_step}


def _is_scored_as_now(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """False if a fork or a resume has since changed the environment, the code or `eval` keys."""
    try:
        now, then = read_record(run), read_record(RunFolder(checkpoint.path))
    except DamagedRecord:
        return True
    if now.sources and then.sources and now.sources != then.sources:
        return False
    if now.parent and checkpoint.step <= now.parent.step:
        return not any(key.startswith("env.") for key in now.parent.changed)
    ours, theirs = now.config["eval"], then.config["eval"]
    return all(
        (ours.get(key) or None) == (theirs.get(key) or None) for key in ("kwargs", "deterministic")
    )


def newest_valid(run: RunFolder, *, with_replay: bool) -> Checkpoint | None:
    """The newest checkpoint that is undamaged. None only if there is no checkpoint at all."""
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
            f"Restore one from a backup. {_new_run_from(run)}"
        )
    return None


def newest_whole_policy(run: RunFolder) -> Checkpoint | None:
    """The newest checkpoint whose own files are undamaged. Unlike `newest_valid`, it is silent."""
    whole = (each for each in reversed(list_checkpoints(run)) if not each.damage(with_replay=False))
    return next(whole, None)


def check_has_checkpoint(run: RunFolder) -> None:
    """Refuse to start a run over whose checkpoints were deleted after it had trained."""
    staging = any(_staged_manifest(path) for path in run.checkpoints.glob(f"{PARTIAL_PREFIX}*"))
    if run.model.exists() and not list_checkpoints(run) and not staging:
        raise InputError(
            f"{run.path} has a trained model.zip, but its checkpoints are gone, so it cannot be "
            f"resumed. Nothing was changed. Restore {run.checkpoints.name}/ from a backup. "
            + _new_run_from(run)
        )


def _new_run_from(run: RunFolder) -> str:
    folder = shlex.quote(short_path(run.path))
    remedy = f"Or run it again from the start: rlx fork {folder} checkpoint=0"
    models = [run.model, *(each.model for each in reversed(list_checkpoints(run)))]
    if whole := next(filter(zipfile.is_zipfile, models), None):
        remedy += f"\nTo start from the trained weights, add init={shlex.quote(short_path(whole))}"
    return remedy


def choose_checkpoint(run: RunFolder, which: str | int) -> Checkpoint:
    """The policy that `checkpoint=latest|best|STEP` names."""
    checkpoints = list_checkpoints(run)
    if not checkpoints:
        raise InputError(f"{run.path} has no checkpoint yet. Wait for one, or `rlx resume` it.")
    if which == "latest":
        chosen = newest_valid(run, with_replay=False)
    elif which == "best":
        chosen = best_checkpoint(run)
    else:
        chosen = next((each for each in checkpoints if each.step == which), None)
    if chosen is None:
        cause = "None has been evaluated" if which == "best" else f"There is none at step {which}"
        steps = ", ".join(str(each.step) for each in checkpoints)
        raise InputError(f"checkpoint={which}: {cause}. Use latest or one of {steps}.")
    if which != "latest" and (damage := chosen.damage(with_replay=False)):
        raise RunError(f"Checkpoint {chosen.step} is damaged ({damage}). Choose another.")
    return chosen


def staged(run: RunFolder, step: int) -> Checkpoint:
    """The hidden folder in which the ranks put a checkpoint together."""
    return Checkpoint(run.checkpoints / f"{PARTIAL_PREFIX}{step}", step)


def finish_part(staging: Checkpoint, rank: int, files: Iterable[Path], **facts: Any) -> None:
    """Declare one rank's files written. `facts` go into the manifest, dicts joined over ranks."""
    checksums = {}
    for path in files:
        sync_to_disk(path)
        checksums[path.name] = checksum(path)
    with atomic_write(staging.path / f"part.{rank}.json") as partial:
        partial.write_text(json.dumps({"files": checksums, **facts}))


def commit_staged(run: RunFolder) -> None:
    """Make checkpoints of the staged folders that every rank has finished, and clear the rest."""
    for path in run.checkpoints.glob(f"{PARTIAL_PREFIX}*"):
        step = path.name.removeprefix(PARTIAL_PREFIX)
        # Any other is a pruned checkpoint that was half deleted, or a second copy of one.
        if step.isdecimal() and not (run.checkpoints / step).exists():
            staging = Checkpoint(path, int(step))
            if manifest := _staged_manifest(path):
                _commit(run, staging, manifest)
                continue
            if zipfile.is_zipfile(staging.model):
                aside = run.next_set_aside()
                aside.mkdir(parents=True)
                path.rename(aside / f"unfinished-{step}")
                log.warning(
                    "The checkpoint at step %s is not whole: a part of it is missing or damaged. "
                    "It is set aside in %s.",
                    *(step, aside.relative_to(run.path)),
                )
        shutil.rmtree(path, ignore_errors=True)


def _staged_manifest(path: Path) -> dict[str, Any] | None:
    """The ranks' parts joined, if all are there and so are the files that they name."""
    try:
        manifest, *others = (json.loads(p.read_bytes()) for p in sorted(path.glob("part.*.json")))
        for part in others:
            manifest["files"] |= part["files"]
            # A rank knows its own logs' sizes, and only older ones for the others'.
            for name, size in part["logs"].items():
                manifest["logs"][name] = max(size, manifest["logs"].get(name, 0))
        is_whole = all(checksum(path / name) == crc for name, crc in manifest["files"].items())
        return manifest if is_whole and 1 + len(others) == manifest["ranks"] else None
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


def prune(run: RunFolder, keep: int, replay_in_use: Iterable[str]) -> None:
    """Keep the newest few and the best, and the replay rows that those need."""
    checkpoints, best = list_checkpoints(run), best_checkpoint(run)
    for old in checkpoints[:-keep]:
        if old != best:
            # Hidden first, so that no half-deleted checkpoint is ever seen.
            shutil.rmtree(
                old.path.rename(partial_path(old.path.with_suffix(".old"))), ignore_errors=True
            )
    needed = set(replay_in_use)
    manifests = [each.facts() for each in list_checkpoints(run)]
    for staging in run.checkpoints.glob(f"{PARTIAL_PREFIX}*"):
        manifests.append(_staged_manifest(staging) or {})
    needed.update(name for manifest in manifests for name in manifest.get("replay", ()))
    for segment in run.replay.glob("[0-9]*.????????.pkl"):
        if segment.name not in needed:
            segment.unlink(missing_ok=True)


def publish_policy(run: RunFolder) -> None:
    """Copy the newest undamaged policy to the top of the run folder."""
    if newest := newest_whole_policy(run):
        for source in newest.policy_files():
            with atomic_write(run.path / source.name) as partial:
                shutil.copyfile(source, partial)
