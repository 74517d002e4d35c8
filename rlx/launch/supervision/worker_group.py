"""The rank processes that one node starts and ends."""

import contextlib
import signal
import subprocess
import time

from rlx.config.schema import TrainConfig
from rlx.errors import RunError
from rlx.launch.node import Node
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Directive, Exit, read_directive, write_exit
from rlx.system.children import START_SECONDS, start_module
from rlx.system.clock import AwakeClock, ChangeTimer
from rlx.system.resources import core_share_variables
from rlx.system.signals import StopRequest

# A rank's exit code when it is healthy itself but has lost another.
PEER_LOST = 75


def pause(config: TrainConfig) -> None:
    """Sleep between two polls of ranks/. A shared file system is spared the quicker pace."""
    time.sleep(0.1 if config.hardware.nodes == 1 else 0.5)


class WorkerGroup:
    """The rank processes of one node, which it starts and stops as the leading node directs."""

    def __init__(
        self, run: RunFolder, config: TrainConfig, node: Node, owns_terminal: bool
    ) -> None:
        self._run, self._config, self._node, self._owns_terminal = run, config, node, owns_terminal
        self._attempt = ""
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._asked_to_save = False

    def apply(self, directive: Directive, *, stopping: bool) -> None:
        """Start, signal or kill this node's ranks as directed, and publish their exits."""
        if directive.command == "train" and directive.attempt != self._attempt:
            self.halt()
            self._start(directive.attempt)
        if (stopping or directive.command == "save") and not self._asked_to_save:
            self._asked_to_save = True
            for process in self._running.values():
                process.send_signal(signal.SIGTERM)
        for rank, process in list(self._running.items()):
            if rank in directive.dropped or directive.command in ("halt", "end"):
                process.kill()
            if (code := process.poll()) is not None:
                write_exit(self._run, rank, Exit(self._attempt, code))
                del self._running[rank]

    def halt(self) -> None:
        """Kill all of this node's ranks."""
        for process in self._running.values():
            process.kill()
            process.wait()
        self._running = {}

    def _start(self, attempt: str) -> None:
        self._attempt, self._asked_to_save = attempt, False
        roles = dict.fromkeys(self._node.ranks, "rank")
        if self._node.leads and self._config.uses_parameter_server:
            roles[self._config.hardware.world_size] = "server"
        variables = core_share_variables(self._node.per_host) | self._node.network_variables()
        for rank, role in roles.items():
            arguments = [self._run.path, rank, attempt, role, self._owns_terminal]
            self._running[rank] = start_module(
                "rlx.launch.supervision.rank_process", arguments, variables
            )


def follow_leader(run: RunFolder, config: TrainConfig, node: Node, stop: StopRequest) -> int:
    """Carry out the leading node's directives until it ends the run."""
    group, silence = WorkerGroup(run, config, node, owns_terminal=False), ChangeTimer(AwakeClock())
    # A directive that an earlier launch left behind never changes.
    stale = read_directive(run)
    patience = max(config.hardware.timeout, START_SECONDS)
    with contextlib.ExitStack() as closing:
        closing.callback(group.halt)
        while True:
            directive = read_directive(run)
            if directive is not None and directive != stale:
                patience = config.hardware.timeout
                group.apply(directive, stopping=stop.signal is not None)
                if directive.command == "end":
                    return directive.exit_code
            elif stop.signal:
                return stop.exit_code
            if silence.seconds(directive or "none yet") > patience:
                raise RunError(
                    f"The node of rank 0 has been silent for {patience:g} s. Check that it runs, "
                    f"and that it shares the folder {run.path} with this node."
                )
            pause(config)
