"""The `algo` keys: SB3's constructor arguments, under SB3's names and with SB3's defaults."""

import dataclasses
import math
import re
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

SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_IMPORT_PATH = r"[^\W\d]\w*([.:][^\W\d]\w*)+"


def split_schedule(value: float | str) -> tuple[str, float] | None:
    """A schedule's shape ("", "lin_" or "cos_") and first value; None for a user's function."""
    text = str(value)
    if re.fullmatch(_IMPORT_PATH, text):
        return None
    shape = text[:4] if text.startswith(("lin_", "cos_")) else ""
    return shape, float(text.removeprefix(shape))


def _schedule(value: Any) -> float | str:
    try:
        shape, start = split_schedule(value) or ("function", 0.0)
    except ValueError:
        shape, start = "", math.nan
    if not 0 <= start < math.inf:
        raise ValueError(
            "expected a number from 0 up, lin_NUMBER or cos_NUMBER for a fall to 0, "
            "or module.function"
        )
    return value if shape else start


Schedule = Annotated[float | str, PlainValidator(_schedule)]
TrainFrequency = PositiveCount | tuple[PositiveCount, Literal["step", "episode"]]
Learnt = Annotated[str, matching(r"auto(_[\d.e-]+)?", "auto or auto_START")]
GradientSteps = Annotated[Integer, Field(ge=-1)]

_LEARNING_RATE = "A number, lin_NUMBER or cos_NUMBER for a fall to 0, or module.function."
_ROLLOUT = "Steps in each environment for one update."
_GAE = "The bias-variance trade-off of advantages."
_NORMALIZE = "Normalise the advantages of each batch."
_BATCH = "Samples in one gradient step."
_TAU = "How far each target update moves."
_TRAIN_FREQ = "Vector steps between updates, or [N,episode]."
_CLIP_NORM = "Gradients are clipped to this norm."
_GAMMA = "The discount factor."
_TARGET_INTERVAL = "Steps between target updates."
_EXPLORATION = "The fraction of the run over which epsilon falls."
_FINAL_EPSILON = "Epsilon at the end."
_POLICY_DELAY = "Critic updates for each actor update."


@section
class AlgoConfig:
    """The keys that every algorithm has."""

    name: str
    _target_: str | None = setting(None, "The import path of your subclass of the algorithm.")
    kwargs: dict[str, Any] = setting({}, "Your subclass's own arguments.")
    policy: str = setting("auto", "MlpPolicy, CnnPolicy, MultiInputPolicy or an import path.")
    policy_kwargs: dict[str, Any] = setting({}, "Passed to the policy; classes go by name.")
    # These two are no keys, since composing sets them. Runs from before them have None.
    # The choice of algo=, which may be a YAML file of the user's.
    label: str | None = dataclasses.field(default=None, compare=False)
    # The keys of this section that the user set, to which a subclass's own defaults give way.
    user_keys: list[str] | None = dataclasses.field(default=None, compare=False)


