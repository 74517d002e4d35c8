import subprocess
import sys

import pytest
from fast.twins import CASES, FORCES, VECTORS, Case
from stable_baselines3 import PPO, SAC

from rlx.agents.threads import best_threads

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


def test_torch_gets_the_threads_and_numpy_one():
    script = """
import threadpoolctl, torch
from rlx.agents.threads import use_threads
use_threads(3)
pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
print(torch.get_num_threads(), *{pool["num_threads"] for pool in pools})
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.split() == ["3", "1"]
