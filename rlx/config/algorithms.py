"""The algorithms: for each one, its `algo.*` keys and its entry in `ALGORITHMS`.

The keys are the arguments of SB3's constructors, with SB3's names and defaults. An entry names
its class by import path, so that checking a config does not load torch.

To add an algorithm, write an entry. If it has keys of its own, write their class above the entry.
"""

import dataclasses
import enum
import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rlx.config.settings import (
    Count,
    Fraction,
    Integer,
    Needs,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    matching,
    new_default,
    note,
    section,
    setting,
)

# Action spaces, by the names of Gymnasium's classes.
_DISCRETE = ("Discrete",)
_CONTINUOUS = ("Box",)
_CHOICES = ("Discrete", "MultiDiscrete", "MultiBinary")
_ANY_ACTIONS = (*_CONTINUOUS, *_CHOICES)


class GradientSharing(enum.StrEnum):
    """A way in which several ranks can train one model."""

    ALL_REDUCE = "all-reduce"
    PARAMETER_SERVER = "parameter server"


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """An entry of `ALGORITHMS`: what rlx needs to know about an algorithm without importing it."""

    config: type["AlgoConfig"]
    stock_class: str  # the import path of its class: SB3's, or else one in rlx.agents
    actions: tuple[str, ...] = _ANY_ACTIONS
    strategies: tuple[GradientSharing, ...] = ()  # with none, it trains on one rank only
    aliases: tuple[str, ...] = ()  # other names that `algo=` accepts
    recurrent: bool = False
    masked: bool = False  # it calls the environment's action_masks()
    samples: bool = True  # its saved policy can act stochastically too
    has_convolutions: bool = True  # it has a CnnPolicy
    shares_frames: bool = False  # its replay buffer can store each stacked frame only once


ALGORITHMS: dict[str, Algorithm] = {}


def algorithm_of(algo: "AlgoConfig") -> Algorithm:
    """Return the entry for a run's `algo` keys."""
    entry = ALGORITHMS[algo.name]
    if isinstance(algo, A3CConfig) and algo.lstm:
        return dataclasses.replace(entry, stock_class="sb3_contrib.RecurrentPPO", recurrent=True)
    if isinstance(algo, RecurrentPPOConfig) and algo.use_masks:
        return dataclasses.replace(entry, actions=_CHOICES, masked=True)
    return entry


def uses_her(algo: "AlgoConfig") -> bool:
    """Return True if the replay buffer does hindsight experience replay."""
    return str(getattr(algo, "replay_buffer_class", "")).endswith("HerReplayBuffer")


def uses_priorities(algo: "AlgoConfig") -> bool:
    """Return True if the replay buffer is the prioritised one, which Rainbow always has."""
    return isinstance(algo, RainbowConfig) or _names_prioritized_buffer(algo)


def scales_rewards(algo: "AlgoConfig") -> bool:
    """Return True if the algorithm itself divides the rewards by the size of the returns."""
    return isinstance(algo, XQCConfig) or getattr(algo, "scale_rewards", False)


def has_own_buffer(algo: "AlgoConfig") -> bool:
    """Return True if the replay buffer is of a class whose way of storing rlx does not know."""
    return bool(getattr(algo, "replay_buffer_class", None)) and not _names_prioritized_buffer(algo)


def _names_prioritized_buffer(algo: "AlgoConfig") -> bool:
    path = str(getattr(algo, "replay_buffer_class", ""))
    return bool(re.fullmatch(r"(rlx\.agents[\w.]*[.:])?PrioritizedReplayBuffer", path))


def is_policy_path(policy: str) -> bool:
    """Return True if a value of `algo.policy` is an import path, and not one of SB3's names."""
    return "." in policy or ":" in policy


def split_schedule(value: float | str) -> tuple[str, float] | None:
    """Return a schedule's shape ("", "lin_" or "cos_") and first value; None for a function."""
    text = str(value)
    if re.fullmatch(r"[^\W\d]\w*([.:][^\W\d]\w*)+", text):  # an import path
        return None
    shape = text[:4] if text.startswith(("lin_", "cos_")) else ""
    return shape, float(text.removeprefix(shape))


def _parse_schedule(value: Any) -> float | str:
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


Schedule = Annotated[float | str, PlainValidator(_parse_schedule)]
TrainFrequency = PositiveCount | tuple[PositiveCount, Literal["step", "episode"]]
AutoEntropy = Annotated[str, matching(r"auto(_[\d.e-]+)?", "auto or auto_START")]
GradientSteps = Annotated[Integer, Field(ge=-1)]

