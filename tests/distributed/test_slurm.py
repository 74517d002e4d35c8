"""Runs, sweeps and searches on a real SLURM of two nodes."""

import os
import re
import resource
import signal
import subprocess
import time

import psutil
import pytest
from commands import (
    QUICK,
    TESTS,
    Command,
    all_rows,
    has_episodes,
    has_saved_past,
    heartbeats,
    record,
    rows,
    stand_in_gpus,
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


def environment_of_job(run):
    """The variables of the process that trains a run. Both nodes share this machine's processes."""
    wait_for(lambda: has_episodes(run) and heartbeats(run), 150)
    return psutil.Process(heartbeats(run)[0].pid).environ()


@pytest.mark.cluster
@needs_slurm
def test_a_job_that_slurm_refuses_leaves_nothing(start, tmp_path):
    command = start("train", "hardware=slurm", "hardware.partition=nowhere").wait(2)
    assert "invalid partition" in command.stderr.lower()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.cluster
@needs_slurm
def test_a_job_checks_its_own_memory_and_logs_to_a_folder_with_a_percent_sign(tmp_path):
    run = tmp_path / "50%trial 5%j %x"
    keys = "algo=dqn", "algo.buffer_size=1e9", "hardware=slurm", f"hydra.run.dir='{run}'"
    # The job inherits the limit.
    Command(["train", *keys], tmp_path, limits={resource.RLIMIT_AS: 8 << 30}).wait()
    job = record(run)["slurm_job"]
    wait_for(lambda: not slurm("squeue", "-h", "-j", job), 120)
    output = (run / "slurm" / f"{job}_0_log.out").read_text()
    assert "Lower algo.buffer_size" in output and "hardware.sbatch.mem" in output
    assert record(run)["state"] == "failed"


@pytest.mark.cluster
@needs_slurm
def test_a_job_continues_in_its_folder_after_its_time_limit_and_after_preemption(train, start, run):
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
    assert [incident["kind"] for incident in record(run)["incidents"]] == ["resume", "resume"]


@pytest.mark.cluster
@needs_slurm
def test_a_sweep_runs_as_an_array_with_workers_inside(start, tmp_path):
    overrides = *toy(), "algo=a2c", "total_timesteps=50", "hardware.vec=process", "seed=0,1"
    launcher = "hydra/launcher=submitit_slurm", "hydra.sweep.dir=5%trial"
    start("train", "-m", *QUICK, *overrides, *launcher, PYTHONPATH=str(TESTS)).wait()
    assert [len(all_rows(tmp_path / f"5%trial/{job}")) for job in (0, 1)] == [5, 5]


@pytest.mark.cluster
@needs_slurm
def test_a_search_runs_as_jobs_and_resumes_them_after_a_stop(start, tmp_path):
    search = tmp_path / "search"
    words = *toy(delay=0.02), "algo=a2c", "total_timesteps=300", "eval.episodes=1", "hardware=slurm"
    space = "tune.space=[]", "env.kwargs.length=range(5,9)", "tune.trials=2", "tune.rungs=2"
    keys = "recipe=sb3", "tune.finalists=1", "tune.seeds=0", f"hydra.sweep.dir={search}"
    command = start("tune", *words, *space, *keys, PYTHONPATH=str(TESTS))
    command.until(lambda: has_episodes(search / "0"), 150).signal(signal.SIGINT).wait(130)
    job = record(search / "0")["slurm_job"]
    command = start("resume", search, PYTHONPATH=str(TESTS)).wait(seconds=300)
    runs = [record(search / trial) for trial in "01"]
    runs.sort(key=lambda run: run["state"])
    assert [(run["state"], run["timesteps"]) for run in runs] == [
        ("finished", 300),
        ("paused", 150),
    ]
    assert [len(run["incidents"]) for run in runs] == [1, 0]
    assert runs[0]["evaluation"] >= runs[1]["evaluation"] and runs[0]["slurm_job"] != job


@pytest.mark.cluster
@needs_slurm
def test_a_search_that_is_out_of_time_leaves_no_job_behind(start, tmp_path):
    words = *toy(), "algo=a2c", "total_timesteps=300", "hardware=slurm", "tune.minutes=0.5"
    waiting = "hardware.sbatch.begin=now+1hour", "parallel=1", f"hydra.sweep.dir={tmp_path / 's'}"
    command = start("tune", *words, *waiting, PYTHONPATH=str(TESTS)).wait(1)
    assert "No trial reached its end in time" in command.stderr
    job = record(tmp_path / "s/0")["slurm_job"]
    assert slurm("squeue", "-h", "-j", job, "--states=all", "-o", "%T") == "CANCELLED"


@pytest.mark.cluster
@needs_slurm
def test_a_job_over_two_nodes_trains_and_is_requeued_as_one(train, run):
    overrides = *toy(delay=0.01), "algo=a2c", "total_timesteps=1200", "checkpoint.every=100"
    train(*overrides, "hardware=slurm", "hardware.nodes=2", PYTHONPATH=str(TESTS)).wait()
    job = record(run)["slurm_job"]
    wait_for(lambda: has_saved_past(run, 0), 120)
    assert [heartbeat.host for heartbeat in heartbeats(run).values()] == ["node1", "node2"]
    slurm("scancel", "--signal=USR2", job)
    skip_the_wait_after_requeueing(job)
    wait_for(lambda: record(run)["state"] == "finished", 120)

    expected = [(10, 10, step) for step in range(20, 1201, 20)]
    assert rows(run) == {"0.0.monitor.csv": expected, "1.0.monitor.csv": expected}
    assert [incident["kind"] for incident in record(run)["incidents"]] == ["resume"]


@pytest.mark.cluster
@needs_slurm
@pytest.mark.parametrize("event", ["pre-emption", "time limit"])
def test_a_sweep_waits_for_an_array_job_that_is_requeued(start, tmp_path, event):
    overrides = *toy(delay=0.02), "algo=a2c", "total_timesteps=400", "hydra.sweep.dir=sweep"
    launcher = "hydra/launcher=submitit_slurm", "hydra.launcher.max_num_timeout=1"
    command = start("train", "-m", *QUICK, *overrides, "seed=0,1", *launcher, PYTHONPATH=str(TESTS))
    run = tmp_path / "sweep/1"
    command.until(lambda: has_episodes(run), 150)
    job = record(run)["slurm_job"]
    slurm(*(["scontrol", "requeue"] if event == "pre-emption" else ["scancel", "-sUSR2"]), job)
    wait_for(lambda: is_pending(job) and record(tmp_path / "sweep/0")["state"] == "finished", 90)
    assert "queued" in start("status", run).wait().stdout
    assert command.code is None
    skip_the_wait_after_requeueing(job)
    command.wait()
    assert all_rows(run) == [(10, 10, step) for step in range(10, 401, 10)]
    assert [incident["kind"] for incident in record(run)["incidents"]] == ["resume"]


@pytest.mark.cluster
@needs_slurm
@pytest.mark.parametrize("way", ["hardware=slurm", "hydra/launcher=submitit_slurm"])
def test_a_job_gets_its_gpu_its_cores_and_a_clean_environment(start, tmp_path, way):
    """From a login node that has no GPU and one core, inside an allocation of its own."""
    login = {"CUDA_VISIBLE_DEVICES": "", "RLX_CORES": "1", "SLURM_MEM_PER_CPU": "9999999"}
    overrides = *toy(delay=0.02), "algo=a2c", "total_timesteps=200", "eval.episodes=0", "parallel=2"
    requests = way, "hardware.gpus=a100", "hardware.threads=3", "hydra.sweep.dir=sweep"
    command = start("train", "-m", *overrides, *requests, "seed=0,1", **stand_in_gpus(2, **login))
    runs = [tmp_path / "sweep" / job for job in "01"]
    variables = environment_of_job(runs[0])
    step = slurm("scontrol", "show", "step", f"{variables['SLURM_JOB_ID']}.0")
    command.wait()
    wait_for(lambda: all(record(run)["state"] == "finished" for run in runs), 150)

    assert "CPUs=3" in step and "NodeList=node2" in step
    assert variables["SRUN_CPUS_PER_TASK"] == "3"  # what srun binds a task by
    assert variables["CUDA_VISIBLE_DEVICES"] in ("0", "1")
    leaked = {"RLX_CORES", "RLX_SLOT", "GOMP_SPINCOUNT", "SLURM_MEM_PER_CPU"} & variables.keys()
    assert not leaked
    assert [heartbeats(run)[0].device for run in runs] == ["cuda:0 (Stand-in)"] * 2


@pytest.mark.cluster
@needs_slurm
@pytest.mark.parametrize(
    "requests",
    [
        "hardware.gpus=a100:2 hardware.ranks=2",
        "hardware.device=cuda hardware.sbatch.gres=gpu:a100:1 hardware.sbatch.exclusive=false",
        "hardware.gpus=1 hardware.sbatch.gpus-per-node=a100:1 hardware.sbatch.cpus-per-gpu=2",
    ],
)
def test_slurm_accepts_each_way_to_ask_for_gpus(train, run, requests):
    keys = *toy(), "algo=a2c", "hardware=slurm", "hardware.sbatch.hold=true", *requests.split()
    train(*keys, SBATCH_PARTITION="nowhere", PYTHONPATH=str(TESTS)).wait(2)
    train(*keys, "hardware.partition=test", SBATCH_PARTITION="nowhere").wait()
    job = record(run)["slurm_job"]
    shown = slurm("scontrol", "show", "job", job)
    slurm("scancel", job)
    assert re.search(r"TresPerNode=\S*gpu:a100:\d$", shown, re.MULTILINE)
