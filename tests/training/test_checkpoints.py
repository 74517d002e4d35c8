import os
import shutil
import signal
import subprocess

import pytest
from commands import (
    advice,
    all_rows,
    assert_same_run,
    checkpoint_steps,
    contents,
    has_episodes,
    record,
    rows,
    scalars,
    toy,
)

from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.folder import RunFolder

A2C = "algo=a2c", "total_timesteps=4000", "checkpoint.every=1000"


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_byte(folder / "state.0.pt"),
        lambda folder: os.truncate(folder / "model.zip", 100),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
    ids=["flipped", "truncated", "missing"],
)
@pytest.mark.long
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, start, run, tmp_path, damage):
    train(*A2C, "total_timesteps=5000", into=tmp_path / "reference").wait()
    train(*A2C).wait()
    assert checkpoint_steps(run) == [2000, 3000, 4000]
    later = {name: [row for row in found if row[2] > 3000] for name, found in rows(run).items()}
    damage(run / "checkpoints/4000")

    command = start("resume", run, "total_timesteps=5000").wait()
    assert "warning: Checkpoint 4000 is damaged" in command.stderr
    assert_same_run(run, tmp_path / "reference")
    aside = (run / "set-aside/1/monitor/0.0.csv").read_text().splitlines()
    assert [float(line.split(",")[3]) for line in aside] == [
        s for *_, s in later["0.0.monitor.csv"]
    ]
    steps = [step for step, _ in scalars(run / "tensorboard")["rollout/ep_rew_mean"]]
    assert steps == sorted(set(steps))


def test_with_no_readable_checkpoint_nothing_starts_afresh(train, start, run):
    train(*A2C).wait()
    for model in run.glob("checkpoints/*/model.zip"):
        flip_a_byte(model)
    before = contents(run / "monitor"), contents(run / "checkpoints"), record(run)
    command = start("resume", run, "total_timesteps=5000").wait(1)
    assert "No checkpoint" in command.stderr
    assert "Traceback" not in command.stderr
    assert (contents(run / "monitor"), contents(run / "checkpoints"), record(run)) == before


def test_a_run_killed_before_its_first_checkpoint_starts_over(train, start, run):
    first = train(*toy(delay=0.002), "algo=a2c", "total_timesteps=500")
    first.until(lambda: has_episodes(run)).signal(signal.SIGKILL).wait(-9)
    logged = (run / "monitor/0.0.monitor.csv").read_text()
    assert "starts over" in start("resume", run).wait().stderr
    assert all_rows(run) == [(10, 10, step) for step in range(10, 501, 10)]
    assert (run / "set-aside/1/monitor/0.0.csv").read_text() == logged


def test_the_best_policy_outlives_the_last_few(train, start, run):
    overrides = *toy("Fading"), "algo=a2c", "total_timesteps=600", "hardware.vec=inline"
    saving = "checkpoint.every=50", "checkpoint.keep=2"
    train(*overrides, *saving, "eval.episodes=1", "eval.every=100").wait()
    assert checkpoint_steps(run) == [300, 550, 600]
    assert "at 300 steps" in start("eval", run, "checkpoint=best").wait().stdout


@pytest.mark.long
def test_checkpoints_share_one_copy_of_the_replay_buffer(train, run):
    overrides = "env=breakout", "algo=dqn", "algo.buffer_size=1000", "total_timesteps=2500"
    train(*overrides, "checkpoint.every=100").wait()
    assert checkpoint_steps(run) == [2300, 2400, 2500]
    on_disk = sum(path.stat().st_size for path in run.glob("replay/*"))
    assert 1000 * 84 * 84 < on_disk < 1.5 * 1000 * 84 * 84


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.long
def test_a_full_disk_leaves_a_run_that_resumes_exactly(train, start, small_disk, tmp_path):
    run, overrides = small_disk / "run", ("algo=a2c", "total_timesteps=80000")
    train(*overrides, into=tmp_path / "reference").wait()
    command = train(*overrides, "checkpoint.every=4000", into=run).until(
        lambda: checkpoint_steps(run)
    )
    while command.code is None:
        subprocess.run(f"cat /dev/zero >> {small_disk}/filler", shell=True, capture_output=True)

    command.wait(1)
    assert "disk is full" in command.stderr
    assert "Traceback" not in command.stderr
    assert "rlx resume" in command.stdout
    assert list_checkpoints(RunFolder(run))[-1].damage(with_replay=True) is None
    assert all(path.read_bytes().endswith(b"\n") for path in run.glob("monitor/*.csv"))
    (small_disk / "filler").unlink()
    start("resume", run).wait()
    assert_same_run(run, tmp_path / "reference")


@pytest.mark.long
def test_a_checkpoint_is_never_taken_for_a_run(train, start, run, tmp_path):
    train(*A2C, "total_timesteps=2000").wait()
    checkpoint, copy = run / "checkpoints/1000", tmp_path / "copy"
    shutil.copytree(checkpoint, copy)
    before = contents(tmp_path)
    for path in checkpoint, checkpoint.parent:
        assert (
            f"Name the run: {run}" in start("resume", path, "total_timesteps=3000").wait(2).stderr
        )
        assert f"Name the run: {run}" in start("status", path).wait(2).stderr
    assert "is a checkpoint" in start("resume", copy, "total_timesteps=3000").wait(2).stderr
    for inside in checkpoint, run / "checkpoints/9000", run / "replay/new":
        assert "lies inside the run" in train(*A2C, into=inside).wait(2).stderr
    for path in checkpoint, copy:
        assert "at 1,000 steps" in start("eval", path, "episodes=1").wait().stdout
    assert contents(tmp_path) == before

    (run / "run.json").unlink()
    _, row, problem = start("status", tmp_path).wait().stdout.splitlines()
    assert row.split()[:2] == ["run", "unreadable"]
    said = start(*advice(problem), "total_timesteps=3000").wait().stderr
    assert "run.json was missing. It is restored" in said
    assert "Resuming from the checkpoint at 2,000 steps" in said


def test_runs_may_lie_in_a_folder_named_checkpoints(train, start, tmp_path):
    train("algo=a2c", "total_timesteps=40", into=tmp_path / "checkpoints/0").wait()
    start("resume", "checkpoints/0", "total_timesteps=80").wait()
    assert record(tmp_path / "checkpoints/0")["timesteps"] == 80


def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(train, start, run):
    train(*A2C, "total_timesteps=1000").wait()
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "checkpoints are gone" in start("resume", run, "total_timesteps=2000").wait(2).stderr
    assert contents(run) == before


@pytest.mark.parametrize(
    "lose", [shutil.rmtree, lambda folder: flip_a_byte(folder / "model.zip")], ids=["gone", "bad"]
)
def test_a_policy_that_no_checkpoint_holds_is_set_aside(train, start, run, lose):
    train(*A2C, "total_timesteps=2000", "normalize.obs=true").wait()
    trained = {name: (run / name).read_bytes() for name in ("model.zip", "vecnormalize.pkl")}
    lose(run / "checkpoints/2000")
    start("resume", run, "total_timesteps=2200").wait()
    assert {name: (run / "set-aside/1" / name).read_bytes() for name in trained} == trained
