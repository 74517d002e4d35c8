"""Why a run did not learn: the signs that an expert would look for in its logs.

Most of these signs also appear in runs that do well. The value function explains nothing once all
returns are equal, and the best policy is often deterministic or saturated. So a sign is reported
only if it is extreme, or if the scores show that something is wrong.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlx.analysis.curves import smooth
from rlx.analysis.loading import LoadedRun
from rlx.analysis.text import format_score, short_number
from rlx.config.algorithms import split_schedule
from rlx.config.environments import family_of
from rlx.config.schema import TrainConfig
from rlx.runs.record import MIN_JUDGED_EPISODES, MIN_JUDGED_STEPS, NO_PROGRESS, Diagnosis


class _Limit(NamedTuple):
    """The values above which a sign is reported: with poor scores, and with any scores."""

    if_poor: float
    always: float

    def is_exceeded(self, value: float, is_poor: bool) -> bool:
        return value > (self.if_poor if is_poor else self.always)


_KL = _Limit(0.1, 1.0)
_CLIP_FRACTION = _Limit(0.5, 0.75)
_OBSERVATION_SIZE = _Limit(100.0, 1e4)
_TINY_OBSERVATION = 1e-2
_COLLAPSED_ENTROPY, _COLLAPSED_STD = 0.05, 0.1  # as fractions of their initial values
_MIN_EXPLAINED_VARIANCE = 0.05
_MAX_SATURATED_SHARE = 0.85

_FIRST_EPISODES, _LAST_EPISODES = (20, 100, 500), 100
_PROGRESS_STANDARD_ERRORS = 2.0
_COLLAPSE_SHARE, _COLLAPSE_STANDARD_ERRORS, _MIN_COLLAPSE_WINDOW = 0.5, 6, 5


@dataclass(frozen=True)
class Sample:
    """Measurements of the model and its buffer during training. None if not applicable."""

    largest_observation: float | None = None  # before any normalisation
    saturated_actions: float | None = None  # the fraction of actions that lie at a bound
    largest_entropy: float | None = None  # the entropy of a uniform choice of actions
    initial_std: float | None = None  # of the policy's action noise


class Collapse(NamedTuple):
    """The best smoothed score of a run that collapsed, and its final one."""

    peak: float
    final: float


def diagnose(run: LoadedRun, config: TrainConfig, sample: Sample) -> list[Diagnosis]:
    """Return the symptom in a run's scores so far, if there is one, and then likely causes."""
    episodes = run.episodes
    if len(episodes) < MIN_JUDGED_EPISODES or episodes.timesteps[-1] < MIN_JUDGED_STEPS:
        return []
    no_progress = _evidence_of_no_progress(run, config)
    collapse = find_collapse(episodes.reward, _LAST_EPISODES)
    is_poor = bool(no_progress or collapse)
    large_updates = _large_updates(run, config, is_poor)
    checks = [_unscaled_values(config, sample, is_poor), large_updates]
    if is_poor and not large_updates:  # These two would only follow from it.
        checks += [_saturated_actions(config, sample), _collapsed_entropy(run, config, sample)]
    causes = [cause for cause in checks if cause]
    if no_progress:
        remedy = "" if causes else _general_remedy(run, config, collapse)
        # Any other cause makes the value function useless too, and so do equal returns.
        returns_vary = np.ptp(episodes.reward[-_LAST_EPISODES:])
        if not causes and returns_vary and (cause := _useless_value_function(run, config)):
            causes.append(cause)
        return [Diagnosis(NO_PROGRESS, no_progress, remedy), *causes]
    if collapse:
        remedy = "" if causes else f"Try {_lower_learning_rate(config)}."
        return [Diagnosis("collapsed", _evidence_of_collapse(run, collapse), remedy), *causes]
    return causes


