"""The families of environments: for each one, its `env.*` keys and its entry in `FAMILIES`.

An entry names its module by import path, so that checking a config loads no simulator. The end of
the file says which family, and which package, a Gymnasium id belongs to.

To add a family, write an entry. If it has keys of its own, write their class above the entry.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from rlx.config.settings import Count, Fraction, Positive, PositiveCount, section, setting

# The key of an episode's last `info` that says whether it succeeded, as in SB3.
SUCCESS_KEY = "is_success"
# The column of a batched simulator's Monitor file that says which copy played an episode.
COPY_COLUMN = "copy"


@dataclasses.dataclass(frozen=True)
class Family:
    """An entry of `FAMILIES`: how a family of environments is built, vectorised and replayed."""

    config: type["EnvConfig"]
    module: str  # its import path; rlx.envs.families says what it must define
    backends: tuple[str, ...] = ("inline", "process")  # the values of hardware.vec that it takes
    preferred_backend: Literal["native", "process"] | None = None  # None: time a step to choose
    trusted: bool = False  # it does not crash, so it needs no worker process to contain it
    reseed_after: int = 1_000  # steps between reseeds, which is about what a resume replays
    evaluation_envs: int = 10
    stacks_frames: bool = False
    is_gymnasium: bool = False  # it runs arbitrary Gymnasium code, which rlx checks before training
    bytes_each: float = 0  # the least memory that one environment takes
    is_choice: bool = True  # `env=NAME` chooses it


FAMILIES: dict[str, Family] = {}


def family_of(env: "EnvConfig") -> Family:
    """Return the entry for a run's `env` keys."""
    return FAMILIES[env.family]


def _check_columns(keys: list[str]) -> list[str]:
    columns = ["r", "l", "t", "step", *keys]
    if len(set(columns)) < len(columns):
        raise ValueError("name each key once, and none of r, l, t and step")
    return keys


Columns = Annotated[list[str], AfterValidator(_check_columns)]


@section
class EnvConfig:
    """The keys that every family has."""

    family: str
    name: str = setting(
        "", "The environment's name in plots and tables.", resumable=True, affects_scores=False
    )
    max_episode_steps: PositiveCount | None = setting(
        None, "Cut an episode after this many agent steps, in place of its own limit."
    )
    reward_scale: Positive = setting(1.0, "Multiplies the reward the agent learns from.")
    info_keys: Columns = setting(
        [],
        "Keys of an episode's last `info` to log as extra columns.",
        affects_scores=False,
        fixed_by_checkpoint=True,
    )
    info_sums: Columns = setting(
        [],
        "Keys of `info` to sum over each episode, such as the terms of a reward.",
        affects_scores=False,
        fixed_by_checkpoint=True,
    )
    replay: bool = setting(
        True,
        "false keeps a resume from replaying actions. It is then not exact.",
        resumable=True,
        affects_scores=False,
    )

    @property
    def env_id(self) -> str:
        """The task's id, as it stands in the headers of Monitor files."""
        return self.family

    @property
    def is_batched(self) -> bool:
        """Whether one object of the user's steps all copies. See `rlx.envs.batched`."""
        return False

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
        return 1


@section
class GymConfig(EnvConfig):
    """The keys of an environment from Gymnasium's registry."""

    id: str = setting(
        "???",
        "A Gymnasium id, or module:Id for one that a module registers.",
        names_task=True,
        fixed_by_checkpoint=True,
    )
    kwargs: dict[str, Any] = setting(
        {}, "Passed to gymnasium.make.", free_form=True, for_user_code=True
    )
    wrappers: list[str | dict[str, dict[str, Any] | None]] = setting(
        [],
        "Import paths, innermost first; {path: {key: value}} passes arguments.",
        for_user_code=True,
    )
    action_repeat: PositiveCount = setting(
        1, "Environment steps in one agent step.", fixed_by_checkpoint=True
    )
    frame_stack: PositiveCount = setting(
        1,
        "Observations joined into one, as VecFrameStack does.",
        limit=256,
        fixed_by_checkpoint=True,
    )
    adapt: bool = setting(
        True,
        "false adapts no space, and trains even if the environment's values fail the checks.",
        fixed_by_checkpoint=True,
    )
    batched: bool = setting(
        False,
        "Use the id's vector_entry_point. rlx sets this itself if there is no single form.",
        affects_scores=False,
        fixed_by_checkpoint=True,
    )
    # Not a key: `parse_config` derives it from the `algo` and `normalize` keys.
    adapt_images: bool = dataclasses.field(default=True, repr=False)

    @property
    def env_id(self) -> str:
        return self.id

    @property
    def is_batched(self) -> bool:
        return self.batched

    @property
    def frames_per_step(self) -> int:
        return self.action_repeat

    @property
    def wrapper_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each wrapper's import path and arguments, innermost first."""
        entries = ({entry: None} if isinstance(entry, str) else entry for entry in self.wrappers)
        return [(path, keywords or {}) for entry in entries for path, keywords in entry.items()]


FAMILIES["gym"] = Family(
    GymConfig, "rlx.envs.families.gym", backends=("inline", "process", "native"), is_gymnasium=True
)
FAMILIES["mujoco"] = dataclasses.replace(
    FAMILIES["gym"], module="rlx.envs.families.mujoco", preferred_backend="native", trusted=True
)


@section
class PythonConfig(GymConfig):
    """The keys of an environment that `rlx.train` was given as a class or a function."""

    # Not a key: a run keeps the pickled class or function in a file of its own.
    pickled: bytes = dataclasses.field(default=b"", repr=False)


FAMILIES["python"] = dataclasses.replace(FAMILIES["gym"], config=PythonConfig, is_choice=False)


