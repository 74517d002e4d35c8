"""The training loop, and what happens between its iterations."""

from rlx.config.schema import TrainConfig
from rlx.distributed.team import Team
from rlx.training.chief import Chief
from rlx.training.saver import Saver
from rlx.training.seat import Seat, Trainee


def train_until_done(
    seat: Seat, team: Team, trainee: Trainee, saver: Saver, chief: Chief | None
) -> bool:
    """Returns whether the budget was reached, and not a stop asked for."""
    first_step, has_updated = trainee.steps, False
    while True:
        finished = trainee.steps >= seat.config.total_timesteps
        stopping, evaluating, saving, copying = team.any(
            seat.stop.signal is not None,
            chief is not None and chief.evaluation_is_due(finished=finished),
            finished or saver.checkpoint_is_due(),
            saver.snapshot_is_due(),
        )
        if finished or stopping:
            trainee.flush_charts()
            if chief:
                chief.flush_charts()
        if evaluating and not stopping:
            # An evaluation can be long, and a stop does not wait for it.
            saver.take_snapshot()
            (is_best,) = team.any(chief is not None and chief.evaluate())
            saving = saving or is_best
        if saving or stopping or copying:
            saver.take_snapshot()
        if saving or stopping:
            saver.save()
        if stopping:
            return False
        if chief:
            chief.film_if_due(finished=finished)
        if finished:
            return True
        if not has_updated and trainee.steps > first_step:
            has_updated = True
            seat.vitals.reach("first update done")
        trainee.advance(min(_next_milestone(seat.config, trainee.steps), saver.next_snapshot_step))


def _next_milestone(config: TrainConfig, step: int) -> int:
    """The first step after `step` at which the run ends or one of its intervals does."""
    intervals = config.checkpoint.every, config.eval.every, config.video.every
    ends = [(step // every + 1) * every for every in intervals if every]
    return min([config.total_timesteps, *ends])
