"""Against a real MLflow store and W&B's offline mode. Nothing leaves the machine."""

import json
import shutil
import signal
import socket
import sqlite3
import struct

import pytest
from commands import QUICK, checkpoint_steps, contents, has_saved_past, record, scalars, toy

from rlx.runs.folder import RunFolder
from rlx.runs.logs import read_points

pytestmark = pytest.mark.long
pytest.importorskip("mlflow", reason="needs [mlflow]")
pytest.importorskip("wandb", reason="needs [wandb]")

SHORT = *toy(), "algo=a2c", "total_timesteps=50"


@pytest.fixture
def start(start, tmp_path):
    private = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    private |= {"WANDB_MODE": "offline", "WANDB_API_KEY": ""}
    private |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "NETRC": str(tmp_path / "netrc")}

    def start_privately(*words, **variables):
        given = {name: value for name, value in (private | variables).items() if value is not None}
        return start(*words, **given)

    return start_privately


def query(tmp_path, statement):
    if not (tmp_path / "mlflow.db").exists():
        return []
    with sqlite3.connect(tmp_path / "mlflow.db", timeout=30) as store:
        return store.execute(statement).fetchall()


def mlflow_curves(tmp_path, name="%"):
    curves = {}
    rows = f"select key, step, value from metrics natural join runs where name like '{name}'"
    for key, step, value in query(tmp_path, f"{rows} order by step"):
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


def wandb_run(run):
    return list(wandb_records(run))[1].run


def wandb_rows(run):
    for entry in wandb_records(run):
        if items := entry.history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def wandb_curves(run):
    curves = {}
    for row in wandb_rows(run):
        for key in (key for key in row if not key.startswith("_")):
            curves.setdefault(key, []).append((row["_step"], row[key]))
    return curves


def finite(curves):
    return {key: points for key, points in curves.items() if "explained" not in key}


def test_both_trackers_curves_stay_right_through_a_kill_and_a_resume(train, start, run, tmp_path):
    keys = "total_timesteps=1e6 checkpoint.every=200 eval.every=600 eval.episodes=1"
    keys += " video.every=1200"
    keys += " logger=[wandb,mlflow] name=first tags=[paper] logger.mlflow.experiment=lab"
    keys += " logger.wandb.timeout=200 logger.mlflow.timeout=200"
    first = train(*toy(delay=0.01), "algo=a2c", *keys.split())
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

    end = (checkpoint_steps(run)[-1] // 1200 + 1) * 1200 + 100
    output = start("resume", run, f"total_timesteps={end}").wait(seconds=300).stderr
    assert "Sent to wandb" in output and "Sent to mlflow" in output
    own = finite(scalars(run / "tensorboard"))
    assert [step for step, _ in own["eval/mean_reward"]] == [*range(600, end, 600), end]
    assert finite(mlflow_curves(tmp_path)) == own
    assert finite(wandb_curves(run)) == own

    assert query(tmp_path, "select name, status from runs") == [("first", "FINISHED")]
    assert query(tmp_path, "select value from tags where key = 'changed.total_timesteps'") == [
        (str(end),)
    ]
    assert ("algo.name", "a2c") in query(tmp_path, "select key, value from params")
    assert {"model.zip", f"{end - 100}.mp4", f"{end}.mp4"} <= {
        p.name for p in tmp_path.glob("mlartifacts/**/*")
    }
    records = list(wandb_records(run))
    assert (records[1].run.display_name, list(records[1].run.tags)) == ("first", ["paper"])
    assert "model.zip" in [
        entry.path for item in records for entry in item.artifact.manifest.contents
    ]
    assert f"videos/{end}.mp4" in [file.path for item in records for file in item.files.files]


def test_a_sweep_is_sent_afterwards_as_one_group_and_only_once(start, tmp_path):
    start("train", "-m", *QUICK, *SHORT, "seed=0,1", "hydra.sweep.dir=study").wait()
    assert "Add logger=" in start("sync", "study").wait(2).stderr
    namesake = tmp_path / "other" / "study"
    start("train", "-m", *QUICK, *SHORT, "seed=2", f"hydra.sweep.dir={namesake}").wait()
    start("sync", "study", namesake, "logger=[mlflow,wandb]").wait()
    once = mlflow_curves(tmp_path)
    models = list(tmp_path.glob("mlartifacts/**/model.zip"))
    uploaded = [path.stat().st_ctime_ns for path in models]
    start("sync", "study", "logger=mlflow").wait()
    assert mlflow_curves(tmp_path) == once != {}
    assert len(models) == 3 and [path.stat().st_ctime_ns for path in models] == uploaded
    parents = "select r.name, p.name, p.run_uuid from runs r, tags t, runs p"
    parents += " where t.run_uuid = r.run_uuid and t.key = 'mlflow.parentRunId'"
    parents += " and p.run_uuid = t.value order by p.start_time, r.name"
    names, sweeps, ids = zip(*query(tmp_path, parents), strict=True)
    assert (names, set(sweeps)) == (("study/0", "study/1", "study/0"), {"study"})
    assert ids[0] == ids[1] != ids[2]
    jobs = tmp_path / "study" / "0", tmp_path / "study" / "1", namesake / "0"
    groups = [wandb_run(job).run_group for job in jobs]
    assert groups[0] == groups[1] != groups[2] and groups[0].startswith("study-")


def test_a_moved_folder_stays_one_run_and_a_copy_becomes_another(train, start, run, tmp_path):
    moved, copy = tmp_path / "moved", tmp_path / "copy"
    train(*SHORT).wait()
    start("sync", run, "logger=[mlflow,wandb]").wait()
    first_ids = query(tmp_path, "select run_uuid from runs"), wandb_run(run).run_id
    shutil.copytree(run, copy, symlinks=True)
    run.rename(moved)
    start("resume", moved, "total_timesteps=100").wait()
    start("resume", copy, "total_timesteps=150").wait()
    start("sync", moved, copy, "logger=[mlflow,wandb]").wait()

    moved_ids = query(tmp_path, "select run_uuid from runs where name = 'moved'")
    assert (moved_ids, wandb_run(moved).run_id) == first_ids
    assert wandb_run(copy).run_id != wandb_run(moved).run_id
    assert query(tmp_path, "select name from runs order by name") == [("copy",), ("moved",)]
    for folder in moved, copy:
        own = finite(scalars(folder / "tensorboard"))
        assert finite(mlflow_curves(tmp_path, folder.name)) == finite(wandb_curves(folder)) == own


def test_wandb_offline_gives_each_run_a_whole_folder_even_after_an_error(
    train, start, run, tmp_path
):
    broken = tmp_path / "broken"
    train(*SHORT, into=broken).wait()
    (broken / "videos" / "5.mp4").mkdir(parents=True)
    train(*SHORT, "seed=1").wait()
    # As `wandb offline` leaves it.
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "settings").write_text("[default]\nmode = offline\nproject = lab\n")
    output = start("sync", broken, run, "logger=wandb", WANDB_MODE=None).wait(1)
    assert "broken was not sent" in output.stderr and "run/trackers/wandb/offline-" in output.stdout

    assert (wandb_run(run).display_name, wandb_run(run).project) == ("run", "lab")
    assert finite(wandb_curves(run)) == finite(scalars(run / "tensorboard"))
    times = {row["_step"]: row["_timestamp"] for row in wandb_rows(run)}
    assert times == {point.step: point.time for point in read_points(RunFolder(run))}
    (folder,) = run.glob("trackers/wandb/offline-run-*")
    model = folder / "files" / "model.zip"
    assert not model.is_symlink() and model.read_bytes() == (run / "model.zip").read_bytes()
    entries = [entry for item in wandb_records(run) for entry in item.artifact.manifest.contents]
    assert str(model) in [entry.local_path for entry in entries]


