"""Refusing a saved policy that lacks a part, or an environment in which it would act otherwise."""

import dataclasses
import math
import shlex
from typing import Any

from rlx.algorithms.policy import lacking_statistics
from rlx.algorithms.saved_model import SavedModel
from rlx.config.algorithms import Algorithm
from rlx.config.environments import GymConfig
from rlx.config.overrides import as_word
from rlx.config.schema import TrainConfig
from rlx.envs.checks.quick import quick_check
from rlx.envs.state import saved_layers
from rlx.envs.wrapper_functions import Effect, changing_wrappers, class_name
from rlx.errors import InputError
from rlx.runs.folder import PolicyFolder
from rlx.runs.record import read_record
from rlx.system.imports import import_object

_NORMALIZER = "NormalizeObservation"
# These change how much time lies between two actions, which no space shows.
_TIME_KEYS = "action_repeat", "frame_skip"


def trained_with(saved: SavedModel) -> tuple[dict[str, Any], str | None]:
    """The `env` keys and the subclass that trained a model. Only rlx records them."""
    if source := saved.files.source:
        config = read_record(source).config
        return config["env"], config["algo"].get("_target_")
    facts = saved.data.get("trained_with", {})
    return facts.get("env", {}), facts.get("subclass")


def overrides_predict(subclass: str) -> bool:
    """Whether a user's algorithm has a `predict` of its own."""
    module = import_object(subclass, f"The policy's algorithm, {subclass}").predict.__module__
    return not module.startswith(("stable_baselines3.", "sb3_contrib."))


def check_can_act(saved: SavedModel) -> None:
    """Raise if a subclass acts for a model, and only the archive is at hand."""
    subclass = trained_with(saved)[1]
    if saved.files.source or not subclass:
        return
    if saved.files.algorithm_state or overrides_predict(subclass):
        raise InputError(
            f"{saved.files.model} acts through {subclass}, whose arguments are in its run's "
            "run.json. Name the run, or one of its checkpoints."
        )


def check_complete(saved: SavedModel) -> None:
    """Raise if a file is missing that rlx saved with a model."""
    files, folder = saved.files, PolicyFolder(saved.files.model.parent)
    needed = set(saved.data.get("saved_beside", []))
    if files.source is None:
        # The normaliser has been looked for, and the environment decides if its state is needed.
        needed -= {folder.normalizer.name, folder.env_state.name}
    elif read_record(files.source).config["normalize"]["obs"]:
        needed.add(folder.normalizer.name)
    if files.normalizer:
        needed.discard(folder.normalizer.name)
    for name in sorted(needed):
        if files.model != folder.model or not (folder.path / name).exists():
            raise InputError(
                f"{files.model} was saved with {name}, on which its actions may depend, and that "
                "is not beside it. Restore it, or name one of the run's checkpoints."
            )


def check_environment(
    saved: SavedModel, algorithm: Algorithm, config: TrainConfig, *, is_variant: bool = False
) -> None:
    """Raise unless the environment of `config` shows a model what training's did.

    In a variant the user has changed the run's own keys on purpose, and more may differ.
    """
    observations, actions, trial = quick_check(config.env, config.hardware)
    env, trained, name = config.env, trained_with(saved)[0], saved.files.model
    learnt = saved_layers(saved.files.read_env_state())
    dropped = _dropped_wrappers(config, trained, trial.layers, learnt, is_variant=is_variant)
    if dropped:
        wrappers = trained.get("wrappers")
        word = shlex.quote(f"env.wrappers={as_word(wrappers or dropped)}")
        raise InputError(
            f"{name} was trained under {', '.join(dropped)}, and this environment lacks that. "
            f"Add {word}."
        )
    if misfits := saved.space_misfits(observations, actions):
        sizes = [math.prod(x.shape or ()) for x in (saved.data["observation_space"], observations)]
        stack, rest = divmod(sizes[0] * getattr(env, "frame_stack", 1), sizes[1])
        example = f", perhaps env.frame_stack={stack}" if sizes[0] > sizes[1] and not rest else ""
        raise InputError(
            f"{name} does not fit {env.name}: {'; '.join(misfits)}. "
            f"Give env= and the env.* keys that it was trained with{example}."
        )
    if _NORMALIZER in trial.layers and _NORMALIZER not in learnt:
        raise lacking_statistics(_NORMALIZER)
    if algorithm.masked and not trial.has_masks:
        raise InputError(
            f"{name} needs masks, and {env.name} has none. Give it a method action_masks(), or add "
            "'env.wrappers=[{ActionMasker:{action_mask_fn:module.function}}]'."
        )
    for key in [] if is_variant else _TIME_KEYS:
        if key in trained and trained[key] != getattr(env, key, trained[key]):
            raise InputError(
                f"{name} was trained with env.{key}={trained[key]}, and this environment has "
                f"{getattr(env, key)}. Add env.{key}={trained[key]}."
            )


def _dropped_wrappers(
    config: TrainConfig,
    trained: dict[str, Any],
    present: list[str],
    learnt: list[str],
    *,
    is_variant: bool,
) -> list[str]:
    """The wrappers of training that changed observations or actions, and are not `present`."""
    changing = {_NORMALIZER: Effect.FUNCTION} if _NORMALIZER in learnt else {}
    if isinstance(config.env, GymConfig) and trained.get("wrappers"):
        as_trained = dataclasses.replace(config.env, wrappers=trained["wrappers"], frame_stack=1)
        if as_trained.wrapper_calls != config.env.wrapper_calls:
            try:
                changing |= changing_wrappers(as_trained)
            except Exception:
                # They do not fit this environment, so nothing shows that they can be left out.
                changing |= {class_name(path): Effect.OTHER for path, _ in as_trained.wrapper_calls}
    # Noise or a delay may be left out on purpose. A scale or learnt statistics may not.
    return [
        name
        for name, effect in changing.items()
        if name not in present and (effect == Effect.FUNCTION or name in learnt or not is_variant)
    ]
