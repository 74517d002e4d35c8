"""Evaluating the policy while it trains."""

import logging
from typing import TYPE_CHECKING

from rlx.algorithms.policy import Policy
from rlx.config.algorithms import algorithm_of
from rlx.evaluation.scoring import describe, play_episodes, summarize
from rlx.runs.checkpoints import best_checkpoint
from rlx.runs.evaluations import Evaluation, append_evaluation
from rlx.runs.record import note_incident
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class EvaluationHook(Hook):
    """Scores the policy every `eval.every` steps and at the end, and has the best one saved."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self.every = self.context.config.eval.every
        self._last = max((each.step for each in trainer.evaluations), default=0)

    def is_due(self) -> bool:
        if not self.context.config.eval.episodes or self.trainer.steps <= self._last:
            return False
        return self.trainer.finished or self.has_passed_interval(self._last)

    def run(self) -> None:
        trainer, run = self.trainer, self.context.run
        self._last = step = trainer.steps
        try:
            with self.context.stopwatch.timing("evaluating"):
                evaluation = self._evaluate()
        except Exception as error:
            message = f"The evaluation at step {step} failed; training is not affected. {error}"
            log.warning("%s", message)
            note_incident(run, "evaluation", step, message)
            return
        log.info("Evaluation at %s steps: %s", f"{step:,}", describe(evaluation))
        best = best_checkpoint(run)
        to_beat = [each.mean for each in trainer.evaluations if best and each.step == best.step]
        trainer.wants_checkpoint |= all(evaluation.mean >= score for score in to_beat)
        append_evaluation(run, evaluation)
        trainer.evaluations.append(evaluation)
        trainer.metrics.log(step, {"eval/mean_reward": evaluation.mean})

    def _evaluate(self) -> Evaluation:
        config, model = self.context.config, self.trainer.model
        algorithm, env_state = algorithm_of(config.algo), self.trainer.env_state()
        policy = Policy(model, model.get_vec_normalize_env(), algorithm, env_state)
        played = play_episodes(policy, config.env, config.eval, config.hardware, config.seed)
        return summarize(self.trainer.steps, played)
