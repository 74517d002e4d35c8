"""The text of `rlx train --help`, made from the schema."""

import importlib.resources
from collections.abc import Sequence

from rlx.config.algorithms import ALGORITHM_CONFIGS
from rlx.config.environments import FAMILY_CONFIGS, EnvConfig
from rlx.config.schema import SECTIONS, TrainConfig
from rlx.config.trackers import TENSORBOARD, TRACKERS
from rlx.config.validation import describe

_USAGE = """\
usage: rlx train [env=NAME] [algo=NAME] [key=value...] [-m] [--cfg job] [--config-dir FOLDER]

  -m              Sweep over lists: rlx train -m algo=a2c,ppo seed=0,1,2
                  parallel=4 runs four jobs at a time, and parallel=auto one on each core.
  --cfg job       Show every value that would be used, tuned values included.
  --config-dir    A folder with env/, algo/ or hardware/ files of your own.
  --hydra-help    Hydra's other flags.
"""
_FAMILIES = {"gym": "Gymnasium and MuJoCo", "atari": "Atari", "doom": "Doom"}
_SECTIONS = {
    "normalize": "Normalisation",
    "eval": "Evaluation",
    "stop": "Finishing early",
    "checkpoint": "Checkpoints",
    "video": "Videos",
    "hardware": "Hardware",
}


def train_help(words: Sequence[str]) -> str:
    """The groups and keys of `rlx train`, with those of the algorithm that `words` choose."""
    lines = [_USAGE, "Groups:"]
    lines += [f"  {group}: {', '.join(choices)}" for group, choices in group_choices().items()]
    lines.append("  env also takes any Gymnasium id, as LunarLander-v3 or module:Id.")
    lines += ["", "The defaults below give way to tuned values."]
    for title, keys in key_groups(words).items():
        lines += ["", f"{title}:", *keys]
    return "\n".join(lines)


def group_choices() -> dict[str, list[str]]:
    """The choices of each config group."""
    conf = importlib.resources.files("rlx.conf")
    return {
        group: sorted(file.name.removesuffix(".yaml") for file in conf.joinpath(group).iterdir())
        for group in ("env", "algo", "hardware")
    } | {"logger": [TENSORBOARD, *TRACKERS]}


def key_groups(words: Sequence[str]) -> dict[str, list[str]]:
    """A line of help for each key, under headings."""
    chosen = [word.removeprefix("algo=") for word in words if word.startswith("algo=")] or ["ppo"]
    groups = {"The run": list(describe(TrainConfig))}
    for algo in chosen[-1].replace("ppo_lstm", "recurrent_ppo").split(","):
        if algo in ALGORITHM_CONFIGS:
            title = f"algo={algo} (name another algo= to see its keys)"
            groups[title] = list(describe(ALGORITHM_CONFIGS[algo], "algo."))
    groups["Any environment"] = common = list(describe(EnvConfig, "env."))
    for family, title in _FAMILIES.items():
        lines = describe(FAMILY_CONFIGS[family], "env.")
        groups[title] = [line for line in lines if line not in common]
    for name, title in _SECTIONS.items():
        groups[title] = list(describe(SECTIONS[name], f"{name}."))
    for name, tracker in TRACKERS.items():
        groups[f"logger={name}"] = list(describe(tracker.config, f"logger.{name}."))
    return groups
