"""Noticing a deterministic policy that scores far below the sampling one that was trained."""

import math
import statistics
from collections.abc import Sequence

from rlx.algorithms.policy import Policy
from rlx.config.algorithms import algorithm_of
from rlx.evaluation.scoring import Evaluator, describe, summarize
from rlx.runs.evaluations import Evaluation

# A gap counts if it is beyond noise, and also this part of the scores' size.
_STANDARD_ERRORS, _LEAST_FRACTION = 3.0, 0.3
_FEWEST_EPISODES = 5


def score_sampling_too(
    evaluator: Evaluator, policy: Policy, evaluation: Evaluation, training: Sequence[float]
) -> tuple[Evaluation, str] | None:
    """If an evaluation is far below the latest `training` returns: that of sampling, and why."""
    config = evaluator.config
    if not (config.eval.deterministic and algorithm_of(config.algo).samples) or config.eval.kwargs:
        return None
    if len(training) < _FEWEST_EPISODES:
        return None
    mean, spread = statistics.fmean(training), statistics.stdev(training)
    # A few evaluation episodes may all be alike by chance, so their spread is at least training's.
    variance = spread**2 / len(training) + max(evaluation.std, spread) ** 2 / evaluation.episodes
    size = max(abs(mean), abs(evaluation.mean))
    gap = mean - evaluation.mean
    if gap <= max(_STANDARD_ERRORS * math.sqrt(variance), _LEAST_FRACTION * size):
        return None
    sampled = summarize(evaluation.step, evaluator.play(policy, deterministic=False))
    if sampled.mean > evaluation.mean + gap / 2:
        cause = (
            "It relies on its randomness: act with deterministic=False, and evaluate with "
            "eval.deterministic=false."
        )
    else:
        cause = (
            "So sampling is not the cause. The policy has got worse lately (try checkpoint=best), "
            "or evaluation's episodes differ from training's."
        )
    return sampled, (
        f"The deterministic policy scores {evaluation.mean:.2f}, far below training's {mean:.2f}. "
        f"Sampling its actions scores {describe(sampled)}. {cause}"
    )
