"""Finding out that a configuration cannot train, before a folder is made for it."""

import contextlib
import dataclasses
import io
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.arguments import explain_unknown_argument
from rlx.algorithms.building import build_agent
from rlx.algorithms.device import check_device
from rlx.algorithms.policy import space_mismatches
from rlx.algorithms.resources import check_buffers, refusing_huge_networks
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.callbacks import build_callbacks
from rlx.config.algorithms import algorithm_of, has_own_buffer, uses_her
from rlx.config.environments import family_of
from rlx.config.schema import TrainConfig
from rlx.envs.adaptation import Adaptation
from rlx.envs.batched.tracker import make_tracker
from rlx.envs.quick_check import quick_check, runs_natively, trial_backend, with_batched_key
from rlx.envs.trial import BatchFacts
from rlx.envs.vec_env import SpacesVecEnv, TrainingVecEnv
from rlx.errors import InputError
from rlx.evaluation.comparing import held_out_config
from rlx.evaluation.scoring import evaluate_rule, evaluation_env
from rlx.policies.rules import RANDOM, load_rule
from rlx.system.console import warnings_only

_ALGORITHM_PACKAGES = ("rlx", "stable_baselines3", "sb3_contrib")
_NUMERICAL_PACKAGES = ("torch", "numpy")
# The buffer sizes for checking a model that is to train on another machine.
_SMALL_BUFFER, _SHORT_ROLLOUT = 20_000, 2


def trial_model(
    config: TrainConfig, *, on_this_machine: bool, callbacks: Sequence[Any] = ()
) -> BaseAlgorithm:
    """Build a throwaway model and callbacks, to raise whatever is wrong with a configuration."""
    if on_this_machine:
        check_device(config.hardware.wanted_device, config.hardware.ranks)
    config = with_batched_key(config)
    _check_environment(config)
    with preserved_rng(), contextlib.closing(trial_env(config)) as env:
        # Building the real model repeats any warning or notice.
        with warnings.catch_warnings(action="ignore"), warnings_only():
            model = _build(
                config if on_this_machine else _with_small_buffer(config), env, on_this_machine
            )
            build_callbacks(config.callbacks, callbacks)
        if on_this_machine:
            check_buffers(model, config.total_timesteps, config.hardware.ranks)
        if config.algo._target_:
            _check_saving(model)
        return model


def spaces_only(config: TrainConfig) -> SpacesVecEnv:
    """Return a stand-in for the training environments that has only their spaces."""
    observations, actions, trial = quick_check(config.env, config.hardware)
    stacks_frames = family_of(config.env).stacks_frames
    return SpacesVecEnv(config.n_envs, observations, actions, stacks_frames, trial.recipe)


def _check_environment(config: TrainConfig) -> None:
    env, algo = config.env, config.algo
    trial = quick_check(env, config.hardware).trial
    runs_natively(env, config.hardware)  # This raises if it was asked for in vain.
    if trial.batch:
        _check_simulator(config, trial.batch)
    if algorithm_of(algo).masked and not trial.has_masks:
        other = "set algo.use_masks=false" if algorithm_of(algo).recurrent else "use algo=ppo"
        raise InputError(
            f"{algo.name} needs masks, and {env.name} has none. Give it a method "
            f"action_masks() that returns True for each legal action, or {other}."
        )
    if uses_her(algo) and trial.recipe:
        adapter = Adaptation(**trial.recipe).observation
        if any(map(adapter.changes, ("achieved_goal", "desired_goal"))):
            raise InputError(
                "HER hands the goals to compute_reward as the policy sees them, so they cannot be "
                f"adapted: {'; '.join(adapter.notes)}. Declare each goal as a Box of numbers."
            )
    _check_variant("eval.kwargs", config)
    check_final_scoring(config)


def check_final_scoring(config: TrainConfig) -> None:
    """Raise if the held-out test or a baseline could not be scored at the end of the run."""
    _check_variant("test.kwargs", held_out_config(config))
    _check_baselines(config)


def _check_variant(key: str, config: TrainConfig) -> None:
    """Raise unless the environment that `config` evaluates in works, and has training's spaces."""
    if not config.eval.kwargs:
        return
    try:
        variant = quick_check(evaluation_env(config), config.hardware)
    except InputError as error:
        raise InputError(f"With {key}={config.eval.kwargs}: {error}") from None
    if misfits := space_mismatches(quick_check(config.env, config.hardware)[:2], variant[:2]):
        raise InputError(
            f"The policy would not fit the variant of {key}: {'; '.join(misfits)}. "
            "Change only what leaves the spaces as they are."
        )


