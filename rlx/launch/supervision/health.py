"""Telling from heartbeats and exit notices which rank is at fault."""

from collections.abc import Iterator

from rlx.config.schema import TrainConfig
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Heartbeat, read_exit, read_heartbeats
from rlx.system.children import describe_exit
from rlx.system.clock import AwakeClock, ChangeTimer


class HealthMonitor:
    """Finds the ranks of one attempt that have died, frozen or been cut off.

    Heartbeats are judged by whether they change, so the hosts' clocks need not agree.
    """

    def __init__(self, run: RunFolder, config: TrainConfig, attempt: str) -> None:
        self._run, self._attempt, self._timeout = run, attempt, config.hardware.timeout
        workers = config.hardware.world_size
        self.server = workers if config.uses_parameter_server else None
        self.ranks = range(workers + config.uses_parameter_server)
        self.exits: dict[int, int] = {}
        self.faults: dict[int, str] = {}
        self._heartbeats: dict[int, Heartbeat] = {}
        self._silence = {rank: ChangeTimer(AwakeClock()) for rank in self.ranks}

    @property
    def steps(self) -> int:
        """The run's step count, by the latest heartbeats."""
        return max((heartbeat.steps for heartbeat in self._heartbeats.values()), default=0)

    @property
    def running(self) -> list[int]:
        """The ranks that have neither exited nor failed."""
        return [rank for rank in self.ranks if rank not in self.exits and rank not in self.faults]

    @property
    def connection_error(self) -> str:
        """The error with which the first rank that has one lost the others."""
        return next(filter(None, (each.connection_error for each in self._heartbeats.values())), "")

    def poll(self) -> dict[int, str]:
        """Read the heartbeats and exit notices, and return the faults that are new."""
        found = read_heartbeats(self._run).items()
        self._heartbeats |= {rank: each for rank, each in found if each.attempt == self._attempt}
        new = {}
        for rank in self.ranks:
            notice = None if rank in self.exits else read_exit(self._run, rank)
            if notice and notice.attempt == self._attempt:
                self.exits[rank] = notice.code
                if notice.code < 0 and rank not in self.faults:
                    new[rank] = describe_exit(notice.code)
        new |= {rank: fault for rank in self.running if (fault := self._stall(rank))}
        new |= dict(self._cut_links())
        new = {rank: f"{self.name(rank)} {fault}." for rank, fault in new.items()}
        self.faults |= new
        return new

    def name(self, rank: int) -> str:
        """A rank as messages name it, with its process and host."""
        who = "The parameter server" if rank == self.server else f"Rank {rank}"
        heartbeat = self._heartbeats.get(rank)
        return f"{who} (pid {heartbeat.pid} on {heartbeat.host})" if heartbeat else who

    def _stall(self, rank: int) -> str | None:
        heartbeat, limit = self._heartbeats.get(rank), f"{self._timeout:g} s (hardware.timeout)"
        silent = self._silence[rank].seconds(heartbeat.time if heartbeat else "never")
        if heartbeat is None:
            return f"did not join within {limit}" if silent > self._timeout else None
        if silent > self._timeout:
            return f"has been frozen or unreachable for {limit}"
        if heartbeat.stuck > self._timeout:
            return f"has been stuck in {heartbeat.stuck_in} for {limit}"
        return None

    def _cut_links(self) -> Iterator[tuple[int, str]]:
        beating = {
            rank: heartbeat for rank in self.running if (heartbeat := self._heartbeats.get(rank))
        }
        waiting = [rank for rank, each in beating.items() if each.waiting > self._timeout]
        remedy = f"for {self._timeout:g} s (hardware.timeout); check the network between the hosts"
        if self.server is None:
            # A rank that waits is healthy as long as some other rank is at work.
            if len(waiting) == len(self.ranks):
                yield from ((rank, f"has not reached the others {remedy}") for rank in waiting)
        elif server := beating.get(self.server):
            for rank in waiting:
                if server.unheard.get(str(rank), 0.0) > self._timeout:
                    yield rank, f"has not reached the parameter server {remedy}"
