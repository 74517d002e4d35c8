"""Weights & Biases."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from rlx.runs.scalars import Point
from rlx.trackers.base import Tracker


class WandbTracker(Tracker):
    """One W&B run, under an id that follows from rlx's record."""

    @property
    def writes_once(self) -> bool:  # type: ignore[override]
        """Offline, no server says which steps arrived before a kill."""
        return self.settings.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")

    def connect(self) -> None:
        settings, folder = self.settings, self.run.trackers
        for earlier in folder.glob("wandb/offline-run-*") if self.writes_once else []:
            shutil.rmtree(earlier)
        self._run: Any = wandb.init(
            id=self.run_id,
            resume=None if self.writes_once else "allow",
            mode="offline" if self.writes_once else None,
            project=settings.project or os.environ.get("WANDB_PROJECT") or "rlx",
            entity=settings.entity,
            group=settings.group or self.record.sweep,
            name=self.name,
            tags=[tag[:64] for tag in self.tags if tag],
            dir=folder,
            # The console, the statistics and the metadata would be this process's, not training's.
            settings=wandb.Settings(
                console="off",
                silent=True,
                x_disable_stats=True,
                x_disable_meta=True,
                init_timeout=30,
            ),
        )
        self._run.config.update(self.config, allow_val_change=True)
        self._next_step = self._run.step

    def send_points(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.step >= self._next_step:
                self._run.log(point.scalars, step=point.step, commit=True)
                self._next_step = point.step + 1

    def send_video(self, video: Path) -> None:
        # A video is ready only after its step has been sent, so it cannot join the history.
        self._run.save(str(video), base_path=str(self.run.path), policy="now", glob=False)
        self._run.summary["video"] = wandb.Video(
            str(video),
            caption=f"step {video.stem}",
            format=video.suffix[1:],  # type: ignore[arg-type]
        )

    def send_model(self, files: Sequence[Path]) -> None:
        model = wandb.Artifact(f"model-{self.run_id}", type="model")
        for path in files:
            model.add_file(str(path))
        self._run.log_artifact(model)

    def close(self, state: str) -> str:
        place = str(Path(self._run.dir).parent) if self.writes_once else self._run.url
        self._run.summary["state"] = state
        self._run.finish(exit_code=int(state == "failed"))
        return str(place)