def find_collapse(returns: np.ndarray, window: int) -> Collapse | None:
    """Return the collapse if a run lost over half of what it had gained, beyond noise."""
    window = min(window, len(returns) // 5)
    if window < _MIN_COLLAPSE_WINDOW:
        return None
    scores = smooth(returns, window)[window - 1 :]
    peak = int(scores.argmax())
    with np.errstate(over="ignore", invalid="ignore"):
        gain, loss = scores[peak] - scores[: peak + 1].min(), scores[peak] - scores[-1]
        # Differences of neighbours measure the noise without counting the trend.
        spread = max(np.diff(part).std() for part in (returns[peak:][:window], returns[-window:]))
        noise = _COLLAPSE_STANDARD_ERRORS * spread / np.sqrt(2 * window)
    is_real = loss > max(_COLLAPSE_SHARE * gain, noise, 1e-9 * abs(scores[peak]))
    return Collapse(float(scores[peak]), float(scores[-1])) if is_real else None


def _evidence_of_collapse(run: LoadedRun, collapse: Collapse) -> str:
    peak, final = map(format_score, collapse)
    evidence = f"Its score collapsed from a peak of {peak} to {final}."
    scores = run.evaluations.mean
    if len(scores) and scores.max() > scores[-1]:
        best = format_score(scores.max())
        evidence += f" checkpoint=best has the policy that evaluated at {best}."
    return evidence


def _evidence_of_no_progress(run: LoadedRun, config: TrainConfig) -> str | None:
    """Compare the last episodes with the first, which stand for a random policy."""
    returns = run.episodes.reward
    half = len(returns) // 2
    if config.init or config.demos.source:
        return None
    last = returns[-min(max(_LAST_EPISODES, len(returns) // 10), half) :]
    # A few first episodes reveal a quick gain, and many reveal one that is small beside the noise.
    starts = [returns[:count] for count in _FIRST_EPISODES if count <= half]
    starts = starts or [returns[:half]]

    def score_to_beat(first: np.ndarray) -> float:
        error = math.sqrt(first.var(ddof=1) / len(first) + last.var(ddof=1) / len(last))
        return first.mean() + _PROGRESS_STANDARD_ERRORS * error + 1e-9 * abs(first.mean())

    with np.errstate(over="ignore", invalid="ignore"):
        threshold = min(map(score_to_beat, starts))
    # Exploration can hide what the policy has learnt, so the last evaluation counts too.
    evaluates_well = not config.eval.kwargs and any(run.evaluations.low[-1:] > threshold)
    if evaluates_well or math.isnan(threshold) or last.mean() > threshold:
        return None
    first = starts[0]
    verdict = "no better" if last.mean() <= first.mean() else "not clearly better"
    return (
        f"It is {verdict} than a random policy: its last {len(last):,} episodes score "
        f"{format_score(last.mean())}, and its first {len(first)} scored "
        f"{format_score(first.mean())}."
    )


def _general_remedy(run: LoadedRun, config: TrainConfig, collapse: Collapse | None) -> str:
    if collapse:
        return f"It had reached {format_score(collapse.peak)}. Try {_lower_learning_rate(config)}."
    longer = f"total_timesteps={10 * config.total_timesteps:_}"
    if np.ptp(run.episodes.reward):
        return f"Try {longer}, and `rlx check` on the environment."
    return (
        "Every episode scored the same, so the reward gives nothing to learn from. Reward "
        f"progress too, or explore for longer: {longer}."
    )


def _unscaled_values(config: TrainConfig, sample: Sample, is_poor: bool) -> Diagnosis | None:
    size = None if config.normalize.obs else sample.largest_observation
    is_tiny = is_poor and 0 < (size or 0) < _TINY_OBSERVATION
    is_unscaled = is_tiny or _OBSERVATION_SIZE.is_exceeded(size or 0, is_poor)
    has_defaults = config.recipe != "rlx" and not config.tuned_by
    if has_defaults and family_of(config.env).is_gymnasium and (is_poor or is_unscaled):
        evidence = "SB3's defaults expect observations, rewards and actions of about 1."
        return Diagnosis("without_recipe", evidence, "Try recipe=rlx, which scales all three.")
    if not is_unscaled:
        return None
    evidence = f"Observations are unscaled: they reach {size:.3g}, and networks expect about 1."
    return Diagnosis("unscaled_observations", evidence, "Try normalize.obs=true.")


def _large_updates(run: LoadedRun, config: TrainConfig, is_poor: bool) -> Diagnosis | None:
    # A policy that one update has ruined stops changing, so the first quarter is judged too.
    kl, clipped = (
        max(_median(run, tag, 0, end) or 0.0 for end in (1, 0.25))
        for tag in ("train/approx_kl", "train/clip_fraction")
    )
    if not (_KL.is_exceeded(kl, is_poor) or _CLIP_FRACTION.is_exceeded(clipped, is_poor)):
        return None
    evidence = (
        f"Updates are far too large: the KL divergence is {kl:.2g} and {clipped:.0%} of "
        "samples are clipped, where 0.02 and 20% are usual."
    )
    remedy = f"Try {_lower_learning_rate(config)}, or algo.target_kl=0.03."
    return Diagnosis("large_updates", evidence, remedy)


def _collapsed_entropy(run: LoadedRun, config: TrainConfig, sample: Sample) -> Diagnosis | None:
    loss, std = (_median(run, f"train/{name}", 0.1, 0.5) for name in ("entropy_loss", "std"))
    if sample.largest_entropy and loss is not None:
        has_collapsed = abs(loss) / sample.largest_entropy < _COLLAPSED_ENTROPY
        measure = f"it was {abs(loss):.2g} of a possible {sample.largest_entropy:.2g}"
    elif sample.initial_std and std is not None:
        has_collapsed = std / sample.initial_std < _COLLAPSED_STD
        measure = f"the actions' spread was {std:.2g}, down from {sample.initial_std:.2g},"
    else:
        return None
    if not has_collapsed:
        return None
    half = short_number(run.episodes.timesteps[-1] / 2)
    evidence = f"Entropy collapsed early: {measure} before step {half}, so it stopped exploring."
    ent_coef = max(0.01, 5 * getattr(config.algo, "ent_coef", 0.0))
    remedy = f"Try {_lower_learning_rate(config)}, or algo.ent_coef={ent_coef:g}."
    return Diagnosis("entropy_collapsed", evidence, remedy)


def _saturated_actions(config: TrainConfig, sample: Sample) -> Diagnosis | None:
    if (sample.saturated_actions or 0) <= _MAX_SATURATED_SHARE:
        return None
    evidence = f"Actions are saturated: {sample.saturated_actions:.0%} of them lie at a bound."
    return Diagnosis("saturated_actions", evidence, f"Try {_lower_learning_rate(config)}.")


def _useless_value_function(run: LoadedRun, config: TrainConfig) -> Diagnosis | None:
    explained = _median(run, "train/explained_variance", 0.5, 1)
    if explained is None or explained >= _MIN_EXPLAINED_VARIANCE:
        return None
    evidence = (
        f"The value function explains nothing: its explained variance is {explained:.2f}, "
        "where 1 is perfect."
    )
    remedy = "If the observation hides part of the state, try env.frame_stack=4."
    return Diagnosis("useless_value_function", evidence, remedy)


def _median(run: LoadedRun, tag: str, start: float, end: float) -> float | None:
    """Return the median of a logged scalar between two fractions of the run, or None."""
    steps, values = run.scalars.get(tag, (np.empty(0), np.empty(0)))
    progress = steps / run.episodes.timesteps[-1]
    chosen = values[(progress >= start) & (progress.clip(max=1) <= end) & np.isfinite(values)]
    return float(np.median(chosen)) if len(chosen) else None


def _lower_learning_rate(config: TrainConfig) -> str:
    """Return a key to try: a tenth of the learning rate, with the same schedule."""
    learning_rate = getattr(config.algo, "learning_rate", None)
    schedule = None if learning_rate is None else split_schedule(learning_rate)
    if schedule is None:
        return "a lower algo.learning_rate"
    prefix, rate = schedule
    return f"algo.learning_rate={prefix}{min(rate / 10, 1e-3):.2g}"
