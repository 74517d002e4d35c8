"""One rank's side of a shared update, in a module that forked processes can import."""

import os
import tempfile
import unittest.mock

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from rlx.algorithms.acceleration import build_fast_agent
from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.config.algorithms import ALGORITHMS
from rlx.distributed.gradients import flat_weights
from rlx.distributed.group import SINGLE_PROCESS, PeerLost, PeerWaits, TorchProcessGroup

STEPS, ENVS = 16, 4
ROLLOUT = "observations", "actions", "values", "log_probs", "advantages", "returns"
# The norm is small enough for every gradient to be clipped.
SHARED = {"policy": "MlpPolicy", "n_steps": STEPS, "max_grad_norm": 0.05, "ent_coef": 0.01}
CASES = {
    "a2c": (A2C, {"normalize_advantage": True}),
    "ppo": (PPO, {"n_epochs": 3}),
    "ppo in minibatches": (PPO, {"n_epochs": 3, "minibatches": 4}),
    "ppo stopping early": (PPO, {"n_epochs": 30, "target_kl": 0.002, "learning_rate": 0.003}),
}


def build(case, n_envs, fast, group=SINGLE_PROCESS):
    algorithm, settings = CASES[case]
    arguments = SHARED | settings
    if algorithm is PPO:
        arguments["batch_size"] = STEPS * n_envs // arguments.pop("minibatches", 1)
    env = make_vec_env("Pendulum-v1", n_envs, seed=0)
    cpu, entry = torch.device("cpu"), ALGORITHMS[algorithm.__name__.lower()]
    if fast:
        agent = build_fast_agent(entry, arguments, env, seed=0, device=cpu, group=group)
        assert agent.uses_fast_path()
    else:
        agent = OnPolicyAgent(algorithm(env=env, seed=0, device=cpu, **arguments), group)
    agent.model.set_logger(Logger(None, []))
    return agent


def shuffle_alike(n_envs, first_env):
    """Have SB3's shuffle put the same steps in each minibatch, in one process or over two."""
    orders = np.random.default_rng(0)

    def permutation(size):
        # Each environment has an order of its own, and a minibatch takes its share from each.
        own = [orders.permutation(STEPS) for _ in range(ENVS)][first_env : first_env + n_envs]
        return np.stack([env * STEPS + order for env, order in enumerate(own)], axis=1).ravel()

    return unittest.mock.patch("numpy.random.permutation", permutation)


def be_rank(rank, case, fast, rollout, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    group = TorchProcessGroup(rank, 2, store, PeerWaits())
    agent = build(case, ENVS // 2, fast, group)
    model = agent.model
    group.connect()
    for name, values in rollout.items():
        getattr(model.rollout_buffer, name)[:] = values[:, 2 * rank : 2 * rank + 2]
    model.rollout_buffer.full = True
    with shuffle_alike(ENVS // 2, 2 * rank):
        agent.update()
    results.put((flat_weights(model).numpy(), model._n_updates))


def addends(rank):
    """Arrays for a socket, for one piece of shared memory, and for several pieces."""
    generator = np.random.default_rng(rank)
    return [generator.normal(size=size).astype(np.float32) for size in (7, 600_001, 100_000, 7)]


def be_adder(rank, temporary, store, results):
    """One of three ranks. The last leaves after the first sums."""
    os.environ["GLOO_SOCKET_IFNAME"], tempfile.tempdir = "lo", str(temporary)
    torch.set_num_threads(1)
    group = TorchProcessGroup(rank, 3, store, PeerWaits())
    group.connect()
    means = [group.average_gradient(torch.from_numpy(array)).numpy() for array in addends(rank)]
    if rank < 2:
        with pytest.raises(PeerLost):
            group.average_gradient(torch.zeros(100_000))
    results.put((bool(group._local_ranks), np.concatenate(means).tobytes()))
