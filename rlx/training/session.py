"""One process's part in a run, from its first import to its exit code."""

import contextlib
import logging

import torch

from rlx.agents.state import are_finite, copy_weights
from rlx.config.schema import parse_config
from rlx.distributed.team import PeerLost, Team, Waits
from rlx.errors import DivergedError, RlxError, explain, is_disk_full
from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.folder import RunFolder
from rlx.runs.recent import Recent, read_recent
from rlx.runs.record import note_incident, read_record, update_record
from rlx.system.clock import AwakeClock, Unchanged
from rlx.system.signals import Abandoned, StopRequest
from rlx.training.chief import Chief
from rlx.training.crew import PEER_LOST
from rlx.training.learner import Learner
from rlx.training.loop import train_until_done
from rlx.training.restoring import load_shared, resume_learner, warn_inexact
from rlx.training.saver import Saver
from rlx.training.seat import Seat, Trainee
from rlx.training.server import ParameterServer, work_for_server
from rlx.training.stopwatch import Stopwatch
from rlx.training.vitals import Vitals

# After a stop signal an iteration has this long to end; then the last snapshot is saved instead.
_GRACE_SECONDS = 3.0

log = logging.getLogger(__name__)


def run_session(run: RunFolder, stop: StopRequest, vitals: Vitals, *, owns_terminal: bool) -> int:
    config = parse_config(read_record(run).config)
    seat = Seat(run, config, stop, vitals, Waits(), Stopwatch(), owns_terminal)
    vitals.heartbeat.is_server = seat.rank == config.hardware.world_size
    waiting = Unchanged(AwakeClock())
    vitals.each_tick(
        lambda: setattr(vitals.heartbeat, "waiting", waiting.seconds(seat.waits.since))
    )
    with contextlib.ExitStack() as closing:
        closing.callback(vitals.close)
        return _Session(seat, closing).run()


class _Session:
    def __init__(self, seat: Seat, closing: contextlib.ExitStack) -> None:
        self._seat, self._closing = seat, closing
        # The leader has rewound the run to this one.
        self._resumed: Checkpoint | None = next(reversed(list_checkpoints(seat.run)), None)
        self._trainee: Trainee | None = None
        self._saver: Saver | None = None
        self._chief: Chief | None = None

    def run(self) -> int:
        stop = self._seat.stop
        try:
            with stop.abandon_after(_GRACE_SECONDS):
                code = 0 if self._train() else stop.exit_code
        except Abandoned:
            code = stop.exit_code
        except PeerLost as error:
            log.info("Lost touch with another rank: %s", error, extra={"file_only": True})
            code = stop.exit_code if stop.signal else PEER_LOST
        except Exception as error:
            code = self._report_failure(error)
        self._seat.vitals.end_duties()
        try:
            self._wind_up(code)
        except OSError as error:
            log.error("Could not save the latest progress: %s", explain(error))
            code = 1
        return code

    def _train(self) -> bool:
        seat = self._seat
        if seat.vitals.heartbeat.is_server:
            return self._serve()
        if seat.config.uses_parameter_server:
            work_for_server(seat, Learner(seat, Team(seat.waits), self._closing))
            return seat.stop.signal is None
        return self._learn(Team(seat.waits, seat.rank, seat.config.hardware.world_size))

    def _learn(self, team: Team) -> bool:
        seat = self._seat
        learner = Learner(seat, team, self._closing)
        earlier = read_recent(seat.run) if team.rank == 0 else Recent(0, [])
        seat.vitals.reach("joining")
        team.join(seat.store, learner.model.device)
        seat.vitals.reach("connected")
        elapsed = 0.0
        if self._resumed:
            elapsed = resume_learner(seat, learner, self._resumed)
        else:
            learner.start_episodes()
        team.take_first_ranks(learner.model.policy)
        if team.any(learner.has_fresh_episodes)[0]:
            learner.share_statistics()
        learner.get_ready(earlier if team.size == 1 else Recent(0, []))
        seat.vitals.clock.set(elapsed)
        seat.waits.seconds = seat.stopwatch.seconds.pop("communication", 0.0)
        if team.rank == 0:
            own_charts = learner.charts if team.size == 1 else None
            self._chief = Chief(seat, learner, earlier, own_charts, self._closing)
        return self._loop(team, learner)

    def _serve(self) -> bool:
        seat = self._seat
        server = ParameterServer(seat)
        self._closing.callback(server.log_summary)
        seat.vitals.clock.set(0.0)
        if self._resumed:
            state = load_shared(seat, server.model, self._resumed, 0)
            server.load_state_dict(state)
            seat.vitals.clock.set(state["elapsed"])
            warn_inexact(seat, self._resumed, "a parameter server's workers keep no fixed order")
        seat.vitals.reach("serving")
        self._chief = Chief(seat, server, read_recent(seat.run), None, self._closing)
        return self._loop(Team(seat.waits), server)

    def _loop(self, team: Team, trainee: Trainee) -> bool:
        chief, self._trainee = self._chief, trainee
        self._saver = Saver(
            self._seat,
            team,
            trainee,
            self._resumed,
            lambda: trainee.log_sizes() | (chief.log_sizes() if chief else {}),
        )
        return train_until_done(self._seat, team, trainee, self._saver, chief)

    def _report_failure(self, error: Exception) -> int:
        # torch's distributions refuse NaN before any loss is computed.
        poisoned = self._trainee and not are_finite(copy_weights(self._trainee.model))
        if not isinstance(error, RlxError) and (poisoned or "invalid values" in str(error)):
            error = DivergedError("the policy's outputs are NaN or infinite")
        message = explain(error)
        expected = isinstance(error, RlxError) or is_disk_full(error)
        log.error("%s", message, exc_info=None if expected else error)
        steps = self._trainee.steps if self._trainee else 0
        note_incident(self._seat.run, "failure", steps, message)
        return error.exit_code if isinstance(error, RlxError) else 1

    def _wind_up(self, code: int) -> None:
        seat = self._seat
        if self._saver:
            self._saver.save_last_snapshot()
        if self._chief and self._trainee:
            update_record(seat.run, time_spent=seat.time_spent())
            device = self._trainee.model.device
            if device.type == "cuda":
                log.info("Peak GPU memory: %.0f MB", torch.cuda.max_memory_allocated(device) / 1e6)
            if code == 0:
                with contextlib.suppress(Abandoned), seat.stop.abandon_after(0.0):
                    self._chief.wait_for_films()