_NEEDS_SUBCLASS = Needs(
    lambda config: config.algo._target_,
    "are for a subclass. Add algo._target_=module.Class.",
    refuse=True,
)
_NEEDS_AUTO_ENTROPY = Needs(
    lambda config: isinstance(config.algo.ent_coef, str),
    "has no effect with a fixed algo.ent_coef. Set algo.ent_coef=auto.",
)
_NEEDS_EPSILON = Needs(
    lambda config: not getattr(config.algo, "noisy", False),
    "has no effect, as noisy layers explore. Set algo.noisy=false.",
)
# A subclass's own defaults could meet the next two conditions, so a subclass is never refused.
_NEEDS_ACTION_NOISE = Needs(
    lambda config: config.algo.action_noise or config.algo._target_,
    "has no effect without algo.action_noise=normal.",
    refuse=True,
)
_NEEDS_DEFAULT_OPTIMIZER = Needs(
    lambda config: "optimizer_class" not in config.algo.policy_kwargs or config.algo._target_,
    "has no effect, as algo.policy_kwargs.optimizer_class is set. "
    "Change that, or algo.policy_kwargs.optimizer_kwargs.",
    refuse=True,
)


@section
class AlgoConfig:
    """The keys that every algorithm has."""

    name: str
    _target_: str | None = setting(None, "The import path of your subclass of the algorithm.")
    kwargs: dict[str, Any] = setting(
        {},
        "Your subclass's own arguments.",
        needs=_NEEDS_SUBCLASS,
        free_form=True,
        for_user_code=True,
    )
    policy: str = setting(
        "auto",
        "MlpPolicy, CnnPolicy, MultiInputPolicy or an import path.",
        fixed_by_checkpoint=True,
    )
    policy_kwargs: dict[str, Any] = setting(
        {},
        "Passed to the policy. Give a class by its name.",
        free_form=True,
        fixed_by_checkpoint=True,
    )
    # What was typed after algo=, which may be the name of a user's YAML file.
    label: str | None = note(default=None, compare=False)
    # The keys of this section that the user set. They win over a subclass's own defaults.
    # None means that all keys win.
    user_keys: list[str] | None = note(default=None, compare=False)


@section
class _GradientKeys(AlgoConfig):
    gamma: Fraction = setting(0.99, "The discount factor.")
    learning_rate: Schedule = setting(
        3e-4,
        "A number, lin_NUMBER or cos_NUMBER for a fall to 0, or module.function.",
        is_schedule=True,
    )


@section
class _SdeKeys:
    use_sde: bool = setting(
        False, "Explore with state-dependent noise (gSDE).", fixed_by_checkpoint=True
    )
    sde_sample_freq: Integer = setting(
        -1, "Steps between draws of gSDE noise; -1 is once a rollout.", needs="algo.use_sde=true"
    )


# On-policy algorithms.


@section
class OnPolicyConfig(_GradientKeys):
    """The keys of the algorithms that learn from fresh rollouts."""

    n_steps: PositiveCount = setting(
        2048, "Steps in each environment for one update.", limit=100_000_000
    )
    gae_lambda: Fraction = setting(0.95, "The bias-variance trade-off of advantages.")
    normalize_advantage: bool = setting(True, "Normalise the advantages of each batch.")


@section
class _RolloutBufferKeys:
    rollout_buffer_class: str | None = setting(None, "The import path of your rollout buffer.")
    rollout_buffer_kwargs: dict[str, Any] = setting(
        {}, "Passed to the rollout buffer.", free_form=True
    )


@section
class _ActorCriticKeys(OnPolicyConfig):
    ent_coef: Number = setting(0.0, "The weight of the entropy bonus.")
    vf_coef: NonNegative = setting(0.5, "The weight of the value loss.")
    max_grad_norm: Positive = setting(0.5, "Gradients are clipped to this norm.")


