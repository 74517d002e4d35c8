"""Starting, watching and stopping the processes of a run that has several ranks.

Every node has a `LocalRanks`, which starts and kills that node's processes. The main node also has
the `Supervisor`. It learns from a `HealthMonitor` which ranks have failed, and writes directives
that all nodes follow. All of this goes through the files of `rlx.runs.ranks`.
"""

import dataclasses
import enum
import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.errors import RunError
from rlx.launch.caller import Caller
from rlx.launch.node import Node
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import (
    PEER_LOST,
    Directive,
    ExitNotice,
    Heartbeat,
    Order,
    read_directive,
    read_exit,
    read_heartbeats,
    write_directive,
    write_exit,
)
from rlx.runs.record import IncidentKind
from rlx.runs.run import Run
from rlx.system.children import (
    START_SECONDS,
    Channel,
    Child,
    describe_exit,
    kill_descendants_on_exit,
)
from rlx.system.clock import AwakeClock, ChangeTimer
from rlx.system.console import ignore_broken_pipes, log_to_console, log_to_file
from rlx.system.resources import core_share_variables, keep_freed_memory
from rlx.system.signals import StopRequest
from rlx.training.heartbeat import HeartbeatThread

_SAVE_SECONDS = 20.0
_HALT_SECONDS = 3.0

log = logging.getLogger(__name__)


class _Verdict(enum.Enum):
    """The supervisor's decisions, apart from ending the run with an exit code."""

    CONTINUE = enum.auto()
    RESTART = enum.auto()


class Supervisor:
    """Runs all ranks, and decides from their health whether to continue, restart or stop."""

    def __init__(
        self,
        run: Run,
        config: TrainConfig,
        node: Node,
        stop: StopRequest,
        owns_terminal: bool,
    ) -> None:
        self._run, self._config, self._stop = run, config, stop
        self._local_ranks = LocalRanks(run, config, node, owns_terminal)
        self._directive = Directive("", Order.HALT)
        self._has_reported_network = False

    def attempt(self) -> int | None:
        """Run all ranks once. Return the exit code, or None if they should be restarted."""
        self._directive = Directive(secrets.token_hex(4), Order.TRAIN)
        health = HealthMonitor(self._run, self._config, self._directive.attempt)
        try:
            while (verdict := self._verdict(health)) is _Verdict.CONTINUE:
                self._tick(health)
            if verdict != 0:
                self._order_and_wait(Order.SAVE, health, _SAVE_SECONDS)
            self._order_and_wait(Order.HALT, health, _HALT_SECONDS)
        finally:
            self._local_ranks.kill()
        return None if verdict is _Verdict.RESTART else verdict

    def dismiss(self, exit_code: int) -> None:
        """Tell the other nodes that the run is over."""
        directive = Directive(self._directive.attempt, Order.END, exit_code=exit_code)
        write_directive(self._run, directive)

    def _tick(self, health: "HealthMonitor") -> None:
        """Publish and follow the directive, sleep, and then check the ranks' health."""
        self._directive = dataclasses.replace(
            self._directive, beat=self._directive.beat + 1, dropped=sorted(health.faults)
        )
        write_directive(self._run, self._directive)
        self._local_ranks.follow(self._directive, stopping=False)
        _sleep_between_polls(self._config)
        faults = health.poll()
        if self._directive.command is not Order.HALT:
            for fault in faults.values():
                log.warning("%s", fault)
                self._run.note(IncidentKind.RANK_FAILED, health.steps, fault)

    def _order_and_wait(self, order: Order, health: "HealthMonitor", patience: float) -> None:
        """Give an order, and wait up to `patience` seconds for all ranks to exit."""
        self._directive = dataclasses.replace(self._directive, command=order)
        clock = AwakeClock()
        self._tick(health)
        while health.running and clock.now() < patience:
            self._tick(health)

    def _verdict(self, health: "HealthMonitor") -> _Verdict | int:
        """Return what to do next: continue, restart, or end the run with an exit code."""
        has_server = health.server is not None
        if health.exits.get(health.server or 0) == 0:
            return 0 if has_server or not health.running else _Verdict.CONTINUE
        if self._stop.signal:
            return self._stop.exit_code
        for rank, code in health.exits.items():
            if code in (1, 2):
                log_file = self._run.log(0 if rank == health.server else rank)
                log.error("%s failed; its log is %s.", health.name(rank), log_file)
                return code
        if signalled := [code for code in health.exits.values() if code > 128]:
            # Ranks that only heard of a stop from the others report SIGTERM. Prefer the real cause.
            return min(signalled, key=lambda code: code == 128 + signal.SIGTERM)
        if health.network_has_failed and not self._has_reported_network:
            self._has_reported_network = True
            message = f"The ranks could not reach each other: {health.connection_error}"
            log.error("%s", message)
            self._run.note(IncidentKind.FAILURE, health.steps, message)
            if not health.steps:
                return 1
        return self._server_verdict(health) if has_server else self._all_reduce_verdict(health)

    def _all_reduce_verdict(self, health: "HealthMonitor") -> _Verdict:
        """Ranks that train in step cannot do without any one of them."""
        codes = health.exits.values()
        # Wait for all exits after a lost peer, so that the rank at fault can be named.
        lost = PEER_LOST in codes and not health.running
        crashed = any(code not in (0, PEER_LOST) for code in codes)
        return _Verdict.RESTART if health.faults or lost or crashed else _Verdict.CONTINUE

    def _server_verdict(self, health: "HealthMonitor") -> _Verdict | int:
        """A parameter server continues for as long as enough workers remain."""
        if health.server not in health.running:
            return _Verdict.RESTART
        workers, needed = len(health.running) - 1, int(self._config.gradients_per_update)
        # A worker exits with 0 when it is told that training is over. That is no loss.
        if workers < needed and 0 not in health.exits.values():
            log.error("Only %s worker(s) remain, and gradients_per_update is %s.", workers, needed)
            return 1
        return _Verdict.CONTINUE


