"""The tracker for Weights & Biases."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from rlx.config.schema import WandbConfig
from rlx.errors import InputError
from rlx.runs.logs import Point, event_files
from rlx.runs.record import RunState
from rlx.runs.run import Run
from rlx.system.files import atomic_write
from rlx.system.user_code import digest
from rlx.trackers.base import History, Tracker

# rlx's own keys in a run's summary.
_SESSION, _UPLOADS = "rlx_session", "rlx_uploads"
_DELETED = "previously created and deleted"  # from W&B's error for a deleted id
_OFFLINE_ID_FILE = "offline-id.json"


class WandbTracker(Tracker[WandbConfig]):
    """One W&B run, whose id is derived from the run's record."""

    def __init__(self, run: Run, settings: WandbConfig) -> None:
        super().__init__(run, settings)
        self._wandb_run: wandb.Run | None = None
        # Set by environment variables, `wandb offline` and `wandb init`.
        self._user_settings = wandb.setup(wandb.Settings(silent=True)).settings
        if self._user_settings.mode == "disabled":
            raise InputError("W&B is disabled here. Unset WANDB_MODE, or run `wandb enabled`.")
        # Offline, there is no server to say which steps arrived before a kill.
        self.writes_once = settings.offline or self._user_settings.mode in ("offline", "dryrun")

    @property
    def _remote(self) -> wandb.Run:
        """The open W&B run."""
        assert self._wandb_run is not None
        return self._wandb_run

    def connect(self, history: History) -> None:
        tags = [tag[:64] for tag in self.tags if tag]
        if self.writes_once:
            for earlier in self.run.trackers.glob("wandb/offline-run-*"):
                shutil.rmtree(earlier)
            self._open(self._offline_id(), mode="offline", name=self.name, tags=tags)
        else:
            self._open_own_run(history)
            self._remote.name, self._remote.tags = self.name, tags
        self._remote.summary[_SESSION] = history.session
        self._remote.config.update(self.config, allow_val_change=True)
        self.uploads = self._remote.summary.get(_UPLOADS, "").split()
        self._next_step = self._remote.step

    def _open_own_run(self, history: History) -> None:
        """Try the ids ID, ID-1, ID-2... until one is neither deleted nor used by a copy."""
        for number in itertools.count():
            run_id = f"{self.origin_id}-{number}" if number else self.origin_id
            try:
                self._open(run_id, resume="allow")
            except wandb.Error as error:
                if self._was_deleted(run_id, error):
                    continue
                raise
            summary = self._remote.summary
            # If a run lacks rlx's key, its points carry the time of sending, and cannot be matched.
            has_point = summary.get(_SESSION) is not None and summary.get("_timestamp")
            last_point = (self._remote.step - 1, summary.get("_timestamp")) if has_point else None
            if history.continues(summary.get(_SESSION), last_point):
                return
            self._finish(failed=summary.get("state") == RunState.FAILED)

    def _was_deleted(self, run_id: str, error: Exception) -> bool:
        """Return True if `run_id` belongs to a deleted run. W&B never accepts such an id again.

        Its client may retry until it times out, and give the reason only in its log.
        """
        logs = self.run.trackers.glob(f"wandb/run-*-{run_id}/logs/debug-internal.log")
        newest = [path.read_text(errors="replace") for path in sorted(logs)[-1:]]
        return any(_DELETED in text for text in [str(error), *newest])

    def _offline_id(self) -> str:
        """Return the run's id without asking a server. A copy gets its own once it has trained."""
        path = self.run.trackers / _OFFLINE_ID_FILE
        logs = [file.name for file in event_files(self.run)]
        # Moving a folder keeps its inode, and copying it does not.
        inode = self.run.path.stat().st_ino
        run_id = digest(f"{self.origin_id} {logs[-1]}") if len(logs) > 1 else self.origin_id
        with contextlib.suppress(OSError, ValueError, KeyError):
            stored = json.loads(path.read_bytes())
            if stored["logs"] == logs:
                return str(stored["id"])
            if stored["inode"] == inode:
                run_id = stored["id"]
        with atomic_write(path) as partial:
            partial.write_text(json.dumps({"id": run_id, "inode": inode, "logs": logs}))
        return run_id

    def _open(self, run_id: str, **options: Any) -> None:
        group = self.settings.group
        if self.run.record.sweep and not group:
            group = f"{self.run.record.sweep[:100]}-{digest(repr(self.sweep_start()))[:6]}"
        self._wandb_run = wandb.init(
            id=run_id,
            project=self.settings.project or self._user_settings.project or "rlx",
            entity=self.settings.entity,
            group=group,
            dir=self.run.trackers,
            # By default W&B would hand back any run that is still open in this process.
            reinit="create_new",
            # The console, statistics and metadata would describe this process, not training.
            settings=wandb.Settings(
                console="off",
                x_disable_stats=True,
                x_disable_meta=True,
                init_timeout=30,
                symlink=False,  # an offline folder is carried to other machines
            ),
            **options,
        )

    def send_points(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.step >= self._next_step:
                times = {"_timestamp": point.time, "_runtime": point.time - self.run.record.started}
                self._remote.log(point.scalars | times, step=point.step, commit=True)
                self._next_step = point.step + 1

    def send_video(self, video: Path) -> None:
        # A video is ready only after its step has been sent, so it cannot join the history.
        self._save(video, self.run.path)
        self._remote.summary["video"] = wandb.Video(
            str(video),
            caption=f"step {video.stem}",
            format=video.suffix[1:],  # type: ignore[arg-type]
        )

    def send_model(self, files: Sequence[Path]) -> None:
        model = wandb.Artifact(f"model-{self._remote.id}", type="model")
        for path in files:
            if self.writes_once:
                # W&B would keep its copy for the upload in the user's home, outside the folder.
                model.add_file(self._save(path, path.parent), policy="immutable", skip_cache=True)
            else:
                model.add_file(str(path))
        logged = self._remote.log_artifact(model)
        if not self.writes_once:
            logged.wait()  # raises if the upload fails

    def _save(self, path: Path, base: Path) -> str:
        """Copy a file into the W&B run's folder, and return the copy's path."""
        (saved,) = self._remote.save(str(path), str(base), policy="now", glob=False)  # type: ignore[misc]
        return str(saved)

    def close(self, state: RunState) -> str:
        address = str(Path(self._remote.dir).parent) if self.writes_once else self._remote.url
        uploads = " ".join(self.uploads)
        self._remote.summary.update({"state": str(state), _SESSION: "", _UPLOADS: uploads})
        self._finish(failed=state == RunState.FAILED)
        return str(address)

    def disconnect(self) -> None:
        if self._wandb_run is not None:
            self._finish(failed=True)

    def _finish(self, *, failed: bool) -> None:
        remote, self._wandb_run = self._remote, None
        remote.finish(exit_code=int(failed))
