"""Leading a run of several ranks: watching them, restarting them and ending them."""

import dataclasses
import logging
import secrets
import signal
from typing import Literal

from rlx.config.schema import TrainConfig
from rlx.distributed.node import Node
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Order, write_order
from rlx.runs.record import note_incident
from rlx.system.clock import AwakeClock
from rlx.system.signals import StopRequest
from rlx.training.crew import PEER_LOST, Crew, pause
from rlx.training.watch import Watch

_SAVE_SECONDS = 20.0
_HALT_SECONDS = 3.0

Verdict = int | Literal["restart"]

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        run: RunFolder,
        config: TrainConfig,
        node: Node,
        stop: StopRequest,
        owns_terminal: bool,
    ) -> None:
        self._run, self._config, self._stop = run, config, stop
        self._crew = Crew(run, config, node, owns_terminal)
        self._order = Order("", "halt")

    def attempt(self) -> int | None:
        """Run all ranks once. Returns the exit code, or None if they should be restarted."""
        self._order = Order(secrets.token_hex(4), "train")
        watch = Watch(self._run, self._config, self._order.attempt)
        try:
            while (verdict := self._verdict(watch)) is None:
                self._tick(watch)
            if verdict != 0:
                self._command("save", watch, _SAVE_SECONDS)
            self._command("halt", watch, _HALT_SECONDS)
        finally:
            self._crew.halt()
        return None if verdict == "restart" else verdict

    def dismiss(self, exit_code: int) -> None:
        write_order(self._run, Order(self._order.attempt, "end", exit_code=exit_code))

    def _tick(self, watch: Watch) -> None:
        beat = self._order.beat + 1
        self._order = dataclasses.replace(self._order, beat=beat, dropped=sorted(watch.faults))
        write_order(self._run, self._order)
        self._crew.obey(self._order, stopping=False)
        pause(self._config)
        faults = watch.look()
        if self._order.command != "halt":
            for fault in faults.values():
                log.warning("%s", fault)
                note_incident(self._run, "rank", watch.steps, fault)

    def _command(self, command: Literal["save", "halt"], watch: Watch, patience: float) -> None:
        self._order = dataclasses.replace(self._order, command=command)
        clock = AwakeClock()
        self._tick(watch)
        while watch.running and clock.now() < patience:
            self._tick(watch)

    def _verdict(self, watch: Watch) -> Verdict | None:
        codes = list(watch.exits.values())
        chief = 0 if watch.server is None else watch.server
        if watch.exits.get(chief) == 0:
            return 0 if watch.server is not None or not watch.running else None
        if self._stop.signal:
            return self._stop.exit_code
        for rank, code in watch.exits.items():
            if code in (1, 2):
                its_log = self._run.log(0 if rank == watch.server else rank)
                log.error("%s failed; its log is %s.", watch.name(rank), its_log)
                return code
        if stopped := [code for code in codes if code > 128]:
            # Ranks that only heard of a stop from the others report SIGTERM.
            return min(stopped, key=lambda code: code == 128 + signal.SIGTERM)
        if watch.server is None:
            # The rank that the others lost is named once its own exit is seen.
            lost = PEER_LOST in codes and not watch.running
            crashed = any(code not in (0, PEER_LOST) for code in codes)
            return "restart" if watch.faults or lost or crashed else None
        return self._server_verdict(watch)

    def _server_verdict(self, watch: Watch) -> Verdict | None:
        if watch.server not in watch.running:
            return "restart"
        # A worker that was told that training is over has exited with 0, and is no loss.
        workers = len(watch.running) - 1
        needed = self._config.gradients_per_update
        assert needed != "all"
        if workers < needed and 0 not in watch.exits.values():
            log.error("Only %s worker(s) remain, and gradients_per_update is %s.", workers, needed)
            return 1
        return None