@section
class _SdeKeys:
    use_sde: bool = setting(False, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: Integer = setting(
        -1, "Steps between draws of gSDE noise; -1 is once a rollout."
    )


@section
class _RolloutBufferKeys:
    rollout_buffer_class: str | None = setting(None, "An import path.")
    rollout_buffer_kwargs: dict[str, Any] = setting({}, "Passed to the rollout buffer.")


@section
class OnPolicyConfig(AlgoConfig):
    """The keys of the algorithms that learn from fresh rollouts."""

    gamma: Fraction = setting(0.99, _GAMMA)
    learning_rate: Schedule = setting(3e-4, _LEARNING_RATE)
    n_steps: PositiveCount = setting(2048, _ROLLOUT)
    gae_lambda: Fraction = setting(0.95, _GAE)
    normalize_advantage: bool = setting(True, _NORMALIZE)


@section
class _ActorCriticKeys(OnPolicyConfig):
    ent_coef: Number = setting(0.0, "The weight of the entropy bonus.")
    vf_coef: NonNegative = setting(0.5, "The weight of the value loss.")
    max_grad_norm: Positive = setting(0.5, _CLIP_NORM)


@section
class A2CConfig(_RolloutBufferKeys, _SdeKeys, _ActorCriticKeys):
    """The keys of A2C and BA3C."""

    learning_rate: Schedule = setting(7e-4, _LEARNING_RATE)
    n_steps: PositiveCount = setting(5, _ROLLOUT)
    gae_lambda: Fraction = setting(1.0, _GAE)
    normalize_advantage: bool = setting(False, _NORMALIZE)
    use_rms_prop: bool = setting(True, "RMSprop, or else Adam, unless optimizer_class is set.")
    rms_prop_eps: Positive = setting(1e-5, "RMSprop's epsilon, unless optimizer_class is set.")


@section
class A3CConfig(A2CConfig):
    """The keys of A3C."""

    lstm: bool = setting(False, "A recurrent policy in place of a feed-forward one.")


@section
class _ClippingKeys(_ActorCriticKeys):
    batch_size: PositiveCount = setting(64, _BATCH)
    n_epochs: PositiveCount = setting(10, "Passes over each rollout.")
    clip_range: Schedule = setting(0.2, "The limit on the policy's change; schedules work too.")
    clip_range_vf: Schedule | None = setting(None, "The limit on the value's change.")
    target_kl: Positive | None = setting(None, "End an update early past this KL divergence.")


@section
class PPOConfig(_RolloutBufferKeys, _SdeKeys, _ClippingKeys):
    """The keys of PPO."""


@section
class RecurrentPPOConfig(_SdeKeys, _ClippingKeys):
    """The keys of PPO with an LSTM."""

    n_steps: PositiveCount = setting(128, _ROLLOUT)
    batch_size: PositiveCount = setting(128, _BATCH)


@section
class MaskablePPOConfig(_RolloutBufferKeys, _ClippingKeys):
    """The keys of PPO with action masks."""


@section
class TRPOConfig(_RolloutBufferKeys, _SdeKeys, OnPolicyConfig):
    """The keys of TRPO."""

    learning_rate: Schedule = setting(1e-3, "The value function's rate; schedules work too.")
    batch_size: PositiveCount = setting(128, "Samples in one step of the value function.")
    target_kl: Positive = setting(0.01, "The KL divergence that one update may reach.")
    cg_max_steps: PositiveCount = setting(15, "The most steps of conjugate gradients.")
    cg_damping: NonNegative = setting(0.1, "Damping of the Hessian-vector product.")
    line_search_shrinking_factor: Fraction = setting(0.8, "Shrinks each step of the line search.")
    line_search_max_iter: PositiveCount = setting(10, "The most steps of the line search.")
    n_critic_updates: PositiveCount = setting(10, "Passes of the value function over a rollout.")
    sub_sampling_factor: PositiveCount = setting(1, "Update the policy on every Nth sample.")


@section
class OffPolicyConfig(AlgoConfig):
    """The keys of the algorithms that learn from a replay buffer."""

    gamma: Fraction = setting(0.99, _GAMMA)
    learning_rate: Schedule = setting(3e-4, _LEARNING_RATE)
    buffer_size: PositiveCount = setting(1_000_000, "Transitions in the replay buffer.")
    learning_starts: Count = setting(100, "Steps of random actions before the first update.")
    batch_size: PositiveCount = setting(256, _BATCH)
    train_freq: TrainFrequency = setting(1, _TRAIN_FREQ)
    gradient_steps: GradientSteps = setting(1, "In one update; -1 is one for each step taken.")
    n_steps: PositiveCount = setting(1, "The length of n-step returns.")
    optimize_memory_usage: bool = setting(False, "SB3's smaller replay buffer.")
    replay_buffer_class: str | None = setting(None, "HerReplayBuffer or an import path.")
    replay_buffer_kwargs: dict[str, Any] = setting({}, "Passed to the replay buffer.")


@section
class _QLearningKeys(OffPolicyConfig):
    batch_size: PositiveCount = setting(32, _BATCH)
    tau: Fraction = setting(1.0, _TAU)
    train_freq: TrainFrequency = setting(4, _TRAIN_FREQ)
    target_update_interval: PositiveCount = setting(10_000, _TARGET_INTERVAL)
    exploration_initial_eps: Fraction = setting(1.0, "Epsilon at the start.")


@section
class DQNConfig(_QLearningKeys):
    """The keys of DQN."""

    learning_rate: Schedule = setting(1e-4, _LEARNING_RATE)
    exploration_fraction: Positive = setting(0.1, _EXPLORATION)
    exploration_final_eps: Fraction = setting(0.05, _FINAL_EPSILON)
    max_grad_norm: Positive = setting(10.0, _CLIP_NORM)


@section
class QRDQNConfig(_QLearningKeys):
    """The keys of QR-DQN. The number of quantiles is `policy_kwargs.n_quantiles`."""

    learning_rate: Schedule = setting(5e-5, _LEARNING_RATE)
    exploration_fraction: Positive = setting(0.005, _EXPLORATION)
    exploration_final_eps: Fraction = setting(0.01, _FINAL_EPSILON)
    max_grad_norm: Positive | None = setting(None, _CLIP_NORM)


@section
class ContinuousConfig(OffPolicyConfig):
    """The keys of the off-policy algorithms for continuous actions."""

    action_noise: Literal["normal", "ornstein-uhlenbeck"] | None = setting(
        None, "Exploration noise: normal or ornstein-uhlenbeck."
    )
    action_noise_std: NonNegative = setting(0.1, "The size of action_noise.")


@section
class _EntropyKeys(_SdeKeys, ContinuousConfig):
    ent_coef: NonNegative | Learnt = setting(
        "auto", "The entropy weight; auto or auto_START learns it."
    )
    target_entropy: Number | Literal["auto"] = setting("auto", "What a learnt ent_coef aims at.")
    use_sde_at_warmup: bool = setting(False, "Use gSDE before learning starts, too.")


@section
class SACConfig(_EntropyKeys):
    """The keys of SAC."""

    tau: Fraction = setting(0.005, _TAU)
    target_update_interval: PositiveCount = setting(1, "Gradient steps between target updates.")


@section
class TQCConfig(SACConfig):
    """The keys of TQC."""

    top_quantiles_to_drop_per_net: Count = setting(2, "The highest quantiles left out of targets.")


@section
class CrossQConfig(_EntropyKeys):
    """The keys of CrossQ, which has no target networks."""

    learning_rate: Schedule = setting(1e-3, _LEARNING_RATE)
    policy_delay: PositiveCount = setting(3, _POLICY_DELAY)


@section
class DDPGConfig(ContinuousConfig):
    """The keys of DDPG."""

    learning_rate: Schedule = setting(1e-3, _LEARNING_RATE)
    tau: Fraction = setting(0.005, _TAU)


@section
class TD3Config(DDPGConfig):
    """The keys of TD3."""

    policy_delay: PositiveCount = setting(2, _POLICY_DELAY)
    target_policy_noise: NonNegative = setting(0.2, "The noise that smooths target actions.")
    target_noise_clip: NonNegative = setting(0.5, "The limit on that noise.")


@section
class ARSConfig(AlgoConfig):
    """The keys of augmented random search."""

    learning_rate: Schedule = setting(0.02, _LEARNING_RATE)
    n_delta: PositiveCount = setting(8, "Perturbations tried, in both directions, for one update.")
    n_top: PositiveCount | None = setting(None, "The best perturbations that count; all if unset.")
    delta_std: Schedule = setting(0.05, "The size of the perturbations; schedules work too.")
    zero_policy: bool = setting(True, "Start from weights of zero.")
    alive_bonus_offset: Number = setting(0.0, "Added to the reward of each step.")
    n_eval_episodes: PositiveCount = setting(1, "Episodes that score one perturbation.")


def uses_her(algo: AlgoConfig) -> bool:
    """Whether the replay buffer is that of hindsight experience replay."""
    return str(getattr(algo, "replay_buffer_class", "")).endswith("HerReplayBuffer")
