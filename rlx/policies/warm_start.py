"""`init=`: check that a new run can start from a saved policy, and normalise as that policy did.

Every new run passes through here, so torch is imported only for a run that has `init=`.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx.config.algorithms import algorithm_of
from rlx.config.schema import TrainConfig
from rlx.config.words import key_of
from rlx.errors import InputError
from rlx.policies.files import PolicyFiles, find_init
from rlx.policies.loading import SavedPolicy

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecNormalize

    from rlx.policies.saved_model import SavedModel

_SAMPLED_OBSERVATIONS = 32

log = logging.getLogger(__name__)


def with_init_normalizer(
    config: TrainConfig, overrides: Iterable[str], working_dir: str
) -> TrainConfig:
    """Return `config` with the `normalize` keys of the saved policy, except those the user set."""
    path = find_init(config, working_dir).normalizer if config.init else None
    if path is None:
        return config
    from rlx.policies.normalizer import read_normalizer

    normalizer = read_normalizer(path)
    saved: dict[str, Any] = {
        "obs": normalizer.norm_obs,
        "reward": normalizer.norm_reward,
        "clip_obs": float(normalizer.clip_obs),
        "clip_reward": float(normalizer.clip_reward),
        "epsilon": float(normalizer.epsilon),
        "obs_keys": _normalized_keys(normalizer),
    }
    user_keys = set(map(key_of, overrides))
    values = {key: value for key, value in saved.items() if f"normalize.{key}" not in user_keys}
    return dataclasses.replace(config, normalize=dataclasses.replace(config.normalize, **values))


def check_init(config: TrainConfig, files: PolicyFiles, model: "BaseAlgorithm") -> None:
    """Raise InputError unless the saved policy would act in `model` as it did in its training."""
    from rlx.policies.compatibility import check_environment, check_files, model_mismatches
    from rlx.policies.saved_model import SavedModel

    saved = SavedModel.read(files)
    check_files(saved)
    # A user who gives wrappers or an action repeat changes the environment on purpose.
    is_variant = bool(getattr(config.env, "wrappers", ())) or config.env.frames_per_step > 1
    check_environment(saved, algorithm_of(config.algo), config, is_variant=is_variant)
    if mismatches := model_mismatches(saved, model, config.algo):
        raise InputError(
            f"init={config.init} does not fit this run: {'; '.join(mismatches)}. Give the env, "
            f"algo and algo.policy_kwargs that it was trained with ({_describe_network(saved)})."
        )
    _check_normalizer(config, saved, model)
    subclass = saved.trained_with.subclass
    if subclass and subclass != config.algo._target_ and _needs(subclass, saved, config, model):
        raise InputError(
            f"init={config.init} acts through {subclass} and its state, which this run does not "
            f"have. Add algo._target_={subclass}."
        )
    statistics = f", with the statistics in {files.normalizer}" if files.normalizer else ""
    log.info("Starting from the weights in %s%s.", files.model, statistics)


def _describe_network(saved: "SavedModel") -> str:
    kwargs = saved.attributes.get("policy_kwargs", {})
    shown = {
        key: getattr(kwargs[key], "__name__", kwargs[key])
        for key in ("net_arch", "activation_fn")
        if key in kwargs
    }
    return str(shown) if shown else "SB3 default networks"


def _normalized_keys(normalizer: "VecNormalize | None") -> list[str] | None:
    """Return the keys of a Dict observation that are normalised, or None for any other."""
    if normalizer and normalizer.norm_obs and isinstance(normalizer.obs_rms, dict):
        return list(normalizer.obs_rms)
    return None


def _check_normalizer(config: TrainConfig, saved: "SavedModel", model: "BaseAlgorithm") -> None:
    from rlx.algorithms.policy import frame_ages

    if not (saved.normalizer and saved.normalizer.norm_obs):
        if config.normalize.obs:
            raise InputError(
                f"This run normalises observations, and init={config.init} comes with no "
                "statistics for that. If it was trained without, add normalize.obs=false. If not, "
                "add vecnormalize=FILE."
            )
        return
    if not config.normalize.obs:
        raise InputError(
            f"init={config.init} was trained on normalised observations "
            f"({saved.files.normalizer}). Leave out normalize.obs=false."
        )
    keys = _normalized_keys(saved.normalizer)
    if set(keys or []) != set(_normalized_keys(model.get_vec_normalize_env()) or []):
        raise InputError(
            f"init={config.init} normalised the keys {keys}. Leave out normalize.obs_keys."
        )
    if frame_ages(saved.normalizer, model.observation_space):
        raise InputError(
            f"init={config.init} normalised each frame and stacked them afterwards, and rlx trains "
            "in the other order, so it would start from another policy. rlx eval, record and "
            "export take this model; to train it on, use SB3."
        )


def _needs(subclass: str, saved: "SavedModel", config: TrainConfig, model: "BaseAlgorithm") -> bool:
    """Return whether the subclass that trained a policy has a part in its actions."""
    from rlx.policies.compatibility import overrides_predict

    if overrides_predict(subclass):
        return True
    if not saved.files.algorithm_state:
        return False
    # The subclass's state may reach into the network, so compare actions with and without it.
    as_trained = SavedPolicy.from_archive(saved.files, config)
    with_subclass = dataclasses.replace(as_trained, has_new_env=False).load().model
    if hasattr(model, "load_state_dict"):
        return True  # this run's own subclass would be handed the other's state
    saved.load_network(model)
    space = copy.deepcopy(model.observation_space)
    space.seed(0)
    observations = [space.sample() for _ in range(_SAMPLED_OBSERVATIONS)]
    expected = [with_subclass.predict(x, deterministic=True)[0] for x in observations]
    actual = [model.predict(x, deterministic=True)[0] for x in observations]
    return not np.allclose(expected, actual)