@section
class EnvPoolConfig(GymConfig):
    """The keys of one of EnvPool's tasks. `kwargs` go to `envpool.make`."""

    @property
    def env_id(self) -> str:
        return f"EnvPool/{self.id}"

    @property
    def is_batched(self) -> bool:
        return True


FAMILIES["envpool"] = dataclasses.replace(
    FAMILIES["gym"],
    config=EnvPoolConfig,
    module="rlx.envs.families.envpool",
    preferred_backend="native",
)


@section
class AtariConfig(EnvConfig):
    """The keys of an Atari game."""

    game: str = setting(
        "???", "A ROM's name, such as ms_pacman.", names_task=True, fixed_by_checkpoint=True
    )
    frame_skip: PositiveCount = setting(
        4, "Emulator frames in one agent step.", fixed_by_checkpoint=True
    )
    frame_stack: PositiveCount = setting(
        4, "Frames in one observation.", limit=256, fixed_by_checkpoint=True
    )
    noop_max: Count = setting(30, "The most no-op frames at the start of a game.")
    sticky_actions: Fraction = setting(0.0, "The chance that a frame repeats the last action.")
    terminal_on_life_loss: bool = setting(True, "The agent sees a lost life as an episode's end.")
    clip_reward: bool = setting(True, "The agent learns from the sign of the reward.")
    full_action_space: bool = setting(
        False, "All 18 actions in place of the game's own.", fixed_by_checkpoint=True
    )

    @property
    def env_id(self) -> str:
        return f"ALE/{self.game.title().replace('_', '')}"

    @property
    def default_name(self) -> str:
        return self.game

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


FAMILIES["atari"] = Family(
    AtariConfig,
    "rlx.envs.families.atari",
    backends=("native", "inline", "process"),
    preferred_backend="native",
    reseed_after=20_000,  # a seeded reset reloads the ROM, which costs as much as 500 steps
    stacks_frames=True,
    bytes_each=1e6,
)


@section
class DoomConfig(EnvConfig):
    """The keys of a ViZDoom scenario."""

    scenario: str = setting(
        "basic",
        "A ViZDoom scenario, such as defend_the_center.",
        names_task=True,
        fixed_by_checkpoint=True,
    )
    frame_skip: PositiveCount = setting(
        4, "Engine tics in one agent step.", fixed_by_checkpoint=True
    )

    @property
    def env_id(self) -> str:
        return f"Vizdoom/{self.scenario}"

    @property
    def frames_per_step(self) -> int:
        return self.frame_skip


FAMILIES["doom"] = Family(
    DoomConfig,
    "rlx.envs.families.doom",
    backends=("process",),
    preferred_backend="process",
    evaluation_envs=2,  # each one is an engine process
    bytes_each=20e6,
)


# Gymnasium ids.


class Suite(NamedTuple):
    """A well-known package of environments."""

    ids: str  # a pattern for the start of its ids
    module: str
    package: str  # its name for pip


SUITES = (
    Suite(r"ALE/|\w+NoFrameskip-v", "ale_py", "ale-py"),
    Suite(r"\w+NoVel-v", "rlx.envs.no_velocity", "rlx"),
    Suite(r"LunarLander|BipedalWalker|CarRacing", "Box2D", "Box2D"),
    Suite(r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    Suite(
        r"(highway|merge|roundabout|parking|intersection|racetrack|exit|two-way|u-turn"
        r"|lane-keeping)-",
        "highway_env",
        "highway-env",
    ),
    Suite(
        r"Fetch(Reach|Push|Slide|PickAndPlace)|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_"
        r"|FrankaKitchen",
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
    Suite(r"Panda(Reach|Push|Slide|PickAndPlace|Stack|Flip)", "panda_gym", "panda-gym"),
    Suite(r"\w+BulletEnv-v", "pybullet_envs_gymnasium", "pybullet_envs_gymnasium"),
)
_MUJOCO_ID = re.compile(
    r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer"
    r"|Walker2d)-v\d+"
)
_ATARI_ID = re.compile(r"ALE/(\w+)-v5|(\w+)NoFrameskip-v([04])")
_STICKY_ACTIONS = 0.25


def suite_of(env_id: str) -> Suite | None:
    """Return the suite that an id (without `module:`) appears to belong to."""
    return next((suite for suite in SUITES if re.match(suite.ids, env_id)), None)


def is_id(choice: str) -> bool:
    """Return True if a choice of `env=` has the form of a Gymnasium id: Id-v0 or module:Id."""
    return bool(re.fullmatch(r"[\w.]+:[\w./-]+|[\w./-]+-v\d+", choice))


def is_well_known(env_id: str) -> bool:
    """Return True if an id names no module, or only Gymnasium or the id's own suite."""
    module, _, bare_id = env_id.rpartition(":")
    suite = suite_of(bare_id)
    return module.partition(".")[0] in ("", "gymnasium", suite and suite.module)


def is_users_own(env: EnvConfig) -> bool:
    """Return True if the environment is the user's code, whose cost rlx cannot guess."""
    return isinstance(env, PythonConfig) or not is_well_known(env.env_id)


def env_keys(env_id: str) -> tuple[str, dict[str, Any]]:
    """Return the family of a Gymnasium id, and the `env` keys that `env=ID` stands for."""
    bare_id = env_id.rpartition(":")[2] if is_well_known(env_id) else ""
    if atari := _ATARI_ID.fullmatch(bare_id):
        game = re.sub(r"(?<=[A-Za-z])(?=[A-Z]|3D)", "_", atari[1] or atari[2]).lower()
        sticky = 0.0 if atari[3] == "4" else _STICKY_ACTIONS
        return "atari", {"name": bare_id, "game": game, "sticky_actions": sticky}
    return "mujoco" if _MUJOCO_ID.fullmatch(bare_id) else "gym", {"id": env_id}
