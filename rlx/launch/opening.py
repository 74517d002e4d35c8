"""What a run says as it starts: whose values it uses, and what rlx has made of its environment."""

import contextlib
import logging

from rlx.config.algorithms import algorithm_of
from rlx.config.changes import with_env_of
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.suites import env_keys, is_id
from rlx.config.tuned import shipped_values
from rlx.config.validation import validate
from rlx.envs.checks.quick import quick_check
from rlx.envs.spaces.adaptation import Adaptation
from rlx.errors import InputError

log = logging.getLogger(__name__)


def log_opening(config: TrainConfig) -> None:
    """Log the first lines of a run."""
    from rlx.algorithms.arguments import explain_policy

    env, algo = config.env, config.algo
    log.info("%s on %s, with %s.", algo.label or algo.name, env.name, _whose_values(config))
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


def with_subclass_values(config: TrainConfig) -> TrainConfig:
    """The configuration as it is to be recorded: with the values that a subclass itself gives."""
    if not config.algo._target_ or config.algo.user_keys is None:
        return config
    from rlx.algorithms.rng import preserved_rng
    from rlx.algorithms.sb3.subclass import subclass_values
    from rlx.training.preflight import trial_env

    with preserved_rng(), contextlib.closing(trial_env(config)) as env:
        own = subclass_values(config.algo, env)
    values = config.to_dict()
    for key, value in own.items():
        try:
            validate(type(config.algo), values["algo"] | {key: value})
        except InputError:
            log.warning(
                "%s gives %s a value that algo.%s cannot hold. It trains on its own: %s.",
                *(config.algo._target_, key, key, value),
            )
        else:
            values["algo"][key] = value
    completed = parse_config(values)
    if changed := [key for key in own if getattr(completed.algo, key) != getattr(config.algo, key)]:
        log.info("%s has defaults of its own for %s.", config.algo._target_, ", ".join(changed))
    return with_env_of(config, completed)


def _whose_values(config: TrainConfig) -> str:
    if config.tuned_by:
        return f"tuned values from {config.tuned_by}"
    env = config.env
    if isinstance(env, GymConfig) and is_id(env.id):
        values = shipped_values(config.algo.name, env_keys(env.id)[0], env.id, env.id)
        if values.get("tuned_by"):
            return f"default values; env={env.id} would take those of {values['tuned_by']}"
    return "default values: there are no tuned ones for it"
