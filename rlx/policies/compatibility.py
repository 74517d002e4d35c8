"""Check that a saved model has all its parts, and would act here as it did in training."""

import dataclasses
import math
import shlex

import torch
from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.policy import missing_statistics_error, space_mismatches
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.weights import is_ars
from rlx.config.algorithms import AlgoConfig, Algorithm
from rlx.config.environments import EnvConfig, GymConfig
from rlx.config.schema import TrainConfig
from rlx.config.words import as_word
from rlx.envs.quick_check import quick_check
from rlx.envs.state import saved_layers
from rlx.envs.wrapper_functions import Effect, changing_wrappers, class_name
from rlx.errors import InputError
from rlx.policies.saved_model import SavedModel
from rlx.runs.folder import PolicyFolder
from rlx.system.user_code import import_object

_NORMALIZING_WRAPPER = "NormalizeObservation"
# These `env` keys change the time between two actions, which no space shows.
_TIME_KEYS = "action_repeat", "frame_skip"
_MISMATCHES_SHOWN = 4


def check_files(saved: SavedModel) -> None:
    """Raise InputError if a file that rlx saved with the model is missing."""
    files, folder = saved.files, PolicyFolder(saved.files.model.parent)
    needed = set(saved.attributes.get("saved_beside", []))
    if files.source_run is None:
        # The normaliser has been searched for, and check_environment decides about the state.
        needed -= {folder.normalizer.name, folder.env_state.name}
    elif files.source_run.config.normalize.obs:
        needed.add(folder.normalizer.name)
    if files.normalizer:
        needed.discard(folder.normalizer.name)
    for name in sorted(needed):
        if files.model != folder.model or not (folder.path / name).exists():
            raise InputError(
                f"{files.model} was saved with {name}, on which its actions may depend, and that "
                "is not beside it. Restore it, or name one of the run's checkpoints."
            )


def check_subclass_not_needed(saved: SavedModel) -> None:
    """Raise InputError if a lone archive needs the user's subclass in order to act."""
    subclass = saved.trained_with.subclass
    if saved.files.source or not subclass:
        return
    if saved.files.algorithm_state or overrides_predict(subclass):
        raise InputError(
            f"{saved.files.model} acts through {subclass}, whose arguments are in its run's "
            "run.json. Name the run, or one of its checkpoints."
        )


def overrides_predict(subclass: str) -> bool:
    """Return whether the user's algorithm at this import path has a `predict` of its own."""
    module = import_object(subclass, f"The policy's algorithm, {subclass}").predict.__module__
    return not module.startswith(("stable_baselines3.", "sb3_contrib."))


def check_environment(
    saved: SavedModel, algorithm: Algorithm, config: TrainConfig, *, is_variant: bool
) -> None:
    """Raise InputError unless the model can act in the environment of `config` as it was trained.

    `is_variant` says that the user has changed the environment on purpose, so more may differ.
    """
    observation_space, action_space, trial = quick_check(config.env, config.hardware)
    env, trained_keys, model = config.env, saved.trained_with.env_keys, saved.files.model
    stateful = saved_layers(saved.files.read_env_state())
    needed = _needed_wrappers(saved, env, stateful, is_variant=is_variant)
    if missing := [name for name in needed if name not in trial.layers]:
        remedy = shlex.quote(f"env.wrappers={as_word(trained_keys.get('wrappers') or missing)}")
        raise InputError(
            f"{model} was trained under {', '.join(missing)}, and this environment lacks that. "
            f"Add {remedy}."
        )
    if mismatches := space_mismatches(saved.spaces, (observation_space, action_space)):
        hint = _frame_stack_hint(saved.spaces[0], observation_space, env)
        raise InputError(
            f"{model} does not fit {env.name}: {'; '.join(mismatches)}. "
            f"Give env= and the env.* keys that it was trained with{hint}."
        )
    if _NORMALIZING_WRAPPER in trial.layers and _NORMALIZING_WRAPPER not in stateful:
        raise missing_statistics_error(_NORMALIZING_WRAPPER)
    if algorithm.masked and not trial.has_masks:
        raise InputError(
            f"{model} needs masks, and {env.name} has none. Give it a method action_masks(), or "
            "add 'env.wrappers=[{ActionMasker:{action_mask_fn:module.function}}]'."
        )
    if is_variant:
        return
    for key in _TIME_KEYS:
        if key in trained_keys and hasattr(env, key) and getattr(env, key) != trained_keys[key]:
            raise InputError(
                f"{model} was trained with env.{key}={trained_keys[key]}, and this environment has "
                f"{getattr(env, key)}. Add env.{key}={trained_keys[key]}."
            )


