"""Looking at a new run's environment, subclass and `init=`, for the facts that the recipe needs."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from rlx.config.general_recipe import Part, Task
from rlx.config.schema import TrainConfig
from rlx.config.secrets import check_variables
from rlx.config.settings import flatten
from rlx.envs.adaptation import Adaptation, is_large_image
from rlx.envs.copies import Copies, examine_copies
from rlx.envs.quick_check import quick_check
from rlx.errors import InputError
from rlx.policies.files import find_init
from rlx.runs.archive import Reference, is_plain, read_attributes
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.user_code import add_to_module_path, import_object, names_used_by

_LAYER_KEYS = (
    "net_arch",
    "activation_fn",
    "n_quantiles",
    "n_atoms",
    "v_max",
    "lstm_hidden_size",
    "with_bias",
    "squash_output",
)
_ACTING_NAMES = {
    "predict",
    "evaluate_policy",
    "obs_to_tensor",
    "predict_values",
    "get_distribution",
}
_NORMALIZING_NAMES = {"normalize_obs", "sync_envs_normalization", "get_vec_normalize_env"}


def inspect_task(config: TrainConfig, with_copies: bool, callbacks: Sequence[object] = ()) -> Task:
    """Try spare copies of the environment. Raises InputError if it cannot train.

    If `with_copies` is true, also find out whether many copies are cheap and safe. `callbacks`
    are those given from Python.
    """
    check_variables(config.to_dict())
    add_to_module_path(os.getcwd())
    with kill_descendants_on_exit(), warn_of_stalls(StallWatch(), config.hardware.timeout):
        observations, actions, trial = quick_check(config.env, config.hardware)
        copies = examine_copies(config.env, config.hardware) if with_copies else Copies()
        own_values = subclass_defaults(config)
    parts = observations.items() if isinstance(observations, spaces.Dict) else [("", observations)]
    return Task(
        observations={key: _kind_of(space) for key, space in parts},
        adapts_images=bool(trial.recipe) and _adapts_images(**trial.recipe or {}),
        is_continuous=isinstance(actions, spaces.Box),
        has_masks=trial.has_masks,
        is_batched=trial.batch is not None,
        fixed_size=trial.batch.fixed_size if trial.batch else None,
        one_copy_because=copies.obstacle,
        episode_length=copies.episode_length,
        has_acting_callback=_has_acting_callback(config, callbacks),
        subclass_values=flatten(own_values, "algo."),
        initial_layers=_initial_layers(config),
    )


def subclass_defaults(config: TrainConfig) -> dict[str, Any]:
    """Return the `algo` keys that a subclass's own defaults set, with their values."""
    if not config.algo._target_ or config.algo.user_keys is None:
        return {}
    # Importing torch is slow.
    from rlx.algorithms.rng import preserved_rng
    from rlx.algorithms.sb3.subclass import subclass_values
    from rlx.training.preflight import trial_env

    with preserved_rng(), contextlib.closing(trial_env(config)) as env:
        return subclass_values(config.algo, env)


def _has_acting_callback(config: TrainConfig, given: Sequence[object]) -> bool:
    """Return whether a callback's code asks the policy for actions, and knows of no normaliser."""
    named = [
        import_object(path, f"callbacks.{key}")
        for key, path in flatten(config.callbacks).items()
        # A name without a module is that of one of SB3's own callbacks.
        if key.endswith("_target_") and re.search("[.:]", str(path))
    ]
    names = names_used_by([*named, *given, *map(type, given)])
    return bool(names & _ACTING_NAMES) and not names & _NORMALIZING_NAMES


def _initial_layers(config: TrainConfig) -> dict[str, Any]:
    """Return the `policy_kwargs` that shape the network of `init=`, as a config has them."""
    if not config.init:
        return {}
    try:
        saved = read_attributes(find_init(config, os.getcwd()).model).get("policy_kwargs")
    except InputError:  # The checks of the run say why. A sweep may have a copy of its own.
        return {}
    layers = {key: saved[key] for key in _LAYER_KEYS if isinstance(saved, dict) and key in saved}
    if isinstance(activation := layers.get("activation_fn"), Reference):
        layers["activation_fn"] = activation.path
    return {key: value for key, value in layers.items() if is_plain(value)}


def _kind_of(space: Space[Any]) -> Part:
    if not isinstance(space, spaces.Box):
        return Part.DISCRETE
    is_bytes = space.dtype == "uint8" and not space.low.any() and (space.high == 255).all()
    return Part.IMAGE if is_bytes and is_large_image(space) else Part.NUMBERS


def _adapts_images(observation_space: Space[Any], action_space: Space[Any], images: bool) -> bool:
    adapted, as_declared = (
        Adaptation(observation_space, action_space, flag).observation for flag in (images, False)
    )
    return adapted.notes != as_declared.notes
