"""Having a run sent to its trackers while it trains. Whatever goes wrong costs only a warning."""

import contextlib
import logging
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator

from rlx.config.schema import TrainConfig
from rlx.runs.folder import RunFolder
from rlx.system.children import end_group, start_module
from rlx.system.console import short_path
from rlx.system.signals import StopRequest
from rlx.trackers.identity import start_session

# Whoever stops a run is waiting, and SLURM soon kills it.
_SECONDS_AFTER_A_STOP = 5.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def mirroring(run: RunFolder, config: TrainConfig, stop: StopRequest) -> Iterator[None]:
    """Mirror a run that is recorded as running. The block must record how it ended."""
    with contextlib.ExitStack() as started:
        senders = []
        for name, keys in config.logger.items():
            try:
                senders.append(sender := _Sender(run, name, keys["timeout"]))
                started.callback(sender.close)
            except OSError as error:
                log.warning("Nothing is sent to %s; training is not affected. %s", name, error)
        yield
        since = time.monotonic()
        for sender in senders if run.exists() else []:
            sender.wait(since, stop)


class _Sender:
    """The process that sends to one tracker, and what it has said."""

    def __init__(self, run: RunFolder, name: str, timeout: float) -> None:
        self._run, self._name, self._timeout = run, name, timeout
        self._place: str | None = None
        self._fault: str | None = None
        run.trackers.mkdir(exist_ok=True)
        start_session(run)
        with open(run.trackers / f"{name}.log", "ab") as output:
            self._process = start_module(
                "rlx.trackers.process",
                [run.path.absolute(), name],
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                kind, _, text = line.decode(errors="replace").strip().partition(" ")
                if kind == "sent":
                    self._place = text
                elif self._fault is None:
                    self._fault = text
                    log.warning("%s: %s. Training is not affected.", self._name, text)

    def wait(self, since: float, stop: StopRequest) -> None:
        """Give it a limited time to send the rest, and say how that went."""
        self._listener.join(1.0)
        if self._listener.is_alive() and stop.signal is None:
            log.info("The run is saved. Waiting up to %g s for %s.", self._timeout, self._name)
        while self._listener.is_alive():
            limit = self._timeout if stop.signal is None else _SECONDS_AFTER_A_STOP
            if time.monotonic() - since > min(limit, self._timeout):
                break
            self._listener.join(0.1)
        if self._place:
            log.info("Sent to %s: %s", self._name, self._place)
            return
        cause = "did not answer in time" if self._listener.is_alive() else "failed"
        log.warning(
            "%s %s, and lacks part of this run. Send it with: rlx sync %s",
            *(self._name, cause, shlex.quote(short_path(self._run.path))),
        )

    def close(self) -> None:
        """End the process, however far it has got."""
        end_group(self._process)
