"""The text of `rlx train --help`, made from the schema."""

import dataclasses
import importlib.resources
from collections.abc import Sequence

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES, EnvConfig
from rlx.config.schema import SECTIONS, TENSORBOARD, TRACKERS, TrainConfig
from rlx.config.settings import describe

_USAGE = """\
usage: rlx train [env=NAME] [algo=NAME] [key=value...] [-m] [--cfg job] [--config-dir FOLDER]

  -m              Sweep over lists: rlx train -m algo=a2c,ppo seed=0,1,2
                  parallel=4 runs four jobs at a time, and parallel=auto one on each core.
  --cfg job       Show every value that would be used, the recipe's included.
  --config-dir    A folder with env/, algo/ or hardware/ files of your own.
  --hydra-help    Hydra's other flags.
"""


def train_help(words: Sequence[str]) -> str:
    """Return the help text, with the keys of the algorithm that `words` choose."""
    lines = [_USAGE, "Groups:"]
    lines += [f"  {group}: {', '.join(choices)}" for group, choices in group_choices().items()]
    lines.append("  env also takes any Gymnasium id, as LunarLander-v3 or module:Id.")
    lines += ["", "The defaults below give way to the recipe's values."]
    for title, keys in key_groups(words).items():
        lines += ["", f"{title}:", *keys]
    return "\n".join(lines)


def group_choices() -> dict[str, list[str]]:
    """Return the choices of each config group."""
    families = [name for name, family in FAMILIES.items() if family.is_choice]
    aliases = [alias for algorithm in ALGORITHMS.values() for alias in algorithm.aliases]
    return {
        "env": sorted({*families, *_shipped_files("env")}),
        "algo": sorted([*ALGORITHMS, *aliases]),
        "hardware": sorted(_shipped_files("hardware")),
        "logger": [TENSORBOARD, *TRACKERS],
    }


def _shipped_files(group: str) -> list[str]:
    files = importlib.resources.files("rlx.conf").joinpath(group).iterdir()
    return [file.name.removesuffix(".yaml") for file in files]


def key_groups(words: Sequence[str]) -> dict[str, list[str]]:
    """Return a line of help for each key, under headings."""
    algo_words = ["algo=ppo", *(word for word in words if word.startswith("algo="))]
    chosen = set(algo_words[-1].removeprefix("algo=").split(","))
    groups = {"The run": list(describe(TrainConfig))}
    for name, algorithm in ALGORITHMS.items():
        if chosen & {name, *algorithm.aliases}:
            title = f"algo={name} (name another algo= to see its keys)"
            groups[title] = list(describe(algorithm.config, "algo."))
    groups["Any environment"] = common = list(describe(EnvConfig, "env."))
    families: dict[type, list[str]] = {}  # some families share their class of keys
    for name, family in FAMILIES.items():
        if family.is_choice:
            families.setdefault(family.config, []).append(f"env={name}")
    for cls, choices in families.items():
        groups[" and ".join(choices)] = [
            line for line in describe(cls, "env.") if line not in common
        ]
    for field in dataclasses.fields(TrainConfig):
        if field.name in SECTIONS:
            groups[field.metadata["title"]] = list(describe(SECTIONS[field.name], f"{field.name}."))
    for name, tracker in TRACKERS.items():
        groups[f"logger={name}"] = list(describe(tracker.config, f"logger.{name}."))
    return groups
