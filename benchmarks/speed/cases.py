"""What is measured. Hyperparameters that a case does not name are SB3's defaults."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

DEVICE_VARIABLE = "RLX_BENCHMARK_DEVICE"
DEVICE = os.environ.get(DEVICE_VARIABLE, "cpu")


@dataclass(frozen=True)
class Case:
    algo: str
    env_id: str
    n_envs: int
    # Agent steps in one timed window. It holds whole iterations, wherever it starts.
    window: int
    # rlx's name for the environment, and whatever undoes RL Zoo's values for it.
    rlx: tuple[str, ...]
    # What rlx's values amount to; a test compares the two models.
    arguments: dict[str, Any] = field(default_factory=dict)
    normalize: bool = False
    # A window that is over before the machine's speed has drifted, if iterations are that short.
    short_window: int | None = None
    # Other libraries that have this algorithm with these settings, and "release" for rlx 03c3e24.
    peers: tuple[str, ...] = ()
    # With the callback, or the features extractor, of own_code.py.
    has_callback: bool = False
    has_extractor: bool = False
    is_batched: bool = False

    @property
    def atari(self) -> bool:
        return "NoFrameskip" in self.env_id

    @property
    def overrides(self) -> list[str]:
        own = ["callbacks.watcher._target_=speed.own_code.Watcher"] * self.has_callback
        if self.has_extractor:
            own.append("algo.policy_kwargs.features_extractor_class=speed.own_code.Extractor")
        own.append(f"hardware.device={DEVICE}")
        return ["recipe=zoo", *self.rlx, *own, f"algo={self.algo}", f"n_envs={self.n_envs}"]


_PACMAN = "MsPacmanNoFrameskip-v4"
_COURIER = "speed.own_environments:Courier-v0"
_REACH = "speed.own_environments:Reach-v0"
_HEATER = "speed.own_environments:Heater-v0"
_SWARM = "speed.own_environments:Swarm-v0"
_PENDULUM = ("env=pendulum", "recipe=sb3")


def _normalized_ppo(env_id: str, n_envs: int, family: str = "gym", **keys: Any) -> Case:
    """Return PPO with normalisation and many copies, as a recipe would have it."""
    rollout, batch_size = (16_384, 2048) if n_envs > 64 else (2048, 256)
    arguments = {"n_steps": rollout // n_envs, "batch_size": batch_size, "n_epochs": 8}
    arguments |= {"learning_rate": 3e-4}
    words = [f"algo.{key}={value}" for key, value in arguments.items()]
    words += ["normalize.obs=true", "normalize.reward=true"]
    rlx = f"env={family}", f"env.id={env_id}", "recipe=sb3", *words
    return Case("ppo", env_id, n_envs, 4 * rollout, rlx, arguments, normalize=True, **keys)


CASES = {
    "a2c-pacman": Case(
        "a2c",
        _PACMAN,
        n_envs=8,
        window=1600,
        rlx=("env=pacman",),
        arguments={"ent_coef": 0.01, "vf_coef": 0.25},
        short_window=120,
    ),
    "ppo-pacman": Case(
        "ppo",
        _PACMAN,
        n_envs=8,
        window=1024,
        rlx=("env=pacman", "algo.learning_rate=2.5e-4", "algo.clip_range=0.1"),
        arguments={
            "n_steps": 128,
            "n_epochs": 4,
            "batch_size": 256,
            "learning_rate": 2.5e-4,
            "clip_range": 0.1,
            "ent_coef": 0.01,
        },
    ),
    "dqn-pacman": Case(
        "dqn",
        _PACMAN,
        n_envs=1,
        window=400,
        rlx=("env=pacman", "algo.learning_starts=100"),
        arguments={
            "buffer_size": 100_000,
            "target_update_interval": 1000,
            "exploration_final_eps": 0.01,
        },
        short_window=20,
    ),
    "a2c-cartpole": Case(
        "a2c", "CartPole-v1", n_envs=8, window=16_000, rlx=("env=cartpole",), short_window=1000
    ),
    "ppo-hopper": Case(
        "ppo",
        "Hopper-v5",
        n_envs=8,
        window=16_384,
        rlx=("env=hopper", "recipe=sb3", "normalize.obs=true", "normalize.reward=true"),
        normalize=True,
        peers=("sbx",),
    ),
    "sac-hopper": Case(
        "sac",
        "Hopper-v5",
        n_envs=1,
        window=250,
        rlx=("env=hopper", "algo.learning_starts=100"),
        short_window=10,
        peers=("sbx",),
    ),
    "sac-pendulum": Case(
        "sac",
        "Pendulum-v1",
        n_envs=1,
        window=400,
        rlx=(*_PENDULUM, "algo.batch_size=100", "algo.policy_kwargs.net_arch=[64,64]"),
        arguments={"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}},
        peers=("sbx", "rltools"),
    ),
    "ppo-pendulum": Case(
        "ppo", "Pendulum-v1", n_envs=1, window=2048, rlx=_PENDULUM, peers=("sbx", "rltools")
    ),
    "ppo-gsde": Case(
        "ppo",
        "Pendulum-v1",
        n_envs=4,
        window=4096,
        rlx=("env=pendulum",),
        arguments={
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    ),
    "ppo-dict": Case("ppo", _COURIER, n_envs=2, window=4096, rlx=(f"env={_COURIER}",)),
    "maskable-ppo": Case("maskable_ppo", _COURIER, n_envs=2, window=4096, rlx=(f"env={_COURIER}",)),
    "tqc-pendulum": Case("tqc", "Pendulum-v1", n_envs=1, window=120, rlx=_PENDULUM, peers=("sbx",)),
    "ddpg-pendulum": Case(
        "ddpg", "Pendulum-v1", n_envs=1, window=150, rlx=_PENDULUM, peers=("sbx",)
    ),
    "qrdqn-cartpole": Case(
        "qrdqn", "CartPole-v1", n_envs=1, window=400, rlx=("env=cartpole", "recipe=sb3")
    ),
    "sac-her": Case(
        "sac",
        _REACH,
        n_envs=1,
        window=150,
        rlx=(f"env={_REACH}", "algo.replay_buffer_class=HerReplayBuffer"),
        arguments={"replay_buffer_class": "HerReplayBuffer"},
        peers=("sbx",),
    ),
}
CASES |= {
    f"lstm-{units}": Case(
        "recurrent_ppo",
        "HalfCheetah-v5",  # Its long episodes are sb3-contrib's best case.
        n_envs=1,
        window=256,
        rlx=("env=halfcheetah", "recipe=sb3", f"algo.policy_kwargs.lstm_hidden_size={units}"),
        arguments={"policy_kwargs": {"lstm_hidden_size": units}},
    )
    for units in (64, 256)
}
CASES |= {
    "ppo-batched": _normalized_ppo(_SWARM, 1024, is_batched=True, peers=("sbx",)),
    "ppo-hopper-16": _normalized_ppo("Hopper-v5", 16, "mujoco", peers=("sbx", "release")),
    "ppo-walker-16": _normalized_ppo("Walker2d-v5", 16, "mujoco", peers=("sbx", "release")),
    "ppo-own-16": _normalized_ppo(_HEATER, 16, peers=("sbx", "release")),
    "ppo-own-64": _normalized_ppo(_HEATER, 64, peers=("sbx", "release")),
    "ppo-callback": replace(CASES["ppo-pendulum"], has_callback=True, peers=()),
    "sac-callback": replace(CASES["sac-pendulum"], has_callback=True, peers=()),
    "ppo-extractor": replace(CASES["ppo-pendulum"], has_extractor=True, peers=()),
}
