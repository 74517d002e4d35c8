"""Scoring a policy on whole episodes with seeds of their own."""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from rlx.algorithms.policy import Policy
from rlx.algorithms.rng import seeded_rng
from rlx.config.algorithms import algorithm_of
from rlx.config.environments import SUCCESS_KEY, EnvConfig, family_of
from rlx.config.schema import EvalConfig, TrainConfig
from rlx.config.suites import is_users_own
from rlx.config.validation import merged
from rlx.envs.seeds import evaluation_seed
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import Call, set_row, stack
from rlx.envs.vector.pool import EnvPool
from rlx.errors import RunError
from rlx.policies.loading import SavedPolicy
from rlx.runs.evaluations import Evaluation
from rlx.runs.recent import read_recent, succeeded
from rlx.runs.record import read_record
from rlx.system.resources import available_cores

# Without a time limit, an episode counts as endless once it is this long, and also this many times
# as long as any recent one of training.
_ENDLESS_STEPS, _ENDLESS_RATIO = 100_000, 10
# A deterministic policy is far below training if the gap is beyond noise, and also large.
_GAP_STANDARD_ERRORS, _GAP_FRACTION = 3.0, 0.3
_MIN_TRAINING_EPISODES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluatedEpisode:
    """One episode of an evaluation. `capped` says that it was cut at the step cap."""

    score: float
    length: int
    capped: bool
    success: bool | None = None  # None if the environment does not say


@dataclass(frozen=True)
class EvaluationBudget:
    """How much an evaluation may take."""

    episodes: float = math.inf
    seconds: float = math.inf  # no further episode starts that would end after this
    most_seconds: float = math.inf  # after this it is given up, and has no result


Ration = EvaluationBudget  # MOVED
_UNLIMITED = EvaluationBudget()


