"""The tracker for MLflow."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import requests
from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run
from sqlalchemy import make_url

from rlx.config.schema import MlflowConfig
from rlx.config.settings import flatten
from rlx.errors import InputError
from rlx.runs.logs import Point
from rlx.runs.record import RunState
from rlx.system.files import atomic_write
from rlx.trackers.base import History, Tracker, without_login

_STATUSES = {RunState.FINISHED: "FINISHED", RunState.FAILED: "FAILED", RunState.RUNNING: "RUNNING"}
# MLflow's limits for one request.
_MAX_METRICS = 1000
_MAX_PARAMS = 100
_MAX_VALUE_LENGTH = 6000
# rlx's own tags on a run.
_ID, _SESSION, _UPLOADS = "rlx.id", "rlx.session", "rlx.uploads"
_MAX_UPLOADS = 500  # the number of digests that fit in a tag
_RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


class MlflowTracker(Tracker[MlflowConfig]):
    """One MLflow run, found by its tag `rlx.id`. The jobs of a sweep have a parent run."""

    def connect(self, history: History) -> None:
        # MLflow would print its links among the results of rlx sync.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        uri = self.settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._uri: str = uri or "sqlite:///mlflow.db"
        with self._lock_store() as artifacts:
            self._client = client = MlflowClient(self._uri)
            self._experiment = self._find_experiment(artifacts)
            run, self._last_steps = self._find_own_run(history) or (self._create_run(), {})
            self._id = run.info.run_id
            client.set_tag(self._id, _SESSION, history.session)
        client.update_run(self._id, status="RUNNING", name=self.name)
        client.set_tag(self._id, "tags", ",".join(self.tags))
        self._send_settings(run.data.params, run.data.tags)
        self.uploads = run.data.tags.get(_UPLOADS, "").split()

    @contextlib.contextmanager
    def _lock_store(self) -> Iterator[str | None]:
        """Hold a lock, so that jobs that start together create the store and parent run once.

        For SQLite, this creates the database and yields the URI of a folder for artifacts.
        """
        if not re.match(r"sqlite(\+\w+)?:", self._uri):
            folder = self.sweep_folder if self.run.record.sweep else self.run.trackers
            with FileLock(folder / ".mlflow-parent.lock"):
                yield None
            return
        url = make_url(self._uri)
        # With uri=true, SQLite reads the database's name as a URI.
        scheme = "file:" if "uri" in url.query else ""
        working_dir = self.run.record.working_dir
        base = working_dir if os.path.isdir(working_dir) else os.getcwd()
        database = Path(base, (url.database or "").removeprefix(scheme))
        if database.is_dir() or database.name == ":memory:":
            raise InputError(f"{self._uri} names no file. Write it as sqlite:///mlflow.db.")
        self._uri = url.set(database=f"{scheme}{database}").render_as_string()
        with FileLock(database.with_name(f".{database.name}.lock")):
            if not database.exists():
                # MLflow cannot open a store whose tables were only partly created.
                with atomic_write(database) as partial:
                    new = url.set(database=str(partial), query={}).render_as_string()
                    MlflowClient(new).search_experiments()
            yield database.with_name("mlartifacts").as_uri()

    def _find_experiment(self, artifacts: str | None) -> str:
        name = self.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rlx"
        self._check_reachable(name)
        found = self._client.get_experiment_by_name(name)
        if found is None:
            return self._client.create_experiment(name, artifacts)
        if found.lifecycle_stage == "deleted":
            raise InputError(
                f"The experiment {name} has been deleted, and MLflow keeps its name taken. Restore "
                f"it with `mlflow experiments restore --experiment-id {found.experiment_id}`, or "
                "choose another with logger.mlflow.experiment=NAME."
            )
        return found.experiment_id

    def _check_reachable(self, experiment: str) -> None:
        """Raise at once if the server is down.

        MLflow retries each request for minutes. That is needed to outlast a rate limit (HTTP 429),
        so retries are turned off for this first request only.
        """
        if _RETRIES_VARIABLE in os.environ:
            return
        os.environ[_RETRIES_VARIABLE] = "0"
        try:
            self._client.get_experiment_by_name(experiment)
        except MlflowException as error:
            if isinstance(error.__context__, requests.ConnectionError | requests.Timeout):
                raise
        finally:
            del os.environ[_RETRIES_VARIABLE]

    def _find_own_run(self, history: History) -> tuple[Run, dict[str, int]] | None:
        """Return the MLflow run that this folder continues, and the last step of each curve."""
        for run in self._runs_with_id(self.origin_id):
            run_id = run.info.run_id
            curves = (self._client.get_metric_history(run_id, key) for key in run.data.metrics)
            ends = [max(curve, key=lambda metric: metric.step) for curve in curves]
            last_point = max(((end.step, end.timestamp / 1000) for end in ends), default=None)
            if history.continues(run.data.tags.get(_SESSION), last_point):
                return run, {end.key: end.step for end in ends}
        return None

    def _create_run(self) -> Run:
        tags = {_ID: self.origin_id}
        if self.run.record.sweep:
            tags["mlflow.parentRunId"] = self._parent_run_id(self.run.record.sweep)
        started = int(self.run.record.started * 1000)
        return self._client.create_run(self._experiment, started, tags, self.name)

    def _parent_run_id(self, sweep: str) -> str:
        """Return the id of the MLflow run that stands for the sweep, creating it if needed."""
        identity, started = f"sweep {sweep.encode().hex()}", int(self.sweep_start() * 1000)
        for run in self._runs_with_id(identity):
            if run.info.start_time == started:
                return run.info.run_id
        run = self._client.create_run(self._experiment, started, {_ID: identity}, sweep)
        self._client.set_terminated(run.info.run_id)
        return run.info.run_id

    def _runs_with_id(self, identity: str) -> list[Run]:
        return self._client.search_runs([self._experiment], f"tags.`{_ID}` = '{identity}'")

    def _send_settings(self, sent: dict[str, str], tags: dict[str, str]) -> None:
        """Send the settings as parameters. Those cannot change, so a changed one becomes a tag."""
        settings = flatten(self.config)
        texts = {_valid_key(key): _valid_value(value) for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in sent]
        for start in range(0, len(new), _MAX_PARAMS):
            self._client.log_batch(self._id, params=new[start : start + _MAX_PARAMS])
        for key, text in texts.items():
            if tags.get(f"changed.{key}", sent.get(key, text)) != text:
                self._client.set_tag(self._id, f"changed.{key}", text)

    def send_points(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(key, value, int(point.time * 1000), point.step)
            for point in points
            for tag, value in point.scalars.items()
            if point.step > self._last_steps.get(key := _valid_key(tag), -1)
        ]
        for start in range(0, len(metrics), _MAX_METRICS):
            self._client.log_batch(self._id, metrics[start : start + _MAX_METRICS])
        self._last_steps |= {metric.key: metric.step for metric in metrics}

    def send_video(self, video: Path) -> None:
        self._client.log_artifact(self._id, str(video), "videos")

    def send_model(self, files: Sequence[Path]) -> None:
        for path in files:
            self._client.log_artifact(self._id, str(path), "model")

    def close(self, state: RunState) -> str:
        self._client.set_tag(self._id, _UPLOADS, " ".join(self.uploads[-_MAX_UPLOADS:]))
        self._client.set_tag(self._id, _SESSION, "")
        self._client.set_terminated(self._id, _STATUSES.get(state, "KILLED"))
        return f"{without_login(self._uri)}, run {self._id}"


def _valid_key(name: str) -> str:
    """Return `name` without the characters and path parts, such as `..`, that MLflow refuses."""
    parts = [re.sub(r"[^\w .:-]|^\.+", "_", part) for part in name.split("/") if part]
    return "/".join(parts)[:250] or "_"


def _valid_value(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text[:_MAX_VALUE_LENGTH]
