"""One process's part in a run: training, and turning the outcome into an exit code."""

import contextlib
import logging
from typing import NamedTuple

from rlx.algorithms.rng import preserved_rng
from rlx.distributed.group import PeerLost, PeerWaits
from rlx.errors import EnvironmentFault, InputError, RlxError, explain, is_disk_full
from rlx.launch.caller import Caller
from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.logs import read_recent
from rlx.runs.ranks import PEER_LOST
from rlx.runs.run import Run
from rlx.system.clock import ChangeTimer, warn_of_stalls
from rlx.system.signals import Abandoned, StopRequest
from rlx.training.build import build_trainer
from rlx.training.context import RankContext
from rlx.training.heartbeat import HeartbeatThread
from rlx.training.trainer import STOP_GRACE_SECONDS, Trainer

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a rank ended."""

    exit_code: int
    error: Exception | None = None
    is_mistake: bool = False  # user code failed before anything was learnt


def run_rank(run: Run, stop: StopRequest, heartbeat: HeartbeatThread, caller: Caller) -> Outcome:
    """Train as the rank that `heartbeat` names. Errors are logged and returned, not raised."""
    with contextlib.closing(heartbeat):
        return _train(run, stop, heartbeat, caller)


def _train(run: Run, stop: StopRequest, heartbeat: HeartbeatThread, caller: Caller) -> Outcome:
    waits = PeerWaits(heartbeat.stalls)
    context = RankContext(
        run, run.config, stop, heartbeat, caller.owns_terminal, caller.callbacks, waits
    )
    trainer: Trainer | None = None
    is_new_run = not list_checkpoints(run)
    with _watching(context):
        try:
            with preserved_rng(), contextlib.ExitStack() as resources:
                try:
                    with stop.abandon_after(STOP_GRACE_SECONDS):
                        trainer = build_trainer(context, resources)
                except BaseException:
                    heartbeat.end_tasks()  # They use what `resources` is about to close.
                    raise
                return Outcome(0 if trainer.train() else stop.exit_code)
        except Abandoned:
            return Outcome(stop.exit_code)
        except PeerLost as error:
            log.info("Lost touch with another rank: %s", error, extra={"file_only": True})
            heartbeat.message.connection_error = str(error).strip().partition("\n")[0]
            return Outcome(stop.exit_code if stop.signal else PEER_LOST)
        except Exception as error:
            _log_failure(error, caller)
            run.note_failure(trainer.global_step if trainer else 0, error)
            has_learnt = trainer and trainer.checkpointer and trainer.checkpointer.holds_update
            is_mistake = is_new_run and not has_learnt and _is_from_user_code(error, context)
            return Outcome(error.exit_code if isinstance(error, RlxError) else 1, error, is_mistake)


def _watching(context: RankContext) -> contextlib.AbstractContextManager[object]:
    """Report waits to the supervisor. A lone rank has none, so it warns of its own stalls."""
    heartbeat, hardware, timer = context.heartbeat, context.config.hardware, ChangeTimer()
    heartbeat.message.is_server = context.is_server

    def report_wait() -> None:
        heartbeat.message.waiting = timer.seconds(context.waits.since)

    heartbeat.each_tick(report_wait)
    if hardware.world_size > 1:
        return contextlib.nullcontext()
    return warn_of_stalls(heartbeat.stalls, hardware.timeout)


def _log_failure(error: Exception, caller: Caller) -> None:
    # A caller in Python gets the exception itself, so the console needs no copy.
    extra = {"file_only": caller.is_library}
    if _is_expected(error):
        log.error("%s", explain(error), extra=extra)
    else:
        log.error("Training failed.", exc_info=error, extra=extra)


def _is_from_user_code(error: Exception, context: RankContext) -> bool:
    if isinstance(error, EnvironmentFault):
        # Episodes that were logged are results, even if nothing was learnt from them.
        return not read_recent(context.run).episodes
    return context.has_user_code and (isinstance(error, InputError) or not _is_expected(error))


def _is_expected(error: Exception) -> bool:
    """Return whether the error's message says enough without a traceback."""
    return isinstance(error, RlxError) or is_disk_full(error)
