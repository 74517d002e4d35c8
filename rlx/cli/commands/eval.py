"""`rlx eval`."""

import contextlib
import json
import math
import sys

from rlx.cli.arguments import parse_arguments
from rlx.config.validation import Count, PositiveCount, section, setting
from rlx.policies.loading import (
    CHECKPOINT_HELP,
    CheckpointChoice,
    find_policy,
    split_policy_overrides,
)

USAGE = """\
usage: rlx eval RUN [key=value...]
       rlx eval MODEL.zip env=NAME [key=value...]

Scores a policy on whole episodes. What is left out is taken from the run.
env.kwargs.KEY=VALUE and other env.* keys score it on a variant, and eval.n_envs on more copies."""


@section
class EvalOptions:
    """The keys of `rlx eval`."""

    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount | None = setting(None, "How many to play.")
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "Cut an episode here and count it as capped.")
    seed: Count | None = setting(None, "Chooses the episodes; none is one that training saw.")
    json: bool = setting(False, "Print JSON, with every episode's return and length.")


def main(arguments: list[str]) -> int:
    """Score a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(EvalOptions, arguments, USAGE)
    saved = find_policy(paths, options.checkpoint, overrides)
    from rlx.evaluation.scoring import describe, evaluate

    with contextlib.redirect_stdout(sys.stderr):
        result = evaluate(
            saved,
            seed=options.seed,
            episodes=options.episodes,
            deterministic=options.deterministic,
            max_steps=options.max_steps,
        )
    summary, config = result.summary, saved.config
    if not options.json:
        variant = "".join(f" {key}={value}" for key, value in config.eval.kwargs.items())
        print(f"{config.env.name}{variant} at {summary.step:,} steps: {describe(summary)}")
        return 0
    fields = {
        "run": str(saved.run.path if saved.run else paths[0]),
        # JSON has no NaN.
        **{key: None if x is None or math.isnan(x) else x for key, x in vars(summary).items()},
        "deterministic": result.deterministic,
        "sampled_mean": result.sampled.mean if result.sampled else None,
        "returns": [each.score for each in result.episodes],
        "lengths": [each.length for each in result.episodes],
    }
    print(json.dumps(fields, indent=2))
    return 0
