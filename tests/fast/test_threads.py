import os
import subprocess
import sys

import psutil
import pytest
import torch
from commands import QUICK, RLX
from fast.twins import CASES, FORCES, VECTORS, Case
from stable_baselines3 import PPO, SAC
from threadpoolctl import threadpool_info

from rlx.algorithms.threads import best_threads, threads_asleep, use_threads

SAC_DEFAULTS = {"batch_size": 256, "policy_kwargs": {}}


@pytest.mark.parametrize(
    ("case", "cores", "expected"),
    [
        (CASES["a2c"], 8, 1),
        (Case(PPO, VECTORS, FORCES, {"n_steps": 64, "batch_size": 64}), 8, 1),
        (Case(SAC, VECTORS, FORCES, SAC_DEFAULTS), 2, 2),
        (Case(SAC, VECTORS, FORCES, SAC_DEFAULTS), 64, 5),
        (CASES["a2c-images"], 8, 8),
    ],
)
def test_only_large_networks_get_threads(case, cores, expected):
    assert best_threads(case.build(fast=False), cores) == expected


def test_threads_are_set_inside_the_block_and_put_back():
    def counts():
        blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return torch.get_num_threads(), blas

    before = counts()
    with use_threads(3):
        assert counts() == (3, {1})
    assert counts() == before


def test_threads_wake_again_after_an_error_and_none_is_replaced():
    before, numbers = torch.get_num_threads(), torch.ones(200_000)
    torch.set_num_threads(2)
    try:
        numbers += 1
        threads = {thread.id for thread in psutil.Process().threads()}
        with pytest.raises(ZeroDivisionError), threads_asleep():
            numbers += 1  # An environment may use torch too.
            raise ZeroDivisionError
        numbers += 1
        assert (numbers == 4).all()
        assert {thread.id for thread in psutil.Process().threads()} <= threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.long
def test_threads_really_sleep_inside_the_block():
    """Told to spin for ever between operations, they can be asleep only if they were put to it."""
    script = """
import os, time, torch
from rlx.algorithms.threads import threads_asleep

def running():
    time.sleep(0.2)
    states = [open(f"/proc/self/task/{each}/stat").read() for each in os.listdir("/proc/self/task")]
    return sum(each.rpartition(")")[2].split()[0] == "R" for each in states) - 1

torch.set_num_threads(2)
torch.ones(200_000).add_(1)
before = running()
with threads_asleep():
    inside = running()
print(before, inside, running())
"""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenMP does not spin on one core")
    variables = os.environ | {"GOMP_SPINCOUNT": "infinite", "OPENBLAS_NUM_THREADS": "1"}
    shown = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert shown.stdout.split() == [b"1", b"0", b"1"], shown.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the setting is GNU OpenMP's")
@pytest.mark.long
def test_threads_spin_only_briefly_beside_a_busy_program(tmp_path):
    """A fresh process, since OpenMP reads its settings once, when torch is imported."""
    variables = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    command = [*RLX, "train", "env=cartpole", "algo=a2c", "total_timesteps=40", *QUICK]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            shown = subprocess.run(
                command,
                cwd=tmp_path,
                env=variables | {"OMP_DISPLAY_ENV": "VERBOSE"},
                capture_output=True,
                text=True,
                check=True,
            ).stderr
        finally:
            busy.kill()
    counts = {line.strip() for line in shown.splitlines() if "GOMP_SPINCOUNT" in line}
    assert counts == {"GOMP_SPINCOUNT = '2000'"}
