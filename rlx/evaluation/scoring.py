"""Scoring a policy on whole episodes with seeds of their own."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from rlx.algorithms.policy import Policy
from rlx.algorithms.rng import seeded_rng
from rlx.config.environments import EnvConfig, family_of
from rlx.config.schema import EvalConfig, HardwareConfig
from rlx.envs.seeds import evaluation_seed
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import set_row, stack
from rlx.envs.vector.pool import EnvPool
from rlx.errors import RunError
from rlx.runs.evaluations import Evaluation
from rlx.system.cores import available_cores


@dataclass(frozen=True)
class EvaluatedEpisode:
    """One episode of an evaluation. `capped` says that it was cut at the step cap."""

    score: float
    length: int
    capped: bool


def play_episodes(
    policy: Policy, env: EnvConfig, settings: EvalConfig, hardware: HardwareConfig, seed: int
) -> list[EvaluatedEpisode]:
    """Play an evaluation's episodes in fresh environments."""
    count = min(settings.episodes, family_of(env).evaluation_envs)
    first_seed = evaluation_seed(seed, 0)
    with (
        seeded_rng(policy.model, first_seed),
        contextlib.closing(EnvPool(env, count, _backend(env, hardware), seed=first_seed)) as pool,
    ):
        return _play(policy, pool, settings, seed)


def summarize(step: int, played: list[EvaluatedEpisode]) -> Evaluation:
    """The mean return of some episodes, with Student's 95% interval."""
    from scipy.special import stdtrit

    scores = np.array([each.score for each in played])
    mean, count = float(scores.mean()), len(scores)
    std = float(scores.std(ddof=1)) if count > 1 else 0.0
    margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count) if count > 1 else math.nan
    capped = sum(each.capped for each in played)
    return Evaluation(step, mean, std, mean - margin, mean + margin, count, capped)


def describe(evaluation: Evaluation) -> str:
    """An evaluation in one line."""
    count = evaluation.episodes
    text = f"{evaluation.mean:.2f} ± {evaluation.std:.2f} over {count} episode{'s' * (count > 1)}"
    if count > 1:
        text += f" (95% interval {evaluation.ci_low:.2f} to {evaluation.ci_high:.2f})"
    return text + (f", {evaluation.capped} cut at the step cap" if evaluation.capped else "")


def _backend(env: EnvConfig, hardware: HardwareConfig) -> Backend:
    if family_of(env).preferred_backend == "native":
        return Backend("native", available_cores())
    if hardware.vec == "inline" and hardware.world_size == 1:
        return Backend("inline")
    # In a worker, an environment that crashes or hangs cannot take training with it.
    return Backend("process", 1, hardware.timeout)


def _play(policy: Policy, pool: EnvPool, settings: EvalConfig, seed: int) -> list[EvaluatedEpisode]:
    # Every episode that is begun is finished: taking the first to end would favour short ones.
    playing = {env: env for env in range(pool.count)}
    unplayed = iter(range(pool.count, settings.episodes))
    played: dict[int, EvaluatedEpisode] = {}
    seeds = {env: evaluation_seed(seed, episode) for env, episode in playing.items()}
    first = policy.begin(pool, (pool.observation_space, pool.action_space), seeds)
    observations = stack([first[env] for env in playing], pool.observation_space)
    scores, lengths = np.zeros(pool.count), np.zeros(pool.count, dtype=int)
    starts = np.ones(pool.count, dtype=bool)
    while playing:
        step = pool.step(policy.act(pool, observations, starts, settings.deterministic), {})
        observations = step.observations
        scores += step.scores
        lengths += 1
        starts[:] = False
        starts[[end.env for end in step.ends]] = True
        over = {end.env for end in step.ends if end.game_over}
        for env in [env for env in playing if env in over or lengths[env] >= settings.max_steps]:
            if not math.isfinite(scores[env]):
                raise RunError(f"An evaluation episode scored {scores[env]}. Mend the environment.")
            played[playing.pop(env)] = EvaluatedEpisode(
                float(scores[env]), int(lengths[env]), env not in over
            )
            if (episode := next(unplayed, None)) is not None:
                playing[env], scores[env], lengths[env], starts[env] = episode, 0, 0, True
                set_row(observations, env, pool.reset({env: evaluation_seed(seed, episode)})[env])
    return [played[episode] for episode in sorted(played)]