class Evaluator:
    """Plays the episodes that a configuration's `eval` keys ask for, and keeps its environments."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self._env = evaluation_env(config)
        self._pool: EnvPool | None = None
        self._reports_success = SUCCESS_KEY in config.env.info_keys
        self.longest_training_episode = 0

    def open(self) -> EnvPool:
        """Build the environments, unless they are there already."""
        self._pool = self._pool or self._build_pool(evaluation_seed(self.config.seed, 0))
        return self._pool

    def play(
        self, policy: Policy, *, deterministic: bool, ration: EvaluationBudget = _UNLIMITED
    ) -> list[EvaluatedEpisode]:
        """Play the episodes that the ration allows, each from a seed of its own."""
        try:
            with seeded_rng(policy.model, evaluation_seed(self.config.seed, 0)):
                played = self._play(policy, self.open(), deterministic, ration)
            if self._has_unsaved_state():
                self.close()  # or a score would depend on how many evaluations came before it
            return played
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the environments. The next `play` builds new ones."""
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _build_pool(self, seed: int) -> EnvPool:
        env, settings, hardware = self._env, self.config.eval, self.config.hardware
        family = family_of(env)
        usual = 1 if is_users_own(env) else family.evaluation_envs
        count = min(settings.episodes, usual if settings.n_envs == "auto" else settings.n_envs)
        if family.preferred_backend == "native":
            backend = Backend("native", available_cores())
        else:
            # In a worker, an environment that crashes or hangs cannot take training with it.
            kind: Any = (
                "inline" if hardware.vec == "inline" and hardware.world_size == 1 else "process"
            )
            backend = Backend(kind, 1, hardware.timeout, may_isolate=True)
        keys = [SUCCESS_KEY] * family.is_gymnasium
        return EnvPool(
            dataclasses.replace(env, info_keys=keys, info_sums=[]), count, backend, seed=seed
        )

    def _has_unsaved_state(self) -> bool:
        """Whether the episodes have changed something in the user's classes that a reset leaves."""
        pool = self.open()
        pool.reset({0: evaluation_seed(self.config.seed, 0)})
        snapshot = pool.call([0], Call("snapshot"))[0]
        return bool(snapshot and snapshot.changed_attributes)

    def _step_cap(self, pool: EnvPool) -> float:
        """The length at which an episode is cut."""
        if self.config.eval.max_steps != "auto":
            return self.config.eval.max_steps
        has_limit = Call("is_wrapped", f"{TimeLimit.__module__}.{TimeLimit.__qualname__}")
        if not family_of(self._env).is_gymnasium or pool.call([0], has_limit)[0]:
            return math.inf
        return max(_ENDLESS_STEPS, _ENDLESS_RATIO * self.longest_training_episode)

    def _play(
        self, policy: Policy, pool: EnvPool, deterministic: bool, ration: EvaluationBudget
    ) -> list[EvaluatedEpisode]:
        settings, count, start = self.config.eval, pool.count, time.monotonic()
        seeds = [evaluation_seed(self.config.seed, each) for each in range(settings.episodes)]
        seeds, cap = (
            seeds[: int(min(max(ration.episodes, count), len(seeds)))],
            self._step_cap(pool),
        )
        # Each copy has its own episodes to finish: taking the first to end would favour short ones.
        playing = {env: env for env in range(count)}
        played: dict[int, EvaluatedEpisode] = {}
        spaces, is_variant = (pool.observation_space, pool.action_space), bool(settings.kwargs)
        first = policy.begin(pool, spaces, dict(enumerate(seeds[:count])), is_variant=is_variant)
        observations = stack([first[env] for env in playing], pool.observation_space)
        scores, lengths = np.zeros(count), np.zeros(count, dtype=int)
        starts, steps = np.ones(count, dtype=bool), 0
        while playing:
            if (spent := time.monotonic() - start) > ration.most_seconds:
                return []  # those that have ended are the short ones, and no fair sample
            # If this step ends a round of episodes, the next round is likely to take as long.
            rounds, after_step = len(played) // count + 1, spent * (steps + 1) / max(steps, 1)
            is_late = after_step * (rounds + 1) / rounds > ration.seconds
            # Without a cap of the user's, one endless episode says all that more of them would.
            if is_late or (settings.max_steps == "auto" and lengths.max() + 1 >= cap):
                seeds = []
            upcoming = {
                env: seeds[at + count] for env, at in playing.items() if at + count < len(seeds)
            }
            step = pool.step(policy.act(pool, observations, starts, deterministic), upcoming)
            observations = step.observations
            scores += step.scores
            steps += 1
            lengths[list(playing)] += 1
            starts[:] = False
            starts[[end.env for end in step.ends]] = True
            over = {end.env: end.extras for end in step.ends if end.game_over}
            for env in [env for env in playing if env in over or lengths[env] >= cap]:
                episode = playing.pop(env)
                played[episode] = self._result(scores[env], lengths[env], over.get(env))
                lengths[env] = 0
                if env not in upcoming:
                    pool.call([env], Call("pause"))
                    continue
                playing[env], scores[env], starts[env] = episode + count, 0, True
                if env not in over:
                    set_row(observations, env, pool.reset({env: upcoming[env]})[env])
        return [played[episode] for episode in sorted(played)]

    def _result(self, score: float, length: int, extras: Any) -> EvaluatedEpisode:
        if not math.isfinite(score):
            raise RunError(f"An evaluation episode scored {score}. Mend the environment.")
        value = extras[0] if extras else None
        success = succeeded(value) if self._reports_success or value is not None else None
        return EvaluatedEpisode(float(score), int(length), extras is None, success)


def evaluation_env(config: TrainConfig) -> EnvConfig:
    """The environment of evaluations and videos: that of training, under `eval.kwargs`."""
    env: Any = config.env
    if not config.eval.kwargs:
        return env
    return dataclasses.replace(env, kwargs=merged(env.kwargs, config.eval.kwargs))


def summarize(step: int, played: list[EvaluatedEpisode]) -> Evaluation:
    """The mean return of some episodes, with Student's 95% interval."""
    from scipy.special import stdtrit

    scores = np.array([each.score for each in played])
    mean, count = float(scores.mean()), len(scores)
    std = float(scores.std(ddof=1)) if count > 1 else 0.0
    margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count) if count > 1 else math.nan
    capped = sum(each.capped for each in played)
    says = any(each.success is not None for each in played)
    rate = sum(bool(each.success) for each in played) / count if says else None
    return Evaluation(
        step, mean, std, mean - margin, mean + margin, count, capped, success_rate=rate
    )


