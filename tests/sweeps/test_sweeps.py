import importlib.util
import re
import shlex
import signal
import sqlite3
import time

import pytest
from commands import QUICK, all_end, all_rows, assert_same_run, contents, has_episodes, record, toy

import rlx

JOBLIB = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"


@pytest.fixture
def sweep(tmp_path):
    return tmp_path / "sweep"


@pytest.mark.long
def test_a_failed_job_stops_no_other_and_a_job_equals_the_same_run_alone(start, train, run, sweep):
    overrides = *toy(at=25), "algo=a2c", "total_timesteps=100", "hardware.vec=inline"
    faults = "env.kwargs.fault=segfault,null"
    command = start("train", *QUICK, *overrides, "-m", faults, f"hydra.sweep.dir={sweep}").wait(1)
    assert command.stderr.index("Job 0 was killed by SIGSEGV") < command.stderr.index("Job 1:")
    assert re.search(r"sweep/0 +failed .*\nsweep/1 +finished +100 ", command.stdout)
    train(*overrides).wait()
    assert_same_run(sweep / "1", run)

    before = contents(sweep)
    assert "holds a run already" in start("train", "-m", f"hydra.sweep.dir={sweep}").wait(2).stderr
    assert contents(sweep) == before


@pytest.mark.long
def test_ctrl_c_saves_a_sweep_and_resume_finishes_only_what_is_left(start, sweep):
    overrides = *toy(delay=0.005), "algo=a2c", "total_timesteps=20,300,30"
    command = start("train", "-m", *QUICK, *overrides, f"hydra.sweep.dir={sweep}")
    command.until(lambda: has_episodes(sweep / "1")).signal_group(signal.SIGINT).wait(130)
    assert re.search(r"0 +finished .*\n.*1 +interrupted .*\n.*2 +not started", command.stdout)
    assert "Continue with: rlx resume sweep\n" in command.stdout
    assert "Traceback" not in command.stderr

    finished = contents(sweep / "0")
    start("resume", sweep).wait()
    assert contents(sweep / "0") == finished
    assert [len(all_rows(sweep / job)) for job in "012"] == [2, 30, 3]


@pytest.mark.long
def test_parallel_jobs_share_the_cores_run_workers_and_save_on_a_signal(start, sweep):
    overrides = *toy(delay=0.005), "algo=a2c", "n_envs=4", "hardware.vec=process", "seed=0,1,2"
    command = start("train", "-m", *JOBLIB, *overrides, f"hydra.sweep.dir={sweep}", RLX_CORES="2")
    command.until(lambda: has_episodes(sweep / "0") and has_episodes(sweep / "1"))
    children = command.descendants()
    command.signal(signal.SIGTERM).wait(143)
    assert "[job 1] Hardware: cpu, 1 thread; 4 environments, in 1 worker process." in command.stderr
    assert "Traceback" not in command.stderr
    assert all(record(sweep / job)["timesteps"] > 0 for job in "01")
    assert re.search(r"sweep/2 +not started", command.stdout)
    assert all_end(children)


@pytest.mark.skipif(not importlib.util.find_spec("optuna"), reason="needs [tune]")
@pytest.mark.long
def test_a_search_survives_a_restart_and_ends_with_the_best_command(start, tmp_path):
    search = "+search=ppo", "total_timesteps=500", "eval.episodes=2", "hydra.sweeper.n_trials=1"
    for _ in range(2):
        command = start("train", "-m", *search).wait()
    trials = {record(run)["evaluation"]: record(run) for run in tmp_path.glob("outputs/*/*/0")}
    with sqlite3.connect(tmp_path / "tuning.db") as study:
        assert study.execute("select count(*) from trials").fetchone() == (2,)

    pasted = shlex.split(command.stdout.splitlines()[-1])
    start(*pasted[1:], "hydra.run.dir=best").wait()
    assert record(tmp_path / "best")["evaluation"] == max(trials)
    start(*shlex.split(trials[min(trials)]["command"])[1:], "hydra.run.dir=worst").wait()
    assert record(tmp_path / "worst")["evaluation"] == min(trials)


@pytest.mark.long
def test_each_environment_of_a_sweep_gets_only_its_own_tuned_values(start, sweep):
    overrides = "algo=a2c", "total_timesteps=5", "env.id=CartPole-v1,Acrobot-v1"
    start("train", "-m", *QUICK, *overrides, f"hydra.sweep.dir={sweep}").wait()
    configs = [record(sweep / job)["config"] for job in "01"]
    found = [(each["env"]["name"], each["n_envs"]) for each in configs]
    assert found == [("cartpole", 8), ("Acrobot-v1", 1)]


@pytest.mark.long
@pytest.mark.parametrize("moment", ["starting", "training"])
def test_ctrl_c_ends_parallel_jobs_cleanly(start, sweep, moment):
    overrides = *toy(delay=0.005), "algo=a2c", "seed=0,1,2", f"hydra.sweep.dir={sweep}"
    command = start("train", "-m", *JOBLIB, *QUICK, *overrides)
    if moment == "starting":
        command.until(lambda: command.descendants("popen_loky"))
        time.sleep(0.2)
    else:
        command.until(lambda: has_episodes(sweep / "0") and has_episodes(sweep / "1"))
    children = command.descendants()
    command.signal_group(signal.SIGINT).wait(130)
    assert all_end(children)
    assert "Traceback" not in command.stderr
    assert "Warning" not in command.stderr


@pytest.mark.long
def test_seeds_join_a_sweep_and_each_job_records_its_own_command(start, sweep, run):
    overrides = *toy(), "algo=a2c", "total_timesteps=50", "name=it's #1", "seed=0"
    command = start("train", "-m", *QUICK, *overrides, f"hydra.sweep.dir={sweep}")
    command.until(lambda: command.descendants("rlx resume"))
    assert rlx.load(sweep / "0").state == "starting"
    command.wait()
    before = contents(sweep / "0")
    start("resume", sweep, "seed=0,7").wait()
    assert contents(sweep / "0") == before and not (sweep / "2").exists()
    assert record(sweep / "1")["config"] == record(sweep / "0")["config"] | {"seed": 7}

    start(*shlex.split(record(sweep / "1")["command"])[1:], f"hydra.run.dir={run}").wait()
    assert_same_run(run, sweep / "1")
    assert record(run)["config"]["name"] == "it's #1"
