"""Score a policy or a rule on whole episodes, during training or from a run's saved files.

Scoring a rule loads no torch.
"""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.wrappers import TimeLimit

from rlx.config.algorithms import algorithm_of
from rlx.config.environments import SUCCESS_KEY, EnvConfig, family_of, is_users_own
from rlx.config.schema import EvalConfig, TrainConfig
from rlx.config.settings import merged
from rlx.envs.families import native_obstacle
from rlx.envs.seeding import evaluation_seed, seeded_global_rng
from rlx.envs.tap import with_tap
from rlx.envs.vector.base import EnvSnapshot, VectorEnv, qualified_name, set_rows
from rlx.envs.vector.pool import Backend, EnvPool
from rlx.errors import RunError
from rlx.evaluation.tracing import StepRecorder
from rlx.policies.loading import SavedPolicy
from rlx.policies.rules import Rule
from rlx.runs.final_scores import margin_of_error
from rlx.runs.logs import Evaluation, Result, read_recent, succeeded
from rlx.runs.trace import TraceStep
from rlx.system.resources import available_cores

if TYPE_CHECKING:
    from rlx.algorithms.policy import Policy

Player: TypeAlias = "Policy | Rule"

# Without a time limit, an episode counts as endless once it is this long, and also this many times
# as long as any recent one of training.
_ENDLESS_STEPS, _ENDLESS_RATIO = 100_000, 10
# A deterministic policy is far below training if the gap is beyond noise, and also large.
_GAP_STANDARD_ERRORS, _GAP_FRACTION = 3.0, 0.3
_MIN_TRAINING_EPISODES = 5
_MAX_BATCHED_ENVS = 1_024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluatedEpisode:
    """One episode of an evaluation."""

    score: float
    length: int
    capped: bool  # whether it was cut at the step cap
    success: bool | None = None  # None if the environment does not report success
    steps: Sequence[TraceStep] = ()  # only from an evaluator `with_steps`


@dataclass(frozen=True)
class EvaluationBudget:
    """Limits on an evaluation. Each copy of the environment plays one episode in any case."""

    episodes: float = math.inf
    seconds: float = math.inf  # no further episode starts that is likely to end after this
    timeout: float = math.inf  # after this many seconds the evaluation ends with no result
    first_episode: int = 0  # the number of the first to play, modulo `eval.episodes`


_UNLIMITED = EvaluationBudget()


