"""Whole grid sweeps: failures, signals, resumes, Hydra's features and the progress line."""

import contextlib
import fcntl
import os
import pty
import re
import shlex
import signal
import struct
import subprocess
import termios

import pytest
from commands import (
    QUICK,
    RLX,
    TESTS,
    all_end,
    all_rows,
    assert_same_run,
    contents,
    has_episodes,
    record,
    toy,
)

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


@pytest.mark.long
def test_each_environment_of_a_sweep_gets_only_its_own_tuned_values(start, sweep):
    overrides = "algo=a2c", "total_timesteps=5", "env.id=CartPole-v1,Acrobot-v1"
    start("train", "-m", *QUICK, *overrides, f"hydra.sweep.dir={sweep}").wait()
    configs = [record(sweep / job)["config"] for job in "01"]
    found = [(config["env"]["name"], config["n_envs"]) for config in configs]
    assert found == [("cartpole", 8), ("Acrobot-v1", 16)]


@pytest.mark.long
@pytest.mark.parametrize("moment", ["starting", "training"])
def test_ctrl_c_ends_parallel_jobs_cleanly(start, sweep, moment):
    overrides = *toy(delay=0.005), "algo=a2c", "seed=0,1,2", f"hydra.sweep.dir={sweep}"
    command = start("train", "-m", "parallel=2", *QUICK, *overrides)
    if moment == "starting":
        command.until(lambda: (sweep / "1/.starting").exists())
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
    command.until(lambda: (sweep / "0/.starting").exists())
    assert rlx.load(sweep / "0").state == "starting"
    command.wait()
    before = contents(sweep / "0")
    start("resume", sweep, "seed=0,7").wait()
    assert contents(sweep / "0") == before and not (sweep / "2").exists()
    assert record(sweep / "1")["config"] == record(sweep / "0")["config"] | {"seed": 7}

    start(*shlex.split(record(sweep / "1")["command"])[1:], f"hydra.run.dir={run}").wait()
    assert_same_run(run, sweep / "1")
    assert record(run)["config"]["name"] == "it's #1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-m seed=range(40) algo.gamma=0.9,0.99,2", "Job 2 (seed=0 algo.gamma=2): algo.gamma=2 is"),
        ("-m algo.gamma=interval(0.9,1)", "is for rlx tune"),
        ("-m seed=0,1 parallel=0", "parallel=0 is not valid"),
        ("-m parallel=1,2", "all jobs share this key"),
        ("parallel=2", "parallel is for a sweep. Add -m."),
        ("tune.trials=2", "is for rlx tune"),
        (
            "-m algo=a2c,ppo seed=range(100) n_envs=1 algo.n_steps=8,1",
            "Job 201 (algo=ppo seed=0 n_envs=1 algo.n_steps=1): SB3 refuses",
        ),
    ],
)
@pytest.mark.long
def test_an_invalid_sweep_is_refused_before_it_starts(start, tmp_path, words, message):
    assert message in start("train", *words.split()).wait(2).stderr
    assert list(tmp_path.iterdir()) == []


USER_CODE = """
import os
from hydra.experimental.callback import Callback
from stable_baselines3.common.callbacks import BaseCallback

log, jobs = open(f"{os.getpid()}.txt", "w"), []

class NeverFlushes(BaseCallback):
    def _on_training_start(self):
        jobs.append(self)
        log.write(f"{len(jobs)} {os.environ.get('CARD')}")

    def _on_step(self):
        return True

class Listener(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        print("Heard", config.hydra.job.num, job_return.cfg.seed, job_return.return_value)
"""


@pytest.mark.long
def test_jobs_share_no_state_and_exit_as_python_does_even_if_their_server_dies(start, tmp_path):
    (tmp_path / "lab.py").write_text(USER_CODE)
    words = (
        *toy(delay=0.01),
        "algo=a2c",
        "total_timesteps=200",
        "callbacks.a._target_=lab.NeverFlushes",
    )
    command = start("train", "-m", *QUICK, *words, "seed=0,1,2", "hydra.sweep.dir=sweep")
    command.until(lambda: has_episodes(tmp_path / "sweep/1"))
    (server,) = (
        process for process in command.descendants("fork_server") if process.ppid() == command.pid
    )
    server.kill()
    command.wait()
    assert [len(all_rows(tmp_path / f"sweep/{job}")) for job in "012"] == [20] * 3
    assert (
        list(filter(None, (file.read_text() for file in tmp_path.glob("*.txt")))) == ["1 None"] * 3
    )


@pytest.mark.long
def test_hydras_callbacks_variables_and_folder_names_work(start, tmp_path):
    (tmp_path / "lab.py").write_text(USER_CODE)
    words = *toy(), "algo=a2c", "total_timesteps=5", "callbacks.a._target_=lab.NeverFlushes"
    hydras = "+hydra.callbacks.a._target_=lab.Listener", "+hydra.job.env_set.CARD=${hydra.job.num}"
    folders = "hydra.sweep.dir=sweep", "hydra.sweep.subdir=s${seed}", "hydra.job.chdir=true"
    said = start("train", "-m", *words, "seed=4,5", *hydras, *folders).wait().stdout
    assert re.findall("Heard.*", said) == ["Heard 0 4 10.0", "Heard 1 5 10.0"]
    assert [file.read_text() for file in sorted(tmp_path.glob("sweep/*/*.txt"))] == ["1 0", "1 1"]
    assert "- seed=5" in (tmp_path / "sweep/s5/.hydra/overrides.yaml").read_text()


@pytest.mark.long
def test_a_sweep_runs_under_the_submitit_launcher(start, sweep):
    words = *toy(), "algo=a2c", "total_timesteps=20", "env.kwargs.length=4,5"
    launcher = "hydra/launcher=submitit_local", f"hydra.sweep.dir={sweep}"
    start("train", "-m", *QUICK, *words, *launcher, PYTHONPATH=str(TESTS)).wait()
    assert [record(sweep / job)["score"] for job in "01"] == [4, 5]


@pytest.mark.long
def test_a_terminal_gets_one_view_of_the_whole_sweep(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    words = *toy(delay=0.01, at=25), "algo=a2c", "total_timesteps=400", "hardware.vec=inline"
    swept = "env.kwargs.fault=segfault,null,null", "parallel=2", "hydra.sweep.dir=sweep"
    variables = os.environ | {"PYTHONPATH": str(TESTS)}
    command = [*RLX, "train", "-m", *QUICK, *words, *swept]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=variables
    ) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while part := os.read(ours, 4096):
                shown += part
    assert process.returncode == 1
    line = r"\r *\d+%\|.{12}\| 0 done, 2 running, 1 failed, 0 waiting; [\d:]+ left; job 1 at \d+%"
    assert re.search(line, shown.decode())
    assert b"Job 0 was killed by SIGSEGV" in shown and b"Job 2 finished, score 10.00." in shown
    assert (
        b"Hardware:" not in shown and "Hardware:" in (tmp_path / "sweep/1/console.log").read_text()
    )
