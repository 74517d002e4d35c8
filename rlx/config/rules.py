"""Rules between keys. A key that would have no effect is refused, never ignored."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rlx.config.algorithms import ALGORITHMS, algorithm_of
from rlx.config.environments import FAMILIES, family_of
from rlx.config.hyperparameters import (
    A2CConfig,
    ContinuousConfig,
    OffPolicyConfig,
)
from rlx.config.schema import TrainConfig
from rlx.errors import InputError

SLURM_KEYS = ("partition", "time", "account", "sbatch", "dry_run")


def check_rules(config: TrainConfig) -> None:
    """Raise one error that names every pair of keys that do not go together."""
    problems = [*_hardware(config), *_ranks(config), *_algorithm(config)]
    if problems:
        raise InputError("\n".join(problems))


def _hardware(config: TrainConfig) -> Iterator[str]:
    hardware = config.hardware
    backends = family_of(config.env).backends
    if hardware.vec not in ("auto", *backends):
        others = [name.title() for name, each in FAMILIES.items() if hardware.vec in each.backends]
        yield (
            f"hardware.vec={hardware.vec} is for {', '.join(others)} environments, and not for "
            f"this one. Use {' or '.join(f'hardware.vec={each}' for each in backends)}."
        )
    if hardware.vec == "inline" and hardware.workers != "auto":
        yield "hardware.workers has no effect with hardware.vec=inline. Use hardware.vec=process."
    if hardware.launcher != "slurm":
        for key in _changed(hardware, *SLURM_KEYS):
            yield f"hardware.{key} is for SLURM. Add hardware=slurm."


def _ranks(config: TrainConfig) -> Iterator[str]:
    workers, gradients = config.hardware.world_size, config.gradients_per_update
    strategies = algorithm_of(config.algo).strategies
    if not strategies and (workers > 1 or gradients != "all"):
        yield (
            f"{config.algo.name} cannot be distributed: averaging gradients would not make its "
            f"update. Use one rank with gradients_per_update=all, or {_taking('all-reduce')}."
        )
    elif gradients != "all" and gradients > workers:
        yield (
            f"gradients_per_update={gradients} is more than the {workers} worker(s) "
            "(hardware.ranks x hardware.nodes). Lower it, or add ranks."
        )
    elif gradients != "all" and "parameter server" not in strategies:
        yield (
            f"{config.algo.name} takes many steps on each rollout, which a parameter server "
            f"cannot pool. Use gradients_per_update=all, or {_taking('parameter server')}."
        )
    if gradients == "all" and config.max_staleness != "auto":
        yield "max_staleness is for a parameter server. Set gradients_per_update=K too."


def _taking(strategy: str) -> str:
    return ", ".join(name for name, entry in ALGORITHMS.items() if strategy in entry.strategies)


def _algorithm(config: TrainConfig) -> Iterator[str]:
    algo = config.algo
    if isinstance(algo, A2CConfig):
        if "optimizer_class" in algo.policy_kwargs:
            for key in _changed(algo, "use_rms_prop", "rms_prop_eps"):
                yield (
                    f"algo.{key} has no effect, as algo.policy_kwargs.optimizer_class is set. "
                    "Change that, or algo.policy_kwargs.optimizer_kwargs."
                )
        elif algo.use_rms_prop and "optimizer_kwargs" in algo.policy_kwargs:
            yield (
                "SB3 replaces algo.policy_kwargs.optimizer_kwargs with its own. "
                "Set algo.policy_kwargs.optimizer_class=RMSprop too."
            )
    if isinstance(algo, ContinuousConfig) and not algo.action_noise:
        for key in _changed(algo, "action_noise_std"):
            yield f"algo.{key} has no effect without algo.action_noise=normal."
    if isinstance(algo, OffPolicyConfig):
        by_episode = isinstance(algo.train_freq, tuple) and algo.train_freq[1] == "episode"
        if by_episode and config.n_envs > 1:
            yield "SB3 counts algo.train_freq in episodes only with n_envs=1. Count it in steps."
        if algo.n_steps > 1 and algo.replay_buffer_class:
            yield "algo.n_steps has no effect with algo.replay_buffer_class. Drop one of them."
        if algo.replay_buffer_kwargs.get("copy_info_dict"):
            yield "rlx passes no per-step `info` to replay buffers. Leave copy_info_dict off."


def _changed(settings: Any, *keys: str) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        if field.name in keys and getattr(settings, field.name) not in (field.default, {}):
            yield field.name
