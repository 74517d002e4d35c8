"""The script that would go to sbatch has each option once, and the user's value wins."""

import resource

import pytest
from commands import Command, record, toy

from rlx.config import resolve
from rlx.errors import InputError
from rlx.launch.slurm import is_queued, job_script
from rlx.runs.folder import RunFolder
from rlx.system import resources
from rlx.system.resources import available_cores, memory_limit


@pytest.fixture
def options(tmp_path):
    def options(words, config_dir=None):
        words = words.split(" ") if isinstance(words, str) else words
        flags = ["--config-dir", config_dir] if config_dir else []
        config = resolve([*flags, "algo=a2c", "hardware=slurm", *words])
        script = job_script(RunFolder(tmp_path), config)
        lines = [line.removeprefix("#SBATCH --") for line in script.splitlines() if "#SB" in line]
        found = dict(line.partition("=")[::2] for line in lines)
        assert len(found) == len(lines)
        return found

    return options


def test_a_dry_run_prints_the_script_and_leaves_nothing(start, tmp_path):
    keys = "nodes=5", "threads=12", "partition=cpu", "account=a b", "time=1-02:30:00"
    overrides = "algo=ba3c", "hardware=slurm", "hardware.sbatch.mem=8G", "hardware.dry_run=true"
    script = start("train", *overrides, *(f"hardware.{key}" for key in keys), PATH="").wait().stdout
    options = "nodes=5", "cpus-per-task=12", "partition=cpu", "account='a b'", "time=1590", "mem=8G"
    assert {f"#SBATCH --{option}" for option in (*options, "requeue")} <= set(script.splitlines())
    assert "needs sbatch" in start("train", "hardware=slurm", PATH="").wait(2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("gpus=1", {"gpus-per-node": "1"}),
        ("gpus=a100 ranks=4", {"gpus-per-node": "a100:4", "cpus-per-task": "4"}),
        ("gpus=a100_1g.5gb:2 ranks=2", {"gpus-per-node": "a100_1g.5gb:2"}),
        ("device=cuda ranks=2", {"gpus-per-node": "2"}),
        ("threads=2", {"gpus-per-node": None, "cpus-per-task": "2"}),
        ("threads=2 sbatch.cpus-per-task=8", {"cpus-per-task": "8"}),
        ("sbatch.cpus_per_task=8", {"cpus-per-task": "8"}),
        ("gpus=1 sbatch.gpus-per-node=a100:1", {"gpus-per-node": "a100:1"}),
        ("gpus=1 sbatch.gres=gpu:a100:1", {"gpus-per-node": None, "gres": "gpu:a100:1"}),
        ("gpus=1 sbatch.gres=scratch:9", {"gpus-per-node": "1", "gres": "scratch:9"}),
        ("gpus=1 sbatch.cpus-per-gpu=4", {"cpus-per-task": None}),
        ("sbatch.exclusive=false", {"exclusive": None, "cpus-per-task": "1"}),
        ("sbatch.exclusive=true", {"exclusive": "", "cpus-per-task": None}),
        ("ranks=4 sbatch.exclusive=user", {"exclusive": "user", "cpus-per-task": "4"}),
        ("sbatch.requeue=false", {"requeue": None, "no-requeue": ""}),
        ("time=5 sbatch.time=2-0 sbatch.job-name=mine", {"time": "2-0", "job-name": "mine"}),
        ("sbatch.open-mode=truncate sbatch.mail-type=[END,FAIL]", {"mail-type": "END,FAIL"}),
    ],
)
def test_hardware_keys_become_sbatch_options(options, words, expected):
    found = options([f"hardware.{word}" for word in words.split()])
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    "words", ["algo=dqn algo.buffer_size=1e9 total_timesteps=1e9", "algo.n_steps=1e8 n_envs=8"]
)
def test_a_job_is_not_refused_for_the_login_nodes_memory(tmp_path, words):
    keys = ["train", *words.split(), "hardware=slurm", "hardware.dry_run=true"]
    command = Command(keys, tmp_path, limits={resource.RLIMIT_AS: 8 << 30})
    assert "#SBATCH" in command.wait().stdout


def test_a_job_on_another_cluster_is_looked_for_there(train, run, tmp_path, monkeypatch):
    """Clusters need SLURM's accounting database, so these two answer as SLURM's commands do."""
    scripts = {
        "sbatch": '[ "$1" = --test-only ] || echo "41;far"',
        "squeue": 'echo "CLUSTER: far"; [ "$*" != "-h -j 41 -M far" ] || echo 41 PD',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = *toy(), "hardware=slurm", "hardware.sbatch.clusters=far"
    assert "job 41 on cluster far" in train(*keys, PATH=str(tmp_path)).wait().stdout
    assert is_queued(record(run)["slurm_job"]) and not is_queued("40;far")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/task_0",
            {
                "slurm/job_7/memory.max": "5000000",
                "slurm/job_7/cpu.max": "50000 100000",
                "slurm/job_7/task_0/memory.max": "max",
                "slurm/job_7/task_0/cpu.max": "max 100000",
                "slurm/job_8/memory.max": "1",
            },
        ),
        (
            "4:memory:/job_7/step_0\n2:cpu,cpuacct:/job_7\n1:name=systemd:/\n0::/",
            {
                "memory/job_7/memory.limit_in_bytes": "5000000",
                "cpu/job_7/cpu.cfs_quota_us": "50000",
                "cpu/job_7/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_a_jobs_control_group_are_seen(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_MOUNT", tmp_path)
    assert (memory_limit(), available_cores()) == (5_000_000, 1)
    assert list(resources._cgroup_core_limits()) == [1]


def test_times_in_a_yaml_file_are_not_read_in_base_60(options, tmp_path):
    (tmp_path / "hardware").mkdir()
    text = "launcher: slurm\ntime: 12:00:00\ngpus: 3090:1\nsbatch: {begin: 16:00, nice: 10}\n"
    (tmp_path / "hardware/lab.yaml").write_text(text)
    found = options("hardware=lab", str(tmp_path))
    expected = {"time": "720", "gpus-per-node": "3090:1", "begin": "16:00", "nice": "10"}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("sbatch.comment='a\ntouch b'", "must be one line"),
        ("partition='a\ntouch b'", "without a line break"),
        ("account='a\rtouch b'", "without a line break"),
        ("sbatch.c=8", "long name"),
        ("sbatch.nodes=2", "Use hardware.nodes"),
        ("sbatch.array=0-3", "Use a sweep"),
        ("sbatch.wait=true", "recording the job's id"),
        ("gpus=0", "expected 1, a100 or a100:2"),
        ("gpus=gpu:a100:1", "expected 1, a100 or a100:2"),
        ("gpus=1 ranks=2", "too few"),
    ],
)
def test_invalid_hardware_keys_are_refused(options, word, message):
    words = [word] if "'" in word else word.split()
    with pytest.raises(InputError, match=message):
        options([f"hardware.{word}" for word in words])
