"""Weights & Biases."""

import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from rlx.config.trackers import WandbConfig
from rlx.errors import InputError
from rlx.runs.folder import RunFolder
from rlx.runs.record import RunRecord
from rlx.runs.scalars import Point
from rlx.trackers.base import Tracker
from rlx.trackers.identity import History, digest, offline_id

# rlx's own keys in a run's summary.
_SESSION, _UPLOADS = "rlx_session", "rlx_uploads"
_DELETED = "previously created and deleted"


class WandbTracker(Tracker):
    """One W&B run, under an id that follows from rlx's record."""

    def __init__(self, run: RunFolder, record: RunRecord, settings: WandbConfig) -> None:
        super().__init__(run, record, settings)
        self._run: Any = None
        # From the environment, and from the files that `wandb offline` and `wandb init` write.
        self._users = wandb.setup(wandb.Settings(silent=True)).settings
        if self._users.mode == "disabled":
            raise InputError("W&B is disabled here. Unset WANDB_MODE, or run `wandb enabled`.")
        # Offline, no server says which steps arrived before a kill.
        self.writes_once = settings.offline or self._users.mode in ("offline", "dryrun")

    def connect(self, history: History) -> None:
        tags = [tag[:64] for tag in self.tags if tag]
        if self.writes_once:
            for earlier in self.run.trackers.glob("wandb/offline-run-*"):
                shutil.rmtree(earlier)
            run_id = offline_id(self.run, self.record)
            self._open(run_id, mode="offline", name=self.name, tags=tags)
        else:
            self._open_own_run(history)
            self._run.name, self._run.tags = self.name, tags
        self._run.summary[_SESSION] = history.session
        self._run.config.update(self.config, allow_val_change=True)
        self.uploads = self._run.summary.get(_UPLOADS, "").split()
        self._next_step = self._run.step

    def _open_own_run(self, history: History) -> None:
        """Open the first of a series of ids that is neither deleted nor another copy's."""
        for number in itertools.count():
            run_id = f"{self.origin_id}-{number}" if number else self.origin_id
            try:
                self._open(run_id, resume="allow")
            except wandb.Error as error:
                if self._was_deleted(run_id, error):
                    continue
                raise
            summary = self._run.summary
            # Without rlx's key, a run's points have the times at which they were sent.
            has_point = summary.get(_SESSION) is not None and summary.get("_timestamp")
            last_point = (self._run.step - 1, summary.get("_timestamp")) if has_point else None
            if history.continues(summary.get(_SESSION), last_point):
                return
            self._finish(failed=summary.get("state") == "failed")

    def _was_deleted(self, run_id: str, error: Exception) -> bool:
        """W&B never gives an id out again. It may ask until it times out, and only log why."""
        logs = self.run.trackers.glob(f"wandb/run-*-{run_id}/logs/debug-internal.log")
        newest = [path.read_text(errors="replace") for path in sorted(logs)[-1:]]
        return any(_DELETED in text for text in [str(error), *newest])

    def _open(self, run_id: str, **options: Any) -> None:
        group = self.settings.group
        if self.record.sweep and not group:
            group = f"{self.record.sweep[:100]}-{digest(repr(self.sweep_start()))[:6]}"
        self._run = wandb.init(
            id=run_id,
            project=self.settings.project or self._users.project or "rlx",
            entity=self.settings.entity,
            group=group,
            dir=self.run.trackers,
            # By default W&B would hand back any run that is still open in this process.
            reinit="create_new",
            # The console, the statistics and the metadata would be this process's, not training's.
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
                times = {"_timestamp": point.time, "_runtime": point.time - self.record.started}
                self._run.log(point.scalars | times, step=point.step, commit=True)
                self._next_step = point.step + 1

    def send_video(self, video: Path) -> None:
        # A video is ready only after its step has been sent, so it cannot join the history.
        self._save(video, self.run.path)
        self._run.summary["video"] = wandb.Video(
            str(video),
            caption=f"step {video.stem}",
            format=video.suffix[1:],  # type: ignore[arg-type]
        )

    def send_model(self, files: Sequence[Path]) -> None:
        model = wandb.Artifact(f"model-{self._run.id}", type="model")
        for path in files:
            if self.writes_once:
                # W&B would keep its copy for the upload in the user's home, outside the folder.
                model.add_file(self._save(path, path.parent), policy="immutable", skip_cache=True)
            else:
                model.add_file(str(path))
        logged = self._run.log_artifact(model)
        if not self.writes_once:
            logged.wait()  # raises if the upload fails

    def _save(self, path: Path, base: Path) -> str:
        """Make a file one of the W&B run's own, and return the path of that copy."""
        (saved,) = self._run.save(str(path), str(base), policy="now", glob=False)
        return str(saved)

    def close(self, state: str) -> str:
        place = str(Path(self._run.dir).parent) if self.writes_once else self._run.url
        self._run.summary.update({"state": state, _SESSION: "", _UPLOADS: " ".join(self.uploads)})
        self._finish(failed=state == "failed")
        return str(place)

    def disconnect(self) -> None:
        if self._run is not None:
            self._finish(failed=True)

    def _finish(self, *, failed: bool) -> None:
        run, self._run = self._run, None
        run.finish(exit_code=int(failed))
