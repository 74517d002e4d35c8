"""The checks that involve several keys. A key without effect is refused or warned of.

A simple rule, "this key has no effect unless...", stands on the key's field as its `needs`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rlx.config.algorithms import (
    ALGORITHMS,
    A2CConfig,
    AlgoConfig,
    ARSConfig,
    DQNConfig,
    GradientSharing,
    OffPolicyConfig,
    XQCConfig,
    algorithm_of,
    has_own_buffer,
    uses_her,
    uses_priorities,
)
from rlx.config.environments import FAMILIES, family_of
from rlx.config.sbatch import sbatch_problems
from rlx.config.schema import TrainConfig
from rlx.config.settings import default_of, defaults
from rlx.errors import InputError
from rlx.system.console import warn_once

MOST_JOBS = 100_000  # in one sweep
CALLBACKS_NEED_ONE_RANK = (
    "Callbacks cannot run on several ranks: each copy would see only its own rank's episodes, "
    "and act alone. Use one rank, with a larger n_envs."
)


def check_rules(config: TrainConfig) -> None:
    """Raise one InputError that lists every rule that the config breaks."""
    problems = [
        *_broken_limits(config),
        *_hardware_problems(config),
        *_rank_problems(config),
        *_algorithm_problems(config),
        *_unmet_needs(config, refuse=True),
        *_stop_problems(config),
        *_environment_problems(config),
        *_non_string_keys(dataclasses.asdict(config), ""),
    ]
    if problems:
        raise InputError("\n".join(problems))


def warn_of_idle_keys(config: TrainConfig) -> None:
    """Warn of keys that have no effect. They are not refused, since a sweep may well hold them."""
    for message in _unmet_needs(config, refuse=False):
        warn_once(message)
    if (gpus := config.hardware.gpu_request[1]) > config.hardware.ranks:
        warn_once(f"Each rank trains on one GPU. To use all {gpus}, set hardware.ranks={gpus}.")
    has_reward_wrapper = "Reward" in str(getattr(config.env, "wrappers", ""))
    if uses_her(config.algo) and (config.env.frames_per_step > 1 or has_reward_wrapper):
        warn_once(
            "env.action_repeat and reward wrappers have no effect on the rewards that HER "
            "relabels, which come from compute_reward. env.reward_scale changes both kinds."
        )


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Yield the dotted key, the value and the field of every key in a section and below it."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field


def _broken_limits(config: TrainConfig) -> Iterator[str]:
    for key, value, field in _walk(config):
        limit = field.metadata.get("limit")
        if limit and isinstance(value, int) and value > limit:
            yield f"{key}={value:,} is over the limit of {limit:,}. Give a smaller value."


def _unmet_needs(config: TrainConfig, *, refuse: bool) -> Iterator[str]:
    for key, value, field in _walk(config):
        needs = field.metadata.get("needs")
        is_set = value != default_of(field)
        if needs and needs.refuse == refuse and is_set and not needs.condition(config):
            yield f"{key} {needs.complaint}"


def _hardware_problems(config: TrainConfig) -> Iterator[str]:
    hardware = config.hardware
    backends = family_of(config.env).backends
    if hardware.vec not in ("auto", *backends):
        others = [
            name.title() for name, entry in FAMILIES.items() if hardware.vec in entry.backends
        ]
        yield (
            f"hardware.vec={hardware.vec} is for {', '.join(others)} environments, and not for "
            f"this one. Use {' or '.join(f'hardware.vec={name}' for name in backends)}."
        )
    yield from sbatch_problems(hardware)
    if hardware.device == "mps" and hardware.world_size > 1:
        yield "Ranks cannot share Apple's GPU. Use one rank, or hardware=cpu."
    count = hardware.gpu_request[1]
    if hardware.wanted_device.startswith("cuda") and count < hardware.ranks:
        yield (
            f"Each rank trains on a GPU of its own, and hardware.gpus={hardware.gpus} is too few "
            f"for hardware.ranks={hardware.ranks}. Give both the same count."
        )


def _rank_problems(config: TrainConfig) -> Iterator[str]:
    workers, gradients = config.hardware.world_size, config.gradients_per_update
    strategies = algorithm_of(config.algo).strategies
    if not strategies and (workers > 1 or gradients != "all"):
        yield (
            f"{config.algo.name} cannot be distributed: averaging gradients would not make its "
            "update. Use one rank with gradients_per_update=all, or "
            f"{_algorithms_with(GradientSharing.ALL_REDUCE)}."
        )
    elif gradients != "all" and gradients > workers:
        yield (
            f"gradients_per_update={gradients} is more than the {workers} worker(s) "
            "(hardware.ranks x hardware.nodes). Lower it, or add ranks."
        )
    elif gradients != "all" and GradientSharing.PARAMETER_SERVER not in strategies:
        yield (
            f"{config.algo.name} takes many steps on each rollout, which a parameter server "
            "cannot pool. Use gradients_per_update=all, or "
            f"{_algorithms_with(GradientSharing.PARAMETER_SERVER)}."
        )
    if workers > 1 and config.callbacks:
        yield CALLBACKS_NEED_ONE_RANK
    if workers > 1 and config.algo._target_:
        yield (
            f"algo._target_={config.algo._target_} cannot be distributed: rlx cannot know which "
            "of its sums and optimisers the ranks must share. Use one rank, with a larger n_envs."
        )


def _algorithms_with(strategy: GradientSharing) -> str:
    return ", ".join(name for name, entry in ALGORITHMS.items() if strategy in entry.strategies)


def _algorithm_problems(config: TrainConfig) -> Iterator[str]:
    algo = config.algo
    for key in algo.kwargs:
        if key in ("seed", "env", "device") or key in defaults(type(algo)):
            place = {"seed": "seed", "env": "env", "device": "hardware.device"}.get(key)
            yield f"algo.kwargs.{key} is one of SB3's own arguments. Set {place or f'algo.{key}'}."
    if isinstance(algo, ARSConfig) and config.n_envs > 1:
        yield "ars scores one perturbation at a time, and miscounts steps with more. Use n_envs=1."
    if not algo._target_:  # a subclass's own defaults may change what SB3 gets
        yield from _overridden_by_sb3(algo)
    if isinstance(algo, OffPolicyConfig):
        by_episode = isinstance(algo.train_freq, tuple) and algo.train_freq[1] == "episode"
        if by_episode and config.n_envs > 1:
            yield "SB3 counts algo.train_freq in episodes only with n_envs=1. Count it in steps."
        if uses_priorities(algo):
            yield from _priority_problems(algo)
    if isinstance(algo, XQCConfig) and algo.batch_size == 1:
        yield "xqc normalises by the statistics of a batch. Set algo.batch_size to 2 or more."


def _priority_problems(algo: OffPolicyConfig) -> Iterator[str]:
    if not isinstance(algo, DQNConfig):
        yield (
            f"PrioritizedReplayBuffer is for dqn, qrdqn and rainbow, and {algo.name} would not use "
            "its priorities. Leave out algo.replay_buffer_class."
        )
    if has_own_buffer(algo):
        yield "rainbow has a replay buffer of its own. Leave out algo.replay_buffer_class."
    if algo.optimize_memory_usage:
        yield "Prioritised replay has no smaller form. Leave out algo.optimize_memory_usage."
    for key, value in algo.replay_buffer_kwargs.items():
        if key in ("alpha", "beta") and not (isinstance(value, int | float) and 0 <= value <= 1):
            yield f"algo.replay_buffer_kwargs.{key}={value}: expected a number from 0 to 1."


def _overridden_by_sb3(algo: AlgoConfig) -> Iterator[str]:
    uses_own_rms_prop = isinstance(algo, A2CConfig) and algo.use_rms_prop
    options = algo.policy_kwargs
    if uses_own_rms_prop and "optimizer_kwargs" in options and "optimizer_class" not in options:
        yield (
            "SB3 replaces algo.policy_kwargs.optimizer_kwargs with its own. "
            "Set algo.policy_kwargs.optimizer_class=RMSprop too."
        )
    if isinstance(algo, OffPolicyConfig) and algo.n_steps > 1 and has_own_buffer(algo):
        yield "algo.n_steps has no effect with algo.replay_buffer_class. Drop one of them."


def _stop_problems(config: TrainConfig) -> Iterator[str]:
    if config.eval.episodes and 0 < config.eval_interval < config.total_timesteps:
        return
    remedy = f"eval.every={max(config.total_timesteps // 20, 1)}"
    if not config.eval.episodes:
        remedy += " eval.episodes=10"
    for key, value in ("stop.score", config.stop.score), ("stop.patience", config.stop.patience):
        if value is not None:
            yield f"{key} goes by evaluations, and this run has none before its end. Add {remedy}."


def _environment_problems(config: TrainConfig) -> Iterator[str]:
    env = config.env
    for key in [key for key in env.info_sums if key in env.info_keys]:
        yield f"{key} is in both env.info_keys and env.info_sums, and names one column. Drop one."
    variants = ("eval.kwargs", config.eval.kwargs), ("test.kwargs", config.test.kwargs)
    for key, value in ("env.info_sums", env.info_sums), *variants:
        if value and not family_of(env).is_gymnasium:
            yield f"{key} is for Gymnasium environments, and not for {env.name}. Leave it out."


def _non_string_keys(value: Any, prefix: str) -> Iterator[str]:
    """Find mappings with keys such as 0, which JSON would turn into "0" in run.json."""
    if isinstance(value, list):
        for item in value:
            yield from _non_string_keys(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str):
                yield (
                    f"{prefix.removesuffix('.')} has the key {name}, which a run stores as text, "
                    f"so your code would get '{name}'. Write a list, or put the key in quotes."
                )
                return
            yield from _non_string_keys(item, f"{prefix}{name}.")
