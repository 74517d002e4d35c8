"""Hydra's complaints, with a cause and a remedy."""

import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from rlx.config.algorithms import ALGORITHM_CONFIGS
from rlx.config.environments import FAMILY_CONFIGS
from rlx.config.trackers import TRACKERS
from rlx.config.tuned import tuned_ids
from rlx.config.validation import defaults, flatten
from rlx.errors import InputError, suggest

_SET_ELSEWHERE = {
    "algo.seed": "seed",
    "algo.device": "hardware.device",
    "algo.n_envs": "n_envs",
    "algo.n_timesteps": "total_timesteps",
    "env.normalize": "normalize.obs and normalize.reward",
}


def explain(error: Exception, composed: DictConfig | None) -> InputError:
    """Reword one of Hydra's errors. `composed` holds the keys that do exist."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, word = str(error.missing_cfg_file).rpartition("/")
        ids = tuned_ids() if group == "env" else []
        others = ", and any Gymnasium id, as Id-v0 or module:Id" if ids else ""
        return InputError(
            f"Unknown {group}={word}.{suggest(word, [*error.options, *ids])}\n"
            f"The choices are {', '.join(error.options)}{others}; --config-dir adds your own."
        )
    unknown = re.match(r"Could not override '([^']+)'", text)
    if unknown and composed is not None:
        return InputError(f"Unknown key {unknown[1]}.{_remedy(unknown[1], composed)}")
    cause = error.__cause__ if isinstance(error, HydraException) else None
    lines = [*text.splitlines()[:3], *str(cause or "").splitlines()[:1]]
    return InputError("\n".join(line for line in lines if line and not line.startswith("See http")))


def _remedy(key: str, composed: DictConfig) -> str:
    if key in _SET_ELSEWHERE:
        return f" Set {_SET_ELSEWHERE[key]}."
    tracker = re.match(r"logger\.(\w+)\.", key)
    if tracker and tracker[1] in TRACKERS and tracker[1] not in composed.logger:
        return f" Add logger={tracker[1]}."
    values: Any = OmegaConf.to_container(composed)
    known = [each for each in flatten(values) if each.startswith("hydra.") == ("hydra." in key)]
    same_name = [each for each in known if each.endswith("." + key.rpartition(".")[2])]
    owners = list(_owners(key))
    if owners:
        return f" It belongs to {', '.join(owners)}."
    return (
        suggest(key, [*known, "env", "algo", "hardware"])
        or (f" Did you mean {same_name[0]}?" if same_name else "")
        or " `rlx train --help` lists the keys."
    )


def _owners(key: str) -> Iterator[str]:
    group, _, name = key.partition(".")
    classes: dict[str, Any] = {"algo": ALGORITHM_CONFIGS, "env": FAMILY_CONFIGS}
    for choice, cls in classes.get(group, {}).items():
        if name in defaults(cls) and choice not in ("mujoco", "python"):
            yield f"{group}={choice}"
