# MOVED
# ruff: noqa
from rlx.config.algorithms import (
    A2CConfig,
    A3CConfig,
    ARSConfig,
    AlgoConfig,
    ContinuousConfig,
    CrossQConfig,
    DDPGConfig,
    DQNConfig,
    MaskablePPOConfig,
    OffPolicyConfig,
    OnPolicyConfig,
    PPOConfig,
    QRDQNConfig,
    RecurrentPPOConfig,
    SACConfig,
    TD3Config,
    TQCConfig,
    TRPOConfig,
    split_schedule,
    uses_her,
)
from rlx.config.schema import SCHEDULE_KEYS