class HealthMonitor:
    """Finds the ranks of one attempt that have died, frozen or been cut off.

    It only checks that heartbeats change, so the hosts' clocks need not agree.
    """

    def __init__(self, run: RunFolder, config: TrainConfig, attempt: str) -> None:
        self._run, self._attempt, self._timeout = run, attempt, config.hardware.timeout
        workers = config.hardware.world_size
        self.server = workers if config.uses_parameter_server else None  # the server's rank
        self.ranks = range(workers if self.server is None else workers + 1)
        self.exits: dict[int, int] = {}  # the exit code of each rank that has ended
        self.faults: dict[int, str] = {}  # a sentence about each rank that has failed
        self._heartbeats: dict[int, Heartbeat] = {}
        self._silence = {rank: ChangeTimer() for rank in self.ranks}

    @property
    def steps(self) -> int:
        """The global step, according to the latest heartbeats."""
        return max((heartbeat.steps for heartbeat in self._heartbeats.values()), default=0)

    @property
    def running(self) -> list[int]:
        """The ranks that have neither exited nor failed."""
        return [rank for rank in self.ranks if rank not in self.exits and rank not in self.faults]

    @property
    def network_has_failed(self) -> bool:
        """True if ranks have lost each other although none of them is at fault."""
        # A rank that loses a dying peer may exit before that peer's death is seen.
        is_settled = not self.running if self.server is None else not self.steps
        return is_settled and set(self.exits.values()) == {PEER_LOST} and not self.faults

    @property
    def connection_error(self) -> str:
        """The first of the errors with which ranks lost each other, or ""."""
        errors = (heartbeat.connection_error for heartbeat in self._heartbeats.values())
        return next(filter(None, errors), "")

    def poll(self) -> dict[int, str]:
        """Read the heartbeats and exit notices, and return the new faults by rank."""
        for rank, heartbeat in read_heartbeats(self._run).items():
            if heartbeat.attempt == self._attempt:
                self._heartbeats[rank] = heartbeat
        symptoms = dict(self._new_deaths())
        symptoms |= {rank: symptom for rank in self.running if (symptom := self._stall(rank))}
        symptoms |= dict(self._cut_links())
        faults = {rank: f"{self.name(rank)} {symptom}." for rank, symptom in symptoms.items()}
        self.faults |= faults
        return faults

    def name(self, rank: int) -> str:
        """Return a rank's name for messages, with its process id and host."""
        name = "The parameter server" if rank == self.server else f"Rank {rank}"
        heartbeat = self._heartbeats.get(rank)
        return f"{name} (pid {heartbeat.pid} on {heartbeat.host})" if heartbeat else name

    def _new_deaths(self) -> Iterator[tuple[int, str]]:
        """Add new exits to `exits`, and yield the ranks that a signal has killed unexpectedly."""
        for rank in self.ranks:
            notice = None if rank in self.exits else read_exit(self._run, rank)
            if notice and notice.attempt == self._attempt:
                self.exits[rank] = notice.code
                if notice.code < 0 and rank not in self.faults:
                    yield rank, describe_exit(notice.code)

    def _stall(self, rank: int) -> str | None:
        """Describe how a rank has stopped making progress, or return None if it has not."""
        heartbeat, limit = self._heartbeats.get(rank), f"{self._timeout:g} s (hardware.timeout)"
        silence = self._silence[rank].seconds(heartbeat.time if heartbeat else "never")
        if heartbeat is None:
            return f"did not join within {limit}" if silence > self._timeout else None
        if silence > self._timeout:
            return f"has been frozen or unreachable for {limit}"
        if heartbeat.stuck > self._timeout:
            return f"has been stuck in {heartbeat.stuck_in} for {limit}"
        return None

    def _cut_links(self) -> Iterator[tuple[int, str]]:
        """Yield the ranks that are alive, but whose messages do not arrive."""
        alive = {rank: self._heartbeats[rank] for rank in self.running if rank in self._heartbeats}
        waiting = [rank for rank, heartbeat in alive.items() if heartbeat.waiting > self._timeout]
        remedy = f"for {self._timeout:g} s (hardware.timeout); check the network between the hosts"
        if self.server is None:
            # A waiting rank is healthy as long as some other rank is still working.
            if len(waiting) == len(self.ranks):
                yield from ((rank, f"has not reached the others {remedy}") for rank in waiting)
        elif server := alive.get(self.server):
            for rank in waiting:
                if server.unheard.get(str(rank), 0.0) > self._timeout:
                    yield rank, f"has not reached the parameter server {remedy}"


