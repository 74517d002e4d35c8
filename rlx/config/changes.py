"""Which keys a resumed run may change."""

from collections.abc import Mapping
from typing import Any

from rlx.config.rules import SLURM_KEYS, check_rules
from rlx.config.schema import HardwareConfig, TrainConfig, parse_config
from rlx.config.validation import defaults, flatten
from rlx.errors import InputError, suggest

SAFE = (
    "total_timesteps",
    "gradients_per_update",
    "max_staleness",
    "checkpoint",
    "eval",
    "video",
    "hardware",
)
_DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "cuda"}


def changed_config(saved: TrainConfig, overrides: Mapping[str, Any]) -> TrainConfig:
    """A saved configuration under the overrides of a resume, which must all be safe."""
    values = saved.to_dict()
    known = flatten(values) | {"env": saved.env.name, "algo": saved.algo.name}
    if "hardware" in overrides:
        values["hardware"] |= _hardware_group(str(overrides["hardware"]))
    for key, value in overrides.items():
        if key == "hardware" or (key in known and known[key] == value):
            continue
        if key not in known and not key.startswith(("hardware.sbatch", "env.", "algo.")):
            raise InputError(f"Unknown key {key}.{suggest(key, known)}")
        if key.partition(".")[0] not in SAFE:
            raise InputError(
                f"{key} cannot change in a resumed run, whose curve would no longer be one "
                f"experiment. Start a new run, or change only {', '.join(SAFE)}."
            )
        *sections, name = key.split(".")
        section = values
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    config = parse_config(values)
    check_rules(config)
    return config


def _hardware_group(choice: str) -> dict[str, Any]:
    if choice == "slurm":
        return {"launcher": "slurm"}
    if choice not in _DEVICES:
        raise InputError(f"Unknown hardware={choice}. The choices are auto, cpu, gpu and slurm.")
    here = {key: defaults(HardwareConfig)[key] for key in ("launcher", "nodes", *SLURM_KEYS)}
    return here | {"device": _DEVICES[choice]}
