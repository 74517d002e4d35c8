"""Closed streams, odd folders, old locales and file systems without locks."""

import os
import shlex
import subprocess
import sys

import pytest
from commands import QUICK, RLX, TESTS, Command, habit, record, wait_for

from rlx.runs.folder import RunFolder
from rlx.training.heartbeat import HeartbeatThread

SHORT = *QUICK, "algo=a2c", "n_envs=2", "total_timesteps=400"


def shell(line, folder, **variables):
    variables = os.environ | {"PYTHONPATH": str(TESTS)} | variables
    return subprocess.run(["bash", "-c", line], cwd=folder, env=variables, capture_output=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "redirection"),
    [("inline", "| head -1"), ("process", "2>&1 | head -1"), ("inline", ">&- 2>&- <&-")],
)
def test_an_environment_that_prints_to_nobody_trains(run, tmp_path, backend, redirection):
    words = "train", *habit("Chatty"), *SHORT, f"hardware.vec={backend}", f"hydra.run.dir={run}"
    shell(f"{shlex.join([*RLX, *words])} {redirection}", tmp_path)
    assert (record(run)["state"], record(run)["incidents"]) == ("finished", [])
    assert "a line" not in (run / "train.log").read_text()


@pytest.mark.parametrize("mode", [[], pytest.param(["-m"], marks=pytest.mark.long)], ids=str)
def test_a_working_folder_may_look_like_an_interpolation(tmp_path, mode):
    name = "a${x}b"
    (tmp_path / name).mkdir()
    Command(["train", *SHORT, *mode], tmp_path / name).wait()
    (found,) = (path.parent for path in (tmp_path / name).glob("outputs/**/monitor"))
    assert record(found)["state"] == "finished"
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_working_folder_that_hydra_cannot_read_is_named(tmp_path):
    (tmp_path / "a${b").mkdir()
    assert "Rename the folder" in Command(["train"], tmp_path / "a${b").wait(2).stderr


@pytest.mark.parametrize("variables", [{}, {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}])
def test_an_accent_is_shown_under_the_c_locale(tmp_path, variables):
    line = shlex.join([*RLX, "train", "env.name=café", "--cfg", "job"])
    shown = shell(line, tmp_path, LC_ALL="C", **variables)
    assert (shown.returncode, shown.stderr) == (0, b"")
    assert b"caf" in shown.stdout


def test_a_path_is_no_key(train, start, run):
    assert "hydra.run.dir=FOLDER" in start("train", "some/path").wait(2).stderr
    train(*SHORT).wait()
    assert "rlx resume run" in start("train", "run").wait(2).stderr


@pytest.mark.long
def test_a_file_system_without_locks_is_named_and_gets_no_folder(tmp_path):
    script = (
        "import errno, fcntl, os\n"
        "def flock(*arguments): raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))\n"
        "fcntl.flock = flock\n"
        "from rlx.cli.main import console; console()"
    )
    ended = shell(shlex.join([sys.executable, "-c", script, "train", *SHORT]), tmp_path)
    assert ended.returncode == 2
    assert b"cannot be locked (Function not implemented)" in ended.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_heartbeat_outlives_a_task_that_raises(tmp_path, monkeypatch):
    warnings, ticks = [], []
    monkeypatch.setattr("rlx.training.heartbeat.log.warning", lambda *a, **_: warnings.append(a))
    heartbeat = HeartbeatThread(RunFolder(tmp_path), 0, "now")
    heartbeat.each_tick(lambda: 1 / 0)
    heartbeat.each_tick(lambda: ticks.append(heartbeat.message.time))
    wait_for(lambda: len(set(ticks)) >= 3, 10)
    heartbeat.close()
    assert len(warnings) == 1
