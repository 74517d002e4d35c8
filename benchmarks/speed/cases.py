"""What is measured. Hyperparameters that a case does not name are SB3's defaults."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    algo: str
    env_id: str
    n_envs: int
    # Agent steps in one timed window. It holds whole iterations, wherever it starts.
    window: int
    # rlx's name for the environment, and whatever undoes its tuned values.
    rlx: tuple[str, ...]
    # What rlx's tuned values amount to; a test compares the two models.
    arguments: dict[str, Any] = field(default_factory=dict)
    normalize: bool = False
    # A window that is over before the machine's speed has drifted, if iterations are that short.
    short_window: int | None = None

    @property
    def atari(self) -> bool:
        return "NoFrameskip" in self.env_id

    @property
    def mujoco(self) -> bool:
        return self.env_id.startswith("Hopper")

    @property
    def overrides(self) -> list[str]:
        return [*self.rlx, f"algo={self.algo}", f"n_envs={self.n_envs}"]


_PACMAN = "MsPacmanNoFrameskip-v4"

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
        rlx=("env=mujoco", "env.id=Hopper-v5"),
        normalize=True,
    ),
    "sac-hopper": Case(
        "sac",
        "Hopper-v5",
        n_envs=1,
        window=250,
        rlx=("env=hopper", "algo.learning_starts=100"),
        short_window=10,
    ),
}
