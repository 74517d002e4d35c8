"""What trackers' servers and stores do to a sender: limits, deletions and runs that are taken.

MLflow's client is the real one. W&B's server cannot run here, so `wandb.init` is a stand-in.
"""

import http.server
import json
import shutil
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from rlx.errors import InputError
from rlx.runs.record import RunRecord, RunState
from rlx.runs.run import Run
from rlx.trackers.base import start_session
from rlx.trackers.mirror import Mirror, summarize_error
from rlx.training.metrics import TensorBoardLogger

pytestmark = pytest.mark.long
mlflow = pytest.importorskip("mlflow", reason="needs [mlflow]")
wandb = pytest.importorskip("wandb", reason="needs [wandb]")


@pytest.fixture
def run(tmp_path):
    record = RunRecord(total_timesteps=9, started=time.time(), working_dir=str(tmp_path), config={})
    run = Run(tmp_path / "run", record)
    run.trackers.mkdir(parents=True)
    run.save()
    return trained(run, 1)


def trained(run, step):
    start_session(run)
    logger = TensorBoardLogger(run, step - 1)
    logger.log(step, {"score": step})
    logger.close()
    return run


def copy_of(run):
    return Run.open(shutil.copytree(run.path, run.path.with_name("copy")))


def send(run, name, **keys):
    with Mirror(run, name, keys) as mirror:
        return mirror.finish(RunState.FINISHED)


def test_an_sqlite_store_with_options_two_live_copies_and_a_deleted_experiment(run, tmp_path):
    uri = "sqlite:///store/runs.db?timeout=30"
    first = send(run, "mlflow", tracking_uri=uri).split()[-1]
    assert [path.name for path in tmp_path.glob("store/runs*")] == ["runs.db"]
    as_uri = "sqlite:///file:store/runs.db?mode=rw&uri=true"
    assert send(run, "mlflow", tracking_uri=as_uri).endswith(first)

    copy = copy_of(run)
    start_session(run)
    start_session(copy)
    with Mirror(run, "mlflow", {"tracking_uri": uri}) as training:
        training.update()
        assert not send(copy, "mlflow", tracking_uri=uri).endswith(first)
        assert training.finish(RunState.FINISHED).endswith(first)

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/store/runs.db")
    client.delete_experiment(experiment := client.get_run(first).info.experiment_id)
    with pytest.raises(InputError, match=f"rlx has been deleted.*--experiment-id {experiment}"):
        send(run, "mlflow", tracking_uri=uri)
    client.restore_experiment(experiment)
    send(run, "mlflow", tracking_uri=uri)
    assert len(client.search_runs([experiment])) == 2


def test_mlflow_outlasts_a_limit_on_requests_but_not_a_server_that_is_down(run, monkeypatch):
    statuses = [429] * 6

    class Limited(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop() if statuses else 200)
            self.end_headers()
            answer = {"experiment": {"experiment_id": "7", "lifecycle_stage": "deleted"}}
            self.wfile.write(json.dumps(answer).encode())

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    with http.server.HTTPServer(("127.0.0.1", 0), Limited) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(InputError, match="--experiment-id 7"):
            send(run, "mlflow", tracking_uri=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()

    attempts, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *to: attempts.append(1) or connect(*to))
    with socket.socket() as closed, pytest.raises(mlflow.MlflowException) as raised:
        closed.bind(("127.0.0.1", 0))
        send(run, "mlflow", tracking_uri=f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
    assert len(attempts) == 1
    assert "refused" in summarize_error(raised.value) and "hunter2" not in summarize_error(
        raised.value
    )


class WandbRun:
    """A run on W&B's server, and the handle to it."""

    def __init__(self, run_id):
        self.id = self.url = run_id
        self.summary, self.steps, self.step, self.models = {}, [], 0, 0
        self.config = SimpleNamespace(update=lambda values, allow_val_change: None)

    def log(self, row, step, commit):
        self.summary |= row
        self.steps.append(step)
        self.step = step + 1

    def log_artifact(self, artifact):
        self.models += 1
        return SimpleNamespace(wait=lambda: None)

    def finish(self, exit_code):
        pass


def test_wandb_passes_over_ids_that_are_deleted_or_another_copys(run, tmp_path, monkeypatch):
    runs, deleted = {}, set()

    def init(id, resume, **_):
        if id in deleted:
            raise wandb.errors.CommError(f"run {id} was previously created and deleted")
        return runs.setdefault(id, WandbRun(id))

    users = SimpleNamespace(settings=SimpleNamespace(mode="online", project=None))
    monkeypatch.setattr(wandb, "setup", lambda settings: users)
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))

    first = send(run, "wandb")
    assert (send(run, "wandb"), runs[first].steps, runs[first].models) == (first, [1], 1)
    copy = trained(copy_of(run), 3)
    assert send(trained(run, 2), "wandb") == first
    second = send(copy, "wandb")
    assert (runs[first].steps, runs[second].steps) == ([1, 2], [1, 3])
    deleted.add(first)
    third = send(run, "wandb")
    assert (len(runs), runs[third].steps, send(copy, "wandb")) == (3, [1, 2], second)
