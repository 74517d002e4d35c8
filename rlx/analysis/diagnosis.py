"""Why a run did not learn: what an expert would spot in its logs.

Most of these signs also appear in runs that do well. The value function explains nothing once all
returns are equal, and the best policy is often deterministic or saturated. So only a sign that is
far out is named by itself; the others are named when the scores show that something is wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlx.analysis.data.loading import Run
from rlx.analysis.report.run_summary import collapse
from rlx.analysis.text import format_score, short_number
from rlx.config.hyperparameters import split_schedule
from rlx.config.schema import TrainConfig
from rlx.runs.record import Diagnosis

_FEWEST_STEPS, _FEWEST_EPISODES = 2_000, 20
_FIRST_EPISODES, _LAST_EPISODES = (20, 100, 500), 100
_STANDARD_ERRORS = 2.0
# Each pair: what counts when the scores are poor, and what counts by itself.
_KL, _CLIP_FRACTION = (0.1, 1.0), (0.5, 0.75)
_OBSERVATION, _REWARD = (100.0, 1e4), (100.0, 1e4)
_TINY_OBSERVATION, _TINY_RETURN = 1e-2, 1e-3
_COLLAPSED_ENTROPY, _COLLAPSED_STD = 0.05, 0.1  # as fractions of the initial ones
_EXPLAINS_NOTHING, _SATURATED = 0.05, 0.85
_NOISE_OVER_RANGE = 3.0


@dataclass(frozen=True)
class Sample:
    """What only the model knows at the end of training. None is what it cannot tell."""

    largest_observation: float | None = None  # before any normalisation
    saturated_actions: float | None = None  # the fraction that lay at a bound
    largest_entropy: float | None = None  # that of a uniform choice
    initial_std: float | None = None
    action_range: float | None = None  # the narrowest


def diagnose(run: Run, config: TrainConfig, sample: Sample) -> list[Diagnosis]:
    """The symptom in a finished run's scores, if there is one, and then the likely causes."""
    episodes = run.episodes
    if len(episodes) < _FEWEST_EPISODES or episodes.timesteps[-1] < _FEWEST_STEPS:
        return []
    symptom = _no_progress(run, config)
    fall = collapse(episodes.reward, _LAST_EPISODES)
    is_poor = bool(symptom or fall)
    causes = [
        *_observation_scale(config, sample, is_poor),
        *_reward_scale(run, config, is_poor),
        *_large_updates(run, config, is_poor),
    ]
    causes += _saturation(config, sample, is_poor)
    if is_poor:
        causes += _collapsed_entropy(run, config, sample)
    if symptom is None:
        return [_collapsed(run, config, fall, bool(causes)), *causes] if fall else causes
    remedy = "" if causes else _general_remedy(run, config, fall[0] if fall else None)
    # Any other cause leads to this sign too, and so do returns that are all the same.
    if not causes and np.ptp(episodes.reward[-_LAST_EPISODES:]):
        causes += _useless_critic(run, config)
    return [Diagnosis("no_better_than_random", symptom, remedy), *causes]


def _collapsed(
    run: Run, config: TrainConfig, fall: tuple[float, float], has_cause: bool
) -> Diagnosis:
    evidence = (
        f"Its score collapsed from a peak of {format_score(fall[0])} to {format_score(fall[1])}."
    )
    scores = run.evaluations.mean
    if len(scores) and scores.max() > scores[-1]:
        evidence += (
            f" checkpoint=best has the policy that evaluated at {format_score(scores.max())}."
        )
    remedy = "" if has_cause else f"Try {_lower_learning_rate(config)}."
    return Diagnosis("collapsed", evidence, remedy)


