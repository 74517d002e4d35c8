"""Evaluating the policy while it trains."""

import logging
import math
import time
from typing import TYPE_CHECKING

from rlx.algorithms.policy import Policy
from rlx.config.algorithms import algorithm_of
from rlx.envs.checks.quick import quick_check
from rlx.errors import EnvironmentFault
from rlx.evaluation.sampling import score_sampling_too
from rlx.evaluation.scoring import Evaluator, Ration, describe, summarize
from rlx.runs.checkpoints import is_new_best
from rlx.runs.evaluations import Evaluation, append_evaluation
from rlx.runs.record import note_incident
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

# Under eval.every=auto, the evaluations before the last get this share of the training time. A run
# that is over in moments gets a few seconds for them all the same.
_TIME_SHARE, _SECONDS_IN_ANY_RUN = 0.07, 2.0

log = logging.getLogger(__name__)


class EvaluationHook(Hook):
    """Scores the policy every `eval.every` steps, at a pause and at the end, and saves the best."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        config = self.context.config
        self.every = config.eval_interval
        self._last = max((each.step for each in trainer.evaluations), default=0)
        self._evaluator = Evaluator(config)
        self._has_failed = False
        # When a run stops must not depend on the machine's speed.
        stops_by_score = config.stop.score is not None or config.stop.patience is not None
        self._is_rationed = config.eval.every == "auto" and not stops_by_score
        self._first_step, self._start_time = trainer.steps, self.context.elapsed
        self._seconds_playing, self._steps_played = 0.0, 0
        self._round_seconds = 0.0  # what one episode in each copy took the last time

    def is_due(self) -> bool:
        if not self.context.config.eval.episodes or self.trainer.steps <= self._last:
            return False
        return self.trainer.is_ending or self.has_passed_interval(self._last)

    def run(self) -> None:
        trainer = self.trainer
        self._last = trainer.steps
        try:
            with self.context.stopwatch.timing("evaluating"):
                if self._is_rationed and not trainer.is_ending:
                    evaluation, sampling = self._evaluate_briefly(), None
                else:
                    evaluation, sampling = self._evaluate_fully()
        except Exception as error:
            self._report_failure(error)
            return
        finally:
            if trainer.finished:
                self.close()  # the final video builds a copy of its own
        if evaluation:
            self._report(evaluation, sampling)

    def close(self) -> None:
        self._evaluator.close()

    def _policy(self) -> Policy:
        model, algorithm = self.trainer.model, algorithm_of(self.context.config.algo)
        return Policy(model, model.get_vec_normalize_env(), algorithm, self.trainer.env_state())

    def _evaluate_briefly(self) -> Evaluation | None:
        """Play as many episodes as evaluation's share of the time allows, which may be none."""
        trainer, config = self.trainer, self.context.config
        steps = trainer.steps - self._first_step
        training_seconds = self.context.elapsed - self._start_time - self._seconds_playing
        least = _SECONDS_IN_ANY_RUN * steps / config.total_timesteps
        seconds = max(_TIME_SHARE * training_seconds, least) - self._seconds_playing
        length = trainer.pooled_recent().length
        if length is None or seconds <= max(length * self._seconds_a_step(), self._round_seconds):
            return None
        # An environment that does not repeat may be the outside world, where every step counts.
        repeats = quick_check(config.env, config.hardware).trial.repeats
        episodes = math.inf if repeats else (_TIME_SHARE * steps - self._steps_played) / length
        if episodes < 1:
            return None
        # Giving up wastes all that was spent, so an evaluation may borrow from the rest of the run.
        whole_run = (config.total_timesteps - self._first_step) / steps * training_seconds
        left = max(_TIME_SHARE * whole_run, _SECONDS_IN_ANY_RUN) - self._seconds_playing
        ration = Ration(episodes, seconds, most_seconds=2 * max(left, seconds))
        copies = self._evaluator.open().count  # the final evaluation needs them in any case
        start, deterministic = time.monotonic(), config.eval.deterministic
        played = self._evaluator.play(self._policy(), deterministic=deterministic, ration=ration)
        spent = time.monotonic() - start
        self._round_seconds = spent / max(math.ceil(len(played) / copies), 1)
        self._seconds_playing += spent
        self._steps_played += sum(each.length for each in played)
        return summarize(trainer.steps, played) if played else None

    def _seconds_a_step(self) -> float:
        """What one step has taken in the training environments."""
        return self.context.stopwatch.seconds.get("environments", 0.0) / self.trainer.steps

    def _evaluate_fully(self) -> tuple[Evaluation, tuple[Evaluation, str] | None]:
        trainer, deterministic = self.trainer, self.context.config.eval.deterministic
        policy, latest = self._policy(), trainer.pooled_recent().latest
        self._evaluator.longest_training_episode = max((each[2] for each in latest), default=0)
        try:
            played = self._evaluator.play(policy, deterministic=deterministic)
        except EnvironmentFault:
            # The simulator may allow one copy at a time, and training no longer needs its own.
            if not (trainer.is_ending and trainer.close_environments()):
                raise
            played = self._evaluator.play(policy, deterministic=deterministic)
        evaluation = summarize(trainer.steps, played)
        returns = [each[1] for each in latest]
        return evaluation, score_sampling_too(self._evaluator, policy, evaluation, returns)

    def _report(self, evaluation: Evaluation, sampling: tuple[Evaluation, str] | None) -> None:
        trainer, run, step = self.trainer, self.context.run, evaluation.step
        log.info("Evaluation at %s steps: %s", f"{step:,}", describe(evaluation))
        scalars = {"eval/mean_reward": evaluation.mean}
        if evaluation.success_rate is not None:
            scalars["eval/success_rate"] = evaluation.success_rate
        if sampling:
            scalars["eval/sampled_mean_reward"], finding = sampling[0].mean, sampling[1]
            log.log(logging.WARNING if trainer.finished else logging.INFO, "%s", finding)
            if trainer.finished:
                note_incident(run, "deterministic policy", step, finding)
        trainer.wants_checkpoint |= is_new_best(run, evaluation)
        append_evaluation(run, evaluation)
        trainer.evaluations.append(evaluation)
        trainer.metrics.log(step, scalars)

    def _report_failure(self, error: Exception) -> None:
        step, cause = self.trainer.steps, str(error)
        if self._has_failed and "Traceback" in cause:
            cause = cause.splitlines()[-1]
        elif isinstance(error, EnvironmentFault) and not self.trainer.is_ending:
            if self._is_rationed:
                self.every = 0
                log.info(
                    "A second copy of the environment cannot be built beside training's, so only "
                    "the final policy is evaluated."
                )
                return
            cause += (
                "\nIf only one copy can run at a time, set eval.every=0: the final evaluation "
                "takes the place of training's copy."
            )
        self._has_failed = True
        message = f"The evaluation at step {step} failed; training is not affected. {cause}"
        log.warning("%s", message)
        note_incident(self.context.run, "evaluation", step, message)