def _check_baselines(config: TrainConfig) -> None:
    """Load each rule, and play it for as many steps as the environment's own trial could take."""
    steps = quick_check(config.env, config.hardware).trial.steps
    backend = trial_backend(config.env, config.hardware)
    hardware = dataclasses.replace(config.hardware, vec=backend.kind, ranks=1, nodes=1)
    for source in config.baselines:
        rule = load_rule(source, "baselines")
        rule.settings(config)  # This raises for an environment that the rule cannot act in.
        if steps and source != RANDOM:
            # A second copy shows whether the rule can be copied.
            episodes = 2 if config.env.is_batched else 1
            spare = dataclasses.replace(config, hardware=hardware)
            evaluate_rule(rule, spare, episodes=episodes, max_steps=steps)


def _check_simulator(config: TrainConfig, facts: BatchFacts) -> None:
    if facts.fixed_size not in (None, config.n_envs):
        raise InputError(
            f"{config.env.name} always has {facts.fixed_size} copies. Set "
            f"n_envs={facts.fixed_size}, or let it take their number as num_envs."
        )
    is_unknown = has_own_buffer(config.algo) and not uses_her(config.algo)
    shares_rows = getattr(config.algo, "optimize_memory_usage", False)
    if facts.has_reset_steps and config.n_envs > 1 and (is_unknown or shares_rows):
        key = "replay_buffer_class" if is_unknown else "optimize_memory_usage"
        raise InputError(
            f"{config.env.name} spends a step on each reset, which rlx cannot keep out of the "
            f"buffer under algo.{key}. Leave that out, or have the simulator reset in SAME_STEP."
        )


def trial_env(config: TrainConfig) -> VecEnv:
    """Return environments on which to build a model that will not be trained."""
    if not config.algo._target_:
        return spaces_only(config)
    # A subclass may ask anything of its environments as it is built.
    tracker = make_tracker(with_batched_key(config), trial_backend(config.env, config.hardware))
    return TrainingVecEnv(tracker, lambda episodes: None)


def _with_small_buffer(config: TrainConfig) -> TrainConfig:
    """Shrink the replay buffer, for a machine that only checks the configuration."""
    algo: Any = config.algo
    if getattr(algo, "buffer_size", 0) > _SMALL_BUFFER:
        algo = dataclasses.replace(algo, buffer_size=_SMALL_BUFFER)
    return dataclasses.replace(config, algo=algo)


def _build(config: TrainConfig, env: VecEnv, trains_here: bool) -> BaseAlgorithm:
    try:
        with refusing_huge_networks(trains_here=trains_here):
            return build_agent(config, env, torch.device("cpu")).model
    except MemoryError as error:
        algo: Any = config.algo
        has_replay = hasattr(algo, "buffer_size")
        if not (trains_here or has_replay) and getattr(algo, "n_steps", 0) > _SHORT_ROLLOUT:
            shorter = dataclasses.replace(algo, n_steps=_SHORT_ROLLOUT)
            return _build(dataclasses.replace(config, algo=shorter), env, trains_here)
        size = "algo.buffer_size" if has_replay else "algo.n_steps or n_envs"
        raise InputError(f"The buffer does not fit in memory: {error}. Lower {size}.") from None
    except (AssertionError, TypeError, ValueError, NotImplementedError) as error:
        if isinstance(error, TypeError) and (known := explain_unknown_argument(config.algo, error)):
            raise known from None
        if "input_size should be of type int" in str(error):
            raise InputError(
                "sb3-contrib cannot build an LSTM for MultiDiscrete observations. Add "
                "'env.wrappers=[FlattenObservation]', which encodes them in the same way."
            ) from None
        if config.algo._target_ and _comes_from_users_code(error):
            raise
        raise InputError(
            f"SB3 refuses these settings for {config.algo.name}: {error}\n"
            "`rlx train --cfg job` with the same keys shows them all."
        ) from None


def _comes_from_users_code(error: BaseException) -> bool:
    """Return whether user code raised the error, itself or through torch or NumPy."""
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [name.partition(".")[0] for name in modules]
    callers = [package for package in packages if package not in _NUMERICAL_PACKAGES]
    return callers[-1] not in _ALGORITHM_PACKAGES


def _check_saving(model: BaseAlgorithm) -> None:
    try:
        model.save(io.BytesIO())
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} cannot be saved: {error}. SB3 pickles all of a model's "
            "attributes; name those that it should not in _excluded_save_params."
        ) from None
