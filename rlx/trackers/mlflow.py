"""MLflow."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from rlx.config.validation import flatten
from rlx.runs.scalars import Point
from rlx.system.atomic import replacing
from rlx.trackers.base import Tracker

_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "running": "RUNNING"}
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 1000, 100, 6000  # in one request


class MlflowTracker(Tracker):
    """One MLflow run, found by its tag `rlx.id`. The jobs of a sweep have a parent run."""

    def connect(self) -> None:
        # MLflow would try a server that is down for minutes, in silence.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        # Its links would stand among the results of rlx sync.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        uri = self.settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._uri: str = uri or f"{_SQLITE}mlflow.db"
        with self._opening() as artifacts:
            self._client = client = MlflowClient(self._uri)
            name = self.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rlx"
            found = client.get_experiment_by_name(name)
            self._experiment = (
                found.experiment_id if found else client.create_experiment(name, artifacts)
            )
            tags = {}
            if sweep := self.record.sweep:
                parent = self._find_or_make(f"sweep {sweep.encode().hex()}", sweep, {})
                client.set_terminated(parent)
                tags["mlflow.parentRunId"] = parent
            self._id = self._find_or_make(self.run_id, self.name, tags)
        client.update_run(self._id, status="RUNNING", name=self.name)
        client.set_tag(self._id, "tags", ",".join(self.tags))
        data = client.get_run(self._id).data
        self._send_settings(data.params)
        self._last_steps = {
            key: max(each.step for each in client.get_metric_history(self._id, key))
            for key in data.metrics
        }

    @contextlib.contextmanager
    def _opening(self) -> Iterator[str | None]:
        """Jobs that start together must not each make the store. Yields a place for artifacts."""
        if not self._uri.startswith(_SQLITE):
            folder = self.sweep_folder if self.record.sweep else self.run.trackers
            with FileLock(folder / ".mlflow-parent.lock"):
                yield None
            return
        here = self.record.working_dir if os.path.isdir(self.record.working_dir) else os.getcwd()
        database = Path(here, self._uri.removeprefix(_SQLITE))
        self._uri = f"{_SQLITE}{database}"
        with FileLock(database.with_name(f".{database.name}.lock")):
            if not database.exists():
                # MLflow cannot open a store whose tables were left half made.
                with replacing(database) as partial:
                    MlflowClient(f"{_SQLITE}{partial}").search_experiments()
            yield database.with_name("mlartifacts").as_uri()

    def _find_or_make(self, identity: str, name: str, tags: dict[str, str]) -> str:
        found = self._client.search_runs([self._experiment], f"tags.`rlx.id` = '{identity}'")
        if found:
            return found[0].info.run_id
        started, tags = int(self.record.started * 1000), tags | {"rlx.id": identity}
        return self._client.create_run(self._experiment, started, tags, name).info.run_id

    def _send_settings(self, sent: dict[str, str]) -> None:
        """A parameter cannot change, so what a resume has changed becomes a tag."""
        texts = {
            _key(key): (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in flatten(self.config).items()
        }
        new = [Param(key, text) for key, text in texts.items() if key not in sent]
        for at in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new[at : at + _MOST_PARAMS])
        for key, text in texts.items():
            if sent.get(key, text) != text:
                self._client.set_tag(self._id, f"changed.{key}", text)

    def send_points(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(key, value, int(point.time * 1000), point.step)
            for point in points
            for tag, value in point.scalars.items()
            if point.step > self._last_steps.get(key := _key(tag), -1)
        ]
        for at in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._id, metrics[at : at + _MOST_METRICS])
        self._last_steps |= {each.key: each.step for each in metrics}

    def send_video(self, video: Path) -> None:
        self._client.log_artifact(self._id, str(video), "videos")

    def send_model(self, files: Sequence[Path]) -> None:
        for path in files:
            self._client.log_artifact(self._id, str(path), "model")

    def close(self, state: str) -> str:
        self._client.set_terminated(self._id, _STATUSES.get(state, "KILLED"))
        return f"{re.sub(r'//[^/]*@', '//', self._uri)}, run {self._id}"


def _key(name: str) -> str:
    """MLflow refuses other characters, and names that would be odd as paths."""
    parts = [re.sub(r"[^\w .:-]|^\.+", "_", part) for part in name.split("/") if part]
    return "/".join(parts)[:250] or "_"