def _needed_wrappers(
    saved: SavedModel, env: EnvConfig, stateful: list[str], *, is_variant: bool
) -> list[str]:
    """Return the class names of training's wrappers that the model cannot do without.

    `stateful` names the wrappers whose state was saved with the model.
    """
    effects = {_NORMALIZING_WRAPPER: Effect.FUNCTION} if _NORMALIZING_WRAPPER in stateful else {}
    wrappers = saved.trained_with.env_keys.get("wrappers")
    if isinstance(env, GymConfig) and wrappers:
        as_trained = dataclasses.replace(env, wrappers=wrappers, frame_stack=1)
        if as_trained.wrapper_calls != env.wrapper_calls:
            try:
                effects |= changing_wrappers(as_trained)
            except Exception:
                # The wrappers fail on this environment, so nothing shows that they are harmless.
                effects |= {class_name(path): Effect.OTHER for path, _ in as_trained.wrapper_calls}
    # A variant may leave out noise or a delay, but not a scale or learnt statistics.
    return [
        name
        for name, effect in effects.items()
        if not is_variant or effect == Effect.FUNCTION or name in stateful
    ]


def _frame_stack_hint(trained_on: Space, current: Space, env: EnvConfig) -> str:
    trained_size, size = (math.prod(space.shape or ()) for space in (trained_on, current))
    frames, remainder = divmod(trained_size * getattr(env, "frame_stack", 1), size)
    return f", perhaps env.frame_stack={frames}" if trained_size > size and not remainder else ""


def model_mismatches(
    saved: SavedModel,
    model: BaseAlgorithm,
    algo: AlgoConfig | None = None,
    *,
    compare_activations: bool = True,
) -> list[str]:
    """Describe why the saved weights would act differently in `model`: its spaces or its layers.

    `algo` is passed on to `SavedModel.architecture`.
    """
    if mismatches := space_mismatches(saved.spaces, (model.observation_space, model.action_space)):
        return mismatches
    here, there = (
        {name: str(list(tensor.shape)) for name, tensor in weights.items()}
        for weights in (model.policy.state_dict(), saved.weights["parameters"]["policy"])
    )
    if here == there and compare_activations:
        # Activations have no weights, so only the built networks show them.
        network = _build_network(saved, model, algo or AlgoConfig(name=""))
        here, there = _activations(model.policy), _activations(network)
    mismatches = [
        f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"
        for name in there | here
        if here.get(name) != there.get(name)
    ]
    if len(mismatches) > _MISMATCHES_SHOWN:
        mismatches[_MISMATCHES_SHOWN:] = [f"and {len(mismatches) - _MISMATCHES_SHOWN} more"]
    return mismatches


def _build_network(saved: SavedModel, model: BaseAlgorithm, algo: AlgoConfig) -> torch.nn.Module:
    """Build the saved architecture, with fresh weights, for the spaces of `model`."""
    policy_class, kwargs = saved.architecture(algo)
    if not is_ars(model):  # ARS's network has no optimiser.
        kwargs["lr_schedule"] = model.lr_schedule
    if saved.attributes.get("use_sde"):
        kwargs["use_sde"] = True
    with preserved_rng():
        return policy_class(model.observation_space, model.action_space, **kwargs)


def _activations(network: torch.nn.Module) -> dict[str, str]:
    """Return the class name of each innermost module that has no weights."""
    return {
        name: type(module).__name__
        for name, module in network.named_modules()
        if not list(module.children()) and not module.state_dict()
    }