@section
class A2CConfig(_RolloutBufferKeys, _SdeKeys, _ActorCriticKeys):
    """The keys of A2C and BA3C."""

    learning_rate: Schedule = new_default(7e-4)
    n_steps: PositiveCount = new_default(5)
    gae_lambda: Fraction = new_default(1.0)
    normalize_advantage: bool = new_default(False)
    use_rms_prop: bool = setting(
        True,
        "RMSprop, or else Adam, unless optimizer_class is set.",
        needs=_NEEDS_DEFAULT_OPTIMIZER,
    )
    rms_prop_eps: Positive = setting(
        1e-5, "RMSprop's epsilon, unless optimizer_class is set.", needs=_NEEDS_DEFAULT_OPTIMIZER
    )


ALGORITHMS["a2c"] = Algorithm(
    A2CConfig,
    "stable_baselines3.A2C",
    strategies=(GradientSharing.ALL_REDUCE, GradientSharing.PARAMETER_SERVER),
)


@section
class _ClippingKeys(_ActorCriticKeys):
    # It needs no limit: SB3 never makes a batch larger than the rollout.
    batch_size: PositiveCount = setting(64, "Samples in one gradient step.")
    n_epochs: PositiveCount = setting(10, "Passes over each rollout.", affects_build=False)
    clip_range: Schedule = setting(
        0.2, "The limit on the policy's change; schedules work too.", is_schedule=True
    )
    clip_range_vf: Schedule | None = setting(
        None, "The limit on the value's change.", is_schedule=True
    )
    target_kl: Positive | None = setting(None, "End an update early past this KL divergence.")


@section
class PPOConfig(_RolloutBufferKeys, _SdeKeys, _ClippingKeys):
    """The keys of PPO."""


ALGORITHMS["ppo"] = Algorithm(
    PPOConfig, "stable_baselines3.PPO", strategies=(GradientSharing.ALL_REDUCE,)
)


@section
class RecurrentPPOConfig(_SdeKeys, _ClippingKeys):
    """The keys of PPO with an LSTM."""

    n_steps: PositiveCount = new_default(128)
    batch_size: PositiveCount = new_default(128)
    use_masks: bool = setting(False, "Keep to the environment's action_masks().")


ALGORITHMS["recurrent_ppo"] = Algorithm(
    RecurrentPPOConfig,
    "sb3_contrib.RecurrentPPO",
    strategies=(GradientSharing.ALL_REDUCE,),
    aliases=("ppo_lstm",),  # RL Zoo's name
    recurrent=True,
)


@section
class MaskablePPOConfig(_RolloutBufferKeys, _ClippingKeys):
    """The keys of PPO with action masks."""


ALGORITHMS["maskable_ppo"] = Algorithm(
    MaskablePPOConfig,
    "sb3_contrib.MaskablePPO",
    actions=_CHOICES,
    strategies=(GradientSharing.ALL_REDUCE,),
    masked=True,
)


@section
class A3CConfig(A2CConfig):
    """The keys of A3C."""

    lstm: bool = setting(
        False, "A recurrent policy in place of a feed-forward one.", fixed_by_checkpoint=True
    )


# These two are A2C. Their files in conf/tuned set how the ranks share gradients.
ALGORITHMS["a3c"] = dataclasses.replace(ALGORITHMS["a2c"], config=A3CConfig)
ALGORITHMS["ba3c"] = ALGORITHMS["a2c"]


@section
class TRPOConfig(_RolloutBufferKeys, _SdeKeys, OnPolicyConfig):
    """The keys of TRPO."""

    learning_rate: Schedule = setting(
        1e-3, "The value function's rate; schedules work too.", is_schedule=True
    )
    batch_size: PositiveCount = setting(128, "Samples in one step of the value function.")
    target_kl: Positive = setting(0.01, "The KL divergence that one update may reach.")
    cg_max_steps: PositiveCount = setting(15, "The most steps of conjugate gradients.")
    cg_damping: NonNegative = setting(0.1, "Damping of the Hessian-vector product.")
    line_search_shrinking_factor: Fraction = setting(0.8, "Shrinks each step of the line search.")
    line_search_max_iter: PositiveCount = setting(10, "The most steps of the line search.")
    n_critic_updates: PositiveCount = setting(10, "Passes of the value function over a rollout.")
    sub_sampling_factor: PositiveCount = setting(1, "Update the policy on every Nth sample.")


ALGORITHMS["trpo"] = Algorithm(TRPOConfig, "sb3_contrib.TRPO")


# Off-policy algorithms.