def test_no_tracker_gets_the_secrets_that_an_older_run_has_written_out(train, start, run, tmp_path):
    train(*SHORT).wait()
    older, word = record(run), "env.kwargs.password=hunter2"
    older["config"]["env"]["kwargs"]["password"] = "hunter2"
    older |= {"command": f"{older['command']} {word}", "overrides": [*older["overrides"], word]}
    (run / "run.json").write_text(json.dumps(older))
    uri = "logger.mlflow.tracking_uri='sqlite:///mlflow.db?password=hunter2'"
    output = start("sync", run, "logger=[mlflow,wandb]", uri).wait()
    sent = contents(tmp_path)
    assert len([path for path in sent if path.name == "run.json"]) >= 4
    assert [path for path, data in sent.items() if b"hunter2" in data] == [run / "run.json"]
    assert "hunter2" not in output.stdout + output.stderr


def test_each_run_of_a_search_has_its_own_name_and_all_its_evaluations(start, tmp_path):
    space = "tune.space=[]", "env.kwargs.length=int(interval(11,99))", "tune.trials=2"
    keys = "tune.rungs=2", "tune.finalists=1", "tune.seeds=1", "eval.episodes=1", "parallel=1"
    keys += "recipe=sb3", "eval.every=600"  # only the rungs and the end
    start("tune", *SHORT, "total_timesteps=60", *space, *keys, "hydra.sweep.dir=study").wait()
    start("sync", "study", "logger=[mlflow,wandb]").wait()
    (paused,) = (job for job in "01" if record(tmp_path / "study" / job)["state"] == "paused")
    best = str(1 - int(paused))
    steps = "select name, step from runs natural join metrics where key = 'eval/mean_reward'"
    expected = [(f"study/{paused}", 30), (f"study/{best}", 30), (f"study/{best}", 60)]
    expected += [(f"study/seeds/{best}/1", 60), ("study/seeds/defaults/1", 60)]
    assert sorted(query(tmp_path, steps)) == sorted(expected)
    run = tmp_path / "study" / paused
    assert finite(wandb_curves(run)) == finite(scalars(run / "tensorboard"))

    start("resume", run).wait()
    start("sync", run, "logger=mlflow").wait()
    assert sorted(query(tmp_path, steps)) == sorted([*expected, (f"study/{paused}", 60)])


def test_a_tracker_that_hangs_or_is_not_logged_in_costs_a_warning(train, run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        uri = f"logger.mlflow.tracking_uri={address}"
        keys = "logger=[wandb,mlflow]", uri, "logger.mlflow.timeout=3", "logger.wandb.timeout=150"
        output = train(*SHORT, *keys, WANDB_MODE="online", WANDB_BASE_URL=address).wait().stderr
    assert record(run)["state"] == "finished" and "Traceback" not in output
    assert "warning: wandb: " in output and "login" in output
    assert (
        "mlflow did not answer in time, and lacks part of this run. Send it with: rlx sync run"
        in output
    )
