"""The hook that evaluates the policy while it trains."""

import logging
import math
import time

from rlx.algorithms.agent import Agent
from rlx.algorithms.policy import Policy
from rlx.config.algorithms import algorithm_of
from rlx.envs.quick_check import quick_check
from rlx.errors import EnvironmentFault
from rlx.evaluation.comparing import score_finished_run
from rlx.evaluation.scoring import (
    EvaluatedEpisode,
    EvaluationBudget,
    Evaluator,
    SamplingCheck,
    describe,
    longest_of,
    score_sampling_too,
    summarize,
)
from rlx.runs.checkpoints import is_new_best
from rlx.runs.logs import Evaluation, append_evaluation
from rlx.runs.record import IncidentKind
from rlx.runs.sweep import is_in_window, is_run_of_search
from rlx.training.context import RankContext
from rlx.training.envs import Envs
from rlx.training.hooks import Decision, Hook, Progress
from rlx.training.metrics import Metrics

# With eval.every=auto, the evaluations before the last one get this share of the training time.
_TIME_SHARE = 0.07
# A very short run gets this many seconds for them all the same.
_MIN_SECONDS = 2.0

log = logging.getLogger(__name__)


class EvaluationHook(Hook):
    """Scores the policy every `eval.every` steps, at a pause and at the end.

    It asks for a checkpoint whenever the score is the best so far. After the last one, it has the
    baselines and the held-out test scored.
    """

    def __init__(
        self,
        context: RankContext,
        agent: Agent,
        envs: Envs,
        metrics: Metrics,
        evaluations: list[Evaluation],
    ) -> None:
        """The hook appends to `evaluations`, which starts with those from before a resume."""
        self._context, self._agent, self._envs, self._metrics = context, agent, envs, metrics
        self._evaluations = evaluations
        config = context.config
        self.every = config.eval_interval
        before_first = -1 if config.demos.source else 0  # A clone is evaluated at step 0.
        self._last_step = max((evaluation.step for evaluation in evaluations), default=before_first)
        self._evaluator = Evaluator(config)
        self._has_failed = False
        # The step at which a run stops must not depend on the machine's speed.
        stops_by_score = config.stop.score is not None or config.stop.patience is not None
        self._has_time_limit = config.eval.every == "auto" and not stops_by_score
        self._is_in_search = is_run_of_search(context.run)
        self._first_step, self._start_time = envs.global_step, context.elapsed
        self._seconds_played, self._steps_played = 0.0, 0
        self._seconds_per_round = 0.0  # what one episode in each copy took the last time
        # The episodes of the last full evaluation, under its step.
        self._played: dict[int, list[EvaluatedEpisode]] = {}

    def is_due(self, progress: Progress) -> bool:
        step = progress.global_step
        if not self._context.config.eval.episodes or step <= self._last_step:
            return False
        return progress.is_ending or self.has_passed_interval(self._last_step, step)

    def run(self, progress: Progress) -> Decision:
        self._last_step = progress.global_step
        try:
            with self._context.stopwatch.timing("evaluating"):
                if self._has_time_limit and progress.global_step and not progress.is_ending:
                    evaluation, sampled = self._evaluate_on_the_way(progress)
                else:
                    evaluation, sampled = self._evaluate_fully(progress)
        except Exception as error:
            self._report_failure(progress, error)
            return Decision()
        finally:
            if progress.is_finished:
                self.close()  # The final video builds its own copy of the environment.
        if evaluation is None:
            return Decision()
        is_best = is_new_best(self._context.run, evaluation)
        self._report(progress, evaluation, sampled)
        return Decision(save_checkpoint=is_best)

    def on_finish(self) -> None:
        run, config = self._context.run, self._context.config
        # A search has the test scored later, and only for its winner.
        with_test = bool(config.test.kwargs) and not self._is_in_search
        if config.baselines or with_test:
            self._envs.close_early()  # The simulator may allow one copy at a time.
            final_episodes = self._played.get(self._envs.global_step, [])
            score_finished_run(run, with_test=with_test, final_episodes=final_episodes)

    def close(self) -> None:
        self._evaluator.close()

    def _policy(self) -> Policy:
        agent, algorithm = self._agent, algorithm_of(self._context.config.algo)
        return Policy(agent.model, agent.normalizer, algorithm, self._envs.env_state())

    def _evaluate_on_the_way(
        self, progress: Progress
    ) -> tuple[Evaluation | None, SamplingCheck | None]:
        """Evaluate as `eval.every=auto` does before the end, which may be not at all."""
        context, config, step = self._context, self._context.config, progress.global_step
        # A search's scores must not depend on the machine's speed, and it needs no others. But an
        # environment that does not repeat may be the outside world, where every step counts.
        if not (self._is_in_search and quick_check(config.env, config.hardware).trial.repeats):
            return self._evaluate_briefly(step), None
        if is_in_window(step, context.end_step, config.total_timesteps):
            return self._evaluate_fully(progress)
        return None, None

    def _evaluate_briefly(self, global_step: int) -> Evaluation | None:
        """Play as many episodes as evaluation's share of the time allows, which may be none."""
        if (budget := self._budget(global_step)) is None:
            return None
        copies = self._evaluator.open().num_envs  # The final evaluation needs them in any case.
        start, deterministic = time.monotonic(), self._context.config.eval.deterministic
        played = self._evaluator.play(self._policy(), deterministic=deterministic, budget=budget)
        seconds = time.monotonic() - start
        self._seconds_per_round = seconds / max(math.ceil(len(played) / copies), 1)
        self._seconds_played += seconds
        self._steps_played += sum(episode.length for episode in played)
        return summarize(global_step, played) if played else None

    def _budget(self, global_step: int) -> EvaluationBudget | None:
        """Return how much an evaluation may play now, or None if that is less than an episode."""
        context, config = self._context, self._context.config
        steps = global_step - self._first_step
        training_seconds = context.elapsed - self._start_time - self._seconds_played
        earned = max(_TIME_SHARE * training_seconds, _MIN_SECONDS * steps / config.total_timesteps)
        seconds = earned - self._seconds_played
        length = self._metrics.recent_episodes().length
        seconds_per_step = context.stopwatch.seconds.get("environments", 0.0) / global_step
        if length is None or seconds <= max(length * seconds_per_step, self._seconds_per_round):
            return None
        # An environment that does not repeat may be the outside world, where every step counts.
        repeats = quick_check(config.env, config.hardware).trial.repeats
        episodes = math.inf if repeats else (_TIME_SHARE * steps - self._steps_played) / length
        if episodes < 1:
            return None
        # Giving up wastes all that was spent, so an evaluation may borrow from the rest of the run.
        whole_run = (config.total_timesteps - self._first_step) / steps * training_seconds
        left = max(_TIME_SHARE * whole_run, _MIN_SECONDS) - self._seconds_played
        # Short evaluations take turns through the episodes. The same few would bias the curve.
        first_episode = sum(evaluation.episodes for evaluation in self._evaluations)
        return EvaluationBudget(episodes, seconds, 2 * max(left, seconds), first_episode)

    def _evaluate_fully(self, progress: Progress) -> tuple[Evaluation, SamplingCheck | None]:
        deterministic = self._context.config.eval.deterministic
        policy, latest = self._policy(), self._metrics.recent_episodes().latest
        self._evaluator.longest_training_episode = longest_of(latest)
        try:
            played = self._evaluator.play(policy, deterministic=deterministic)
        except EnvironmentFault:
            # The simulator may allow one copy at a time, and training no longer needs its own.
            if not (progress.is_ending and self._envs.close_early()):
                raise
            played = self._evaluator.play(policy, deterministic=deterministic)
        self._played = {progress.global_step: played}
        evaluation = summarize(progress.global_step, played)
        returns = [score for _, score, _, _ in latest]
        return evaluation, score_sampling_too(self._evaluator, policy, evaluation, returns)

    def _report(
        self, progress: Progress, evaluation: Evaluation, sampled: SamplingCheck | None
    ) -> None:
        run, step = self._context.run, evaluation.step
        log.info("Evaluation at %s steps: %s", f"{step:,}", describe(evaluation))
        scalars = {"eval/mean_reward": evaluation.mean}
        if evaluation.success_rate is not None:
            scalars["eval/success_rate"] = evaluation.success_rate
        if sampled:
            scalars["eval/sampled_mean_reward"] = sampled.evaluation.mean
            level = logging.WARNING if progress.is_finished else logging.INFO
            log.log(level, "%s", sampled.message)
            if progress.is_finished:
                run.note(IncidentKind.DETERMINISTIC_POLICY, step, sampled.message)
        append_evaluation(run, evaluation)
        self._evaluations.append(evaluation)
        self._metrics.log(step, scalars)

    def _report_failure(self, progress: Progress, error: Exception) -> None:
        step, cause = progress.global_step, str(error)
        if self._has_failed and "Traceback" in cause:
            cause = cause.splitlines()[-1]
        elif isinstance(error, EnvironmentFault) and not progress.is_ending:
            if self._has_time_limit:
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
        self._context.run.note(IncidentKind.EVALUATION_FAILED, step, message)