@section
class OffPolicyConfig(_GradientKeys):
    """The keys of the algorithms that learn from a replay buffer."""

    buffer_size: PositiveCount = setting(
        1_000_000, "Transitions in the replay buffer.", limit=1_000_000_000
    )
    learning_starts: Count = setting(
        100, "Steps of random actions before the first update.", affects_build=False
    )
    batch_size: PositiveCount = setting(256, "Samples in one gradient step.", limit=10_000_000)
    train_freq: TrainFrequency = setting(1, "Vector steps between updates, or [N,episode].")
    gradient_steps: GradientSteps = setting(
        1, "Gradient steps in one update; -1 is one for each step taken.", affects_build=False
    )
    n_steps: PositiveCount = setting(1, "The length of n-step returns.", limit=100_000_000)
    optimize_memory_usage: bool = setting(
        False, "SB3's smaller replay buffer.", fixed_by_checkpoint=True
    )
    replay_buffer_class: str | None = setting(
        None,
        "HerReplayBuffer, PrioritizedReplayBuffer or an import path.",
        fixed_by_checkpoint=True,
    )
    replay_buffer_kwargs: dict[str, Any] = setting(
        {}, "Passed to the replay buffer.", free_form=True, fixed_by_checkpoint=True
    )


@section
class DQNConfig(OffPolicyConfig):
    """The keys of DQN."""

    learning_rate: Schedule = new_default(1e-4)
    batch_size: PositiveCount = new_default(32)
    train_freq: TrainFrequency = new_default(4)
    tau: Fraction = setting(1.0, "How far each target update moves.")
    target_update_interval: PositiveCount = setting(
        10_000, "Steps between target updates.", affects_build=False
    )
    exploration_initial_eps: Fraction = setting(1.0, "Epsilon at the start.", needs=_NEEDS_EPSILON)
    exploration_fraction: Positive = setting(
        0.1, "The fraction of the run over which epsilon falls.", needs=_NEEDS_EPSILON
    )
    exploration_final_eps: Fraction = setting(0.05, "Epsilon at the end.", needs=_NEEDS_EPSILON)
    max_grad_norm: Positive = setting(10.0, "Gradients are clipped to this norm.")


ALGORITHMS["dqn"] = Algorithm(
    DQNConfig, "stable_baselines3.DQN", actions=_DISCRETE, shares_frames=True
)


@section
class QRDQNConfig(DQNConfig):
    """The keys of QR-DQN. The number of quantiles is `policy_kwargs.n_quantiles`."""

    learning_rate: Schedule = new_default(5e-5)
    exploration_fraction: Positive = new_default(0.005)
    exploration_final_eps: Fraction = new_default(0.01)
    max_grad_norm: Positive | None = new_default(None)  # type: ignore[assignment]


ALGORITHMS["qrdqn"] = Algorithm(
    QRDQNConfig, "sb3_contrib.QRDQN", actions=_DISCRETE, shares_frames=True
)


@section
class RainbowConfig(DQNConfig):
    """The keys of Rainbow. Its atoms are `policy_kwargs.n_atoms` and `policy_kwargs.v_max`."""

    learning_rate: Schedule = new_default(6.25e-5)
    learning_starts: Count = new_default(20_000)
    target_update_interval: PositiveCount = new_default(8_000)
    n_steps: PositiveCount = new_default(3)
    double: bool = setting(True, "The online network picks the action that the target values.")
    dueling: bool = setting(
        True, "Learn a state's value and its actions' advantages apart.", fixed_by_checkpoint=True
    )
    distributional: bool = setting(
        True, "Learn a distribution of returns.", fixed_by_checkpoint=True
    )
    noisy: bool = setting(
        True, "Explore with noisy layers, in place of random actions.", fixed_by_checkpoint=True
    )
    prioritized: bool = setting(
        True, "Replay transitions with a large loss more often.", fixed_by_checkpoint=True
    )
    scale_rewards: bool = setting(
        True, "Divide the rewards so that the returns fit the atoms.", fixed_by_checkpoint=True
    )


ALGORITHMS["rainbow"] = Algorithm(
    RainbowConfig, "rlx.agents.Rainbow", actions=_DISCRETE, shares_frames=True
)


@section
class ContinuousConfig(OffPolicyConfig):
    """The keys of the off-policy algorithms for continuous actions."""

    action_noise: Literal["normal", "ornstein-uhlenbeck"] | None = setting(
        None, "Exploration noise: normal or ornstein-uhlenbeck."
    )
    action_noise_std: NonNegative = setting(
        0.1, "The size of action_noise.", needs=_NEEDS_ACTION_NOISE
    )


