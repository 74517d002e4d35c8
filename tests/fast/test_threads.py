"""How many threads a model gets, and that their number changes no result."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from commands import QUICK, RLX
from fast.test_dense import ensemble
from fast.twins import CASES, FORCES, VECTORS, Case, state, train
from stable_baselines3 import PPO, SAC
from threadpoolctl import threadpool_info

from rlx.algorithms.resources import best_threads, use_threads

SAC_DEFAULTS = {"batch_size": 256, "policy_kwargs": {}}


@pytest.mark.parametrize(
    ("case", "cores", "expected"),
    [
        (CASES["a2c"], 8, 1),
        (Case(PPO, VECTORS, FORCES, {"n_steps": 64, "batch_size": 64}), 8, 1),
        (Case(PPO, VECTORS, FORCES, {"n_steps": 1024, "batch_size": 1024}), 8, 2),
        (Case(SAC, VECTORS, FORCES, SAC_DEFAULTS), 2, 2),
        (Case(SAC, VECTORS, FORCES, SAC_DEFAULTS), 64, 5),
        (CASES["a2c-images"], 8, 8),
    ],
)
def test_only_large_networks_get_threads(case, cores, expected):
    assert best_threads(case.build(fast=False).model, cores) == expected


def test_threads_are_set_inside_the_block_and_put_back():
    def counts():
        blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return torch.get_num_threads(), blas

    before = counts()
    with use_threads(3):
        assert counts() == (3, {1})
    assert counts() == before


@pytest.mark.parametrize("name", ["ppo-wide-tanh", "sac-wide", "qrdqn", "dqn-images"])
def test_the_number_of_threads_changes_no_bit(name):
    case, results = copy.deepcopy(CASES[name]), []
    case.arguments |= {"batch_size": 99} | ({"n_steps": 33} if case.algorithm is PPO else {})
    for threads in (1, 2, 5):
        agent = case.build(fast=True)
        with use_threads(threads):
            results.append(state(train(agent, 24)))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_python_threads_may_compute_at_once():
    inputs = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    networks = [ensemble([64, 128, 64], torch.nn.ReLU, 2)[2] for _ in range(3)]
    expected = {networks[0](inputs).tobytes()}
    with use_threads(3), ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda mlp: {mlp(inputs).tobytes() for _ in range(100)}, networks)
        assert list(results) == [expected] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.long
def test_workers_sleep_when_idle_and_a_fork_gets_its_own():
    script = """
import os, time, numpy as np, torch
from fast.test_dense import ensemble
from rlx.algorithms.resources import use_threads

def states():
    lines = [open(f"/proc/self/task/{tid}/stat").read() for tid in os.listdir("/proc/self/task")]
    return [line.rpartition(")")[2].split()[0] for line in lines]

network, inputs = ensemble([64, 64], torch.nn.ReLU, 1)[2], np.ones((200, 64), np.float32)
with use_threads(3):
    before, expected = len(states()), network(inputs).copy()
    time.sleep(0.2)
    print(len(states()) - before, states().count("R"), flush=True)
    if not os.fork():
        print((network(inputs) == expected).all(), len(states()), flush=True)
        os._exit(0)
    os.wait()
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    shown = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert shown.stdout.split() == ["2", "1", "True", "3"], shown.stderr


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
