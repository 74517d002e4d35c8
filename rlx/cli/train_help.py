"""The text of `rlx train --help`, made from the schema."""

import importlib.resources

from rlx.config.environments import FAMILY_CONFIGS
from rlx.config.schema import SECTIONS, TrainConfig
from rlx.config.validation import describe

_USAGE = """\
usage: rlx train [env=NAME] [algo=NAME] [key=value...] [-m] [--cfg job] [--config-dir FOLDER]

  -m              Sweep over lists: rlx train -m algo=a2c,ppo seed=0,1,2
  --cfg job       Show every value that would be used, algo.* and tuned values included.
  --config-dir    A folder with env/, algo/ or hardware/ files of your own.
  --hydra-help    Hydra's other flags.
"""


def train_help() -> str:
    """The groups and keys of `rlx train`, each with a line of help."""
    lines = [_USAGE, "Groups:"]
    for group in "env", "algo", "hardware":
        files = importlib.resources.files("rlx.conf").joinpath(group).iterdir()
        lines.append(
            f"  {group}: " + ", ".join(sorted(f.name.removesuffix(".yaml") for f in files))
        )
    lines.append("  env also takes any Gymnasium id, as LunarLander-v3 or module:Id.")
    lines += ["", "Keys, with the defaults that tuned values start from:", *describe(TrainConfig)]
    for name, section in SECTIONS.items():
        lines += describe(section, f"{name}.")
    families = [describe(family, "env.") for family in FAMILY_CONFIGS.values()]
    return "\n".join([*lines, *dict.fromkeys(line for family in families for line in family)])