@section
class _EntropyKeys(ContinuousConfig):
    ent_coef: NonNegative | AutoEntropy = setting(
        "auto", "The entropy weight; auto or auto_START learns it."
    )
    target_entropy: Number | Literal["auto"] = setting(
        "auto", "The entropy that a learnt ent_coef aims at.", needs=_NEEDS_AUTO_ENTROPY
    )


@section
class _SoftKeys(_SdeKeys, _EntropyKeys):
    use_sde_at_warmup: bool = setting(
        False, "Use gSDE before learning starts, too.", needs="algo.use_sde=true"
    )


@section
class SACConfig(_SoftKeys):
    """The keys of SAC."""

    tau: Fraction = setting(0.005, "How far each target update moves.")
    target_update_interval: PositiveCount = setting(
        1, "Gradient steps between target updates.", affects_build=False
    )


ALGORITHMS["sac"] = Algorithm(SACConfig, "stable_baselines3.SAC", actions=_CONTINUOUS)


@section
class DDPGConfig(ContinuousConfig):
    """The keys of DDPG."""

    learning_rate: Schedule = new_default(1e-3)
    tau: Fraction = setting(0.005, "How far each target update moves.")


@section
class TD3Config(DDPGConfig):
    """The keys of TD3."""

    policy_delay: PositiveCount = setting(
        2, "Critic updates for each actor update.", affects_build=False
    )
    target_policy_noise: NonNegative = setting(0.2, "The noise that smooths target actions.")
    target_noise_clip: NonNegative = setting(0.5, "The limit on target_policy_noise.")


ALGORITHMS["td3"] = Algorithm(
    TD3Config, "stable_baselines3.TD3", actions=_CONTINUOUS, samples=False
)
ALGORITHMS["ddpg"] = Algorithm(
    DDPGConfig, "stable_baselines3.DDPG", actions=_CONTINUOUS, samples=False
)


@section
class TQCConfig(SACConfig):
    """The keys of TQC."""

    top_quantiles_to_drop_per_net: Count = setting(2, "The highest quantiles left out of targets.")


ALGORITHMS["tqc"] = Algorithm(TQCConfig, "sb3_contrib.TQC", actions=_CONTINUOUS)


@section
class CrossQConfig(_SoftKeys):
    """The keys of CrossQ, which has no target networks."""

    learning_rate: Schedule = new_default(1e-3)
    policy_delay: PositiveCount = setting(
        3, "Critic updates for each actor update.", affects_build=False
    )


ALGORITHMS["crossq"] = Algorithm(
    CrossQConfig, "sb3_contrib.CrossQ", actions=_CONTINUOUS, has_convolutions=False
)


@section
class XQCConfig(_EntropyKeys):
    """The keys of XQC. Its atoms are `policy_kwargs.n_atoms` and `policy_kwargs.v_max`."""

    learning_rate: Schedule = new_default(1e-3)
    learning_starts: Count = new_default(1_000)
    batch_size: PositiveCount = new_default(128)
    ent_coef: NonNegative | AutoEntropy = new_default("auto_0.01")
    tau: Fraction = setting(0.005, "How far each target update moves.")
    policy_delay: PositiveCount = setting(
        3, "Critic updates for each actor update.", affects_build=False
    )


ALGORITHMS["xqc"] = Algorithm(XQCConfig, "rlx.agents.XQC", actions=_CONTINUOUS)


# Algorithms without gradients.


@section
class ARSConfig(AlgoConfig):
    """The keys of augmented random search."""

    learning_rate: Schedule = setting(0.02, "The step size; schedules work too.", is_schedule=True)
    n_delta: PositiveCount = setting(
        8, "Perturbations tried, in both directions, for one update.", limit=1_000_000
    )
    n_top: PositiveCount | None = setting(None, "The best perturbations that count; all if unset.")
    delta_std: Schedule = setting(
        0.05, "The size of the perturbations; schedules work too.", is_schedule=True
    )
    zero_policy: bool = setting(True, "Start from weights of zero.")
    alive_bonus_offset: Number = setting(0.0, "Added to the reward of each step.")
    n_eval_episodes: PositiveCount = setting(1, "Episodes that score one perturbation.")


ALGORITHMS["ars"] = Algorithm(
    ARSConfig, "sb3_contrib.ARS", actions=("Box", "Discrete"), samples=False, has_convolutions=False
)
