"""Scoring a policy on whole episodes with seeds of their own."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from rlx.agents.generators import own_generators
from rlx.agents.player import Player
from rlx.config.environments import AtariConfig, DoomConfig, EnvConfig
from rlx.config.schema import EvalConfig, HardwareConfig
from rlx.envs.backend import Backend
from rlx.envs.batch import set_row, stack
from rlx.envs.pool import EnvPool
from rlx.envs.seeds import evaluation_seed
from rlx.errors import RunError
from rlx.runs.evaluations import Evaluation
from rlx.system.cores import available_cores


@dataclass(frozen=True)
class Played:
    score: float
    length: int
    capped: bool


def play_episodes(
    player: Player, env: EnvConfig, settings: EvalConfig, hardware: HardwareConfig, seed: int
) -> list[Played]:
    # Each Doom environment is an engine process of its own.
    count = min(settings.episodes, 2 if isinstance(env, DoomConfig) else 10)
    with (
        own_generators(player.model, evaluation_seed(seed, 0)),
        contextlib.closing(EnvPool(env, count, _backend(env, hardware), seed=seed)) as pool,
    ):
        return _play(player, pool, settings, seed)


def summarize(step: int, played: list[Played]) -> Evaluation:
    from scipy.special import stdtrit

    scores = np.array([each.score for each in played])
    mean, count = float(scores.mean()), len(scores)
    std = float(scores.std(ddof=1)) if count > 1 else 0.0
    margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count) if count > 1 else math.nan
    capped = sum(each.capped for each in played)
    return Evaluation(step, mean, std, mean - margin, mean + margin, count, capped)


def describe(evaluation: Evaluation) -> str:
    count = evaluation.episodes
    text = f"{evaluation.mean:.2f} ± {evaluation.std:.2f} over {count} episode{'s' * (count > 1)}"
    if count > 1:
        text += f" (95% interval {evaluation.ci_low:.2f} to {evaluation.ci_high:.2f})"
    return text + (f", {evaluation.capped} cut at the step cap" if evaluation.capped else "")


def _backend(env: EnvConfig, hardware: HardwareConfig) -> Backend:
    if isinstance(env, AtariConfig):
        return Backend("native", available_cores())
    if hardware.vec == "inline" and hardware.world_size == 1:
        return Backend("inline")
    # In a worker, an environment that crashes or hangs cannot take training with it.
    return Backend("process", 1, hardware.timeout)


def _play(player: Player, pool: EnvPool, settings: EvalConfig, seed: int) -> list[Played]:
    # Every episode that is begun is finished: taking the first to end would favour short ones.
    playing = {env: env for env in range(pool.count)}
    unplayed = iter(range(pool.count, settings.episodes))
    played: dict[int, Played] = {}
    first = pool.reset({env: evaluation_seed(seed, episode) for env, episode in playing.items()})
    observations = stack([first[env] for env in playing], pool.observation_space)
    scores, lengths = np.zeros(pool.count), np.zeros(pool.count, dtype=int)
    starts = np.ones(pool.count, dtype=bool)
    player.begin(pool.count)
    while playing:
        step = pool.step(player.act(observations, starts, settings.deterministic), {})
        observations = step.observations
        scores += step.scores
        lengths += 1
        starts[:] = False
        starts[[end.env for end in step.ends]] = True
        over = {end.env for end in step.ends if end.game_over}
        for env in [env for env in playing if env in over or lengths[env] >= settings.max_steps]:
            if not math.isfinite(scores[env]):
                raise RunError(f"An evaluation episode scored {scores[env]}. Mend the environment.")
            played[playing.pop(env)] = Played(
                float(scores[env]), int(lengths[env]), env not in over
            )
            if (episode := next(unplayed, None)) is not None:
                playing[env], scores[env], lengths[env], starts[env] = episode, 0, 0, True
                set_row(observations, env, pool.reset({env: evaluation_seed(seed, episode)})[env])
    return [played[episode] for episode in sorted(played)]
