"""One process's part in a run: choosing its trainer, and turning the outcome into an exit code."""

import contextlib
import logging

from rlx.algorithms.arguments import stock_class
from rlx.config.schema import parse_config
from rlx.distributed.all_reduce import AllReduce
from rlx.distributed.strategy import PeerLost, Strategy
from rlx.errors import RlxError, explain, is_disk_full
from rlx.launch.supervision.worker_group import PEER_LOST
from rlx.runs.folder import RunFolder
from rlx.runs.record import note_incident, read_record
from rlx.system.clock import AwakeClock, Unchanged
from rlx.system.signals import StopRequest
from rlx.training.context import RankContext
from rlx.training.heartbeat import HeartbeatThread
from rlx.training.parameter_server import ServerTrainer, WorkerTrainer
from rlx.training.rollout_trainer import RolloutTrainer
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_rank(
    run: RunFolder, stop: StopRequest, heartbeat: HeartbeatThread, *, owns_terminal: bool
) -> int:
    """Train as the rank that `heartbeat` names, and return the exit code."""
    with contextlib.closing(heartbeat):
        config = parse_config(read_record(run).config)
        context = RankContext(run, config, stop, heartbeat, owns_terminal)
        message, waiting = heartbeat.message, Unchanged(AwakeClock())
        message.is_server = context.rank == config.hardware.world_size
        heartbeat.each_tick(
            lambda: setattr(message, "waiting", waiting.seconds(context.waits.since))
        )
        trainer = _make_trainer(context)
        try:
            return 0 if trainer.train() else stop.exit_code
        except PeerLost as error:
            log.info("Lost touch with another rank: %s", error, extra={"file_only": True})
            return stop.exit_code if stop.signal else PEER_LOST
        except Exception as error:
            expected = isinstance(error, RlxError) or is_disk_full(error)
            log.error("%s", explain(error), exc_info=None if expected else error)
            note_incident(run, "failure", trainer.last_step, explain(error))
            return error.exit_code if isinstance(error, RlxError) else 1


def _make_trainer(context: RankContext) -> Trainer:
    config, size = context.config, context.config.hardware.world_size
    if config.uses_parameter_server:
        return (ServerTrainer if context.rank == size else WorkerTrainer)(context, Strategy())
    if size == 1:
        return RolloutTrainer(context, Strategy())
    update = stock_class(config.algo).train
    return RolloutTrainer(
        context, AllReduce(context.rank, size, context.store, context.waits, update)
    )
