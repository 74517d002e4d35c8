"""The registry of algorithms. Classes go by import path, so that reading it loads no torch."""

import dataclasses
from dataclasses import dataclass

from rlx.config import hyperparameters as keys

_DISCRETE = ("Discrete",)
_CONTINUOUS = ("Box",)
_ANY = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


@dataclass(frozen=True)
class Algorithm:
    """All that rlx knows of one algorithm."""

    config: type[keys.AlgoConfig]
    stock_class: str
    actions: tuple[str, ...] = _ANY  # the action spaces that it takes, by Gymnasium's names
    strategies: tuple[str, ...] = ()  # how it can train on several ranks
    fast_class: str | None = None
    recurrent: bool = False
    masked: bool = False  # it asks its environments for action_masks()
    samples: bool = True  # its saved policy can act at random, and not only deterministically
    has_convolutions: bool = True
    shares_frames: bool = False  # its replay buffer can be a FrameBuffer


_A2C = Algorithm(
    keys.A2CConfig,
    "stable_baselines3.A2C",
    strategies=("all-reduce", "parameter server"),
    fast_class="rlx.algorithms.cpu.a2c.FastA2C",
)

ALGORITHMS = {
    "a2c": _A2C,
    "ppo": Algorithm(
        keys.PPOConfig,
        "stable_baselines3.PPO",
        strategies=("all-reduce",),
        fast_class="rlx.algorithms.cpu.ppo.FastPPO",
    ),
    "dqn": Algorithm(
        keys.DQNConfig,
        "stable_baselines3.DQN",
        _DISCRETE,
        fast_class="rlx.algorithms.cpu.dqn.FastDQN",
        shares_frames=True,
    ),
    "sac": Algorithm(
        keys.SACConfig,
        "stable_baselines3.SAC",
        _CONTINUOUS,
        fast_class="rlx.algorithms.cpu.sac.FastSAC",
    ),
    "td3": Algorithm(
        keys.TD3Config,
        "stable_baselines3.TD3",
        _CONTINUOUS,
        fast_class="rlx.algorithms.cpu.td3.FastTD3",
        samples=False,
    ),
    "ddpg": Algorithm(
        keys.DDPGConfig,
        "stable_baselines3.DDPG",
        _CONTINUOUS,
        fast_class="rlx.algorithms.cpu.td3.FastDDPG",
        samples=False,
    ),
    "tqc": Algorithm(
        keys.TQCConfig, "sb3_contrib.TQC", _CONTINUOUS, fast_class="rlx.algorithms.cpu.tqc.FastTQC"
    ),
    "crossq": Algorithm(
        keys.CrossQConfig, "sb3_contrib.CrossQ", _CONTINUOUS, has_convolutions=False
    ),
    "qrdqn": Algorithm(
        keys.QRDQNConfig,
        "sb3_contrib.QRDQN",
        _DISCRETE,
        fast_class="rlx.algorithms.cpu.qrdqn.FastQRDQN",
        shares_frames=True,
    ),
    "trpo": Algorithm(keys.TRPOConfig, "sb3_contrib.TRPO"),
    "ars": Algorithm(
        keys.ARSConfig,
        "sb3_contrib.ARS",
        ("Box", "Discrete"),
        samples=False,
        has_convolutions=False,
    ),
    "recurrent_ppo": Algorithm(
        keys.RecurrentPPOConfig,
        "sb3_contrib.RecurrentPPO",
        strategies=("all-reduce",),
        recurrent=True,
    ),
    "maskable_ppo": Algorithm(
        keys.MaskablePPOConfig,
        "sb3_contrib.MaskablePPO",
        ("Discrete", "MultiDiscrete", "MultiBinary"),
        strategies=("all-reduce",),
        fast_class="rlx.algorithms.cpu.maskable_ppo.FastMaskablePPO",
        masked=True,
    ),
    "a3c": dataclasses.replace(_A2C, config=keys.A3CConfig),
    "ba3c": _A2C,
}
ALGORITHM_CONFIGS = {name: entry.config for name, entry in ALGORITHMS.items()}


def algorithm_of(algo: keys.AlgoConfig) -> Algorithm:
    """The registry's entry for a run's `algo` keys."""
    entry = ALGORITHMS[algo.name]
    if isinstance(algo, keys.A3CConfig) and algo.lstm:
        return dataclasses.replace(
            entry, stock_class="sb3_contrib.RecurrentPPO", fast_class=None, recurrent=True
        )
    return entry
