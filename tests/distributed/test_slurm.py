import os
import re
import signal
import subprocess
import time

import pytest
from commands import (
    QUICK,
    TESTS,
    all_rows,
    has_episodes,
    has_saved_past,
    record,
    rows,
    toy,
    wait_for,
)

# Never a user's real cluster, where a test would spend their allocation.
needs_slurm = pytest.mark.skipif(
    "RLX_TEST_SLURM" not in os.environ, reason="needs the SLURM that .ci/with-slurm starts"
)


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def is_pending(job):
    return slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING"


def skip_the_wait_after_requeueing(job):
    wait_for(lambda: is_pending(job), 90)
    # SLURM may put the job back to wait, or hold it, if it starts again too soon.
    for _ in range(30):
        time.sleep(2)
        if not is_pending(job):
            return
        slurm("scontrol", "release", job)
        slurm("scontrol", "update", f"jobid={job}", "StartTime=now")
    pytest.fail(slurm("scontrol", "show", "job", job))


def test_a_dry_run_prints_the_script_and_leaves_nothing(start, tmp_path):
    keys = (
        "nodes=5",
        "threads=12",
        "partition=cpu",
        "account=a b",
        "time=1-02:30:00",
        "dry_run=true",
    )
    overrides = "algo=ba3c", "hardware=slurm", "hardware.sbatch.mem=8G"
    script = start("train", *overrides, *(f"hardware.{key}" for key in keys), PATH="").wait().stdout
    options = "nodes=5", "cpus-per-task=12", "partition=cpu", "account='a b'", "time=1590", "mem=8G"
    assert {f"#SBATCH --{option}" for option in (*options, "requeue")} <= set(script.splitlines())
    assert "needs sbatch" in start("train", "hardware=slurm", PATH="").wait(2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.cluster
@needs_slurm
def test_a_job_that_slurm_refuses_leaves_nothing(start, tmp_path):
    command = start("train", "hardware=slurm", "hardware.partition=nowhere").wait(2)
    assert "invalid partition" in command.stderr.lower()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.cluster
@needs_slurm
def test_a_job_goes_on_in_its_folder_after_its_time_limit_and_after_preemption(train, start, run):
    overrides = *toy(delay=0.01), "algo=a2c", "total_timesteps=1200", "checkpoint.every=100"
    submitted = train(
        *overrides, "hardware=slurm", "hardware.ranks=2", PYTHONPATH=str(TESTS)
    ).wait()
    job = re.search(r"job (\d+)", submitted.stdout)[1]

    wait_for(lambda: has_episodes(run), 120)
    slurm("scancel", "--signal=USR2", job)  # what SLURM sends ahead of the time limit
    wait_for(lambda: is_pending(job), 90)
    stopped_at = record(run)["timesteps"]
    assert "queued" in start("status", run).wait().stdout
    assert f"SLURM job {job} has this run" in start("resume", run).wait(2).stderr
    skip_the_wait_after_requeueing(job)
    wait_for(lambda: has_saved_past(run, stopped_at), 120)
    slurm("scontrol", "requeue", job)  # what pre-emption does
    skip_the_wait_after_requeueing(job)
    wait_for(lambda: record(run)["state"] == "finished", 120)

    expected = [(10, 10, step) for step in range(20, 1201, 20)]
    assert rows(run) == {"0.0.monitor.csv": expected, "1.0.monitor.csv": expected}
    assert [each["kind"] for each in record(run)["incidents"]] == ["resume", "resume"]


@pytest.mark.cluster
@needs_slurm
def test_a_sweep_runs_as_an_array_with_workers_inside(start, tmp_path):
    overrides = *toy(), "algo=a2c", "total_timesteps=50", "hardware.vec=process", "seed=0,1"
    launcher = "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep"
    start("train", "-m", *QUICK, *overrides, *launcher, PYTHONPATH=str(TESTS)).wait()
    assert [len(all_rows(tmp_path / f"sweep/{job}")) for job in (0, 1)] == [5, 5]


@pytest.mark.cluster
@needs_slurm
def test_a_search_runs_as_jobs_and_takes_them_up_again_after_a_stop(start, tmp_path):
    search = tmp_path / "search"
    words = *toy(delay=0.02), "algo=a2c", "total_timesteps=300", "eval.episodes=1", "hardware=slurm"
    space = "tune.space=[]", "env.kwargs.length=range(5,9)", "tune.trials=2", "tune.rungs=2"
    keys = "tune.finalists=1", "tune.seeds=0", f"hydra.sweep.dir={search}"
    command = start("tune", *words, *space, *keys, PYTHONPATH=str(TESTS))
    command.until(lambda: has_episodes(search / "0"), 150).signal(signal.SIGINT).wait(130)
    job = record(search / "0")["slurm_job"]
    command = start("resume", search, PYTHONPATH=str(TESTS)).wait(seconds=300)
    runs = [record(search / trial) for trial in "01"]
    runs.sort(key=lambda run: run["state"])
    assert [(run["state"], run["timesteps"]) for run in runs] == [
        ("finished", 300),
        ("paused", 100),
    ]
    assert [len(run["incidents"]) for run in runs] == [1, 0]
    assert runs[0]["evaluation"] >= runs[1]["evaluation"] and runs[0]["slurm_job"] != job