class LocalRanks:
    """The rank processes of one node."""

    def __init__(
        self, run: RunFolder, config: TrainConfig, node: Node, owns_terminal: bool
    ) -> None:
        self._run, self._config, self._node, self._owns_terminal = run, config, node, owns_terminal
        self._attempt = ""
        self._children: dict[int, Child] = {}
        self._has_asked_to_save = False

    def follow(self, directive: Directive, *, stopping: bool) -> None:
        """Start, signal or kill the ranks as directed, and publish their exits.

        `stopping` says that this node has received a stop signal itself.
        """
        if directive.command is Order.TRAIN and directive.attempt != self._attempt:
            self.kill()
            self._start(directive.attempt)
        if (stopping or directive.command is Order.SAVE) and not self._has_asked_to_save:
            self._has_asked_to_save = True
            for child in self._children.values():
                child.terminate()
        for rank, child in list(self._children.items()):
            if rank in directive.dropped or directive.command in (Order.HALT, Order.END):
                child.kill()
            if child.poll() is not None:
                write_exit(self._run, rank, ExitNotice(self._attempt, child.stop()))
                del self._children[rank]

    def kill(self) -> None:
        """Kill all of this node's ranks."""
        for child in self._children.values():
            child.stop()
        self._children = {}

    def _start(self, attempt: str) -> None:
        self._attempt, self._has_asked_to_save = attempt, False
        ranks, server_rank = list(self._node.ranks), self._config.hardware.world_size
        if self._node.is_main and self._config.uses_parameter_server:
            ranks.append(server_rank)
        variables = core_share_variables(self._node.per_host) | self._node.network_variables()
        for rank in ranks:
            self._children[rank] = Child.start(
                rank_process,
                *(self._run.path, rank, attempt, rank == server_rank, self._owns_terminal),
                foreground=True,
                variables=variables,
                title=[f"{__name__}.rank_process", self._run.path, rank],
            )


def rank_process(
    parent: Channel, path: Path, rank: int, attempt: str, is_server: bool, owns_terminal: bool
) -> None:
    """Train as one rank or as the parameter server, and exit with the outcome's code."""
    keep_freed_memory()
    ignore_broken_pipes()
    if rank == 0 or is_server:
        log_to_console()
    else:
        log_to_console(f"rank {rank}: ", logging.WARNING)
    run = Run.open(path)
    with StopRequest().listening() as stop:
        with log_to_file(run.log(0 if is_server else rank)), kill_descendants_on_exit():
            # The heartbeat starts first, since importing torch from a shared disk can take minutes.
            heartbeat = HeartbeatThread(run, rank, attempt)
            from rlx.launch.rank import run_rank

            code = run_rank(run, stop, heartbeat, Caller(owns_terminal)).exit_code
        sys.stdout.flush()
        # A normal exit would wait for gloo's threads, which wait for peers that may be gone.
        os._exit(code)


def follow_main_node(run: RunFolder, config: TrainConfig, node: Node, stop: StopRequest) -> int:
    """Follow the main node's directives until it ends the run, and return the exit code."""
    local_ranks, silence = LocalRanks(run, config, node, owns_terminal=False), ChangeTimer()
    stale = read_directive(run)  # left behind by an earlier launch
    patience = max(config.hardware.timeout, START_SECONDS)
    try:
        while True:
            directive = read_directive(run)
            if directive is not None and directive != stale:
                patience = config.hardware.timeout
                local_ranks.follow(directive, stopping=stop.signal is not None)
                if directive.command is Order.END:
                    return directive.exit_code
            elif stop.signal:
                return stop.exit_code
            if silence.seconds(directive or "none yet") > patience:
                raise RunError(
                    f"The node of rank 0 has been silent for {patience:g} s. Check that it runs, "
                    f"and that it shares the folder {run.path} with this node."
                )
            _sleep_between_polls(config)
    finally:
        local_ranks.kill()


def _sleep_between_polls(config: TrainConfig) -> None:
    # Several nodes share a network file system, which should be polled less often.
    time.sleep(0.1 if config.hardware.nodes == 1 else 0.5)
