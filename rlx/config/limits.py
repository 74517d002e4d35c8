"""The largest values that keys may have on any machine. Anything larger is a slip of the finger."""

from collections.abc import Iterator

from rlx.config.hyperparameters import OffPolicyConfig
from rlx.config.schema import TrainConfig
from rlx.config.validation import flatten

MOST_JOBS = 100_000
LIMITS = {
    "n_envs": 16_384,
    "hardware.ranks": 512,
    "hardware.nodes": 10_000,
    "hardware.threads": 1_024,
    "eval.episodes": 10_000_000,
    "env.frame_stack": 256,
    "algo.n_steps": 100_000_000,
    "algo.buffer_size": 1_000_000_000,
    "algo.n_delta": 1_000_000,
}
# An on-policy batch is never larger than the rollout, whatever the key says.
OFF_POLICY_LIMITS = {"algo.batch_size": 10_000_000}


def broken_limits(config: TrainConfig) -> Iterator[str]:
    """A message for each key that is over its limit."""
    values = flatten(config.to_dict())
    limits = LIMITS | OFF_POLICY_LIMITS if isinstance(config.algo, OffPolicyConfig) else LIMITS
    for key, most in limits.items():
        if isinstance(value := values.get(key), int) and value > most:
            yield f"{key}={value:,} is over the limit of {most:,}. Give a smaller value."
