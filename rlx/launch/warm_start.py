"""Checking the policy that `init=` names against the run that is to start from it."""

import copy
import dataclasses
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx.config.algorithms import algorithm_of
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.evaluation.saved_policy import SavedPolicy
from rlx.runs.policy_files import PolicyFiles, find_init

if TYPE_CHECKING:
    from rlx.algorithms.saved_model import SavedModel

_SAMPLED_OBSERVATIONS = 32

log = logging.getLogger(__name__)


def with_init_normalizer(
    config: TrainConfig, overrides: Iterable[str], working_dir: str
) -> TrainConfig:
    """The configuration, normalising as the policy of `init=` did, except where the user chose."""
    if not config.init:
        return config
    from rlx.algorithms.saved_model import read_normalizer

    saved = read_normalizer(find_init(config, working_dir))
    if saved is None:
        return config
    theirs: dict[str, Any] = {
        "obs": saved.norm_obs,
        "reward": saved.norm_reward,
        "clip_obs": float(saved.clip_obs),
        "clip_reward": float(saved.clip_reward),
        "epsilon": float(saved.epsilon),
        "obs_keys": _normalized_keys(saved),
    }
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    taken = {key: value for key, value in theirs.items() if f"normalize.{key}" not in typed}
    return dataclasses.replace(config, normalize=dataclasses.replace(config.normalize, **taken))


def check_init(config: TrainConfig, files: PolicyFiles, model: Any) -> None:
    """Raise unless the saved policy would act in `model` as it did where it was trained."""
    from rlx.algorithms.saved_model import SavedModel
    from rlx.evaluation.policy_checks import check_complete, check_environment, trained_with

    saved = SavedModel.read(files)
    subclass = trained_with(saved)[1]
    check_complete(saved)
    # Whoever gives wrappers or a repeat of their own means the environment to be another.
    is_variant = bool(getattr(config.env, "wrappers", ())) or config.env.frames_per_step > 1
    check_environment(saved, algorithm_of(config.algo), config, is_variant=is_variant)
    if misfits := saved.misfits(model, config.algo):
        shaping = ("net_arch", "activation_fn")
        theirs = saved.data.get("policy_kwargs", {})
        had = {
            key: getattr(theirs[key], "__name__", theirs[key]) for key in shaping if key in theirs
        }
        raise InputError(
            f"init={config.init} does not fit this run: {'; '.join(misfits)}. Give the env, algo "
            "and algo.policy_kwargs that it was trained with "
            f"({had or 'SB3 default networks'})."
        )
    _check_normalizer(config, saved, model)
    if subclass and subclass != config.algo._target_:
        _check_without_subclass(config, saved, model, subclass)
    statistics = f", with the statistics in {files.normalizer}" if files.normalizer else ""
    log.info("Starting from the weights in %s%s.", files.model, statistics)


def _normalized_keys(normalizer: Any) -> list[str] | None:
    has_keys = normalizer.norm_obs and isinstance(normalizer.obs_rms, dict)
    return list(normalizer.obs_rms) if has_keys else None


def _check_normalizer(config: TrainConfig, saved: "SavedModel", model: Any) -> None:
    from rlx.algorithms.policy import frame_ages

    normalizer = saved.normalizer if saved.normalizer and saved.normalizer.norm_obs else None
    if normalizer is None:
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
    keys = _normalized_keys(normalizer)
    if sorted(keys or []) != sorted(_normalized_keys(model.get_vec_normalize_env()) or []):
        raise InputError(
            f"init={config.init} normalised the keys {keys}. Leave out normalize.obs_keys."
        )
    if frame_ages(normalizer, model.observation_space):
        raise InputError(
            f"init={config.init} normalised each frame and stacked them afterwards, and rlx trains "
            "in the other order, so it would start from another policy. rlx eval, record and "
            "export take this model; to train it on, use SB3."
        )


def _check_without_subclass(
    config: TrainConfig, saved: "SavedModel", model: Any, subclass: str
) -> None:
    """Raise unless the subclass that trained a policy has no part in its actions."""
    from rlx.evaluation.policy_checks import overrides_predict

    acts_itself = overrides_predict(subclass)
    if saved.files.algorithm_state and not acts_itself:
        # Its state may reach into the network, which shows in the actions.
        space = copy.deepcopy(model.observation_space)
        space.seed(0)
        observations = [space.sample() for _ in range(_SAMPLED_OBSERVATIONS)]
        model.policy.load_state_dict(saved.parameters["policy"])
        trained = SavedPolicy.of_archive(saved.files, config)
        theirs, ours = (
            np.array([each.predict(x, deterministic=True)[0] for x in observations])
            for each in (dataclasses.replace(trained, is_moved=False).load().model, model)
        )
        # Another subclass would be handed a state that is not its own.
        acts_itself = hasattr(model, "load_state_dict") or not np.allclose(theirs, ours)
    if acts_itself:
        raise InputError(
            f"init={config.init} acts through {subclass} and its state, which this run does not "
            f"have. Add algo._target_={subclass}."
        )
