"""Which ranks this process has to start, and over which network they talk."""

import contextlib
import ipaddress
import os
import socket
import sys
from dataclasses import dataclass

import psutil

from rlx.config.schema import HardwareConfig
from rlx.errors import InputError


@dataclass(frozen=True)
class Node:
    """The ranks that one launching process is responsible for."""

    ranks: range
    per_host: int  # ranks on this host, which share its cores
    peer: str | None = None  # another node's address; None when all ranks are on this host

    @property
    def leads(self) -> bool:
        """Whether it has rank 0, and so supervises the run."""
        return self.ranks.start == 0

    def network_variables(self) -> dict[str, str]:
        """The environment variables that name the ranks' network interface."""
        # Left alone, gloo takes the address of the host's name: on Debian, one nobody can reach.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_towards(self.peer)
        nccl = os.environ.get("NCCL_SOCKET_IFNAME") or interface
        return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": nccl}


def check_interface() -> None:
    """Raise if the user has chosen a network interface that this machine lacks."""
    present = psutil.net_if_addrs()
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in present:
            raise InputError(
                f"GLOO_SOCKET_IFNAME names {name}, and this machine's network interfaces are "
                f"{', '.join(present)}. Name one of those, or unset it to let rlx choose."
            )


def torchrun_shape() -> tuple[int, int] | None:
    """The ranks on each node and the number of nodes, if torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    return per_host, int(os.environ["WORLD_SIZE"]) // per_host


def this_node(hardware: HardwareConfig) -> Node:
    """This process's node: all ranks, or under torchrun its own one."""
    if torchrun_shape() is None:
        return Node(range(hardware.ranks), hardware.ranks)
    rank = int(os.environ["RANK"])
    peer = os.environ["MASTER_ADDR"] if hardware.nodes > 1 else None
    return Node(range(rank, rank + 1), hardware.ranks, peer)


def slurm_node(hardware: HardwareConfig) -> Node:
    """The node of this task of a SLURM job."""
    from submitit.slurm.slurm import SlurmJobEnvironment

    job = SlurmJobEnvironment()
    first = job.global_rank * hardware.ranks
    peer = job.hostnames[(job.node + 1) % job.num_nodes] if job.num_nodes > 1 else None
    return Node(range(first, first + hardware.ranks), hardware.ranks, peer)


def _interface_towards(peer: str | None) -> str:
    if peer is None or peer == "localhost" or peer.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    addresses = {
        address.address: name
        for name, owned in psutil.net_if_addrs().items()
        for address in owned
        if address.family == socket.AF_INET
        and not ipaddress.ip_address(address.address).is_loopback
    }
    # Connecting a datagram socket only looks the route up; nothing is sent.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError, KeyError):
        probe.connect((peer, 1))
        return addresses[probe.getsockname()[0]]
    return next(iter(addresses.values()), "lo")
