"""Checking the policy that `init=` names against the run that is to start from it."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.policy_files import PolicyFiles, find_init

log = logging.getLogger(__name__)


def with_init_normalizer(
    config: TrainConfig, overrides: Iterable[str], working_dir: str
) -> TrainConfig:
    """The configuration, normalising as the policy of `init=` did, except where the user chose."""
    if not config.init:
        return config
    from rlx.algorithms.saved_model import read_normalizer

    saved = read_normalizer(find_init(config.init, working_dir))
    if saved is None:
        return config
    theirs: dict[str, Any] = {
        "obs": saved.norm_obs,
        "reward": saved.norm_reward,
        "clip_obs": float(saved.clip_obs),
        "clip_reward": float(saved.clip_reward),
    }
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    taken = {key: value for key, value in theirs.items() if f"normalize.{key}" not in typed}
    return dataclasses.replace(config, normalize=dataclasses.replace(config.normalize, **taken))


def check_init(config: TrainConfig, files: PolicyFiles, model: Any) -> None:
    """Raise unless the saved policy would act in `model` as it did where it was trained."""
    from rlx.algorithms.saved_model import SavedModel

    saved = SavedModel.read(files)
    if misfits := saved.misfits(model):
        shaping = ("net_arch", "activation_fn")
        theirs = saved.data.get("policy_kwargs", {})
        had = {
            key: getattr(theirs[key], "__name__", theirs[key]) for key in shaping if key in theirs
        }
        raise InputError(
            f"init={config.init} does not fit this run: {'; '.join(misfits)}. Give the env, algo "
            f"and algo.policy_kwargs that it was trained with ({had or 'SB3 default networks'})."
        )
    was_normalized = bool(saved.normalizer and saved.normalizer.norm_obs)
    if was_normalized and not config.normalize.obs:
        raise InputError(
            f"init={config.init} was trained on normalised observations ({files.normalizer}). "
            "Leave out normalize.obs=false."
        )
    if config.normalize.obs and not was_normalized:
        raise InputError(
            f"This run normalises observations, and init={config.init} comes with no statistics "
            "for that. If it was trained without, add normalize.obs=false. If not, put its "
            "vecnormalize.pkl beside it."
        )
    statistics = f", with the statistics in {files.normalizer}" if files.normalizer else ""
    log.info("Starting from the weights in %s%s.", files.model, statistics)
