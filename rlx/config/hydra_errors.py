"""Rewording the errors of Hydra and OmegaConf, so that each names its cause and a remedy."""

import itertools
import re
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES
from rlx.config.recipes import tuned_ids
from rlx.config.schema import TRACKERS
from rlx.config.settings import defaults, flatten
from rlx.config.sources import FileLoader
from rlx.errors import InputError, suggest

# Keys that users of SB3 and RL Zoo try, with what rlx calls them.
_KEYS_ELSEWHERE = {
    "algo.seed": "seed",
    "algo.device": "hardware.device",
    "algo.n_envs": "n_envs",
    "algo.n_timesteps": "total_timesteps",
    "env.normalize": "normalize.obs and normalize.reward",
}


def plain_error(error: Exception) -> InputError:
    """Return the first lines of an error from Hydra or OmegaConf."""
    cause = error.__cause__ if isinstance(error, HydraException) else None
    lines = [*str(error).splitlines()[:3], *str(cause or "").splitlines()[:1]]
    return InputError("\n".join(line for line in lines if line and not line.startswith("See http")))


def missing_option_error(error: MissingConfigException, loader: FileLoader) -> InputError:
    """Return the error for a choice that a group does not have, such as algo=ppp."""
    missing = str(error.missing_cfg_file)
    group, _, choice = missing.rpartition("/")
    folders = [source.path for source in loader.get_sources() if source.scheme() == "file"]
    for folder, suffix in itertools.product(folders, (".yml", ".YAML", ".yaml.txt")):
        if (path := Path(folder, missing + suffix)).is_file():
            return InputError(f"Hydra cannot find {path}. Rename it to {choice}.yaml.")
    if not error.options:
        return plain_error(error)
    ids = tuned_ids() if group == "env" else []
    others = ", and any Gymnasium id, as Id-v0 or module:Id" if ids else ""
    return InputError(
        f"Unknown {group}={choice}.{suggest(choice, [*error.options, *ids])}\n"
        f"The choices are {', '.join(error.options)}{others}; --config-dir adds your own."
    )


def hint_for_unknown_key(key: str, tree: DictConfig) -> str:
    """Return a sentence that says what to write instead. `tree` has the keys that do exist."""
    if key in _KEYS_ELSEWHERE:
        return f" Set {_KEYS_ELSEWHERE[key]}."
    tracker = re.match(r"logger\.(\w+)\.", key)
    if tracker and tracker[1] in TRACKERS and tracker[1] not in tree.logger:
        return f" Add logger={tracker[1]}."
    group, _, name = key.partition(".")
    registry: Any = {"algo": ALGORITHMS, "env": FAMILIES}.get(group, {})
    owners = [
        f"{group}={choice}"
        for choice, entry in registry.items()
        if name in defaults(entry.config) and getattr(entry, "is_choice", True)
    ]
    if owners:
        return f" It belongs to {', '.join(owners)}."
    values: Any = OmegaConf.to_container(tree)
    known = [other for other in flatten(values) if other.startswith("hydra.") == ("hydra." in key)]
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    return (
        suggest(key, [*known, "env", "algo", "hardware"])
        or (f" Did you mean {same_name[0]}?" if same_name else "")
        or " `rlx train --help` lists the keys."
    )
