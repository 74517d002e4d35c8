"""Rules between keys. A key that would have no effect is refused or warned of, never ignored."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rlx.config.algorithms import ALGORITHMS, algorithm_of
from rlx.config.environments import FAMILIES, family_of
from rlx.config.hyperparameters import (
    A2CConfig,
    AlgoConfig,
    ARSConfig,
    ContinuousConfig,
    OffPolicyConfig,
    uses_her,
)
from rlx.config.limits import broken_limits
from rlx.config.sbatch import sbatch_problems
from rlx.config.schema import TrainConfig
from rlx.config.validation import defaults
from rlx.errors import InputError
from rlx.system.console import warn_once

SLURM_KEYS = ("partition", "time", "account", "sbatch", "dry_run")
CALLBACKS_NEED_ONE_RANK = (
    "Callbacks cannot run on several ranks: each copy would see only its own rank's episodes, "
    "and act alone. Use one rank, with a larger n_envs."
)


def check_rules(config: TrainConfig) -> None:
    """Raise one error that names every pair of keys that do not go together."""
    problems = [*_hardware(config), *_ranks(config), *_algorithm(config), *_stopping(config)]
    problems += [*_environment(config), *_keys_that_are_no_text(dataclasses.asdict(config), "")]
    if problems := [*broken_limits(config), *problems]:
        raise InputError("\n".join(problems))


def warn_of_idle_keys(config: TrainConfig) -> None:
    """Warn of the keys that have no effect under the others, but that a sweep may well hold."""
    for message in _idle_keys(config):
        warn_once(message)


def _idle_keys(config: TrainConfig) -> Iterator[str]:
    algo, normalize = config.algo, config.normalize
    for what in "obs", "reward":
        for key in [] if getattr(normalize, what) else _changed(normalize, f"clip_{what}"):
            if not config.init:
                yield f"normalize.{key} has no effect without normalize.{what}=true."
    if normalize.obs_keys and not normalize.obs:
        yield "normalize.obs_keys has no effect without normalize.obs=true."
    if config.vecnormalize and not config.init:
        yield "vecnormalize has no effect without init=MODEL.zip."
    if not getattr(algo, "use_sde", True):
        for key in _changed(algo, "sde_sample_freq", "use_sde_at_warmup"):
            yield f"algo.{key} has no effect without algo.use_sde=true."
    if not isinstance(getattr(algo, "ent_coef", ""), str):
        for key in _changed(algo, "target_entropy"):
            yield f"algo.{key} has no effect with a fixed algo.ent_coef. Set algo.ent_coef=auto."
    if config.eval.kwargs and not (config.eval.episodes or config.video.every):
        yield "eval.kwargs has no effect on training with eval.episodes=0. Raise that."
    if not config.checkpoint.every and config.checkpoint.minutes:
        for key in _changed(config.checkpoint, "minutes"):
            yield f"checkpoint.{key} has no effect with checkpoint.every=0. Make that large."
    if (gpus := config.hardware.gpu_request[1]) > config.hardware.ranks:
        yield f"Each rank trains on one GPU. To use all {gpus}, set hardware.ranks={gpus}."
    if uses_her(algo):
        wrappers = str(getattr(config.env, "wrappers", ""))
        if config.env.frames_per_step > 1 or "Reward" in wrappers:
            yield (
                "env.action_repeat and reward wrappers have no effect on the rewards that HER "
                "relabels, which come from compute_reward. env.reward_scale changes both kinds."
            )


def _environment(config: TrainConfig) -> Iterator[str]:
    env = config.env
    for key in [key for key in env.info_sums if key in env.info_keys]:
        yield f"{key} is in both env.info_keys and env.info_sums, and names one column. Drop one."
    for key, value in ("env.info_sums", env.info_sums), ("eval.kwargs", config.eval.kwargs):
        if value and not family_of(env).is_gymnasium:
            yield f"{key} is for Gymnasium environments, and not for {env.name}. Leave it out."


def _keys_that_are_no_text(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _keys_that_are_no_text(each, key)
    for name, each in value.items() if isinstance(value, dict) else []:
        if not isinstance(name, str):
            yield (
                f"{key[1:]} has the key {name}, which a run stores as text, so your code would "
                f"get '{name}'. Write a list, or put the key in quotes."
            )
            return
        yield from _keys_that_are_no_text(each, f"{key}.{name}")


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
    yield from sbatch_problems(hardware)
    if hardware.device == "mps" and hardware.world_size > 1:
        yield "Ranks cannot share Apple's GPU. Use one rank, or hardware=cpu."
    count = hardware.gpu_request[1]
    if hardware.wanted_device.startswith("cuda") and count < hardware.ranks:
        yield (
            f"Each rank trains on a GPU of its own, and hardware.gpus={hardware.gpus} is too few "
            f"for hardware.ranks={hardware.ranks}. Give both the same count."
        )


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
    if workers > 1 and config.callbacks:
        yield CALLBACKS_NEED_ONE_RANK
    if workers > 1 and config.algo._target_:
        yield (
            f"algo._target_={config.algo._target_} cannot be distributed: rlx cannot know which "
            "of its sums and optimisers the ranks must share. Use one rank, with a larger n_envs."
        )
    if gradients == "all" and config.max_staleness != "auto":
        yield "max_staleness is for a parameter server. Set gradients_per_update=K too."


def _taking(strategy: str) -> str:
    return ", ".join(name for name, entry in ALGORITHMS.items() if strategy in entry.strategies)


def _algorithm(config: TrainConfig) -> Iterator[str]:
    algo = config.algo
    if algo.kwargs and not algo._target_:
        yield "algo.kwargs are for a subclass. Add algo._target_=module.Class."
    for key in algo.kwargs:
        if key in ("seed", "env", "device") or key in defaults(type(algo)):
            place = {"seed": "seed", "env": "env", "device": "hardware.device"}.get(key)
            yield f"algo.kwargs.{key} is one of SB3's own arguments. Set {place or f'algo.{key}'}."
    if isinstance(algo, ARSConfig) and config.n_envs > 1:
        yield "ars scores one perturbation at a time, and miscounts steps with more. Use n_envs=1."
    # A subclass's own defaults may give these keys an effect, or be what makes them idle.
    if not algo._target_:
        yield from _without_effect(algo)
    if isinstance(algo, OffPolicyConfig):
        by_episode = isinstance(algo.train_freq, tuple) and algo.train_freq[1] == "episode"
        if by_episode and config.n_envs > 1:
            yield "SB3 counts algo.train_freq in episodes only with n_envs=1. Count it in steps."


def _without_effect(algo: AlgoConfig) -> Iterator[str]:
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
    if isinstance(algo, OffPolicyConfig) and algo.n_steps > 1 and algo.replay_buffer_class:
        yield "algo.n_steps has no effect with algo.replay_buffer_class. Drop one of them."


def _stopping(config: TrainConfig) -> Iterator[str]:
    evaluates = config.eval.episodes and 0 < config.eval_interval < config.total_timesteps
    for key in [] if evaluates else _changed(config.stop, "score", "patience"):
        often = max(config.total_timesteps // 20, 1)
        yield (
            f"stop.{key} goes by evaluations, and this run has none before its end. "
            f"Add eval.every={often}{'' if config.eval.episodes else ' eval.episodes=10'}."
        )


def _changed(settings: Any, *keys: str) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        if field.name in keys and getattr(settings, field.name) not in (field.default, {}):
            yield field.name
