"""Several ranks with a GPU each. Under `make test-gpu` these need two real ones."""

import pytest
import torch
from commands import REAL_GPU, assert_same_run, checkpoint_steps, heartbeats, stand_in_gpus, toy

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(REAL_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
GPUS = {} if REAL_GPU else stand_in_gpus(2)
RANKS = "hardware.ranks=2", "algo.n_steps=10"


def generators(run):
    folder = max(run.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name))
    states = [torch.load(path, weights_only=False) for path in sorted(folder.glob("*.pt"))]
    return [state["trainer"]["agent"]["rng"]["cuda"].numpy().tobytes() for state in states]


def test_ranks_in_step_resume_exactly(train, start, run, tmp_path):
    keys = *toy("Levels"), "algo=ppo", "algo.batch_size=10", "algo.target_kl=0.1", "hardware=gpu"
    train(*keys, *RANKS, "total_timesteps=80", into=tmp_path / "reference", **GPUS).wait()
    train(*keys, *RANKS, "total_timesteps=40", **GPUS).wait()
    start("resume", run, "total_timesteps=80", **GPUS).wait()
    assert_same_run(run, tmp_path / "reference")


def test_ranks_that_come_from_the_cpu_get_a_seed_each(train, start, run):
    train(*toy(), "algo=a2c", *RANKS, "total_timesteps=20").wait()
    start("resume", run, "total_timesteps=40", "hardware=gpu", **GPUS).wait()
    assert len(set(generators(run))) == 2


def test_a_parameter_server_learns_from_workers_on_gpus(train, run):
    # With one gradient to an update, whichever worker starts first can finish the run alone.
    keys = "algo=a3c", "gradients_per_update=2", "n_envs=2", "hardware=gpu", "total_timesteps=120"
    stderr = train(*toy(), *keys, *RANKS, **GPUS).wait().stderr
    assert "Hardware: cuda:0" in stderr and "Server: 6 gradients" in stderr
    assert [heartbeats(run)[rank].device[:6] for rank in range(3)] == ["cuda:0", "cuda:1", "cpu"]
    assert checkpoint_steps(run) == [120]


def test_the_rank_that_stalls_is_named_and_not_the_one_that_waits_for_nccl(train):
    keys = "env=gym", "env.id=gpu_code:HangsOnSecondGpu-v0", "algo=a2c", "hardware.vec=inline"
    keys += "hardware=gpu", "hardware.timeout=12", "hardware.max_restarts=0"
    stderr = train(*keys, *RANKS, "total_timesteps=400", **GPUS).wait(1).stderr
    assert "Rank 1 " in stderr and "stuck in step" in stderr
    assert "Rank 0 (" not in stderr
