"""The rank processes that one node starts and ends."""

import contextlib
import signal
import subprocess
import time

from rlx.config.schema import TrainConfig
from rlx.distributed.node import Node
from rlx.errors import RunError
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Exit, Order, read_order, write_exit
from rlx.system.children import START_SECONDS, start_module
from rlx.system.clock import AwakeClock, Unchanged
from rlx.system.cores import share_of_cores
from rlx.system.signals import StopRequest

# A rank's exit code when it is sound itself but has lost another.
PEER_LOST = 75


def pause(config: TrainConfig) -> None:
    """Between two looks at ranks/. A shared file system is spared the quicker pace."""
    time.sleep(0.1 if config.hardware.nodes == 1 else 0.5)


class Crew:
    def __init__(
        self, run: RunFolder, config: TrainConfig, node: Node, owns_terminal: bool
    ) -> None:
        self._run, self._config, self._node, self._owns_terminal = run, config, node, owns_terminal
        self._attempt = ""
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._asked_to_save = False

    def obey(self, order: Order, *, stopping: bool) -> None:
        if order.command == "train" and order.attempt != self._attempt:
            self.halt()
            self._start(order.attempt)
        if (stopping or order.command == "save") and not self._asked_to_save:
            self._asked_to_save = True
            for process in self._running.values():
                process.send_signal(signal.SIGTERM)
        for rank, process in list(self._running.items()):
            if rank in order.dropped or order.command in ("halt", "end"):
                process.kill()
            if (code := process.poll()) is not None:
                write_exit(self._run, rank, Exit(self._attempt, code))
                del self._running[rank]

    def halt(self) -> None:
        for process in self._running.values():
            process.kill()
            process.wait()
        self._running = {}

    def _start(self, attempt: str) -> None:
        self._attempt, self._asked_to_save = attempt, False
        roles = dict.fromkeys(self._node.ranks, "rank")
        if self._node.leads and self._config.uses_parameter_server:
            roles[self._config.hardware.world_size] = "server"
        variables = share_of_cores(self._node.per_host) | self._node.network_variables()
        for rank, role in roles.items():
            arguments = [self._run.path, rank, attempt, role, self._owns_terminal]
            self._running[rank] = start_module("rlx.training.rank_process", arguments, variables)


def follow_leader(run: RunFolder, config: TrainConfig, node: Node, stop: StopRequest) -> int:
    """Carry out the leading node's orders until it ends the run."""
    crew, silence = Crew(run, config, node, owns_terminal=False), Unchanged(AwakeClock())
    # An order that an earlier launch left behind never changes.
    stale = read_order(run)
    patience = max(config.hardware.timeout, START_SECONDS)
    with contextlib.ExitStack() as closing:
        closing.callback(crew.halt)
        while True:
            order = read_order(run)
            if order is not None and order != stale:
                patience = config.hardware.timeout
                crew.obey(order, stopping=stop.signal is not None)
                if order.command == "end":
                    return order.exit_code
            elif stop.signal:
                return stop.exit_code
            if silence.seconds(order or "none yet") > patience:
                raise RunError(
                    f"The node of rank 0 has been silent for {patience:g} s. Check that it runs, "
                    f"and that it shares the folder {run.path} with this node."
                )
            pause(config)
