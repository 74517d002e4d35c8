"""What one process does for the whole run: progress, pooled charts, evaluation and video."""

import contextlib
import logging
import time
from pathlib import Path

from rlx.agents.player import Player
from rlx.errors import RlxError
from rlx.evaluation.background import FilmQueue
from rlx.evaluation.scoring import describe, play_episodes, summarize
from rlx.runs.board import Board
from rlx.runs.checkpoints import best_checkpoint
from rlx.runs.evaluations import append_evaluation, read_evaluations
from rlx.runs.ranks import read_heartbeats
from rlx.runs.recent import Recent, pooled
from rlx.runs.record import note_incident, update_record
from rlx.training.charts import Charts, rollout_scalars
from rlx.training.progress import Progress
from rlx.training.seat import Seat, Trainee

_RECORD_SECONDS = 2.0

log = logging.getLogger(__name__)


class Chief:
    """`own_charts` are the pooled ones already when the run has a single rank."""

    def __init__(
        self,
        seat: Seat,
        trainee: Trainee,
        earlier: Recent,
        own_charts: Charts | None,
        closing: contextlib.ExitStack,
    ) -> None:
        config = seat.config
        self._seat, self._trainee = seat, trainee
        self._earlier = self._recent = earlier
        self._charts = own_charts or Charts(
            Board(seat.run),
            lambda: trainee.steps,
            lambda: rollout_scalars(self._recent) | trainee.scalars,
            config.total_timesteps,
        )
        self._evaluated_at = max((each.step for each in read_evaluations(seat.run)), default=0)
        self._filmed_at = trainee.steps
        self._films = FilmQueue(seat.run, config) if config.video.every else None
        self._next_record = 0.0
        self._progress = Progress(
            config.total_timesteps,
            trainee.steps,
            seat.vitals.clock.now(),
            may_draw_bar=seat.owns_terminal,
        )
        closing.callback(self._close)
        seat.vitals.each_tick(self._report)

    def evaluation_is_due(self, *, finished: bool) -> bool:
        settings = self._seat.config.eval
        return bool(settings.episodes) and self._is_due(
            settings.every, self._evaluated_at, finished
        )

    def evaluate(self) -> bool:
        """Returns whether this is the best policy so far."""
        seat, model, step = self._seat, self._trainee.model, self._trainee.steps
        config = seat.config
        self._evaluated_at = step
        player = Player(model, model.get_vec_normalize_env())
        try:
            with seat.stopwatch.timing("evaluating"):
                played = play_episodes(
                    player, config.env, config.eval, config.hardware, config.seed
                )
                evaluation = summarize(step, played)
        except (RlxError, ValueError) as error:
            message = f"The evaluation at step {step} failed; training is not affected. {error}"
            log.warning("%s", message)
            note_incident(seat.run, "evaluation", step, message)
            return False
        log.info("Evaluation at %s steps: %s", f"{step:,}", describe(evaluation))
        best = best_checkpoint(seat.run)
        to_beat = [
            each.mean for each in read_evaluations(seat.run) if best and each.step == best.step
        ]
        append_evaluation(seat.run, evaluation)
        self._charts.board.add(step, {"eval/mean_reward": evaluation.mean})
        return all(evaluation.mean >= score for score in to_beat)

    def film_if_due(self, *, finished: bool) -> None:
        step, video = self._trainee.steps, self._seat.config.video
        missing_final = finished and not self._seat.run.video(step, video.format).exists()
        if self._films and (missing_final or self._is_due(video.every, self._filmed_at, False)):
            self._filmed_at = step
            with self._seat.stopwatch.timing("saving"):
                self._films.add(self._trainee.model, step, final=finished)

    def wait_for_films(self) -> None:
        if self._films:
            log.info("Filming the final policy.")
            self._films.wait()

    def flush_charts(self) -> None:
        self._charts.write()

    def log_sizes(self) -> dict[Path, int]:
        return {self._charts.board.path: self._charts.board.size}

    def _is_due(self, every: int, last: int, finished: bool) -> bool:
        steps = self._trainee.steps
        return steps > last and (finished or (every > 0 and steps // every > last // every))

    def _report(self) -> None:
        seat, steps = self._seat, self._trainee.steps
        own = seat.vitals.heartbeat
        others = read_heartbeats(seat.run) if seat.config.hardware.world_size > 1 else {}
        heartbeats = (others | {own.rank: own}).values()
        self._recent = pooled([self._earlier, *(Recent(h.episodes, h.recent) for h in heartbeats)])
        elapsed = seat.vitals.clock.now()
        self._progress.show(steps, elapsed, self._recent)
        self._charts.write_if_due()
        if time.monotonic() >= self._next_record:
            self._next_record = time.monotonic() + _RECORD_SECONDS
            update_record(
                seat.run,
                timesteps=steps,
                elapsed=elapsed,
                episodes=self._recent.episodes,
                score=self._recent.score,
            )

    def _close(self) -> None:
        self._progress.close()
        if self._films:
            self._films.cancel()
