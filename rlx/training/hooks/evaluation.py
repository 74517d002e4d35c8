"""Evaluating the policy while it trains."""

import logging
from typing import TYPE_CHECKING

from rlx.algorithms.policy import Policy
from rlx.config.algorithms import algorithm_of
from rlx.errors import EnvironmentFault
from rlx.evaluation.sampling import score_sampling_too
from rlx.evaluation.scoring import Evaluator, describe, summarize
from rlx.runs.checkpoints import best_checkpoint
from rlx.runs.evaluations import Evaluation, append_evaluation
from rlx.runs.record import note_incident
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class EvaluationHook(Hook):
    """Scores the policy every `eval.every` steps, at a pause and at the end, and saves the best."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self.every = self.context.config.eval.every
        self._last = max((each.step for each in trainer.evaluations), default=0)
        self._evaluator = Evaluator(self.context.config)
        self._has_failed = False

    def is_due(self) -> bool:
        if not self.context.config.eval.episodes or self.trainer.steps <= self._last:
            return False
        return self.trainer.is_ending or self.has_passed_interval(self._last)

    def run(self) -> None:
        trainer, run = self.trainer, self.context.run
        self._last = step = trainer.steps
        try:
            with self.context.stopwatch.timing("evaluating"):
                evaluation, sampling = self._evaluate()
        except Exception as error:
            self._report_failure(error)
            return
        finally:
            if trainer.finished:
                self.close()  # the final video builds a copy of its own
        log.info("Evaluation at %s steps: %s", f"{step:,}", describe(evaluation))
        scalars = {"eval/mean_reward": evaluation.mean}
        if evaluation.success_rate is not None:
            scalars["eval/success_rate"] = evaluation.success_rate
        if sampling:
            scalars["eval/sampled_mean_reward"], finding = sampling[0].mean, sampling[1]
            log.log(logging.WARNING if trainer.finished else logging.INFO, "%s", finding)
            if trainer.finished:
                note_incident(run, "deterministic policy", step, finding)
        best = best_checkpoint(run)
        to_beat = [each.mean for each in trainer.evaluations if best and each.step == best.step]
        trainer.wants_checkpoint |= all(evaluation.mean >= score for score in to_beat)
        append_evaluation(run, evaluation)
        trainer.evaluations.append(evaluation)
        trainer.metrics.log(step, scalars)

    def close(self) -> None:
        self._evaluator.close()

    def _evaluate(self) -> tuple[Evaluation, tuple[Evaluation, str] | None]:
        trainer, config, model = self.trainer, self.context.config, self.trainer.model
        algorithm, deterministic = algorithm_of(config.algo), config.eval.deterministic
        policy = Policy(model, model.get_vec_normalize_env(), algorithm, trainer.env_state())
        try:
            played = self._evaluator.play(policy, deterministic=deterministic)
        except EnvironmentFault:
            # The simulator may allow one copy at a time, and training no longer needs its own.
            if not (trainer.is_ending and trainer.close_environments()):
                raise
            played = self._evaluator.play(policy, deterministic=deterministic)
        evaluation = summarize(trainer.steps, played)
        returns = [each[1] for each in trainer.pooled_recent().latest]
        return evaluation, score_sampling_too(self._evaluator, policy, evaluation, returns)

    def _report_failure(self, error: Exception) -> None:
        step, cause = self.trainer.steps, str(error)
        if self._has_failed and "Traceback" in cause:
            cause = cause.splitlines()[-1]
        elif isinstance(error, EnvironmentFault) and not self.trainer.is_ending:
            cause += (
                "\nIf only one copy can run at a time, set eval.every=0: the final evaluation "
                "takes the place of training's copy."
            )
        self._has_failed = True
        message = f"The evaluation at step {step} failed; training is not affected. {cause}"
        log.warning("%s", message)
        note_incident(self.context.run, "evaluation", step, message)
