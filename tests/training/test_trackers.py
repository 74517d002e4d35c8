"""Against a real MLflow store and W&B's offline mode. Nothing leaves the machine."""

import json
import signal
import socket
import sqlite3
import struct

import pytest
from commands import QUICK, checkpoint_steps, has_saved_past, record, scalars, toy

pytestmark = pytest.mark.long
pytest.importorskip("mlflow", reason="needs [mlflow]")
pytest.importorskip("wandb", reason="needs [wandb]")

SHORT = *toy(), "algo=a2c", "total_timesteps=50"


@pytest.fixture
def start(start, tmp_path):
    private = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    private |= {"WANDB_MODE": "offline", "WANDB_API_KEY": ""}
    private |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "NETRC": str(tmp_path / "netrc")}
    return lambda *words, **variables: start(*words, **private | variables)


def query(tmp_path, statement):
    if not (tmp_path / "mlflow.db").exists():
        return []
    with sqlite3.connect(tmp_path / "mlflow.db", timeout=30) as store:
        return store.execute(statement).fetchall()


def mlflow_curves(tmp_path):
    curves = {}
    for key, step, value in query(tmp_path, "select key, step, value from metrics order by step"):
        curves.setdefault(key, []).append((step, value))
    return curves


def wandb_records(run):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, holding pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.glob("trackers/wandb/offline-run-*/*.wandb")
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_curves(run):
    curves = {}
    for each in wandb_records(run):
        row = {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in each.history.item
        }
        for key in (key for key in row if not key.startswith("_")):
            curves.setdefault(key, []).append((row["_step"], row[key]))
    return curves


def finite(curves):
    return {key: points for key, points in curves.items() if "explained" not in key}


def test_both_trackers_curves_stay_right_through_a_kill_and_a_resume(train, start, run, tmp_path):
    keys = (
        "total_timesteps=3000 checkpoint.every=200 eval.every=600 eval.episodes=1 video.every=3000"
    )
    keys += " logger=[wandb,mlflow] name=first tags=[paper] logger.mlflow.experiment=lab"
    keys += " logger.wandb.timeout=200 logger.mlflow.timeout=200"
    first = train(*toy(delay=0.02), "algo=a2c", *keys.split())
    first.until(lambda: has_saved_past(run, 600) and mlflow_curves(tmp_path), 150)
    first.until(
        lambda: (
            scalars(run / "tensorboard")["rollout/ep_rew_mean"][-1][0] > checkpoint_steps(run)[-1]
        )
    )
    first.signal(signal.SIGKILL).wait(-9)
    assert (
        max(step for step, _ in mlflow_curves(tmp_path)["train/value_loss"])
        < checkpoint_steps(run)[-1]
    )

    said = start("resume", run, "total_timesteps=3100").wait(seconds=300).stderr
    assert "Sent to wandb" in said and "Sent to mlflow" in said
    own = finite(scalars(run / "tensorboard"))
    assert [step for step, _ in own["eval/mean_reward"]] == [600, 1200, 1800, 2400, 3000, 3100]
    assert finite(mlflow_curves(tmp_path)) == own
    assert finite(wandb_curves(run)) == own

    assert query(tmp_path, "select name, status from runs") == [("first", "FINISHED")]
    assert query(tmp_path, "select value from tags where key = 'changed.total_timesteps'") == [
        ("3100",)
    ]
    assert ("algo.name", "a2c") in query(tmp_path, "select key, value from params")
    assert {"model.zip", "3000.mp4", "3100.mp4"} <= {
        p.name for p in tmp_path.glob("mlartifacts/**/*")
    }
    records = list(wandb_records(run))
    assert (records[1].run.display_name, list(records[1].run.tags)) == ("first", ["paper"])
    assert "model.zip" in [
        entry.path for each in records for entry in each.artifact.manifest.contents
    ]
    assert "videos/3100.mp4" in [file.path for each in records for file in each.files.files]


def test_a_sweep_is_sent_afterwards_as_one_group_and_only_once(start, tmp_path):
    start("train", "-m", *QUICK, *SHORT, "seed=0,1", "hydra.sweep.dir=study").wait()
    assert "Add logger=" in start("sync", "study").wait(2).stderr
    start("sync", "study", "logger=[mlflow,wandb]").wait()
    once = mlflow_curves(tmp_path)
    start("sync", "study", "logger=mlflow").wait()
    assert mlflow_curves(tmp_path) == once != {}
    parents = "select r.name, p.name from runs r, tags t, runs p where t.run_uuid = r.run_uuid"
    parents += " and t.key = 'mlflow.parentRunId' and p.run_uuid = t.value order by r.name"
    assert query(tmp_path, parents) == [("study/0", "study"), ("study/1", "study")]
    assert list(wandb_records(tmp_path / "study" / "1"))[1].run.run_group == "study"


def test_each_run_of_a_search_has_its_own_name_and_all_its_evaluations(start, tmp_path):
    pytest.importorskip("optuna", reason="needs [tune]")
    space = "tune.space=[]", "env.kwargs.length=int(interval(11,99))", "tune.trials=2"
    keys = "tune.rungs=2", "tune.finalists=1", "tune.seeds=1", "eval.episodes=1", "parallel=1"
    start("tune", *SHORT, "total_timesteps=60", *space, *keys, "hydra.sweep.dir=study").wait()
    start("sync", "study", "logger=[mlflow,wandb]").wait()
    (paused,) = (job for job in "01" if record(tmp_path / "study" / job)["state"] == "paused")
    best = str(1 - int(paused))
    steps = "select name, step from runs natural join metrics where key = 'eval/mean_reward'"
    expected = [(f"study/{paused}", 20), (f"study/{best}", 20), (f"study/{best}", 60)]
    expected += [(f"study/seeds/{best}/1", 60), ("study/seeds/defaults/1", 60)]
    assert sorted(query(tmp_path, steps)) == sorted(expected)
    run = tmp_path / "study" / paused
    assert finite(wandb_curves(run)) == finite(scalars(run / "tensorboard"))

    start("resume", run).wait()
    start("sync", run, "logger=mlflow").wait()
    assert sorted(query(tmp_path, steps)) == sorted([*expected, (f"study/{paused}", 60)])


def test_a_tracker_that_hangs_or_is_not_logged_in_costs_a_warning(train, run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"logger.mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}"
        keys = "logger=[wandb,mlflow]", uri, "logger.mlflow.timeout=3", "logger.wandb.timeout=150"
        said = train(*SHORT, *keys, WANDB_MODE="online").wait().stderr
    assert record(run)["state"] == "finished" and "Traceback" not in said
    assert "warning: wandb: " in said and "login" in said
    assert (
        "mlflow did not answer in time, and lacks part of this run. Send it with: rlx sync run"
        in said
    )