def _no_progress(run: Run, config: TrainConfig) -> str | None:
    """The first episodes stand for a random policy, so no environment has to be built for one."""
    returns = run.episodes.reward
    if config.init or len(returns) < 2 * _FIRST_EPISODES[0]:
        return None
    last = returns[-min(max(_LAST_EPISODES, len(returns) // 10), len(returns) // 2) :]
    # A few first episodes show a quick gain, and many show one that is small beside the noise.
    starts = [returns[:count] for count in _FIRST_EPISODES if count <= len(returns) // 2]
    with np.errstate(over="ignore", invalid="ignore"):
        bar = min(
            first.mean()
            + _STANDARD_ERRORS * math.sqrt(sum(x.var(ddof=1) / len(x) for x in (first, last)))
            + 1e-9 * abs(first.mean())
            for first in starts
        )
    # Exploration can hide what the policy has learnt.
    if not last.mean() <= bar or (not config.eval.kwargs and any(run.evaluations.low[-1:] > bar)):
        return None
    verdict = "no better" if last.mean() <= starts[0].mean() else "not clearly better"
    return (
        f"It is {verdict} than a random policy: its last {len(last):,} episodes score "
        f"{format_score(last.mean())}, and its first {len(starts[0])} scored {format_score(starts[0].mean())}."
    )


def _general_remedy(run: Run, config: TrainConfig, peak: float | None) -> str:
    if peak is not None:
        return f"It had reached {format_score(peak)}. Try {_lower_learning_rate(config)}."
    longer = f"total_timesteps={10 * config.total_timesteps:_}"
    if np.ptp(run.episodes.reward):
        return f"Try {longer}, and `rlx check` on the environment."
    return (
        "Every episode scored the same, so the reward gives nothing to learn from. Reward "
        f"progress too, or explore for longer: {longer}."
    )


def _observation_scale(config: TrainConfig, sample: Sample, is_poor: bool) -> Iterator[Diagnosis]:
    size = sample.largest_observation
    if size is None or config.normalize.obs:
        return
    if size > _OBSERVATION[not is_poor] or (is_poor and 0 < size < _TINY_OBSERVATION):
        evidence = f"Observations are unscaled: they reach {size:.3g}, and networks expect about 1."
        yield Diagnosis("unscaled_observations", evidence, "Try normalize.obs=true.")


def _reward_scale(run: Run, config: TrainConfig, is_poor: bool) -> Iterator[Diagnosis]:
    env, episodes = config.env, run.episodes
    # The logs hold raw rewards, which these would change before the agent sees them.
    changes = getattr(env, "wrappers", None), getattr(env, "clip_reward", None)
    if config.normalize.reward or any(changes) or config.algo.name == "ars":
        return
    returns = np.abs(episodes.reward) * env.reward_scale
    typical = float(np.median(returns / np.maximum(episodes.length, 1)))
    if typical > _REWARD[not is_poor] or (is_poor and 0 < returns.max() < _TINY_RETURN):
        size = typical or returns.max()
        scale = env.reward_scale * 10.0 ** -round(math.log10(size))
        evidence = f"Rewards are unscaled: about {size:.3g} a step, and networks expect about 1."
        yield Diagnosis("unscaled_rewards", evidence, f"Try env.reward_scale={scale:g}.")


def _large_updates(run: Run, config: TrainConfig, is_poor: bool) -> Iterator[Diagnosis]:
    # A policy that one update has ruined changes no more, so the early updates count too.
    kl, clipped = (
        max(_median(run, tag, 0, 1), _median(run, tag, 0, 0.25), key=lambda x: x or 0.0) or 0.0
        for tag in ("train/approx_kl", "train/clip_fraction")
    )
    if kl > _KL[not is_poor] or clipped > _CLIP_FRACTION[not is_poor]:
        evidence = (
            f"Updates are far too large: the KL divergence is {kl:.2g} and {clipped:.0%} of "
            "samples are clipped, where 0.02 and 20% are usual."
        )
        remedy = f"Try {_lower_learning_rate(config)}, or algo.target_kl=0.03."
        yield Diagnosis("large_updates", evidence, remedy)


def _collapsed_entropy(run: Run, config: TrainConfig, sample: Sample) -> Iterator[Diagnosis]:
    loss, std = (_median(run, f"train/{name}", 0.1, 0.5) for name in ("entropy_loss", "std"))
    if sample.largest_entropy and loss is not None:
        left, least = abs(loss) / sample.largest_entropy, _COLLAPSED_ENTROPY
        what = f"it was {abs(loss):.2g} of a possible {sample.largest_entropy:.2g}"
    elif sample.initial_std and std is not None:
        left, least = std / sample.initial_std, _COLLAPSED_STD
        what = f"the actions' spread was {std:.2g}, down from {sample.initial_std:.2g},"
    else:
        return
    if left < least:
        half = short_number(run.episodes.timesteps[-1] / 2)
        evidence = f"Entropy collapsed early: {what} before step {half}, so it stopped exploring."
        weight = max(0.01, 5 * getattr(config.algo, "ent_coef", 0.0))
        remedy = f"Try {_lower_learning_rate(config)}, or algo.ent_coef={weight:g}."
        yield Diagnosis("entropy_collapsed", evidence, remedy)


def _saturation(config: TrainConfig, sample: Sample, is_poor: bool) -> Iterator[Diagnosis]:
    std, span = sample.initial_std or 0.0, sample.action_range or math.inf
    is_too_narrow = std > _NOISE_OVER_RANGE * span
    if (sample.saturated_actions or 0) <= _SATURATED or not (is_poor or is_too_narrow):
        return
    evidence = f"Actions are saturated: {sample.saturated_actions:.0%} of them lie at a bound."
    remedy = f"Try {_lower_learning_rate(config)}."
    if is_too_narrow:
        evidence += f" They span {span:.3g}, and the policy's noise starts at {std:.3g}."
        wrappers = "[{RescaleAction:{min_action:-1.0,max_action:1.0}}]"
        remedy = f"Try 'env.wrappers={wrappers}', after any wrappers that you have."
    yield Diagnosis("saturated_actions", evidence, remedy)


def _useless_critic(run: Run, config: TrainConfig) -> Iterator[Diagnosis]:
    explained = _median(run, "train/explained_variance", 0.5, 1)
    if explained is not None and explained < _EXPLAINS_NOTHING:
        evidence = (
            f"The value function explains nothing: its explained variance is {explained:.2f}, "
            "where 1 is perfect."
        )
        stack = "env.frame_stack=4 or algo=recurrent_ppo if the observation hides part of the state"
        scale = "" if config.normalize.reward else "normalize.reward=true; or "
        yield Diagnosis("useless_value_function", evidence, f"Try {scale}{stack}.")


def _median(run: Run, tag: str, start: float, end: float) -> float | None:
    """That of a logged quantity, between two fractions of the run."""
    steps, values = run.logged.get(tag, (np.empty(0), np.empty(0)))
    progress = steps / run.episodes.timesteps[-1]
    chosen = values[(progress >= start) & (progress.clip(max=1) <= end) & np.isfinite(values)]
    return float(np.median(chosen)) if len(chosen) else None


def _lower_learning_rate(config: TrainConfig) -> str:
    schedule = split_schedule(getattr(config.algo, "learning_rate", "a.function"))
    if schedule is None:
        return "a lower algo.learning_rate"
    return f"algo.learning_rate={schedule[0]}{min(schedule[1] / 10, 1e-3):.2g}"
