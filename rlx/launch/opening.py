"""What a run says as it starts: whose values it uses, and what rlx has made of its environment."""

import logging

from rlx.config.algorithms import algorithm_of
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.config.suites import env_keys, is_id
from rlx.config.tuned import shipped_values
from rlx.envs.checks.quick import quick_check
from rlx.envs.spaces.adaptation import Adaptation

log = logging.getLogger(__name__)


def log_opening(config: TrainConfig) -> None:
    """Log the first lines of a run."""
    from rlx.algorithms.arguments import explain_policy

    env, algo = config.env, config.algo
    log.info("%s on %s, with %s.", algo.name, env.name, _whose_values(config))
    observations, _, trial = quick_check(env, config.hardware)
    if trial.recipe and (notes := Adaptation(**trial.recipe).notes):
        log.info("Adapted for SB3: %s.", "; ".join(" ".join(each.split()) for each in notes))
    if reason := explain_policy(algo, observations):
        log.info("%s", reason)
    for warning in trial.warnings:
        log.warning("%s", warning)
    if trial.has_masks and not algorithm_of(algo).masked:
        log.warning(
            "%s has action_masks(), which %s ignores, so it will get actions that are masked. "
            "algo=maskable_ppo keeps to them.",
            *(env.name, algo.name),
        )
    if unseen := [key for key in env.info_sums if trial.steps and key not in trial.info_keys]:
        log.warning(
            "env.info_sums: info had no %s in %s trial steps, and an absent key counts as 0. "
            "It had: %s.",
            *(", ".join(unseen), trial.steps, ", ".join(sorted(trial.info_keys)) or "no keys"),
        )


def _whose_values(config: TrainConfig) -> str:
    if config.tuned_by:
        return f"tuned values from {config.tuned_by}"
    env = config.env
    if isinstance(env, GymConfig) and is_id(env.id):
        values = shipped_values(config.algo.name, env_keys(env.id)[0], env.id, env.id)
        if values.get("tuned_by"):
            return f"default values; env={env.id} would take those of {values['tuned_by']}"
    return "default values: there are no tuned ones for it"
