"""Leading a run of several ranks: watching them, restarting them and ending them."""

import dataclasses
import logging
import secrets
import signal
from typing import Literal

from rlx.config.schema import TrainConfig
from rlx.launch.node import Node
from rlx.launch.supervision.health import HealthMonitor
from rlx.launch.supervision.worker_group import PEER_LOST, WorkerGroup, pause
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Directive, write_directive
from rlx.runs.record import note_incident
from rlx.system.clock import AwakeClock
from rlx.system.signals import StopRequest

_SAVE_SECONDS = 20.0
_HALT_SECONDS = 3.0

Verdict = int | Literal["restart"]

log = logging.getLogger(__name__)


class Supervisor:
    """Runs all ranks, and decides from their health whether to go on, restart or stop."""

    def __init__(
        self,
        run: RunFolder,
        config: TrainConfig,
        node: Node,
        stop: StopRequest,
        owns_terminal: bool,
    ) -> None:
        self._run, self._config, self._stop = run, config, stop
        self._group = WorkerGroup(run, config, node, owns_terminal)
        self._directive = Directive("", "halt")
        self._has_reported = False

    def attempt(self) -> int | None:
        """Run all ranks once. Returns the exit code, or None if they should be restarted."""
        self._directive = Directive(secrets.token_hex(4), "train")
        health = HealthMonitor(self._run, self._config, self._directive.attempt)
        try:
            while (verdict := self._verdict(health)) is None:
                self._tick(health)
            if verdict != 0:
                self._command("save", health, _SAVE_SECONDS)
            self._command("halt", health, _HALT_SECONDS)
        finally:
            self._group.halt()
        return None if verdict == "restart" else verdict

    def dismiss(self, exit_code: int) -> None:
        """Tell the other nodes that the run is over."""
        write_directive(self._run, Directive(self._directive.attempt, "end", exit_code=exit_code))

    def _tick(self, health: HealthMonitor) -> None:
        beat = self._directive.beat + 1
        self._directive = dataclasses.replace(
            self._directive, beat=beat, dropped=sorted(health.faults)
        )
        write_directive(self._run, self._directive)
        self._group.apply(self._directive, stopping=False)
        pause(self._config)
        faults = health.poll()
        if self._directive.command != "halt":
            for fault in faults.values():
                log.warning("%s", fault)
                note_incident(self._run, "rank", health.steps, fault)

    def _command(
        self, command: Literal["save", "halt"], health: HealthMonitor, patience: float
    ) -> None:
        self._directive = dataclasses.replace(self._directive, command=command)
        clock = AwakeClock()
        self._tick(health)
        while health.running and clock.now() < patience:
            self._tick(health)

    def _verdict(self, health: HealthMonitor) -> Verdict | None:
        codes = list(health.exits.values())
        leader = 0 if health.server is None else health.server
        if health.exits.get(leader) == 0:
            return 0 if health.server is not None or not health.running else None
        if self._stop.signal:
            return self._stop.exit_code
        for rank, code in health.exits.items():
            if code in (1, 2):
                its_log = self._run.log(0 if rank == health.server else rank)
                log.error("%s failed; its log is %s.", health.name(rank), its_log)
                return code
        if stopped := [code for code in codes if code > 128]:
            # Ranks that only heard of a stop from the others report SIGTERM.
            return min(stopped, key=lambda code: code == 128 + signal.SIGTERM)
        only_lost = set(codes) == {PEER_LOST} and not health.faults
        # Ranks that lose a dying one may exit before its own death is seen.
        is_settled = not health.running if health.server is None else not health.steps
        if only_lost and is_settled and not self._has_reported:
            # No rank is at fault, so the connections are.
            self._has_reported = True
            message = f"The ranks could not reach each other: {health.connection_error}"
            log.error("%s", message)
            note_incident(self._run, "failure", health.steps, message)
            if not health.steps:
                return 1
        if health.server is None:
            # The rank that the others lost is named once its own exit is seen.
            lost = PEER_LOST in codes and not health.running
            crashed = any(code not in (0, PEER_LOST) for code in codes)
            return "restart" if health.faults or lost or crashed else None
        return self._server_verdict(health)

    def _server_verdict(self, health: HealthMonitor) -> Verdict | None:
        if health.server not in health.running:
            return "restart"
        # A worker that was told that training is over has exited with 0, and is no loss.
        workers = len(health.running) - 1
        needed = self._config.gradients_per_update
        assert needed != "all"
        if workers < needed and 0 not in health.exits.values():
            log.error("Only %s worker(s) remain, and gradients_per_update is %s.", workers, needed)
            return 1
        return None
