"""The `#SBATCH` options that the `hardware` keys stand for. Those in `hardware.sbatch` win."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlx.config.schema import HardwareConfig

_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
# Options that rlx must control, with what to use instead. It starts one task on each node, and
# that task starts the node's ranks.
_SET_BY_RLX = {
    "nodes": "hardware.nodes",
    "ntasks": "hardware.nodes and hardware.ranks",
    "ntasks-per-node": "hardware.ranks",
    "array": "a sweep, as in -m seed=0,1,2",
}


def sbatch_options(hardware: HardwareConfig) -> dict[str, Any]:
    """Return the options of a job script by their long names. True means one without a value."""
    users = _by_long_name(hardware.sbatch)
    own = {"partition": hardware.partition, "account": hardware.account, "time": minutes(hardware)}
    own |= {"requeue": not users.get("no-requeue")}
    options = own | resources(hardware, users) | users
    if users.get("requeue") is False:
        options["no-requeue"] = True
    return {name: value for name, value in options.items() if _is_given(value)}


def resources(hardware: HardwareConfig, users: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for each node's cores and GPUs, unless `users` has such options."""
    given = {name: value for name, value in _by_long_name(users).items() if _is_given(value)}
    kind, count = hardware.gpu_request
    options: dict[str, Any] = {}
    asks_for_gpus = _GPU_OPTIONS & given.keys() or re.search(r"\bgpu\b", str(given.get("gres")))
    if count and not asks_for_gpus:
        options["gpus-per-node"] = f"{kind}:{count}" if kind else count
    # With a value, as in exclusive=user, the node is shared and the job gets what it asks for.
    takes_all_cores = given.get("exclusive") is True and hardware.threads == "auto"
    if not ({"cpus-per-task", "cpus-per-gpu"} & given.keys() or takes_all_cores):
        threads = 1 if hardware.threads == "auto" else hardware.threads
        options["cpus-per-task"] = hardware.ranks * threads
    return options


def minutes(hardware: HardwareConfig) -> int | None:
    """Return `hardware.time` in minutes, rounded up. None leaves the limit to the partition."""
    if hardware.time is None:
        return None
    if hardware.time.isdigit():
        return int(hardware.time)
    days, _, clock = hardware.time.rpartition("-")
    hours, mins, seconds = map(int, clock.split(":"))
    return (int(days or 0) * 24 + hours) * 60 + mins + math.ceil(seconds / 60)


def sbatch_problems(hardware: HardwareConfig) -> Iterator[str]:
    """Yield a message for each option in `hardware.sbatch` that cannot go into a job script."""
    harmless = {"nodes": hardware.nodes, "ntasks": hardware.nodes, "ntasks-per-node": 1}
    for name, value in _by_long_name(hardware.sbatch).items():
        key = f"hardware.sbatch.{name}"
        if not re.fullmatch(r"[a-z][a-z\d-]+", name):
            yield f"hardware.sbatch has the key {name!r}. Use sbatch's long name, such as mem."
        elif isinstance(value, dict):
            yield f"{key} has keys of its own. Give it one value, as sbatch takes it."
        elif re.search(r"[\r\n]", str(value)):
            yield f"{key} must be one line, or it would run as a command. Remove the line break."
        elif name in ("quiet", "wait") and _is_given(value):
            yield f"{key} would keep rlx from recording the job's id. Leave it out."
        elif name in _SET_BY_RLX and str(value) != str(harmless.get(name)):
            yield f"{key} would start copies that the run cannot use. Use {_SET_BY_RLX[name]}."


def _by_long_name(options: Mapping[str, Any]) -> dict[str, Any]:
    named = {str(name).lstrip("-").replace("_", "-"): value for name, value in options.items()}
    lists = {name: value for name, value in named.items() if isinstance(value, list)}
    return named | {name: ",".join(map(str, value)) for name, value in lists.items()}


def _is_given(value: Any) -> bool:
    return value is not None and value is not False
