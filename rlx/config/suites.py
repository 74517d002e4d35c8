"""What a Gymnasium id tells: which package registers it, and which family it belongs to."""

import re
from typing import Any, NamedTuple

from rlx.config.environments import EnvConfig, PythonConfig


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
_MUJOCO = re.compile(
    r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer"
    r"|Walker2d)-v\d+"
)
_ATARI = re.compile(r"ALE/(\w+)-v5|(\w+)NoFrameskip-v([04])")
_STICKY_ACTIONS = 0.25


def suite_of(env_id: str) -> Suite | None:
    """The suite that an id, without its module, looks like one of."""
    return next((each for each in SUITES if re.match(each.ids, env_id)), None)


def is_id(word: str) -> bool:
    """Whether a choice of `env=` has the form of a Gymnasium id."""
    return bool(re.fullmatch(r"[\w.]+:[\w./-]+|[\w./-]+-v\d+", word))


def is_well_known(env_id: str) -> bool:
    """Whether an id names no module, or only that of Gymnasium or of its suite."""
    module, _, bare = env_id.rpartition(":")
    suite = suite_of(bare)
    return module.partition(".")[0] in ("", "gymnasium", suite and suite.module)


def is_users_own(env: EnvConfig) -> bool:
    """Whether an environment may be any simulator at all, however costly."""
    return isinstance(env, PythonConfig) or not is_well_known(env.env_id)


def env_keys(env_id: str) -> tuple[str, dict[str, Any]]:
    """The `env` choice that an id stands for, and the keys that it sets there."""
    bare = env_id.rpartition(":")[2] if is_well_known(env_id) else ""
    if atari := _ATARI.fullmatch(bare):
        game = re.sub(r"(?<=[A-Za-z])(?=[A-Z]|3D)", "_", atari[1] or atari[2]).lower()
        sticky = 0.0 if atari[3] == "4" else _STICKY_ACTIONS
        return "atari", {"name": bare, "game": game, "sticky_actions": sticky}
    return "mujoco" if _MUJOCO.fullmatch(bare) else "gym", {"id": env_id}
