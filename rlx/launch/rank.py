"""One process's part in a run: choosing its trainer, and turning the outcome into an exit code."""

import contextlib
import logging
from typing import NamedTuple

from rlx.distributed.group import PeerLost, PeerWaits, ProcessGroup, TorchProcessGroup
from rlx.errors import EnvironmentFault, InputError, RlxError, explain, is_disk_full
from rlx.launch.caller import Caller
from rlx.launch.supervision.worker_group import PEER_LOST
from rlx.runs.folder import RunFolder
from rlx.runs.recent import read_recent
from rlx.runs.record import note_incident, read_config
from rlx.system.clock import AwakeClock, Unchanged
from rlx.system.signals import StopRequest
from rlx.system.stalls import warning_of_stalls
from rlx.training.context import RankContext
from rlx.training.heartbeat import HeartbeatThread
from rlx.training.parameter_server import ServerTrainer, WorkerTrainer
from rlx.training.rollout_trainer import RolloutTrainer
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a rank ended. `is_mistake` says that users' code failed before anything was learnt."""

    exit_code: int
    error: Exception | None = None
    is_mistake: bool = False


def run_rank(
    run: RunFolder, stop: StopRequest, heartbeat: HeartbeatThread, caller: Caller
) -> Outcome:
    """Train as the rank that `heartbeat` names."""
    with contextlib.closing(heartbeat), contextlib.ExitStack() as stack:
        config = read_config(run)
        waits = PeerWaits(heartbeat.stalls)
        context = RankContext(
            run, config, stop, heartbeat, caller.owns_terminal, caller.callbacks, waits
        )
        message, waiting = heartbeat.message, Unchanged(AwakeClock())
        message.is_server = context.rank == config.hardware.world_size
        heartbeat.each_tick(
            lambda: setattr(message, "waiting", waiting.seconds(context.waits.since))
        )
        if config.hardware.world_size == 1:
            stack.enter_context(warning_of_stalls(heartbeat.stalls, config.hardware.timeout))
        trainer = _make_trainer(context)
        try:
            return Outcome(0 if trainer.train() else stop.exit_code)
        except PeerLost as error:
            log.info("Lost touch with another rank: %s", error, extra={"file_only": True})
            message.connection_error = str(error).strip().partition("\n")[0]
            return Outcome(stop.exit_code if stop.signal else PEER_LOST)
        except Exception as error:
            is_expected = isinstance(error, RlxError) or is_disk_full(error)
            shown = {"file_only": caller.is_library}
            if is_expected:
                log.error("%s", explain(error), extra=shown)
            else:
                log.error("Training failed.", exc_info=error, extra=shown)
            note_incident(run, "failure", trainer.last_step, explain(error))
            in_users_code = trainer.has_user_code and (
                isinstance(error, InputError) or not is_expected
            )
            # Episodes that were logged are results, even if nothing was learnt from them.
            in_users_code |= isinstance(error, EnvironmentFault) and not read_recent(run).episodes
            code = error.exit_code if isinstance(error, RlxError) else 1
            return Outcome(code, error, in_users_code and not trainer.has_learnt)


def _make_trainer(context: RankContext) -> Trainer:
    config, size = context.config, context.config.hardware.world_size
    if config.uses_parameter_server:
        return (ServerTrainer if context.rank == size else WorkerTrainer)(context, ProcessGroup())
    if config.callbacks or config.algo._target_ or context.callbacks:
        from rlx.training.user_code_trainer import UserCodeTrainer

        return UserCodeTrainer(context)
    if size == 1:
        return RolloutTrainer(context, ProcessGroup())
    strategy = TorchProcessGroup(
        context.rank, size, context.store, context.waits, config.hardware.nodes
    )
    return RolloutTrainer(context, strategy)