def describe(evaluation: Evaluation) -> str:
    """An evaluation in one line."""
    count = evaluation.episodes
    text = f"{evaluation.mean:.2f} ± {evaluation.std:.2f} over {count} episode{'s' * (count > 1)}"
    if count > 1:
        text += f" (95% interval {evaluation.ci_low:.2f} to {evaluation.ci_high:.2f})"
    if evaluation.success_rate is not None:
        text += f", success {evaluation.success_rate:.0%}"
    return text + (f", {evaluation.capped} cut at the step cap" if evaluation.capped else "")


class SamplingCheck(NamedTuple):
    """The score of a policy that samples its actions, and what that says about the policy."""

    evaluation: Evaluation
    message: str


def score_sampling_too(
    evaluator: Evaluator, policy: Policy, evaluation: Evaluation, training_returns: Sequence[float]
) -> SamplingCheck | None:
    """Score the sampling policy too, if the deterministic one is far below the training returns."""
    config = evaluator.config
    is_comparable = config.eval.deterministic and not config.eval.kwargs
    if not (is_comparable and algorithm_of(config.algo).samples):
        return None
    if not _is_far_below(evaluation, training_returns):
        return None
    training_mean = statistics.fmean(training_returns)
    sampled = summarize(evaluation.step, evaluator.play(policy, deterministic=False))
    if sampled.mean > (evaluation.mean + training_mean) / 2:
        cause = (
            "It relies on its randomness: act with deterministic=False, and evaluate with "
            "eval.deterministic=false."
        )
    else:
        cause = (
            "So sampling is not the cause. The policy has got worse lately (try checkpoint=best), "
            "or evaluation's episodes differ from training's."
        )
    return SamplingCheck(
        sampled,
        f"The deterministic policy scores {evaluation.mean:.2f}, far below training's "
        f"{training_mean:.2f}. Sampling its actions scores {describe(sampled)}. {cause}",
    )


def _is_far_below(evaluation: Evaluation, training_returns: Sequence[float]) -> bool:
    if len(training_returns) < _MIN_TRAINING_EPISODES:
        return False
    mean, std = statistics.fmean(training_returns), statistics.stdev(training_returns)
    # A few evaluation episodes may all be alike by chance, so their spread is at least training's.
    variance = std**2 / len(training_returns) + max(evaluation.std, std) ** 2 / evaluation.episodes
    noise = _GAP_STANDARD_ERRORS * math.sqrt(variance)
    return mean - evaluation.mean > max(noise, _GAP_FRACTION * max(abs(mean), abs(evaluation.mean)))


class PolicyScore(NamedTuple):
    """The evaluation of a saved policy."""

    summary: Evaluation
    episodes: list[EvaluatedEpisode]
    deterministic: bool
    sampled: Evaluation | None  # see `score_sampling_too`


def evaluate(
    saved: SavedPolicy,
    *,
    episodes: int | None = None,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
) -> PolicyScore:
    """Score a saved policy. An argument that is None is taken from the policy's own settings."""
    own = saved.config.eval
    settings = dataclasses.replace(
        own,
        episodes=episodes or own.episodes or EvalConfig().episodes,
        deterministic=own.deterministic if deterministic is None else deterministic,
        max_steps=max_steps or own.max_steps,
    )
    seed = saved.config.seed if seed is None else seed
    evaluator = Evaluator(dataclasses.replace(saved.config, eval=settings, seed=seed))
    recent = read_recent(saved.run).latest if saved.run else []
    evaluator.longest_training_episode = max((episode[2] for episode in recent), default=0)
    with saved.playing() as policy, contextlib.closing(evaluator):
        played = evaluator.play(policy, deterministic=settings.deterministic)
        summary = summarize(policy.model.num_timesteps, played)
        # The latest training episodes say nothing about an earlier policy, or about a variant.
        is_latest = saved.run is not None and read_record(saved.run).timesteps == summary.step
        returns = [episode[1] for episode in recent] if is_latest and not saved.has_new_env else []
        sampling = score_sampling_too(evaluator, policy, summary, returns)
    if sampling:
        log.warning("%s", sampling.message)
    sampled = sampling.evaluation if sampling else None
    return PolicyScore(summary, played, settings.deterministic, sampled)
