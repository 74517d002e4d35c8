"""Which GPU a run takes, if any. Broken GPUs and several of them are always stand-ins."""

import os
import subprocess
import sys

import pytest
import torch
from commands import all_rows, heartbeats, record, stand_in_gpus, toy

LARGE = *toy(), "algo=a2c", "algo.policy_kwargs.net_arch=[1024]", "total_timesteps=40"


def devices(run):
    return [beat.device.split()[0] for beat in heartbeats(run).values()]


@pytest.mark.long
def test_the_stand_in_refuses_what_cuda_refuses(gpu):
    script = """
import pytest, torch
on_gpu, on_cpu = torch.ones(2, device="cuda"), torch.ones(2)
layer = torch.nn.Linear(2, 2).to("cuda")
layer(on_gpu).sum().backward()
assert layer.weight.grad.is_cuda and (on_gpu * on_cpu.sum()).is_cuda and on_gpu.cpu().is_cpu
mixed = lambda: on_gpu + on_cpu, lambda: layer(on_cpu), lambda: on_cpu[on_gpu.long()]
for refused in on_gpu.numpy, *mixed:
    pytest.raises((TypeError, RuntimeError), refused)
before = torch.get_rng_state()
on_gpu.normal_()
assert torch.equal(torch.get_rng_state(), before)
"""
    subprocess.run([sys.executable, "-c", script, "rlx"], env=os.environ | gpu, check=True)


def test_auto_takes_the_gpu_for_a_large_network_only(train, run, tmp_path, gpu):
    assert "warning" not in train(*LARGE, **gpu).wait().stderr
    train(*toy(), "algo=a2c", "total_timesteps=5", into=tmp_path / "small", **gpu).wait()
    assert (devices(run), devices(tmp_path / "small")) == (["cuda:0"], ["cpu"])


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"STAND_IN_BROKEN": "0"}, "no kernel image"), ({"SLURM_JOB_ID": "7"}, "was given no GPU")],
)
def test_auto_warns_and_takes_the_cpu(train, run, variables, reason):
    stderr = train(*LARGE, **stand_in_gpus(1, **variables)).wait().stderr
    assert reason in stderr and "Training on the CPU" in stderr
    assert devices(run) == ["cpu"] and len(all_rows(run)) == 4


@pytest.mark.long
def test_a_gpu_that_was_asked_for_and_fails_is_an_error(train, start, run):
    broken = stand_in_gpus(1, STAND_IN_BROKEN="0")
    assert "no kernel image" in train(*LARGE, "hardware.gpus=1", **broken).wait(2).stderr
    start("resume", run, "hardware=cpu", **broken).wait()
    assert record(run)["state"] == "finished"


@pytest.mark.long
@pytest.mark.parametrize(("broken", "expected"), [("", ["cuda:0", "cuda:1"]), ("1", ["cpu"] * 2)])
def test_all_ranks_choose_the_same_kind_of_device(train, run, broken, expected):
    train(*LARGE, "hardware.ranks=2", **stand_in_gpus(2, STAND_IN_BROKEN=broken)).wait()
    assert devices(run) == expected


@pytest.mark.long
def test_jobs_side_by_side_spread_over_the_gpus(train, start, tmp_path):
    keys = "-m", *LARGE, "eval.episodes=0", "seed=0,1,2", "parallel=3", "hydra.sweep.dir=sweep"
    start("train", *keys, **stand_in_gpus(2)).wait()
    assert [devices(tmp_path / f"sweep/{job}") for job in "012"] == [
        ["cuda:0"],
        ["cuda:1"],
        ["cuda:0"],
    ]


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has it")
def test_apples_gpu_is_a_known_device(start):
    assert "needs a Mac" in start("train", "hardware.device=mps").wait(2).stderr
