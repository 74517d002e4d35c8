"""Each file of a run and of a sweep is damaged in turn. No command fails on it, or loses more."""

import contextlib
import importlib
import io
import json
import logging
import random
import shutil
import zipfile

import pytest
from commands import (
    QUICK,
    Command,
    advice,
    all_rows,
    assert_same_run,
    checkpoint_steps,
    contents,
    record,
    rows,
    scalars,
    toy,
)

from rlx.cli.main import main

DQN = *toy("Levels"), "algo=dqn", "n_envs=2", "algo.buffer_size=100", "algo.learning_starts=20"
DQN += "normalize.obs=true", "env.wrappers=[NormalizeReward]", "hardware.vec=inline"
DQN += "checkpoint.every=200", "checkpoint.keep=2", "eval.every=200", "eval.episodes=1"
DQN += "algo.exploration_fraction=1e-9", "algo.policy_kwargs.net_arch=[8]"
KINDS = "missing", "empty", "cut short"
# Nothing is lost with these, and no command needs them.
INERT = ".lock", ".log", ".yaml", ".png", "ranks/0.json", "incidents.jsonl"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for name, steps in ("run", 400), ("longer", 480):
        keys = f"total_timesteps={steps}", f"hydra.run.dir={name}"
        Command(["train", *QUICK, *DQN, *keys], folder).wait()
    return folder


@pytest.fixture(scope="module")
def original_sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    keys = "total_timesteps=400", "seed=0,1", "hydra.sweep.dir=sweep"
    Command(["train", "-m", *QUICK, *DQN, *keys], folder).wait()
    return folder / "sweep"


@pytest.fixture
def copy(originals, run):
    return shutil.copytree(originals / "run", run)


def files_in(folder):
    found = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return [path.relative_to(folder) for path in found]


def damage(path, kind, seed):
    if kind == "missing":
        path.unlink()
    else:
        data = path.read_bytes()
        size = random.Random(seed).randrange(max(len(data) - 2, 1)) if kind == "cut short" else 0
        path.write_bytes(data[:size])


def read_only_commands(folder):
    """What status, plot and report say. An exception in any of them fails the test."""
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        for command in ["status"], ["plot", "terminal=true", "eval=true"], ["report"]:
            assert main([command[0], str(folder), *command[1:]]) == 0, said.getvalue()
    logging.getLogger("rlx").handlers.clear()
    return said.getvalue()


def policies(folder):
    return {path.read_bytes() for path in folder.rglob("model.zip*") if zipfile.is_zipfile(path)}


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_survives_damage_to_any_one_file(start, originals, tmp_path, kind):
    for number, name in enumerate(files_in(originals / "run")):
        run = shutil.copytree(originals / "run", tmp_path / str(number))
        damage(run / name, kind, seed=number)
        latest = (originals / "run/model.zip").read_bytes()
        said = read_only_commands(run)
        if str(name) in ("run.json", "evaluations.csv") or name.match("*.monitor.csv"):
            assert "warning" in said, name

        command = start("resume", run, "total_timesteps=480", "checkpoint.keep=9")
        command._process.join()
        assert "Traceback" not in command.stderr, name
        assert latest in policies(run), name
        if command.code != 0:
            assert name.parent.name == "replay", command.stderr
            start(*advice(command.stderr), f"hydra.run.dir={number}-again").wait()
            continue
        is_needed = name.parent.name in ("400", "monitor", "tensorboard") or len(name.parts) == 1
        is_replaced = len(name.parts) == 1 and name.suffix in (".zip", ".pkl")
        is_spare = str(name) == "checkpoints/400/run.json"
        if is_needed and not (str(name).endswith(INERT) or is_replaced or is_spare):
            assert name.name in command.stderr, command.stderr
        assert record(run)["state"] == "finished"
        assert len((run / "evaluations.csv").read_text().splitlines()) == 1 + 3, name
        if name.match("*.monitor.csv"):
            assert "part of its logs is lost" in read_only_commands(run)
            assert set(all_rows(run)) < set(all_rows(originals / "longer"))
        else:
            assert_same_run(run, originals / "longer")


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_a_sweep_survives_damage_to_any_one_file(start, original_sweep, tmp_path, kind):
    names = [name for name in files_in(original_sweep) if name.parts[0] != "1"]
    for number, name in enumerate(names):
        sweep = shutil.copytree(original_sweep, tmp_path / str(number))
        damage(sweep / name, kind, seed=number)
        trained, other = policies(sweep), contents(sweep / "1")
        assert "finished" in read_only_commands(sweep)

        command = start("resume", sweep).wait()
        assert "Traceback" not in command.stderr
        if not (str(name).endswith(INERT) or name.match("200/*") or name.match("400/run.json")):
            assert name.name in command.stderr or name.parent.name == "replay", name
        assert [record(sweep / job)["state"] for job in "01"] == ["finished"] * 2
        assert zipfile.is_zipfile(sweep / "0/model.zip")
        assert policies(sweep) == trained
        assert contents(sweep / "1") == other


@pytest.mark.long
def test_a_job_that_cannot_go_on_stops_no_other(start, original_sweep, tmp_path):
    sweep = shutil.copytree(original_sweep, tmp_path / "sweep")
    shutil.rmtree(sweep / "0/checkpoints")
    (sweep / "0/run.json").unlink()
    trained = (sweep / "0/model.zip").read_bytes()
    said = start("resume", sweep, "total_timesteps=408").wait(1).stderr
    assert "its checkpoints are gone" in said
    assert (sweep / "0/model.zip").read_bytes() == trained
    assert record(sweep / "1")["timesteps"] == 408


