"""One rank's side of a shared update, in a module that forked processes can import."""

import os

import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from rlx.algorithms.acceleration import accelerate
from rlx.config.algorithms import ALGORITHMS
from rlx.distributed.all_reduce import AllReduce
from rlx.distributed.gradients import flat_weights
from rlx.distributed.strategy import PeerWaits

STEPS, ENVS = 16, 4
ROLLOUT = "observations", "actions", "values", "log_probs", "advantages", "returns"
# The norm is small enough for every gradient to be clipped.
SHARED = {"policy": "MlpPolicy", "n_steps": STEPS, "max_grad_norm": 0.05, "ent_coef": 0.01}
CASES = {
    "a2c": (A2C, {"normalize_advantage": True}),
    "ppo": (PPO, {"n_epochs": 3}),
    "ppo stopping early": (PPO, {"n_epochs": 30, "target_kl": 0.002, "learning_rate": 0.003}),
}


def build(case, n_envs, fast):
    algorithm, settings = CASES[case]
    arguments = SHARED | settings | ({"batch_size": STEPS * n_envs} if algorithm is PPO else {})
    env = make_vec_env("Pendulum-v1", n_envs, seed=0)
    if fast:
        algorithm, arguments = accelerate(
            ALGORITHMS[algorithm.__name__.lower()], arguments, env, torch.device("cpu")
        )
    model = algorithm(env=env, seed=0, device="cpu", **arguments)
    model.set_logger(Logger(None, []))
    return model


def be_rank(rank, case, rollout, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    strategy = AllReduce(rank, 2, store, PeerWaits(), CASES[case][0].train)
    model = build(case, ENVS // 2, fast=True)
    strategy.connect(model.device)
    for name, values in rollout.items():
        getattr(model.rollout_buffer, name)[:] = values[:, 2 * rank : 2 * rank + 2]
    model.rollout_buffer.full = True
    strategy.update(model)
    results.put((flat_weights(model).numpy(), model._n_updates))
