"""The `env` keys of each family of environments, and the registry of families."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from rlx.config.validation import Count, Fraction, Positive, PositiveCount, section, setting

# The keys that say which task it is, one for each family.
TASK_KEYS = ("env.id", "env.game", "env.scenario")
# The key of an episode's last `info` that says whether it succeeded, as in SB3.
SUCCESS_KEY = "is_success"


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
    info_sums: Annotated[list[str], AfterValidator(_check_columns)] = setting(
        [], "Keys of `info` to sum over each episode, such as the terms of a reward."
    )
    replay: bool = setting(True, "false: a resume sends no old actions, and is then not exact.")

    @property
    def env_id(self) -> str:
        """The id in the headers of Monitor files."""
        raise NotImplementedError

    @property
    def info_columns(self) -> list[str]:
        """The extra columns of Monitor files."""
        return [*self.info_keys, *self.info_sums]

    @property
    def default_name(self) -> str:
        """The name of an environment that was given none."""
        return self.env_id

    @property
    def frames_per_step(self) -> int:
        """Steps of the underlying simulator in one agent step."""
        raise NotImplementedError


@section
class GymConfig(EnvConfig):
    """The keys of an environment from Gymnasium's registry."""

    id: str = setting("???", "A Gymnasium id, or module:Id for one that a module registers.")
    kwargs: dict[str, Any] = setting({}, "Passed to gymnasium.make.")
    wrappers: list[str | dict[str, dict[str, Any] | None]] = setting(
        [], "Import paths, innermost first; {path: {key: value}} passes arguments."
    )
    action_repeat: PositiveCount = setting(1, "Environment steps in one agent step.")
    frame_stack: PositiveCount = setting(1, "Observations joined into one, as VecFrameStack does.")
    adapt: bool = setting(True, "false: adapt no space, and refuse no environment for its values.")
    # It is no key: it follows from whether the `algo` keys leave the network to rlx.
    adapt_images: bool = dataclasses.field(default=True, repr=False)

    @property
    def env_id(self) -> str:
        return self.id

    @property
    def frames_per_step(self) -> int:
        return self.action_repeat

    @property
    def wrapper_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each wrapper's import path and arguments, innermost first."""
        entries = ({each: None} if isinstance(each, str) else each for each in self.wrappers)
        return [(path, keywords or {}) for each in entries for path, keywords in each.items()]


@section
class PythonConfig(GymConfig):
    """The keys of an environment that `rlx.train` was given as a class or a function."""

    # It is no key: a run keeps it in a file of its own.
    pickled: bytes = dataclasses.field(default=b"", repr=False)


@section
class AtariConfig(EnvConfig):
    """The keys of an Atari game."""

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
    def default_name(self) -> str:
        return self.game

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


@section
class DoomConfig(EnvConfig):
    """The keys of a ViZDoom scenario."""

    scenario: str = setting("basic", "A ViZDoom scenario, such as defend_the_center.")
    frame_skip: PositiveCount = setting(4, "Engine tics in one agent step.")

    @property
    def env_id(self) -> str:
        return f"Vizdoom/{self.scenario}"

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


@dataclasses.dataclass(frozen=True)
class Family:
    """How one family of environments is built, vectorised, rendered and replayed."""

    config: type[EnvConfig]
    module: str  # defines make_vector_env and make_renderer
    backends: tuple[str, ...] = ("inline", "process")
    preferred_backend: Literal["native", "process"] | None = None  # None: time a step to choose
    trusted: bool = False  # it needs no worker to contain its crashes
    reseed_after: int = 1_000  # steps between seeds, which is about what a resume replays
    evaluation_envs: int = 10
    stacks_frames: bool = False
    is_gymnasium: bool = False  # it is any environment with Gymnasium's API, which rlx checks
    bytes_each: float = 0  # the least memory that one environment takes


FAMILIES = {
    "gym": Family(GymConfig, "rlx.envs.families.gym", is_gymnasium=True),
    "mujoco": Family(GymConfig, "rlx.envs.families.gym", trusted=True, is_gymnasium=True),
    "python": Family(PythonConfig, "rlx.envs.families.gym", is_gymnasium=True),
    "atari": Family(
        AtariConfig,
        "rlx.envs.families.atari",
        backends=("native", "inline", "process"),
        preferred_backend="native",
        reseed_after=20_000,  # a seeded reset reloads the ROM, which costs as much as 500 steps
        stacks_frames=True,
        bytes_each=1e6,
    ),
    "doom": Family(
        DoomConfig,
        "rlx.envs.families.doom",
        backends=("process",),
        preferred_backend="process",
        evaluation_envs=2,  # each is an engine process of its own
        bytes_each=20e6,
    ),
}
FAMILY_CONFIGS = {name: family.config for name, family in FAMILIES.items()}


def family_of(env: EnvConfig) -> Family:
    """The registry's entry for a run's `env` keys."""
    return FAMILIES[env.family]
