"""`rlx eval`: score a saved policy."""

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.cli.arguments import parse_arguments
from rlx.config.settings import Count, PositiveCount, section, setting
from rlx.policies.loading import (
    CHECKPOINT_HELP,
    CheckpointChoice,
    find_policy,
    split_policy_overrides,
)

if TYPE_CHECKING:
    from rlx.evaluation.scoring import PolicyScore

USAGE = """\
usage: rlx eval RUN [key=value...]
       rlx eval MODEL.zip env=NAME [key=value...]

Scores a policy on whole episodes. What is left out is taken from the run.
env.kwargs.KEY=VALUE and other env.* keys score it on a variant, and eval.n_envs on more copies."""


@section
class EvalOptions:
    """The keys of `rlx eval`."""

    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount | None = setting(None, "How many episodes to play.")
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "Cut an episode here and count it as capped.")
    seed: Count | None = setting(None, "Chooses the episodes; training saw none of them.")
    json: bool = setting(False, "Print JSON, with every episode's return and length.")


def main(arguments: list[str]) -> int:
    """Score a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(EvalOptions, arguments, USAGE)
    saved = find_policy(paths, options.checkpoint, overrides)
    from rlx.evaluation.scoring import describe, evaluate

    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        result = evaluate(
            saved,
            seed=options.seed,
            episodes=options.episodes,
            deterministic=options.deterministic,
            max_steps=options.max_steps,
        )
    summary, config = result.summary, saved.config
    if options.json:
        print(_as_json(result, saved.run.path if saved.run else paths[0]))
    else:
        variant = "".join(f" {key}={value}" for key, value in config.eval.kwargs.items())
        print(f"{config.env.name}{variant} at {summary.step:,} steps: {describe(summary)}")
    return 0


def _as_json(result: "PolicyScore", path: Path) -> str:
    summary = {
        key: None if value is None or math.isnan(value) else value  # JSON has no NaN
        for key, value in vars(result.summary).items()
    }
    fields = {
        "run": str(path),
        **summary,
        "deterministic": result.deterministic,
        "sampled_mean": result.sampled.mean if result.sampled else None,
        "returns": [episode.score for episode in result.episodes],
        "lengths": [episode.length for episode in result.episodes],
    }
    return json.dumps(fields, indent=2)
