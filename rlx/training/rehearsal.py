"""Training for a second, with no run, to find out how long the whole budget would take."""

import contextlib
import dataclasses
import time
import warnings
from typing import Any

import torch

from rlx.algorithms.agent import Agent
from rlx.algorithms.building import build_agent
from rlx.algorithms.resources import best_threads, use_threads
from rlx.algorithms.rng import preserved_rng
from rlx.config.algorithms import ARSConfig, OffPolicyConfig, OnPolicyConfig, uses_her
from rlx.config.schema import TrainConfig
from rlx.envs.batched.tracker import make_tracker
from rlx.envs.quick_check import choose_backend, quick_check, with_batched_key
from rlx.envs.tracker import Episode
from rlx.envs.vec_env import TrainingVecEnv
from rlx.system.console import warnings_only
from rlx.system.resources import available_cores

_SECONDS = 1.0
_SMALL_BUFFER = 10_000
# A run adds a share for evaluations and checkpoints, and some seconds to start and to end.
_OVERHEAD, _FIXED_SECONDS = 1.1, 4.0


def estimate_seconds(config: TrainConfig) -> float:
    """Return the time that a run would take on one rank and this machine's CPU."""
    config = with_batched_key(config)
    step_seconds = quick_check(config.env, config.hardware).trial.step_seconds
    if config.env.is_batched:
        step_seconds /= config.n_envs
    # One update of ARS takes many episodes, and next to no time besides.
    if not isinstance(config.algo, ARSConfig):
        step_seconds = _rehearse(_shortened(config, step_seconds))
    return _FIXED_SECONDS + _OVERHEAD * step_seconds * config.total_timesteps


def _shortened(config: TrainConfig, step_seconds: float) -> TrainConfig:
    """Return settings that cost about the same for each step, and reach an update sooner."""
    algo: Any = config.algo
    if isinstance(algo, OffPolicyConfig):
        size = min(algo.buffer_size, _SMALL_BUFFER)
        algo = dataclasses.replace(algo, learning_starts=0, buffer_size=size)
    elif isinstance(algo, OnPolicyConfig) and step_seconds:
        affordable = max(int(_SECONDS / (step_seconds * config.n_envs)), 2)
        algo = dataclasses.replace(algo, n_steps=min(algo.n_steps, affordable))
    return dataclasses.replace(config, algo=algo)


def _rehearse(config: TrainConfig) -> float:
    """Return the seconds for one step, with its share of the updates."""
    cores, episodes = available_cores(), list[Episode]()
    backend = choose_backend(config.env, config.n_envs, config.hardware, cores)
    tracker = make_tracker(config, backend)
    tracker.use_fast_rng_swap()
    with (
        contextlib.closing(TrainingVecEnv(tracker, episodes.extend)) as env,
        preserved_rng(),
        warnings.catch_warnings(action="ignore"),
        warnings_only(),
    ):
        agent = build_agent(config, env, torch.device("cpu"))
        agent.set_up(config.total_timesteps)
        agent.reset_episodes()
        while uses_her(config.algo) and not episodes:  # HER samples only whole episodes.
            agent.collect()
        with use_threads(best_threads(agent.model, cores)):
            _time_steps(agent, 0.0)  # The first iteration allocates memory.
            return _time_steps(agent, _SECONDS)


def _time_steps(agent: Agent, seconds: float) -> float:
    """Iterate at least once, and for at least `seconds`. Return the time for each step."""
    start, first_step = time.perf_counter(), agent.model.num_timesteps
    while True:
        agent.collect()
        agent.update()
        if (elapsed := time.perf_counter() - start) > seconds:
            return elapsed / (agent.model.num_timesteps - first_step)
