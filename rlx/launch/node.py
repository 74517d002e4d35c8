"""This machine's part in a run: which ranks it starts, whether they fit, and how they connect.

Under torchrun, each process that torchrun starts is a node with one rank.
"""

import contextlib
import datetime
import functools
import ipaddress
import os
import resource
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from rlx.config.algorithms import uses_her
from rlx.config.environments import family_of
from rlx.config.schema import HardwareConfig, TrainConfig
from rlx.envs.quick_check import with_batched_key
from rlx.errors import InputError, RunError
from rlx.runs.folder import RunFolder
from rlx.system.resources import require_memory

if TYPE_CHECKING:
    from torch.distributed import TCPStore

# Lower bounds on private memory. The libraries that all processes share are not counted.
_RANK_BYTES = 150e6
_WORKER_BYTES = 20e6
_HER_ROW_BYTES = 80
_FILES_PER_ENV = 2  # a Monitor file and its lock
_OTHER_FILES = 32
_FOLDER_KEY = "rlx/run"


@dataclass(frozen=True)
class Node:
    """The ranks that one launching process starts."""

    ranks: range
    per_host: int  # the number of ranks that share this host's cores
    peer: str | None = None  # another node's address; None if all ranks are on this host

    @property
    def is_main(self) -> bool:
        """True for the node that has rank 0, which supervises the run."""
        return self.ranks.start == 0

    def network_variables(self) -> dict[str, str]:
        """Return the environment variables that name the ranks' network interface."""
        # By default gloo uses the address of the host's name, which on Debian is a loopback one.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_towards(self.peer)
        nccl = os.environ.get("NCCL_SOCKET_IFNAME") or interface
        return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": nccl}


def this_node(hardware: HardwareConfig) -> Node:
    """Return this process's node outside SLURM: all ranks, or under torchrun its own rank."""
    if torchrun_shape() is None:
        return Node(range(hardware.ranks), hardware.ranks)
    rank = int(os.environ["RANK"])
    peer = os.environ["MASTER_ADDR"] if hardware.nodes > 1 else None
    return Node(range(rank, rank + 1), hardware.ranks, peer)


def check_capacity(config: TrainConfig) -> None:
    """Raise InputError if the run needs more memory or open files than this machine has.

    At most one copy is built, so an absurd size is refused before it fills the memory.
    """
    ranks, workers = config.hardware.ranks, _requested_workers(config)
    require_memory(ranks * _RANK_BYTES, f"hardware.ranks={ranks}", "Use fewer ranks.")
    require_memory(
        ranks * workers * _WORKER_BYTES, f"hardware.workers={workers}", "Use fewer workers."
    )
    require_memory(
        ranks * config.n_envs * family_of(config.env).bytes_each,
        f"n_envs={config.n_envs:,}",
        "Use fewer environments.",
    )
    if uses_her(config.algo):
        # HER's buffer creates a dict for each row when it is built.
        rows = getattr(config.algo, "buffer_size", 0)
        require_memory(rows * _HER_ROW_BYTES, "HER's buffer", "Lower algo.buffer_size.")
    _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_envs = (file_limit - _OTHER_FILES - workers) // _FILES_PER_ENV
    is_over_limit = file_limit != resource.RLIM_INFINITY and config.n_envs > max_envs
    if is_over_limit and not with_batched_key(config).env.is_batched:
        raise InputError(
            f"n_envs={config.n_envs:,} needs {_FILES_PER_ENV} open files for each environment, "
            f"and the hard limit here is {file_limit:,} (ulimit -Hn). Have it raised, or use "
            f"n_envs={max(max_envs, 1)}, on several hardware.ranks if need be."
        )


def _requested_workers(config: TrainConfig) -> int:
    """Return the number of worker processes for each rank that the user has asked for."""
    hardware = config.hardware
    if hardware.workers == "auto" or hardware.vec == "native":
        return 0
    family = family_of(config.env)
    if (
        hardware.vec != "process"
        and family.preferred_backend == "native"
        and not family.is_gymnasium
    ):
        return 0
    return min(hardware.workers, config.n_envs)


def check_interface() -> None:
    """Raise InputError if the user has chosen a network interface that this machine lacks."""
    present = psutil.net_if_addrs()
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in present:
            raise InputError(
                f"GLOO_SOCKET_IFNAME names {name}, and this machine's network interfaces are "
                f"{', '.join(present)}. Name one of those, or unset it to let rlx choose."
            )


def _interface_towards(peer: str | None) -> str:
    """Return the name of the network interface through which `peer` is reached."""
    if peer is None or peer == "localhost" or peer.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    interface_by_address = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
        and not ipaddress.ip_address(address.address).is_loopback
    }
    # Connecting a datagram socket only looks up the route. Nothing is sent.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError, KeyError):
        probe.connect((peer, 1))
        return interface_by_address[probe.getsockname()[0]]
    return next(iter(interface_by_address.values()), "lo")


# torchrun runs the same command once for each rank, so its processes must agree on one folder.


def torchrun_shape() -> tuple[int, int] | None:
    """Return the ranks per node and the number of nodes, or None if this is not torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    return per_host, int(os.environ["WORLD_SIZE"]) // per_host


def announce_folder(path: Path) -> None:
    """Tell torchrun's other processes which run folder to use."""
    _torchrun_store().set(_FOLDER_KEY, os.fsencode(path.resolve()))  # type: ignore[arg-type]


def wait_for_folder(timeout: float) -> Path:
    """Return the run folder that rank 0 announces."""
    try:
        _torchrun_store().wait([_FOLDER_KEY], datetime.timedelta(seconds=timeout))
        return Path(os.fsdecode(_torchrun_store().get(_FOLDER_KEY)))
    except RuntimeError:
        raise RunError(
            f"Rank 0, on {os.environ['MASTER_ADDR']}, named no run folder within {timeout:g} s. "
            "Look at its output."
        ) from None


def folder_before_restart(named: Path) -> Path | None:
    """If torchrun has restarted its processes, return the run folder that they were using.

    `named` is the folder that the command names.
    """
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) == 0:
        return None
    if _torchrun_store().check([_FOLDER_KEY]):
        return wait_for_folder(1.0)
    if RunFolder(named).exists():
        announce_folder(named)
        return named
    return None


@functools.cache
def _torchrun_store() -> "TCPStore":
    from torch.distributed import TCPStore

    is_hosted_by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=os.environ["RANK"] == "0" and not is_hosted_by_agent,
        wait_for_workers=False,
    )