@pytest.mark.long
def test_a_job_that_was_once_on_slurm_fails_the_sweep_here(start, original_sweep, tmp_path):
    sweep = shutil.copytree(original_sweep, tmp_path / "sweep")
    saved = record(sweep / "0") | {"slurm_job": "1234567", "state": "interrupted"}
    saved["config"]["env"]["id"] = "gone:Gone-v0"
    (sweep / "0/run.json").write_text(json.dumps(saved))
    assert "Continue with" in start("resume", sweep, "hardware=cpu").wait(1).stdout


def test_a_new_sweep_never_takes_over_the_runs_of_an_old_one(start, copy, tmp_path):
    shutil.copytree(copy, tmp_path / "old/0")
    said = start("train", "-m", "seed=0,1", "hydra.sweep.dir=old").wait(2).stderr
    assert "holds a run already" in said


def test_a_deleted_monitor_file_is_named_and_flagged(start, copy):
    (copy / "monitor/0.1.monitor.csv").unlink()
    assert "so a file was deleted or cut" in read_only_commands(copy)
    assert (
        "0.1.monitor.csv is missing" in start("resume", copy, "total_timesteps=440").wait().stderr
    )
    assert "missing" not in start("resume", copy, "total_timesteps=480").wait().stderr
    report = json.loads(start("report", copy, "format=json").wait().stdout)
    assert "damaged" in report["environments"][0]["groups"][0]["runs"][0]["flags"]


def test_a_log_that_a_spreadsheet_saved_resumes_like_a_clean_one(start, copy, originals):
    log = copy / "monitor/0.0.monitor.csv"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n"))
    assert "warning" not in start("resume", copy, "total_timesteps=480").wait().stderr
    assert rows(copy) == rows(originals / "longer")


def test_a_header_that_was_cut_does_not_fail_the_run(start, copy):
    log = copy / "monitor/0.0.monitor.csv"
    log.write_bytes(log.read_bytes()[:30])
    assert "set aside" in start("resume", copy, "total_timesteps=480").wait().stderr
    assert min(step for _, _, step in rows(copy)[log.name]) > 400


@pytest.mark.parametrize("part", ["empty", "whole"])
def test_a_staged_checkpoint_is_committed_or_set_aside_and_never_deleted(start, copy, part):
    staged = (copy / "checkpoints/400").rename(copy / "checkpoints/.partial-400")
    manifest = (staged / "manifest.json").read_text()
    (staged / "part.0.json").write_text(manifest if part == "whole" else "")
    (copy / "model.zip").unlink()
    trained = policies(staged)
    said = start("resume", copy, "total_timesteps=408", "checkpoint.every=0").wait().stderr
    assert f"Resuming from the checkpoint at {400 if part == 'whole' else 200} steps" in said
    assert trained <= policies(copy)


@pytest.mark.long
def test_the_best_checkpoint_outlives_the_loss_of_its_evaluation(train, start, run):
    keys = "eval.episodes=1", "eval.every=100", "checkpoint.every=100", "checkpoint.keep=1"
    train(*toy("Fading"), "algo=a2c", *keys, "total_timesteps=500", "hardware.vec=inline").wait()
    (run / "evaluations.csv").unlink()
    assert '"step": 300' in start("eval", run, "checkpoint=best", "json=true").wait().stdout
    start("resume", run, "total_timesteps=600").wait()
    assert checkpoint_steps(run) == [300, 600]


def test_no_output_replaces_a_file_of_a_run(start, copy, tmp_path):
    shutil.copy(copy / "model.zip", tmp_path / "mine.zip")
    before = contents(tmp_path)
    for command, key, name in [
        ("plot", "csv", "run/model.zip"),
        ("plot", "csv", "run/evaluations.csv"),
        ("plot", "csv", "mine.zip"),
        ("report", "out", "run/checkpoints/400/manifest.json"),
    ]:
        assert "Choose another name" in start(command, copy, f"{key}={name}").wait(2).stderr
    assert contents(tmp_path) == before


def test_a_folder_whose_files_a_run_would_prune_is_refused(train, run):
    (run / "replay").mkdir(parents=True)
    (run / "replay/demonstrations.pkl").touch()
    assert "replay is not empty" in train("algo=a2c", "total_timesteps=5").wait(2).stderr


@pytest.mark.parametrize("loader", ["event_accumulator", "plugin_event_accumulator"])
@pytest.mark.long
def test_a_tensorboard_that_is_left_open_drops_what_a_resume_rewinds(start, copy, loader):
    module = importlib.import_module(f"tensorboard.backend.event_processing.{loader}")
    events = module.EventAccumulator(str(copy / "tensorboard")).Reload()
    (copy / "checkpoints/400/state.0.pt").unlink()
    start("resume", copy, "total_timesteps=480").wait()
    read = events.Reload().Scalars if loader == "event_accumulator" else events.Reload().Tensors
    assert [event.step for event in read("eval/mean_reward")] == [200, 400, 480]
    assert [step for step, _ in scalars(copy / "tensorboard")["eval/mean_reward"]] == [
        200,
        400,
        480,
    ]
