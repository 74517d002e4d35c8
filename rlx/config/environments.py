"""The `env` keys, for each family of environments."""

import dataclasses
from typing import Annotated, Any

from pydantic import AfterValidator

from rlx.config.validation import Count, Fraction, Positive, PositiveCount, section, setting


def _check_columns(keys: list[str]) -> list[str]:
    columns = ["r", "l", "t", "step", *keys]
    if len(set(columns)) < len(columns):
        raise ValueError("name each key once, and none of r, l, t and step")
    return keys


@section
class EnvConfig:
    """What every family has."""

    family: str
    name: str = setting("", "The environment's name in plots and tables.")
    max_episode_steps: PositiveCount | None = setting(
        None, "Cut an episode after this many agent steps, in place of its own limit."
    )
    reward_scale: Positive = setting(1.0, "Multiplies the reward the agent learns from.")
    info_keys: Annotated[list[str], AfterValidator(_check_columns)] = setting(
        [], "Keys of an episode's last `info` to log as extra columns."
    )

    @property
    def env_id(self) -> str:
        raise NotImplementedError

    @property
    def frames_per_step(self) -> int:
        raise NotImplementedError


@section
class GymConfig(EnvConfig):
    id: str = setting("???", "A Gymnasium id, or module:Id for one that a module registers.")
    kwargs: dict[str, Any] = setting({}, "Passed to gymnasium.make.")
    wrappers: list[str | dict[str, dict[str, Any] | None]] = setting(
        [], "Import paths, innermost first; {path: {key: value}} passes arguments."
    )
    action_repeat: PositiveCount = setting(1, "Environment steps in one agent step.")

    @property
    def env_id(self) -> str:
        return self.id

    @property
    def frames_per_step(self) -> int:
        return self.action_repeat


@section
class AtariConfig(EnvConfig):
    game: str = setting("???", "A ROM's name, such as ms_pacman.")
    frame_skip: PositiveCount = setting(4, "Emulator frames in one agent step.")
    frame_stack: PositiveCount = setting(4, "Frames in one observation.")
    noop_max: Count = setting(30, "The most no-op frames at the start of a game.")
    sticky_actions: Fraction = setting(0.0, "The chance that a frame repeats the last action.")
    terminal_on_life_loss: bool = setting(True, "The agent sees a lost life as an episode's end.")
    clip_reward: bool = setting(True, "The agent learns from the sign of the reward.")
    full_action_space: bool = setting(False, "All 18 actions in place of the game's own.")

    @property
    def env_id(self) -> str:
        return f"ALE/{self.game.title().replace('_', '')}"

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


@section
class DoomConfig(EnvConfig):
    scenario: str = setting("basic", "A ViZDoom scenario, such as defend_the_center.")
    frame_skip: PositiveCount = setting(4, "Engine tics in one agent step.")

    @property
    def env_id(self) -> str:
        return f"Vizdoom/{self.scenario}"

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


FAMILIES: dict[str, type[EnvConfig]] = {
    "gym": GymConfig,
    "mujoco": GymConfig,
    "atari": AtariConfig,
    "doom": DoomConfig,
}


def named(env: EnvConfig) -> EnvConfig:
    """Give a nameless environment its id, game or scenario as its name."""
    if isinstance(env, AtariConfig):
        return dataclasses.replace(env, name=env.name or env.game)
    return dataclasses.replace(env, name=env.name or env.env_id)