class Evaluator:
    """Plays the episodes that the `eval` keys ask for, and keeps its environments between calls.

    Episode `i` always starts from the same seed, which training never uses. With `n` copies of the
    environment, copy `k` plays the episodes `k`, `k + n`, `k + 2n` and so on. Taking whichever
    episodes end first would favour the short ones.

    A batched simulator cannot give one copy a seed. It plays in rounds instead: all copies are
    reset together, and the first episode of each is scored.
    """

    def __init__(self, config: TrainConfig, *, with_steps: bool = False) -> None:
        """`with_steps` records each step of each episode, for a trace."""
        self.config = (
            dataclasses.replace(config, env=with_tap(config.env)) if with_steps else config
        )
        self._with_steps = with_steps
        self.longest_training_episode = 0  # set by the caller, to recognise an endless episode
        self._first_seed = evaluation_seed(config.seed, 0)
        self._envs: VectorEnv | None = None
        self._initial_state: bytes | None = None  # of a batched simulator

    def open(self) -> VectorEnv:
        """Return the environments, building them if need be."""
        if self._envs is None:
            self._envs = self._build_envs()
            if self.config.env.is_batched:
                self._initial_state = self._snapshot_after_reset().state
        return self._envs

    def close(self) -> None:
        """Close the environments. The next `play` builds new ones."""
        if self._envs is not None:
            self._envs.close()
            self._envs = None

    def play(
        self, policy: Player, *, deterministic: bool, budget: EvaluationBudget = _UNLIMITED
    ) -> list[EvaluatedEpisode]:
        """Play as many of `eval.episodes` as the budget allows."""
        try:
            with _seeded(policy, self._first_seed):
                episodes = self._play(policy, self.open(), deterministic, budget)
            if self._snapshot_after_reset().changed_attributes:
                self.close()  # or a score would depend on how many evaluations came before it
            return episodes
        except BaseException:
            self.close()
            raise

    def _play(
        self, policy: Player, envs: VectorEnv, deterministic: bool, budget: EvaluationBudget
    ) -> list[EvaluatedEpisode]:
        n_envs, start_time = envs.num_envs, time.monotonic()
        n_episodes = int(min(max(budget.episodes, n_envs), self.config.eval.episodes))
        numbers = (budget.first_episode + np.arange(n_episodes)) % self.config.eval.episodes
        seeds = [evaluation_seed(self.config.seed, number) for number in numbers.tolist()]
        if not self.config.env.is_batched:
            return self._play_seeds(policy, envs, deterministic, seeds, budget, start_time)
        envs.load_state([0], self._initial_state)
        episodes: list[EvaluatedEpisode] = []
        for rounds, first in enumerate(range(0, n_episodes, n_envs), 1):
            own_seeds = seeds[first : first + n_envs]
            played = self._play_seeds(policy, envs, deterministic, own_seeds, budget, start_time)
            episodes += played
            is_late = (time.monotonic() - start_time) * (rounds + 1) / rounds > budget.seconds
            if is_late or not played:
                break
        return episodes

    def _play_seeds(
        self,
        policy: Player,
        envs: VectorEnv,
        deterministic: bool,
        seeds: list[int],
        budget: EvaluationBudget,
        start_time: float,
    ) -> list[EvaluatedEpisode]:
        """Play an episode for each seed, or as many as the budget allows."""
        settings, n_envs, n_episodes = self.config.eval, envs.num_envs, len(seeds)
        step_cap = self._step_cap(envs)
        # A simulator's last round may have more copies than episodes.
        first_seeds = [seeds[env % n_episodes] for env in envs.indices]
        observations = policy.reset_envs(envs, first_seeds, is_variant=bool(settings.kwargs))
        episode_starts = np.ones(n_envs, dtype=bool)
        scores, lengths = np.zeros(n_envs), np.zeros(n_envs, dtype=int)
        playing = {env: env for env in envs.indices[:n_episodes]}  # the episode of each copy
        results: dict[int, EvaluatedEpisode] = {}
        recorder = StepRecorder(envs) if self._with_steps else None
        steps = 0
        while playing:
            elapsed = time.monotonic() - start_time
            if elapsed > budget.timeout:
                return []  # the episodes that have ended are the short ones, so no fair sample
            is_late = _end_of_next_round(elapsed, steps, len(results) // n_envs) > budget.seconds
            # One endless episode says all that more of them would.
            is_endless = settings.max_steps == "auto" and lengths.max() + 1 >= step_cap
            if is_late or is_endless:
                n_episodes = 0  # finish those under way, and start no more
            next_seeds = {
                env: seeds[episode + n_envs]
                for env, episode in playing.items()
                if episode + n_envs < n_episodes
            }

            actions = policy.act(envs, observations, episode_starts, deterministic)
            if recorder:
                step = recorder.step(observations, actions, next_seeds, playing)
            else:
                step = envs.step(actions, next_seeds)
            observations, episode_starts, game_over = step.observations, step.dones, step.game_over
            scores += step.scores
            lengths[list(playing)] += 1
            steps += 1

            for env in [env for env in playing if game_over[env] or lengths[env] >= step_cap]:
                episode = playing.pop(env)
                extras = step.extras_of(env) if game_over[env] else None
                recorded = recorder.end_episode(env) if recorder else ()
                results[episode] = self._episode_result(scores[env], lengths[env], extras, recorded)
                scores[env], lengths[env], episode_starts[env] = 0, 0, True
                if env not in next_seeds:
                    envs.pause([env])
                    continue
                playing[env] = episode + n_envs
                if not game_over[env]:  # otherwise the step has reset it
                    set_rows(observations, [env], envs.reset([env], [next_seeds[env]]))
        return [results[episode] for episode in sorted(results)]

    def _episode_result(
        self,
        score: float,
        length: int,
        extras: tuple[object, ...] | None,
        steps: Sequence[TraceStep],
    ) -> EvaluatedEpisode:
        """`extras` holds the episode's `is_success`, and is None if the episode was cut."""
        if not math.isfinite(score):
            raise RunError(f"An evaluation episode scored {score}. Mend the environment.")
        is_success = extras[0] if extras else None
        reports_success = is_success is not None or SUCCESS_KEY in self.config.env.info_keys
        success = succeeded(is_success) if reports_success else None
        return EvaluatedEpisode(
            float(score), int(length), capped=extras is None, success=success, steps=steps
        )

    def _build_envs(self) -> VectorEnv:
        env, settings, hardware = (
            evaluation_env(self.config),
            self.config.eval,
            self.config.hardware,
        )
        family = family_of(env)
        n_envs = settings.n_envs
        if n_envs == "auto" and env.is_batched:
            n_envs = _MAX_BATCHED_ENVS
        elif n_envs == "auto":
            n_envs = 1 if is_users_own(env) else family.evaluation_envs
        env = dataclasses.replace(
            env, info_keys=[SUCCESS_KEY] if family.is_gymnasium else [], info_sums=[]
        )
        wants_objects = family.is_gymnasium and hardware.vec in ("inline", "process")
        if family.preferred_backend == "native" and not (wants_objects or native_obstacle(env)):
            backend = Backend("native", available_cores())
        else:
            # In a worker process, an environment that crashes or hangs cannot stop training.
            is_inline = hardware.vec == "inline" and hardware.world_size == 1
            backend = Backend(
                "inline" if is_inline else "process", 1, hardware.timeout, may_isolate=True
            )
        return EnvPool(env, min(n_envs, settings.episodes), backend, seed=self._first_seed)

    def _snapshot_after_reset(self) -> EnvSnapshot:
        """Reset the first environment object. Its snapshot shows what playing has left behind."""
        envs = self.open()
        indices = envs.indices if self.config.env.is_batched else [0]
        envs.reset(indices, [self._first_seed for _ in indices])
        return envs.snapshot([0])[0]

    def _step_cap(self, envs: VectorEnv) -> float:
        """Return the length at which an episode is cut."""
        if self.config.eval.max_steps != "auto":
            return self.config.eval.max_steps
        if not family_of(self.config.env).is_gymnasium:
            return math.inf
        if envs.is_wrapped([0], qualified_name(TimeLimit))[0]:
            return math.inf
        return max(_ENDLESS_STEPS, _ENDLESS_RATIO * self.longest_training_episode)


def _seeded(policy: Player, seed: int) -> contextlib.AbstractContextManager[None]:
    """Seed all that a policy or a rule may draw from, and restore it after the block."""
    if isinstance(policy, Rule):
        # An environment of the user's gets global generators with the plain seed.
        return seeded_global_rng(seed + (1 << 40))
    from rlx.algorithms.rng import seeded_rng

    return seeded_rng(policy.model, seed)


def _end_of_next_round(elapsed: float, steps: int, finished_rounds: int) -> float:
    """Estimate when one more round would end, if the next step ends the present one.

    A round is one episode in each copy.
    """
    after_next_step = elapsed * (steps + 1) / max(steps, 1)
    return after_next_step * (finished_rounds + 2) / (finished_rounds + 1)


def evaluation_env(config: TrainConfig) -> EnvConfig:
    """Return the environment of evaluations and videos: that of training, under `eval.kwargs`."""
    if not config.eval.kwargs:
        return config.env
    env: Any = config.env  # only a family with `kwargs` accepts eval.kwargs
    return dataclasses.replace(env, kwargs=merged(env.kwargs, config.eval.kwargs))


def summarize(step: int, episodes: list[EvaluatedEpisode]) -> Evaluation:
    """Return the mean score of some episodes, with Student's 95% interval."""
    scores, count = np.array([episode.score for episode in episodes]), len(episodes)
    mean, std = float(scores.mean()), float(scores.std(ddof=1)) if count > 1 else 0.0
    margin = margin_of_error(std, count)
    capped = sum(episode.capped for episode in episodes)
    success_rate = None
    if any(episode.success is not None for episode in episodes):
        success_rate = sum(bool(episode.success) for episode in episodes) / count
    return Evaluation(
        step, mean, std, mean - margin, mean + margin, count, capped, success_rate=success_rate
    )


def describe(evaluation: Evaluation) -> str:
    """Describe an evaluation in one line."""
    episodes = "1 episode" if evaluation.episodes == 1 else f"{evaluation.episodes} episodes"
    text = f"{evaluation.mean:.2f} ± {evaluation.std:.2f} over {episodes}"
    if evaluation.episodes > 1:
        text += f" (95% interval {evaluation.ci_low:.2f} to {evaluation.ci_high:.2f})"
    if evaluation.success_rate is not None:
        text += f", success {evaluation.success_rate:.0%}"
    if evaluation.capped:
        text += f", {evaluation.capped} cut at the step cap"
    return text


class SamplingCheck(NamedTuple):
    """The score of a policy that samples its actions, and what that says about the policy."""

    evaluation: Evaluation
    message: str


def score_sampling_too(
    evaluator: Evaluator,
    policy: "Policy",
    evaluation: Evaluation,
    training_returns: Sequence[float],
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
    """The evaluation of a saved policy or of a rule."""

    summary: Evaluation
    episodes: list[EvaluatedEpisode]
    deterministic: bool
    sampled: Evaluation | None  # see `score_sampling_too`


def evaluate(saved: SavedPolicy, *, with_steps: bool = False, **settings: Any) -> PolicyScore:
    """Score a saved policy. `settings` are the keywords of `_with_settings`."""
    config = _with_settings(saved.config, **settings)
    evaluator, deterministic = Evaluator(config, with_steps=with_steps), config.eval.deterministic
    recent = read_recent(saved.run).latest if saved.run else []
    evaluator.longest_training_episode = longest_of(recent)
    with saved.playing() as policy, contextlib.closing(evaluator):
        played = evaluator.play(policy, deterministic=deterministic)
        summary = summarize(policy.model.num_timesteps, played)
        # The latest training episodes say nothing about an earlier policy, or about a variant.
        is_latest = saved.run is not None and saved.run.record.timesteps == summary.step
        is_comparable = is_latest and not saved.has_new_env
        returns = [score for _, score, _, _ in recent] if is_comparable else []
        sampling = score_sampling_too(evaluator, policy, summary, returns)
    if sampling:
        log.warning("%s", sampling.message)
    sampled = sampling.evaluation if sampling else None
    return PolicyScore(summary, played, deterministic, sampled)


def evaluate_rule(
    rule: Rule, like: TrainConfig | SavedPolicy, *, with_steps: bool = False, **settings: Any
) -> PolicyScore:
    """Score a rule on the episodes of some settings, or on those that a saved policy would get."""
    config = _with_settings(like.config if isinstance(like, SavedPolicy) else like, **settings)
    evaluator = Evaluator(rule.settings(config), with_steps=with_steps)
    if isinstance(like, SavedPolicy):
        rule.env_state = like.files.read_env_state()
        recent = read_recent(like.run).latest if like.run else []
        evaluator.longest_training_episode = longest_of(recent)
    with contextlib.closing(evaluator):
        played = evaluator.play(rule, deterministic=config.eval.deterministic)
    return PolicyScore(summarize(0, played), played, config.eval.deterministic, None)


def longest_of(episodes: Sequence[Result]) -> int:
    """Return the length of the longest of some training episodes, or 0 if there are none."""
    return max((length for _, _, length, _ in episodes), default=0)


def _with_settings(
    config: TrainConfig,
    *,
    episodes: int | None = None,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
) -> TrainConfig:
    """Return the config with other settings for its evaluation. None keeps the config's own."""
    own = config.eval
    settings = dataclasses.replace(
        own,
        episodes=episodes or own.episodes or EvalConfig().episodes,
        deterministic=own.deterministic if deterministic is None else deterministic,
        max_steps=max_steps or own.max_steps,
    )
    return dataclasses.replace(config, eval=settings, seed=config.seed if seed is None else seed)
