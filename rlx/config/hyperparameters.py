"""The `algo` keys: SB3's constructor arguments, under SB3's names and with SB3's defaults."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rlx.config.validation import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    matching,
    section,
    setting,
)

LINEAR_PREFIX = "lin_"


def _schedule(value: Any) -> float | str:
    try:
        start = float(str(value).removeprefix(LINEAR_PREFIX))
    except ValueError:
        start = math.nan
    if not 0 <= start < math.inf:
        raise ValueError("expected a number from 0 up, or lin_NUMBER for a linear fall to 0")
    return value if str(value).startswith(LINEAR_PREFIX) else start


Schedule = Annotated[float | str, PlainValidator(_schedule)]
TrainFrequency = PositiveCount | tuple[PositiveCount, Literal["step", "episode"]]
Learnt = Annotated[str, matching(r"auto(_[\d.e-]+)?", "auto or auto_START")]
GradientSteps = Annotated[Integer, Field(ge=-1)]

_LEARNING_RATE = "A number, or lin_NUMBER for a linear fall to 0."
_ROLLOUT = "Steps in each environment for one update."
_GAE = "The bias-variance trade-off of advantages."
_NORMALIZE = "Normalise the advantages of each batch."
_BATCH = "Samples in one gradient step."
_TAU = "How far each target update moves."
_TRAIN_FREQ = "Vector steps between updates, or [N,episode]."
_CLIP_NORM = "Gradients are clipped to this norm."
_SDE = "Explore with state-dependent noise (gSDE)."
_SDE_FREQ = "Steps between draws of gSDE noise; -1 is once a rollout."


@section
class AlgoConfig:
    """The keys that every algorithm has."""

    name: str
    policy: str = setting("auto", "MlpPolicy, CnnPolicy, MultiInputPolicy or an import path.")
    policy_kwargs: dict[str, Any] = setting({}, "Passed to the policy; classes go by name.")
    gamma: Fraction = setting(0.99, "The discount factor.")


@section
class OnPolicyConfig(AlgoConfig):
    """The keys of the algorithms that learn from fresh rollouts."""

    learning_rate: Schedule = setting(7e-4, _LEARNING_RATE)
    n_steps: PositiveCount = setting(5, _ROLLOUT)
    gae_lambda: Fraction = setting(1.0, _GAE)
    normalize_advantage: bool = setting(False, _NORMALIZE)
    ent_coef: Number = setting(0.0, "The weight of the entropy bonus.")
    vf_coef: NonNegative = setting(0.5, "The weight of the value loss.")
    max_grad_norm: Positive = setting(0.5, _CLIP_NORM)
    use_sde: bool = setting(False, _SDE)
    sde_sample_freq: Integer = setting(-1, _SDE_FREQ)
    rollout_buffer_class: str | None = setting(None, "An import path.")
    rollout_buffer_kwargs: dict[str, Any] = setting({}, "Passed to the rollout buffer.")


@section
class A2CConfig(OnPolicyConfig):
    """The keys of A2C and BA3C."""

    use_rms_prop: bool = setting(True, "RMSprop, or else Adam, unless optimizer_class is set.")
    rms_prop_eps: Positive = setting(1e-5, "RMSprop's epsilon, unless optimizer_class is set.")


@section
class A3CConfig(A2CConfig):
    """The keys of A3C."""

    lstm: bool = setting(False, "A recurrent policy in place of a feed-forward one.")


@section
class PPOConfig(OnPolicyConfig):
    """The keys of PPO."""

    learning_rate: Schedule = setting(3e-4, _LEARNING_RATE)
    n_steps: PositiveCount = setting(2048, _ROLLOUT)
    gae_lambda: Fraction = setting(0.95, _GAE)
    normalize_advantage: bool = setting(True, _NORMALIZE)
    batch_size: PositiveCount = setting(64, _BATCH)
    n_epochs: PositiveCount = setting(10, "Passes over each rollout.")
    clip_range: Schedule = setting(0.2, "The limit on the policy's change; lin_ works too.")
    clip_range_vf: Schedule | None = setting(None, "The limit on the value's change.")
    target_kl: Positive | None = setting(None, "End an update early past this KL divergence.")


@section
class OffPolicyConfig(AlgoConfig):
    """The keys of the algorithms that learn from a replay buffer."""

    learning_rate: Schedule = setting(3e-4, _LEARNING_RATE)
    buffer_size: PositiveCount = setting(1_000_000, "Transitions in the replay buffer.")
    learning_starts: Count = setting(100, "Steps of random actions before the first update.")
    batch_size: PositiveCount = setting(256, _BATCH)
    tau: Fraction = setting(0.005, _TAU)
    train_freq: TrainFrequency = setting(1, _TRAIN_FREQ)
    gradient_steps: GradientSteps = setting(1, "In one update; -1 is one for each step taken.")
    n_steps: PositiveCount = setting(1, "The length of n-step returns.")
    optimize_memory_usage: bool = setting(False, "SB3's smaller replay buffer.")
    replay_buffer_class: str | None = setting(None, "HerReplayBuffer or an import path.")
    replay_buffer_kwargs: dict[str, Any] = setting({}, "Passed to the replay buffer.")


@section
class DQNConfig(OffPolicyConfig):
    """The keys of DQN."""

    learning_rate: Schedule = setting(1e-4, _LEARNING_RATE)
    batch_size: PositiveCount = setting(32, _BATCH)
    tau: Fraction = setting(1.0, _TAU)
    train_freq: TrainFrequency = setting(4, _TRAIN_FREQ)
    target_update_interval: PositiveCount = setting(10_000, "Steps between target updates.")
    exploration_fraction: Positive = setting(0.1, "The share of the run over which epsilon falls.")
    exploration_initial_eps: Fraction = setting(1.0, "Epsilon at the start.")
    exploration_final_eps: Fraction = setting(0.05, "Epsilon at the end.")
    max_grad_norm: Positive = setting(10.0, _CLIP_NORM)


@section
class ContinuousConfig(OffPolicyConfig):
    """The keys of the off-policy algorithms for continuous actions."""

    action_noise: Literal["normal", "ornstein-uhlenbeck"] | None = setting(
        None, "Exploration noise: normal or ornstein-uhlenbeck."
    )
    action_noise_std: NonNegative = setting(0.1, "The size of action_noise.")


@section
class SACConfig(ContinuousConfig):
    """The keys of SAC."""

    ent_coef: NonNegative | Learnt = setting(
        "auto", "The entropy weight; auto or auto_START learns it."
    )
    target_entropy: Number | Literal["auto"] = setting("auto", "What a learnt ent_coef aims at.")
    target_update_interval: PositiveCount = setting(1, "Gradient steps between target updates.")
    use_sde: bool = setting(False, _SDE)
    sde_sample_freq: Integer = setting(-1, _SDE_FREQ)
    use_sde_at_warmup: bool = setting(False, "Use gSDE before learning starts, too.")


@section
class TD3Config(ContinuousConfig):
    """The keys of TD3."""

    learning_rate: Schedule = setting(1e-3, _LEARNING_RATE)
    policy_delay: PositiveCount = setting(2, "Critic updates for each actor update.")
    target_policy_noise: NonNegative = setting(0.2, "The noise that smooths target actions.")
    target_noise_clip: NonNegative = setting(0.5, "The limit on that noise.")
